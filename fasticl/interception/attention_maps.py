"""Collects a module's attention maps as it runs, and ablates heads."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fasticl.errors import UserCodeError
from fasticl.interception.calls import Intercept
from fasticl.tasks.heads import Head

_SOFTMAXES = (functional.softmax, functional.softmin, torch.softmax, torch.special.softmax, Tensor.softmax)
_EXPONENTIALS = (torch.exp, Tensor.exp, Tensor.exp_)
_DIVISIONS = (torch.div, torch.divide, torch.true_divide, Tensor.div, Tensor.div_, functional.normalize)
_NO_FIXED_HEADS = "The number or shapes of the model's softmaxes depend on its inputs, so its heads cannot be numbered."


class Softmax(NamedTuple):
    """One softmax that a module computed. `scores` is its input, and `weights` is its output."""

    scores: Tensor
    weights: Tensor
    axis: int  # counted from the end
    is_attention: bool = False  # a call of PyTorch's attention, whose last two axes are the queries and the keys
    renormalises: bool = False  # whether it normalises the previous softmax's weights again, such as after masking
    line: str = ""  # ", at file:line" in the user's code, if known

    def rows(self, like: Tensor) -> Tensor:
        """Reshape a tensor of this softmax's shape to float32 [rows, columns], with the softmax along each row."""
        return like.detach().float().movedim(self.axis, -1).reshape(-1, like.shape[self.axis])


class Axes(NamedTuple):
    """Describes how the rows of a softmax form an attention map [batch, heads, queries, keys]."""

    rows: Tensor  # [heads, queries]: the index of each row among the rows of one sequence
    batch_stride: int | None  # the stride of the batch axis, in rows; None if all sequences share one map
    queries: slice = slice(None)  # the queries that are the prompt's tokens, and not a prefix or a sink
    keys: slice = slice(None)
    axis: int = -1  # the softmax's key axis

    @classmethod
    def in_order(cls, rows: int, queries: int, batch_stride: int | None) -> "Axes":
        """Return the axes of a softmax in which each sequence has `rows` rows, ordered by head and then by query."""
        return cls(torch.arange(rows).view(-1, queries), batch_stride)

    def row_indices(self, batch: int) -> Tensor:
        """Return [batch, heads, queries]: the index of each row among the rows of the whole batch."""
        if (stride := self.batch_stride) is None:
            return self.rows.expand(batch, -1, -1)
        sequences = torch.arange(batch, device=self.rows.device)[:, None, None]
        return (self.rows // stride * batch + sequences) * stride + self.rows % stride


def _normalised_axes(weights: Tensor, divisor: Any = None) -> list[int]:
    """Return the axes along which `weights` sum to 1, with the closest match last.

    The weights may sum to less than 1 along the axis that `divisor` was summed over, as with an attention sink.
    """
    errors = {}
    for axis in (axis for axis, size in enumerate(weights.shape) if size > 1 and weights.numel()):
        excess = weights.detach().abs().sum(axis, keepdim=True, dtype=torch.float64) - 1
        is_divided = isinstance(divisor, Tensor) and divisor.shape == excess.shape
        errors[axis] = float((excess.nan_to_num(0) if is_divided else excess.abs()).max())
    tolerance = max(1e-4, 4 * torch.finfo(weights.dtype).eps)
    return sorted((axis for axis in errors if errors[axis] < tolerance), key=lambda axis: -errors[axis])


class Softmaxes(Intercept):
    """Calls `on_softmax` for each softmax that a module computes.

    It recognises the softmax functions, PyTorch's attention, and exponentials that are normalised along an axis.
    """

    # The shape of the latest exponentials, and whether they have already been reported as a softmax.
    _latest: tuple[torch.Size | None, bool] = None, False

    def on_softmax(self, softmax: Softmax) -> Tensor:
        """Handle one softmax, and return the weights that the module should use in its place."""
        raise NotImplementedError

    def on_attention(self, scores: Tensor, weights: Tensor) -> Tensor:
        self._latest = None, False
        return self.on_softmax(Softmax(scores, weights, -1, is_attention=True))

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, keywords = super().__torch_function__(function, types, args, kwargs), kwargs or {}
        if function in _EXPONENTIALS + _SOFTMAXES:
            self._latest = result.shape, False
        if function in _SOFTMAXES and result.ndim:
            axis = keywords.get("dim", next(iter(args[1:]), None))
            axes = [int(result.ndim not in (1, 3)) if axis is None else axis]  # PyTorch's default
        elif function in _EXPONENTIALS + _DIVISIONS and result.shape == self._latest[0] and result.is_floating_point():
            axes = _normalised_axes(result, *args[1:2])
        else:
            axes = []
        if not axes:
            return result
        scores, axis = args[0] if args else keywords["input"], axes[-1] % result.ndim - result.ndim
        renormalises, self._latest = self._latest[1], (result.shape, True)
        return self.on_softmax(Softmax(scores, result, axis, renormalises=renormalises))


class Maps(Softmaxes):
    """Collects attention maps in `maps`, as float32 [batch, heads, queries, keys], and zeroes the `ablated` heads.

    `axes` has one entry for each softmax, in the order of the calls. An entry is None if that softmax is not an
    attention map. For a built-in model, `axes` itself is None, and the maps are its calls of PyTorch's attention.
    """

    def __init__(
        self, batch: int, axes: Sequence[Axes | None] | None, ablated: Collection[Head] = (),
        seed: Tensor | None = None, step: Tensor | None = None,
    ) -> None:  # fmt: skip
        super().__init__(batch, seed, step)
        self.maps: list[Tensor] = []
        self._ablated, self._axes, self._count = ablated, axes, 0

    def check_count(self) -> None:
        """After the forward pass, raise if the number of softmaxes differs from the number of entries in `axes`."""
        if self._axes and any(self._axes) and self._count != len(self._axes):
            raise UserCodeError(_NO_FIXED_HEADS)

    def drop(self, x: Tensor, rate: float, site: int) -> Tensor:
        """Apply counter-based dropout if there is a seed, and PyTorch's dropout otherwise."""
        return functional.dropout(x, rate) if self.seed is None else super().drop(x, rate, site)

    def on_softmax(self, softmax: Softmax) -> Tensor:
        self._count += 1
        if self._axes is None:
            rows_per_sequence = softmax.weights.shape[1:3].numel()
            axes = (
                Axes.in_order(rows_per_sequence, softmax.weights.shape[2], rows_per_sequence)
                if softmax.is_attention
                else None
            )
        else:
            axes = self._axes[self._count - 1] if self._count <= len(self._axes) else None
        if axes is None:
            return softmax.weights
        moved = softmax.weights.movedim(axes.axis, -1)
        rows, indices = moved.reshape(-1, moved.shape[-1]), axes.row_indices(self.batch).to(moved.device)
        if len(rows) != indices.max() + 1:
            raise UserCodeError(_NO_FIXED_HEADS)
        if ablated_heads := [head.index for head in self._ablated if head.layer == len(self.maps)]:
            rows = rows.index_fill(0, indices[:, ablated_heads].flatten(), 0)
        self.maps.append(rows[indices][:, :, axes.queries, axes.keys].float())
        return rows.view(moved.shape).movedim(-1, axes.axis).contiguous() if ablated_heads else softmax.weights
