"""Converts one of the sets that `Task.datasets` returns into a batch of prompts, by padding its samples."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import IterableDataset, TensorDataset

from fasticl.tasks.prompts import Prompts

MAX_NUMBERS = 1 << 28  # in one set, after padding
IGNORED = -100  # as in PyTorch's cross-entropy, an integer target with this value is not in the loss
_FIELDS = ("inputs", "targets", "mask")
_FORMS = "(inputs, targets), (inputs, targets, mask), or a dict with the keys 'inputs' and 'targets'"

Array = NDArray[Any]


class SetError(Exception):
    """A set cannot be used. The message continues a sentence whose subject is the set."""


class Padded(NamedTuple):
    """A set as prompts that are read at every token, with a weight of 0 wherever there is no target."""

    prompts: Prompts
    is_ragged: bool  # whether some samples were padded


def _array(values: Any, what: str) -> Array:
    try:
        if isinstance(values, Tensor):
            values = (values.float() if values.is_floating_point() else values).numpy(force=True)
        array = np.asarray(values)
    except ValueError:
        raise SetError(f"has {what} whose rows have different lengths") from None
    if array.dtype.kind not in "biuf":
        raise SetError(f"has {what} of type {array.dtype}, not numbers. Convert text to integer tokens first")
    return array


def _named(parts: Any, what: str) -> Mapping[str, Any]:
    """Returns the fields of a sample, or the columns of a set, by name."""
    if isinstance(parts, Mapping) and {"inputs", "targets"} <= parts.keys():
        return parts
    if isinstance(parts, tuple | list) and len(parts) in (2, 3):
        return dict(zip(_FIELDS, parts))
    found = f"the keys {', '.join(map(repr, parts))}" if isinstance(parts, Mapping) else f"type {type(parts).__name__}"
    raise SetError(f"has {what} with {found}. It must be {_FORMS}")


def _length(values: Any) -> int:
    if isinstance(values, IterableDataset | str | bytes) or not hasattr(values, "__getitem__"):
        raise SetError(
            f"is of type {type(values).__name__}, which is not a sequence of samples. Give a list, a map-style Dataset "
            "or a tuple of arrays. Turn a generator into a list with list(itertools.islice(generator, count))"
        )
    if not hasattr(values, "__len__") or getattr(values, "ndim", 1) == 0:
        raise SetError(f"is of type {type(values).__name__}, which has no length. A Dataset needs __len__")
    if not len(values):
        raise SetError("is empty")
    return len(values)


def _check_size(count: int, numbers: int) -> None:
    if count * numbers > MAX_NUMBERS:
        raise SetError(
            f"has {count:,} samples of {numbers:,} numbers each after padding, but a set may hold {MAX_NUMBERS:,} "
            "numbers. Use fewer or shorter samples, or draw them as training goes, with `sample`"
        )


def _without_labels(data: Any, from_frame: Callable[[Any], Any]) -> Any:
    """Converts a pandas object, whose index and iteration follow its labels and not its rows."""
    if (pandas := sys.modules.get("pandas")) is None:
        return data
    if isinstance(data, pandas.DataFrame):
        return from_frame(data)
    return data.to_numpy() if isinstance(data, pandas.Series) else data


def _columns(data: Any) -> Mapping[str, Any]:
    """Returns each field's values for all the samples, as an array or as a list of arrays."""
    data = data.tensors if type(data) is TensorDataset else _without_labels(data, dict)
    if isinstance(data, tuple | Mapping):
        columns = {name: _without_labels(column, np.asarray) for name, column in _named(data, "columns").items()}
        if len(lengths := {name: _length(column) for name, column in columns.items()}) and len({*lengths.values()}) > 1:
            raise SetError(f"has columns of different lengths: {', '.join(f'{n} {k:,}' for n, k in lengths.items())}")
        is_array = {name: getattr(column, "dtype", object) != object for name, column in columns.items()}  # noqa: E721
        return {
            name: _array(column, name) if is_array[name] else [_array(row, name) for row in column]
            for name, column in columns.items()
        }
    count, columns, largest = _length(data), dict[str, Any](), 0
    for index in range(count):
        sample = _named(data[index], f"a sample (number {index})")
        if columns and sample.keys() != columns.keys():
            raise SetError(f"has {', '.join(sample)} in sample {index}, but {', '.join(columns)} in sample 0")
        for name, values in sample.items():
            columns.setdefault(name, []).append(_array(values, f"{name} (in sample {index})"))
        if (numbers := sum(column[-1].size for column in columns.values())) > largest:
            _check_size(count, largest := numbers)
    return columns


def _joined(name: str, column: Array | Sequence[Array]) -> tuple[Tensor, Tensor]:
    """Concatenates the samples along their first axis, and returns them with their lengths. A number has length 1."""
    if isinstance(column, np.ndarray):
        column = column[:, None] if column.ndim == 1 else column
        lengths = np.full(len(column), column.shape[1])
        values = column.reshape(len(column) * column.shape[1], *column.shape[2:])
    else:
        rows = [row if row.ndim else row[None] for row in column]
        if (odd := next((i for i, row in enumerate(rows) if not row.size), None)) is not None:
            raise SetError(f"has empty {name} in sample {odd}")
        if (odd := next((i for i, row in enumerate(rows) if row.shape[1:] != rows[0].shape[1:]), None)) is not None:
            raise SetError(
                f"has {name} of shape {list(rows[odd].shape)} in sample {odd}, but {list(rows[0].shape)} in sample 0. "
                "Only the number of tokens may differ"
            )
        lengths, values = np.array([len(row) for row in rows]), np.concatenate(rows)
    if not values.size:
        raise SetError(f"has empty {name}")
    _check_size(len(lengths), int(lengths.max()) * values[0].size)
    with np.errstate(over="ignore"):  # a number that is too large for fp32 is refused as infinite
        return torch.from_numpy(values.astype("f4" if values.dtype.kind == "f" else "i8")), torch.from_numpy(lengths)


def _spread(name: str, column: Any, tokens: Tensor, last: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a column as [count, tokens, ...], and where it has values. A single value goes to the position `last`."""
    values, lengths = _joined(name, column)
    if (odd := ((lengths != tokens) & (lengths != 1)).nonzero()).numel():
        index = int(odd[0])
        raise SetError(
            f"has {int(tokens[index])} tokens in sample {index}, but {name} of length {int(lengths[index])}. Give one "
            f"for each token, or a single one for the last token. The integer target {IGNORED} is left out of the loss"
        )
    _check_size(len(tokens), int(tokens.max()) * values[0].numel())
    positions = torch.arange(int(tokens.max()))
    is_given = torch.where((lengths == tokens)[:, None], positions < tokens[:, None], positions == last[:, None])
    spread = values.new_zeros(*is_given.shape, *values.shape[1:])
    spread[is_given] = values
    return spread, is_given


def _weights(columns: Mapping[str, Any], tokens: Tensor) -> Tensor:
    """Returns each token's weight according to the set's mask, if it has one. The padding has weight 0."""
    if "mask" not in columns:
        return (torch.arange(int(tokens.max())) < tokens[:, None]).float()
    weights = _spread("mask", columns["mask"], tokens, tokens - 1)[0].float()
    if weights.ndim > 2:
        raise SetError("has a mask with more than one weight for a token")
    _refuse(~weights.isfinite() | (weights < 0), "a mask with a negative or non-finite weight")
    return weights


def _extra(name: str, column: Array | Sequence[Array]) -> Tensor:
    if not isinstance(column, np.ndarray) and len({row.shape for row in column}) > 1:
        raise SetError(f"has different shapes of the extra '{name}'. Give every sample the same shape")
    return torch.from_numpy(np.array(column))


def _refuse(is_wrong: Tensor, what: str, fix: str = "") -> None:
    """Raises SetError if `is_wrong` [count, ...] is true anywhere, and names the first such sample."""
    if is_wrong.any():
        raise SetError(f"has {what} in sample {int(is_wrong.reshape(len(is_wrong), -1).any(1).nonzero()[0])}{fix}")


def pad(data: Any) -> Padded:
    """Reads a set, checks its values, and pads its samples on the right. It raises `SetError`."""
    columns = _columns(data)
    tokens = _joined("inputs", columns["inputs"])[1]
    inputs, _ = _spread("inputs", columns["inputs"], tokens, tokens - 1)
    inputs = inputs[..., None] if inputs.is_floating_point() and inputs.ndim == 2 else inputs
    weights = _weights(columns, tokens)
    targets, has_target = _spread("targets", columns["targets"], tokens, (weights > 0).cumsum(1).argmax(1))
    if inputs.ndim != 2 + inputs.is_floating_point() or targets.ndim > 2 + targets.is_floating_point():
        raise SetError(
            f"has samples with inputs of shape {['tokens', *inputs.shape[2:]]} and targets of shape "
            f"{['tokens', *targets.shape[2:]]}. Each must be integers [tokens], or floats [tokens] or [tokens, size]"
        )
    mask = weights * has_target
    if targets.is_floating_point():
        counts = (mask > 0).view(*mask.shape, *[1] * (targets.ndim - 2))
        _refuse(
            counts & ~targets.isfinite(), "a target that is NaN or infinite", ". A weight of 0 in a mask ignores it"
        )
    else:
        counts = (mask := mask * (targets != IGNORED)) > 0
        _refuse(counts & (targets < 0), "a negative class", f". Count from 0, or use {IGNORED} to ignore a target")
    if inputs.is_floating_point():
        _refuse(~inputs.isfinite(), "inputs that are NaN or infinite")
    else:
        _refuse(inputs < 0, "a negative token", ". Count tokens from 0, or give floats for real values")
    if not counts.any():
        raise SetError("has no target with a weight above 0")
    extras = {str(name): _extra(name, column) for name, column in columns.items() if name not in _FIELDS}
    _check_size(len(inputs), sum(math.prod(part.shape[1:]) for part in (inputs, targets, mask, *extras.values())))
    # A loss may be infinite at a target of 0, and a weight of 0 would then make its gradient NaN.
    filler = targets.flatten(0, 1)[(mask > 0).flatten().byte().argmax()] if targets.is_floating_point() else 0
    prompts = Prompts(inputs, targets.where(counts, filler), mask=mask, extras=extras)
    return Padded(prompts, is_ragged=bool((tokens != tokens[0]).any()))
