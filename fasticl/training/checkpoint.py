"""A model's state as a cell's file has it, and as a stack takes it."""

import dataclasses

import torch
from torch import Tensor

from fasticl.backends.stack import Stack
from fasticl.grid.cell import Cell
from fasticl.optimisers.base import TrainingState
from fasticl.stacking.extra_state import ExtraState, attributes_from
from fasticl.stacking.model_spec import ModelSpec
from fasticl.store.cellfile import FIXED, Arrays, Record, named_pieces, with_prefix
from fasticl.store.folder import Folder

STATE_ARRAYS = ("params", "mean", "square")  # the names in a cell's file of the fields of a `TrainingState`
_ATTRIBUTE, _MOMENTS = "attribute.", "moments."
_LARGE = 1 << 16  # numbers. Such a tensor that training leaves alone is stored once, not in every cell and snapshot


def _tensors(arrays: Arrays) -> dict[str, Tensor]:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def store_extra_state(folder: Folder, rest: ExtraState, record: Record) -> tuple[Arrays, Arrays]:
    """Enters it in the record. Returns its arrays: those of the module, and those of the optimiser."""
    record.attributes, tensors = rest.stored_attributes()
    record.shared, record.module_seed = rest.shared, rest.seed
    record.changed, record.updates = rest.changed, rest.updates
    arrays = {FIXED + name: values.numpy() for name, values in rest.tensors.items()}
    large = [
        FIXED + name for name, values in rest.tensors.items() if values.numel() > _LARGE and name not in rest.changed
    ]
    record.untouched = folder.store_frozen_tensors({name: arrays.pop(name) for name in large}) if large else ""
    arrays |= {_ATTRIBUTE + name: values.numpy() for name, values in tensors.items()}
    return arrays, {_MOMENTS + name: values.numpy() for name, values in rest.moments.items()}


def read_extra_state(folder: Folder, record: Record, arrays: Arrays) -> ExtraState:
    return ExtraState(
        seed=record.module_seed,
        tensors=_tensors(with_prefix(arrays | folder.read_frozen_tensors(record), FIXED)),
        changed=list(record.changed),
        shared=record.shared,
        attributes=attributes_from(record.attributes, _tensors(with_prefix(arrays, _ATTRIBUTE))),
        moments=_tensors(with_prefix(arrays, _MOMENTS)),
        updates=dict(record.updates) if "mean" in arrays else {},
    )


def read_weights(record: Record, arrays: Arrays) -> dict[str, Tensor]:
    """Those of the flat buffer, by name."""
    return _tensors(named_pieces(record, arrays["params"]))


def read_state(folder: Folder, model: ModelSpec, record: Record, arrays: Arrays) -> tuple[TrainingState, ExtraState]:
    rest, names = read_extra_state(folder, record, arrays), [parameter.name for parameter in model.parameters]
    buffers = [torch.from_numpy(arrays[name]) for name in STATE_ARRAYS if name in arrays]
    if names != [name for name, _ in record.parameters]:
        buffers = _regrouped([_tensors(named_pieces(record, buffer.numpy())) for buffer in buffers], names, rest)
    return TrainingState(*buffers) if len(buffers) > 1 else TrainingState.of_weights(buffers[0]), rest


def _regrouped(stored: list[dict[str, Tensor]], names: list[str], rest: ExtraState) -> list[Tensor]:
    """Flat buffers of these parameters, where others trained before. What leaves them goes to the rest, and back."""
    trained_before, *stored_moments = stored
    rest.changed += [name for name in trained_before if name not in names]
    rest.tensors |= trained_before
    pieces = []
    for name in names:
        weights = rest.tensors.pop(name)
        if name in trained_before or not stored_moments:
            moments = [moment[name] for moment in stored_moments]
        elif name in rest.moments:
            moments = list(rest.moments.pop(name))
        else:
            moments, rest.updates[name] = [torch.zeros_like(weights)] * 2, 0
        pieces.append([weights.flatten(), *(moment.flatten() for moment in moments)])
    return [torch.cat(buffer).float() for buffer in zip(*pieces)]


def load_stored(stack: Stack, cell: Cell, folder: Folder, record: Record, arrays: Arrays) -> None:
    state, rest = read_state(folder, cell.model, record, arrays)
    stack.load([cell], [state], [rest])


def inherited_extra_state(model: ModelSpec, stored: ExtraState) -> ExtraState:
    """For a cell that goes on from another. What training did not change follows the new cell's settings."""
    fresh = model.extra_state(stored.seed)
    changed = {name: values for name, values in stored.tensors.items() if name in stored.changed}
    if not model.why_impure:  # its attributes are tables that it fills for itself
        changed = {name: values for name, values in changed.items() if name not in fresh.changed}
        stored = dataclasses.replace(stored, attributes=fresh.attributes)
    return dataclasses.replace(
        stored, tensors=fresh.tensors | changed, shared=fresh.shared, changed=[*fresh.changed, *changed]
    )
