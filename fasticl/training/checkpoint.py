"""Converts between the arrays of a cell's file and the state that a stack loads."""

import dataclasses

import torch
from torch import Tensor

from fasticl.backends.stack import Stack
from fasticl.grid.cell import Cell
from fasticl.optimisers.base import TrainingState
from fasticl.stacking.extra_state import ExtraState, from_json, to_json
from fasticl.stacking.model_spec import ModelSpec
from fasticl.store.cellfile import FIXED, Arrays, Record, named_pieces, with_prefix
from fasticl.store.folder import Folder

STATE_ARRAYS = ("params", "mean", "square")  # the names in a cell's file of the fields of a `TrainingState`
_ATTRIBUTE, _MOMENTS, _OPTIMISER = "attribute.", "moments.", "optimiser."
# A frozen tensor with more elements than this is stored once for the folder, instead of in every cell and snapshot.
_MAX_INLINE_ELEMENTS = 1 << 16


def _tensors(arrays: Arrays) -> dict[str, Tensor]:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def store_extra_state(folder: Folder, extra_state: ExtraState, record: Record) -> tuple[Arrays, Arrays]:
    """Prepares a model's extra state for its cell's file, and returns the module's arrays and the optimiser's.

    It also fills in the extra state's fields of `record`, and writes the large frozen tensors to the folder.
    """
    record.attributes, tensors = to_json(extra_state.attributes)
    record.optimiser, optimiser_tensors = to_json(extra_state.optimiser)
    record.shared, record.module_seed = extra_state.shared, extra_state.seed
    record.changed, record.updates = extra_state.changed, extra_state.updates
    arrays = {FIXED + name: values.numpy() for name, values in extra_state.tensors.items()}
    large = [
        FIXED + name
        for name, values in extra_state.tensors.items()
        if values.numel() > _MAX_INLINE_ELEMENTS and name not in extra_state.changed
    ]
    record.untouched = folder.store_frozen_tensors({name: arrays.pop(name) for name in large}) if large else ""
    arrays |= {_ATTRIBUTE + name: values.numpy() for name, values in tensors.items()}
    moments = {_MOMENTS + name: values.numpy() for name, values in extra_state.moments.items()}
    return arrays, moments | {_OPTIMISER + name: values.numpy() for name, values in optimiser_tensors.items()}


def read_extra_state(folder: Folder, record: Record, arrays: Arrays) -> ExtraState:
    return ExtraState(
        seed=record.module_seed,
        tensors=_tensors(with_prefix(arrays | folder.read_frozen_tensors(record), FIXED)),
        changed=list(record.changed),
        shared=record.shared,
        attributes=from_json(record.attributes, _tensors(with_prefix(arrays, _ATTRIBUTE))),
        moments=_tensors(with_prefix(arrays, _MOMENTS)),
        updates=dict(record.updates) if "mean" in arrays else {},
        optimiser=from_json(record.optimiser, _tensors(with_prefix(arrays, _OPTIMISER))),
    )


def read_weights(record: Record, arrays: Arrays) -> dict[str, Tensor]:
    """Returns the parameters of the flat buffer, by name."""
    return _tensors(named_pieces(record, arrays["params"]))


def read_state(folder: Folder, model: ModelSpec, record: Record, arrays: Arrays) -> tuple[TrainingState, ExtraState]:
    """Converts the contents of a cell's file to a state for `model`.

    The optimiser's state is fresh if none is stored.
    """
    extra_state, names = read_extra_state(folder, record, arrays), [parameter.name for parameter in model.parameters]
    buffers = [torch.from_numpy(arrays[name]) for name in STATE_ARRAYS if name in arrays]
    if names != [name for name, _ in record.parameters]:
        buffers = _regrouped([_tensors(named_pieces(record, buffer.numpy())) for buffer in buffers], names, extra_state)
    return TrainingState(*buffers) if len(buffers) > 1 else TrainingState.of_weights(buffers[0]), extra_state


def _regrouped(stored: list[dict[str, Tensor]], names: list[str], extra_state: ExtraState) -> list[Tensor]:
    """Rebuilds the flat buffers for a model that trains other parameters than the stored one did.

    `stored` has the stored weights by name, followed by the optimiser's moments, if any. `names` are the parameters
    that the new model trains. Parameters that leave the buffer move to `extra_state`, and those that join it are taken
    from there.
    """
    trained_before, *stored_moments = stored
    extra_state.changed += [name for name in trained_before if name not in names]
    extra_state.tensors |= trained_before
    pieces = []
    for name in names:
        weights = extra_state.tensors.pop(name)
        if name in trained_before or not stored_moments:
            moments = [moment[name] for moment in stored_moments]
        elif name in extra_state.moments:
            moments = list(extra_state.moments.pop(name))
        else:
            moments, extra_state.updates[name] = [torch.zeros_like(weights)] * 2, 0
        pieces.append([weights.flatten(), *(moment.flatten() for moment in moments)])
    return [torch.cat(buffer).float() for buffer in zip(*pieces)]


def load_stored(stack: Stack, cell: Cell, folder: Folder, record: Record, arrays: Arrays) -> None:
    """Loads one stored cell into the stack."""
    state, extra_state = read_state(folder, cell.model, record, arrays)
    stack.load([cell], [state], [extra_state])


def inherited_extra_state(model: ModelSpec, stored: ExtraState) -> ExtraState:
    """Returns the extra state with which a cell warm-starts from another, whose extra state is `stored`.

    Whatever the earlier training did not change comes from the new cell's constructor, so it follows the new settings.
    """
    fresh = model.extra_state(stored.seed)
    changed = {name: values for name, values in stored.tensors.items() if name in stored.changed}
    if not model.why_impure:  # a pure model's attributes are only caches, which it fills again itself
        changed = {name: values for name, values in changed.items() if name not in fresh.changed}
        stored = dataclasses.replace(stored, attributes=fresh.attributes)
    return dataclasses.replace(
        stored, tensors=fresh.tensors | changed, shared=fresh.shared, changed=[*fresh.changed, *changed]
    )
