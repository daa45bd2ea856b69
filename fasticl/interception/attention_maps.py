"""Collects a module's maps of attention as it runs, and switches heads off."""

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
_NO_FIXED_HEADS = "The model's softmaxes change with the values of its inputs, so its heads cannot be numbered."


class Softmax(NamedTuple):
    scores: Tensor
    weights: Tensor
    axis: int  # counted from the end
    is_attention: bool = False  # a call of PyTorch's attention, whose last two axes are the queries and the keys
    renormalises: bool = False  # the softmax before it
    line: str = ""  # of the user's code

    def rows(self, like: Tensor) -> Tensor:
        """A tensor of its shape, as [rows, columns]. The softmax is along each row."""
        return like.detach().float().movedim(self.axis, -1).reshape(-1, like.shape[self.axis])


class Axes(NamedTuple):
    """How the rows of a softmax make up a map of attention."""

    rows: Tensor  # [heads, queries]: each one's place among the rows of one sequence
    batch_stride: int | None  # among all the rows; None if every sequence shares the map
    queries: slice = slice(None)  # those that are the prompt's tokens, and not a prefix or a sink
    keys: slice = slice(None)
    axis: int = -1  # of the keys

    @classmethod
    def in_order(cls, rows: int, queries: int, batch_stride: int | None) -> "Axes":
        return cls(torch.arange(rows).view(-1, queries), batch_stride)

    def places(self, batch: int) -> Tensor:
        """[batch, heads, queries]: each one's place among all the rows."""
        if (stride := self.batch_stride) is None:
            return self.rows.expand(batch, -1, -1)
        sequences = torch.arange(batch, device=self.rows.device)[:, None, None]
        return (self.rows // stride * batch + sequences) * stride + self.rows % stride


def _normalised_axes(weights: Tensor, divisor: Any = None) -> list[int]:
    """Those along which they sum to 1, the nearest last. Along the axis of a division, they may sum to less."""
    errors = {}
    for axis in (axis for axis, size in enumerate(weights.shape) if size > 1 and weights.numel()):
        excess = weights.detach().abs().sum(axis, keepdim=True, dtype=torch.float64) - 1
        is_divided = isinstance(divisor, Tensor) and divisor.shape == excess.shape
        errors[axis] = float((excess.nan_to_num(0) if is_divided else excess.abs()).max())
    tolerance = max(1e-4, 4 * torch.finfo(weights.dtype).eps)
    return sorted((axis for axis in errors if errors[axis] < tolerance), key=lambda axis: -errors[axis])


class Softmaxes(Intercept):
    """Sees each softmax: a call of one, PyTorch's attention, or exponentials that come to sum to 1 along an axis."""

    _latest: tuple[torch.Size | None, bool] = None, False  # the latest exponentials' shape, and if they were seen

    def saw(self, softmax: Softmax) -> Tensor:
        """Returns the weights to use."""
        raise NotImplementedError

    def saw_attention(self, scores: Tensor, weights: Tensor) -> Tensor:
        self._latest = None, False
        return self.saw(Softmax(scores, weights, -1, is_attention=True))

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        result, given = super().__torch_function__(function, types, arguments, named), named or {}
        if function in _EXPONENTIALS + _SOFTMAXES:
            self._latest = result.shape, False
        if function in _SOFTMAXES and result.ndim:
            axis = given.get("dim", next(iter(arguments[1:]), None))
            axes = [int(result.ndim not in (1, 3)) if axis is None else axis]  # PyTorch's default
        elif function in _EXPONENTIALS + _DIVISIONS and result.shape == self._latest[0] and result.is_floating_point():
            axes = _normalised_axes(result, *arguments[1:2])
        else:
            axes = []
        if not axes:
            return result
        scores, axis = arguments[0] if arguments else given["input"], axes[-1] % result.ndim - result.ndim
        renormalises, self._latest = self._latest[1], (result.shape, True)
        return self.saw(Softmax(scores, result, axis, renormalises=renormalises))


class Maps(Softmaxes):
    """`maps` are float32 [batch, heads, queries, keys], in which the `ablated` heads have zeros.

    `axes` has an entry for each softmax in turn, which is None if that is no map. A built-in model has no `axes`,
    since its maps are its calls of PyTorch's attention, as they are.
    """

    def __init__(
        self, batch: int, axes: Sequence[Axes | None] | None, ablated: Collection[Head] = (),
        seed: Tensor | None = None, step: Tensor | None = None,
    ) -> None:  # fmt: skip
        super().__init__(batch, seed, step)
        self.maps: list[Tensor] = []
        self._ablated, self._axes, self._count = ablated, axes, 0

    def check_count(self) -> None:
        """After the forward pass."""
        if self._axes and any(self._axes) and self._count != len(self._axes):
            raise UserCodeError(_NO_FIXED_HEADS)

    def drop(self, x: Tensor, rate: float, site: int) -> Tensor:
        """With no seed, dropout is PyTorch's."""
        return functional.dropout(x, rate) if self.seed is None else super().drop(x, rate, site)

    def saw(self, softmax: Softmax) -> Tensor:
        self._count += 1
        if self._axes is None:
            each = softmax.weights.shape[1:3].numel()
            axes = Axes.in_order(each, softmax.weights.shape[2], each) if softmax.is_attention else None
        else:
            axes = self._axes[self._count - 1] if self._count <= len(self._axes) else None
        if axes is None:
            return softmax.weights
        moved = softmax.weights.movedim(axes.axis, -1)
        rows, places = moved.reshape(-1, moved.shape[-1]), axes.places(self.batch).to(moved.device)
        if len(rows) != places.max() + 1:
            raise UserCodeError(_NO_FIXED_HEADS)
        if off := [head.index for head in self._ablated if head.layer == len(self.maps)]:
            rows = rows.index_fill(0, places[:, off].flatten(), 0)
        self.maps.append(rows[places][:, :, axes.queries, axes.keys].float())
        return rows.view(moved.shape).movedim(-1, axes.axis).contiguous() if off else softmax.weights
