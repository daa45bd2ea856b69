"""Takes over a module's calls of dropout and attention, so that its code need not know how it is being run."""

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
from fasticl_kernels import philox

# nn.MultiheadAttention's function, but not itself intercepted, so that the calls inside it are.
_WRAPPED = functional.multi_head_attention_forward
_MULTI_HEAD = types.FunctionType(
    _WRAPPED.__code__, _WRAPPED.__globals__ | {"has_torch_function": lambda _: False}, argdefs=_WRAPPED.__defaults__
)


class Intercept(TorchFunctionMode):
    """A dropout mask is counted from the seed, the step and the site. With no seed, nothing is dropped.

    Each call of dropout or attention is a site, whatever its rate, and sites are numbered in the order of the calls.
    """

    def __init__(self, batch: int, seed: Tensor | None = None, step: Tensor | None = None) -> None:
        super().__init__()
        self.batch, self.seed, self.step = batch, seed, step
        self.sites, self.drops = 0, False
        self._linear: tuple[Any, ...] = None, 0  # the last linear layer's result, its version, and its arguments

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        if function is _WRAPPED:
            with self:
                return _MULTI_HEAD(*arguments, **named or {})
        ours: dict[Any, Any] = {
            functional.dropout: self._dropout,
            functional.scaled_dot_product_attention: self._attention,
            functional.one_hot: _one_hot,
            functional.conv1d: _conv1d,
            functional.linear: self._remembered_linear,
            torch._nested_tensor_from_mask_left_aligned: lambda *_: False,  # noqa: SLF001  it only picks a fast path
        }
        with self._keeping_activations():
            return ours.get(function, function)(*arguments, **named or {})

    def _keeping_activations(self) -> AbstractContextManager[None]:
        """A checkpoint would run its block again once the weights and the sites have gone. The innermost hooks win."""
        in_checkpoint = torch._C._autograd._top_saved_tensors_default_hooks(False)  # noqa: SLF001
        return saved_tensors_hooks(Tensor.detach, lambda kept: kept) if in_checkpoint else nullcontext()

    def read(self, module: Callable[[Tensor], Tensor], packed: Tensor, layout: Layout) -> Tensor:
        """A module's outputs at the positions that are read.

        Where it ends in a linear layer, that is done again on those alone, and a compiler drops the first.
        """
        if not layout.picks:
            return module(packed)[:, layout.read]
        inputs, positions = layout.unpack(packed)
        outputs = module(inputs)
        result, version, *arguments = self._linear
        last = arguments[0] if result is outputs and version == outputs._version else outputs  # noqa: SLF001
        picked = last.gather(1, positions[..., None].expand(-1, -1, last.shape[2]))
        return picked if last is outputs else functional.linear(picked, *arguments[1:])

    def _remembered_linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        result = functional.linear(input, weight, bias)
        self._linear = result, result._version, input, weight, bias  # noqa: SLF001
        return result

    def drop(self, x: Tensor, rate: float, site: int) -> Tensor:
        """On x [batch, rows, columns]."""
        if self.seed is None or self.step is None:
            return x
        return philox.dropout_reference(x[None], philox.Dropout(rate, self.seed[None], self.step, site))[0]

    def attend_causally(self, q: Tensor, k: Tensor, v: Tensor, rate: float, site: int) -> Tensor | None:
        """A subclass may do this itself. All three are [batch, heads, tokens, size]."""
        return None

    def saw_attention(self, scores: Tensor, weights: Tensor) -> Tensor:
        """Called with each softmax of attention that is computed here. It returns the weights to use."""
        return weights

    def _site(self, rate: float) -> int:
        self.sites, self.drops = self.sites + 1, self.drops or rate > 0
        return self.sites - 1

    def _dropped(self, x: Tensor, rate: float, site: int) -> Tensor:
        if rate in (0, 1):
            return x * 0 if rate else x
        axis = int(x.ndim > 2 and x.shape[0] != self.batch == x.shape[1])  # tokens may come before the batch
        moved = x.movedim(axis, 0) if x.ndim > 1 else x.view(1, -1)
        rows = moved.reshape(self.batch if len(moved) % self.batch == 0 else 1, -1, moved.shape[-1])
        return self.drop(rows, rate, site).view(moved.shape).movedim(0, axis).view(x.shape)

    def _dropout(self, x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        rate = p if training else 0
        dropped = self._dropped(x, rate, self._site(rate))
        return x.copy_(dropped) if inplace and rate else dropped

    def _attention(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, dropout_p: float = 0.0,
        is_causal: bool = False, scale: float | None = None, enable_gqa: bool = False,
    ) -> Tensor:  # fmt: skip
        site, size = self._site(dropout_p), query.shape[-1]
        if enable_gqa:
            key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
        same = query.shape == key.shape == value.shape and query.ndim > 2 and len(query) % self.batch == 0
        if is_causal and attn_mask is None and same and dropout_p < 1:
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
            censored = ~attn_mask if attn_mask.dtype == torch.bool else attn_mask == -math.inf
            empty = (censored | later if is_causal else censored).all(-1, keepdim=True)
            weights = scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)
        return self._dropped(self.saw_attention(scores, weights), dropout_p, site).to(value.dtype) @ value


class OnlyDropout(Intercept):
    """For a plain loop: every call is PyTorch's own, unless it drops."""

    def __init__(self, batch: int, seed: Tensor, step: Tensor) -> None:
        super().__init__(batch, seed, step)
        self._trains, self._first_sites = torch.is_grad_enabled(), dict[int, int]()

    def _keeping_activations(self) -> AbstractContextManager[None]:
        return nullcontext()

    def drop(self, x: Tensor, rate: float, site: int) -> Tensor:
        """A checkpoint rewinds the global generator to run its block again, so a draw from that identifies the site."""
        if self._trains:
            site = self._first_sites.setdefault(int(torch.randint(1 << 62, (), device="cpu")), site)
        return super().drop(x, rate, site)

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        named = named or {}
        if function is torch.autograd.backward:  # given edges, it leaves this mode on for a checkpoint's second run
            with self:
                return function([get_gradient_edge(tensor) for tensor in arguments[0]], **named)
        attends = function is functional.scaled_dot_product_attention
        if attends and not named.get("dropout_p", next(iter(arguments[4:]), 0)):
            self._site(0)
        elif attends or function in (functional.dropout, _WRAPPED):
            return super().__torch_function__(function, types, arguments, named)
        return function(*arguments, **named)


def _conv1d(input: Tensor, weight: Tensor, *arguments: Any, **named: Any) -> Tensor:
    """vmap checks the types before autocast has made them agree."""
    return functional.conv1d(input.to(weight.dtype), weight, *arguments, **named)


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """PyTorch's own reads the values on the host, to check them. On a CPU, looking them up does that."""
    classes = torch.arange(num_classes if num_classes > 0 else int(tensor.max()) + 1, device=tensor.device)
    checked = functional.embedding(tensor, classes[:, None]) if tensor.is_cpu else tensor[..., None]
    return (checked == classes).long()
