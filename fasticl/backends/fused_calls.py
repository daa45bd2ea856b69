"""Redirects a stacked module's calls of dropout and causal attention to the Triton kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fasticl.interception.calls import Intercept
from fasticl_kernels import attention, layers
from fasticl_kernels.philox import Dropout
from fasticl_kernels.validate import FLOATS, MAX_HEAD_SIZE


class _OverModels(torch.autograd.Function):
    """Lets a kernel be called under vmap, by passing vmap's axis to it as the model axis."""

    @staticmethod
    def forward(*arguments: Any) -> Tensor:
        raise AssertionError("_OverModels can be called only under vmap.")

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, axes: Any, *arguments: Any) -> tuple[Tensor, int]:
        kernel, x, seeds, step, rate, site = arguments
        x = x.expand(info.batch_size, *x.shape) if axes[1] is None else x.movedim(axes[1], 0)
        return kernel(x, Dropout(rate, seeds, step, site) if rate and seeds is not None else None), 0


class FusedDropout(Intercept):
    """Runs dropout in one launch, where Philox in PyTorch takes over a hundred ops.

    The kernel needs no tensor cores, so it also runs on older GPUs.
    """

    def run(self, kernel: Callable[[Tensor, Dropout | None], Tensor], x: Tensor, rate: float, site: int) -> Tensor:
        return _OverModels.apply(kernel, x, self.seed, self.step, rate, site)

    def drop(self, x: Tensor, rate: float, site: int) -> Tensor:
        if self.seed is None or x.dtype not in FLOATS:
            return super().drop(x, rate, site)
        return self.run(layers.dropout, x, rate, site)


class FusedAttention(FusedDropout):
    """Also runs causal attention in the Triton kernel, if the kernel supports the head size and the dtype."""

    def attend_causally(self, q: Tensor, k: Tensor, v: Tensor, rate: float, site: int) -> Tensor | None:
        if q.shape[-1] > MAX_HEAD_SIZE or v.dtype not in FLOATS:
            return None
        heads, qkv = q.shape[1], torch.cat([x.to(v.dtype).transpose(1, 2).flatten(2) for x in (q, k, v)], dim=-1)
        attended = self.run(lambda x, dropout: attention.attention(x, heads, dropout), qkv, rate, site)
        return attended.unflatten(-1, (heads, -1)).transpose(1, 2)
