"""Intercepts a module's dropout and attention calls, so that the same module code runs on every backend."""

import math
import types
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fasticl.tasks.prompts import Layout
from fasticl_kernels import internals, philox

# A copy of nn.MultiheadAttention's function that is not intercepted as a whole, so that the calls inside it are.
_WRAPPED = functional.multi_head_attention_forward
_MULTI_HEAD = types.FunctionType(
    _WRAPPED.__code__, _WRAPPED.__globals__ | {"has_torch_function": lambda _: False}, argdefs=_WRAPPED.__defaults__
)
_picks_fast_path = _checkpoint_hooks = None
with internals.optional("stacks of nn.TransformerEncoder with a padding mask"):  # they train in the plain loop
    _picks_fast_path = torch._nested_tensor_from_mask_left_aligned  # noqa: SLF001
with internals.optional("a shortcut for modules that have no activation checkpointing"):
    torch._C._autograd._top_saved_tensors_default_hooks(False)  # noqa: SLF001  it may take other arguments
    _checkpoint_hooks = torch._C._autograd._top_saved_tensors_default_hooks  # noqa: SLF001


def split_penalty(returned: Any) -> tuple[Tensor, Tensor | None]:
    """Split what a module returns into its outputs and its penalty, which is None if it returns only outputs."""
    return (returned[0], returned[1]) if isinstance(returned, tuple) and len(returned) == 2 else (returned, None)


class Intercept(TorchFunctionMode):
    """Replaces PyTorch's dropout, attention and a few other functions with versions that work under vmap.

    A dropout mask comes from counter-based random numbers, and depends on the seed, the step and the site. With no
    seed, nothing is dropped. A site is one call of dropout or attention, even with a dropout rate of 0. Sites are
    numbered in the order of the calls.
    """

    def __init__(self, batch: int, seed: Tensor | None = None, step: Tensor | None = None) -> None:
        super().__init__()
        self.batch, self.seed, self.step = batch, seed, step
        self.sites, self.drops = 0, False  # the number of sites so far, and whether any had a rate above 0
        self._linear: tuple[Any, ...] = None, 0  # the last linear layer's result, its version, and its arguments
        self.penalty: Tensor | None = None  # what the module returned beside its outputs in `read`, if anything

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is _WRAPPED:
            with self:
                return _MULTI_HEAD(*args, **kwargs or {})
        replacements: dict[Any, Any] = {
            functional.dropout: self._dropout,
            functional.scaled_dot_product_attention: self._attention,
            functional.one_hot: _one_hot,
            functional.conv1d: _conv1d,
            functional.linear: self._remembered_linear,
            _picks_fast_path: lambda *_: False,
        }
        with self._keeping_activations():
            return replacements.get(function, function)(*args, **kwargs or {})

    def _keeping_activations(self) -> AbstractContextManager[None]:
        """Disable activation checkpointing for one call, by overriding the checkpoint's saved-tensor hooks.

        A checkpoint would run its block again in the backward pass, when the stacked weights and this mode are gone.
        """
        in_checkpoint = _checkpoint_hooks is None or _checkpoint_hooks(False)
        return saved_tensors_hooks(Tensor.detach, lambda kept: kept) if in_checkpoint else nullcontext()

    def read(self, module: Callable[[Tensor], Any], packed: Tensor, layout: Layout) -> Tensor:
        """Run `module`, and return its outputs at the positions that the task reads.

        If each prompt has its own positions and the module ends in a linear layer, that layer is applied again to only
        those positions. A compiler then removes its first application, to all tokens, as dead code.
        """
        inputs, positions = layout.unpack(packed) if layout.picks else (packed, None)
        outputs, self.penalty = split_penalty(module(inputs))
        if positions is None:
            return outputs[:, layout.read]
        result, version, *args = self._linear
        last = args[0] if result is outputs and version == outputs._version else outputs  # noqa: SLF001
        picked = last.gather(1, positions[..., None].expand(-1, -1, last.shape[2]))
        return picked if last is outputs else functional.linear(picked, *args[1:])

    def mean_penalty(self, like: Tensor) -> Tensor:
        """Return the mean of `penalty`, or else 0 on the device of `like`."""
        return like.new_zeros((), dtype=torch.float32) if self.penalty is None else self.penalty.float().mean()

    def _remembered_linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        result = functional.linear(input, weight, bias)
        self._linear = result, result._version, input, weight, bias  # noqa: SLF001
        return result

    def drop(self, x: Tensor, rate: float, site: int) -> Tensor:
        """Apply this site's dropout mask to x [batch, rows, columns]."""
        if self.seed is None or self.step is None:
            return x
        return philox.dropout_reference(x[None], philox.Dropout(rate, self.seed[None], self.step, site))[0]

    def attend_causally(self, q: Tensor, k: Tensor, v: Tensor, rate: float, site: int) -> Tensor | None:
        """Compute causal attention with a subclass's kernel, or return None to use the general implementation.

        `q`, `k` and `v` are [batch, heads, tokens, size].
        """
        return None

    def on_attention(self, scores: Tensor, weights: Tensor) -> Tensor:
        """Receive the softmax of each attention call that is computed here, and return the weights to use."""
        return weights

    def _next_site(self, rate: float) -> int:
        """Count one more site, and return its number."""
        self.sites, self.drops = self.sites + 1, self.drops or rate > 0
        return self.sites - 1

    def _apply_dropout(self, x: Tensor, rate: float, site: int) -> Tensor:
        """Apply dropout to a tensor of any shape, by reshaping it for `drop`."""
        if rate in (0, 1):
            return x * 0 if rate else x
        axis = int(x.ndim > 2 and x.shape[0] != self.batch == x.shape[1])  # tokens may come before the batch
        moved = x.movedim(axis, 0) if x.ndim > 1 else x.view(1, -1)
        rows = moved.reshape(self.batch if len(moved) % self.batch == 0 else 1, -1, moved.shape[-1])
        return self.drop(rows, rate, site).view(moved.shape).movedim(0, axis).view(x.shape)

    def _dropout(self, x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        rate = p if training else 0
        dropped = self._apply_dropout(x, rate, self._next_site(rate))
        return x.copy_(dropped) if inplace and rate else dropped

    def _attention(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, dropout_p: float = 0.0,
        is_causal: bool = False, scale: float | None = None, enable_gqa: bool = False,
    ) -> Tensor:  # fmt: skip
        site, size = self._next_site(dropout_p), query.shape[-1]
        if enable_gqa:
            key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
        shapes_match = query.shape == key.shape == value.shape and query.ndim > 2 and len(query) % self.batch == 0
        if is_causal and attn_mask is None and shapes_match and dropout_p < 1:
            q = query if scale is None else query * (scale * math.sqrt(size))
            q, k, v = (x.reshape(self.batch, -1, *x.shape[-2:]) for x in (q, key, value))
            if (attended := self.attend_causally(q, k, v, dropout_p, site)) is not None:
                return attended.reshape(query.shape)
        scores = query @ key.mT * (1 / math.sqrt(size) if scale is None else scale)
        if is_causal:
            later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
            scores = scores.masked_fill(later, -math.inf)
        if attn_mask is None:
            weights = scores.softmax(-1)
        else:  # a row that is all masked gives zeros
            scores = scores.masked_fill(~attn_mask, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
            masked = ~attn_mask if attn_mask.dtype == torch.bool else attn_mask == -math.inf
            masked = masked | later if is_causal else masked
            weights = scores.masked_fill(masked.all(-1, keepdim=True), 0).softmax(-1).masked_fill(masked, 0)
        return self._apply_dropout(self.on_attention(scores, weights), dropout_p, site).to(value.dtype) @ value


class OnlyDropout(Intercept):
    """The mode of the plain loop: it supplies the dropout masks, and leaves every other call to PyTorch."""

    def __init__(self, batch: int, seed: Tensor, step: Tensor) -> None:
        super().__init__(batch, seed, step)
        self._trains, self._first_sites = torch.is_grad_enabled(), dict[int, int]()

    def _keeping_activations(self) -> AbstractContextManager[None]:
        return nullcontext()

    def drop(self, x: Tensor, rate: float, site: int) -> Tensor:
        """Apply dropout, with the same mask when an activation checkpoint runs its block again.

        A checkpoint rewinds the global generator first, so a number drawn from that generator identifies the site.
        """
        if self._trains:
            site = self._first_sites.setdefault(int(torch.randint(1 << 62, (), device="cpu")), site)
        return super().drop(x, rate, site)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.autograd.backward:  # a reentrant checkpoint calls it, and may contain another checkpoint
            # Given gradient edges instead of tensors, backward leaves this mode on while a checkpoint recomputes.
            with self:
                return function([get_gradient_edge(tensor) for tensor in args[0]], **kwargs)
        attends = function is functional.scaled_dot_product_attention
        if attends and not kwargs.get("dropout_p", next(iter(args[4:]), 0)):
            self._next_site(0)
        elif attends or function in (functional.dropout, _WRAPPED):
            return super().__torch_function__(function, types, args, kwargs)
        return function(*args, **kwargs)


def _conv1d(input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Cast the input to the weight's dtype, because vmap checks the dtypes before autocast has made them agree."""
    return functional.conv1d(input.to(weight.dtype), weight, *args, **kwargs)


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Compute `one_hot` without PyTorch's range check, which reads the values on the host.

    On a CPU, an embedding look-up checks the range instead.
    """
    classes = torch.arange(num_classes if num_classes > 0 else int(tensor.max()) + 1, device=tensor.device)
    checked = functional.embedding(tensor, classes[:, None]) if tensor.is_cpu else tensor[..., None]
    return (checked == classes).long()
