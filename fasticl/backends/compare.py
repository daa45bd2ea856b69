"""Checks a faster path against the plain loop: on a few real steps before training, and on each cell afterwards."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fasticl.backends.cpu.shared_prefix import first_sharing
from fasticl.backends.memory import is_out_of_memory
from fasticl.backends.plain import PlainStack
from fasticl.backends.stack import Engine, Stack
from fasticl.errors import UserCodeError
from fasticl.grid.cell import Cell
from fasticl.inspection.inspect_module import perturb
from fasticl.inspection.user_model import UserModelSpec
from fasticl.optimisers.base import TrainingState
from fasticl.settings import catalog
from fasticl.stacking.attributes import Attributes, as_written
from fasticl.stacking.extra_state import to_json
from fasticl.stacking.model_spec import ModelSpec
from fasticl.usercode.tracebacks import method_location

# Errors relative to a tensor's norm. Rounding in fp32 is near 1e-6, and a wrong term is seldom under 1e-2.
TOLERANCES = {"fp32": 1e-3, "bf16": 0.1}
STEPS = 3
_ATTEMPTS = 3  # one attempt can fail merely because the input of a ReLU rounds to the other side of zero
_MAX_PROMPTS = 64
_MIN_PREFIXES = 9  # more than half of the widest SIMD vector
# With its usual epsilon, AdamW would turn the rounding error of a zero gradient into a full-size update.
_TRIAL_SETTINGS = dict(
    steps=STEPS * _ATTEMPTS, lr=1e-3, warmup=0, schedule="constant", eps=1e-4, clip=1.0, weight_decay=0.1
)
# A GPU's convolutions round to TF32, and a module may call a 16-bit kernel there.
_BETWEEN_DEVICES = 0.03


class _TrialRun(NamedTuple):
    losses: Tensor
    state: TrainingState
    outputs: Tensor  # in evaluation mode


def agree(ours: Tensor, plain: Tensor, tolerance: float, floor: float = 0) -> bool:
    """Return whether the difference's norm is at most `tolerance` times the norm of `plain`, plus `floor`.

    Values that are not finite, and the huge logits that rule a class out, must be at the same positions in both. Logits
    below -1e4 do not count towards the norm of `plain`.
    """
    in_range, plain_in_range = (values.abs() < 1e30 for values in (ours, plain))
    ours, plain = ours[in_range].double(), plain[in_range].double()
    if not torch.equal(in_range, plain_in_range):
        return False
    scale = plain.where(plain > -1e4, 0).norm() if (plain > -1e4).any() else plain.norm()
    return bool(((ours - plain).abs() - 1e-6 * plain.abs()).relu().norm() <= tolerance * scale + floor)


def _trial_batch(cell: Cell) -> int:
    """Return a small batch size for which `cpu` compiles the same code as for the cell's own.

    That code depends on whether the batch has whole groups of queries, and on whether it fills more than half a vector.
    """
    batch = cell["batch"]
    if batch <= _MAX_PROMPTS or not (sharing := first_sharing(cell)):
        return min(batch, _MAX_PROMPTS)
    if batch % sharing.queries:
        return _MAX_PROMPTS if _MAX_PROMPTS % sharing.queries else _MAX_PROMPTS - 1
    return min(batch, max(_MAX_PROMPTS // sharing.queries, _MIN_PREFIXES) * sharing.queries)


def _trial_cell(cell: Cell) -> Cell:
    """Return the cell with the settings of a short trial.

    The trial checks the model, so it uses Muon or else AdamW, whose `exp_avg` reveals the gradients.
    """
    optimiser = "muon" if cell["optimiser"] == "muon" else "adamw"
    settings = cell.settings | _TRIAL_SETTINGS | {"batch": _trial_batch(cell), "optimiser": optimiser}
    if cell.pairing.optimiser:  # its own values may not suit AdamW
        settings |= {name: catalog.SETTINGS[name].default for name in ("beta1", "beta2")}
    return Cell(cell.pairing.with_optimiser(None), settings)


def _initial_weights(cell: Cell) -> list[Tensor]:
    """Return the cell's real initial weights, and a perturbed copy of them."""
    start = cell.model.initial(cell["seed"])
    perturbed = start.clone()
    perturb(cell.model.views(perturbed).values())
    return [start, perturbed]


def _take_steps(stack: Stack, first: int) -> _TrialRun:
    """Take `STEPS` steps from step `first`, and then evaluate a few prompts."""
    (cell,), losses = stack.cells, torch.zeros(0)
    while len(losses) < STEPS:
        losses = torch.cat([losses, stack.advance(first + len(losses), first + STEPS)[0]])
    predictor = stack.predictor(0, min(cell["test_prompts"], _MAX_PROMPTS))
    outputs = (
        predictor.predict(cell.task.draw(predictor.random()).packed) if losses.isfinite().all() else torch.zeros(0)
    )
    return _TrialRun(losses, TrainingState(*(buffer.clone() for buffer in stack.state(0))), outputs.cpu())


def _run_from(stack: Stack, cell: Cell, start: Tensor, first: int) -> _TrialRun:
    stack.load([cell], [TrainingState.of_weights(start)])
    return _take_steps(stack, first)


def _difference(model: ModelSpec, start: Tensor, ours: _TrialRun, plain: _TrialRun, tolerance: float) -> str | None:
    """Name the first quantity in which two runs differ, such as "the loss", or return None if they agree."""
    if not agree(ours.losses, plain.losses, tolerance):
        return "the loss"
    if not plain.losses.isfinite().all():
        return None
    exp_avgs = [model.views(run.state.exp_avg) for run in (ours, plain)]
    updates = [model.views(run.state.params - start) for run in (ours, plain)]
    floor = tolerance / 100 * float(plain.state.exp_avg.norm())  # a zero gradient holds only rounding error
    for name in exp_avgs[0]:
        if not agree(exp_avgs[0][name], exp_avgs[1][name], 2 * tolerance, floor):
            return f"the gradient of {name}"
    for name, weights in model.views(start).items():
        floor = tolerance / 1000 * (float(weights.norm()) + math.sqrt(weights.numel()))
        if not agree(updates[0][name], updates[1][name], 10 * tolerance, floor):
            return f"the update of {name}"
    return None if agree(ours.outputs, plain.outputs, tolerance, 1e-5) else "the outputs"


def summary(error: Exception) -> str:
    """Return the first sentence of the error's cause."""
    cause = error.__cause__ or error
    return (str(cause).strip() or type(cause).__name__).splitlines()[0].split(". ")[0].rstrip(".")


def before_training(cell: Cell, make: Callable[[Cell], Stack], plain_device: str = "cpu") -> str | None:
    """Train briefly on a stack from `make` and in the plain loop, and name what differs. None means that they agree.

    An error in the plain loop comes from the user's code, and is raised. If the two are on different devices and the
    module draws random numbers, their results cannot agree, so the stack only has to run.
    """
    cell = _trial_cell(cell)
    plain, initial_weights = PlainStack(Engine("plain", plain_device), cell), _initial_weights(cell)
    expected = _run_from(plain, cell, initial_weights[0], 0)
    try:
        stack = make(cell)
        found = _run_from(stack, cell, initial_weights[0], 0)
    except Exception as error:  # the plain loop ran, so any error here is caused by the faster path
        if is_out_of_memory(error):
            raise
        return f"its first step ({summary(error)})"
    tolerance = TOLERANCES[stack.engine.precision]
    if stack.engine.device != plain_device:
        if cell.model.info.draws_random:
            return None
        tolerance = _BETWEEN_DEVICES
    for start in initial_weights:
        for first in range(0, STEPS * _ATTEMPTS, STEPS):
            if first or start is not initial_weights[0]:
                expected, found = (_run_from(each, cell, start, first) for each in (plain, stack))
            if not (difference := _difference(cell.model, start, found, expected, tolerance)):
                break
        else:
            return difference
    return None


def after_training(stack: Stack, index: int, inputs: Tensor, outputs: Tensor) -> bool:
    """Return whether a cell's stored state, in a fresh module, gives the `outputs` that its results came from.

    If the plain loop trained the cell, a mismatch raises `UserCodeError`, because no other backend is left to try. The
    same error is raised if the trained model's outputs depend on later tokens and its task does not allow that.
    """
    cell, model = stack.cells[index], stack.model
    plain = PlainStack.from_stack(stack, index)
    if isinstance(stack, PlainStack):
        outputs, expected = stack.live_and_stored(inputs)
    else:  # dropout's masks depend on a prompt's position in its batch, so such a model is run again
        outputs, expected = (
            stack.predict(index, inputs) if model.info.drops_in_evaluation else outputs,
            plain.predict(0, inputs),
        )
    if not agree(outputs, expected, TOLERANCES[stack.engine.precision], 1e-5):
        if isinstance(stack, PlainStack):
            raise _not_repeatable_error(cell)
        return False
    if isinstance(model, UserModelSpec) and not cell.task.may_look_ahead:
        model.refuse_seeing_ahead_in(PlainStack.from_stack(stack, index, "cpu").stored_module)
    return True


def check_repeatable(cell: Cell, device: str = "cpu") -> None:
    """Raise `UserCodeError` unless the plain loop trains in the same way after its state is stored and restored."""
    cell = _trial_cell(cell)
    uninterrupted, resumed = (PlainStack(Engine("plain", device), cell) for _ in range(2))
    start = _run_from(uninterrupted, cell, cell.model.initial(cell["seed"]), 0).state
    resumed.load([cell], [start], [uninterrupted.extra_state(0)])
    ours, theirs = _take_steps(resumed, STEPS), _take_steps(uninterrupted, STEPS)
    extra_states = [to_json(stack.extra_state(0).attributes)[1] for stack in (resumed, uninterrupted)]
    alike = extra_states[0].keys() == extra_states[1].keys() and all(
        ours.shape == theirs.shape and agree(ours.abs().double(), theirs.abs().double(), TOLERANCES["fp32"], 1e-6)
        for ours, theirs in zip(*(tensors.values() for tensors in extra_states))
    )
    if not alike or _difference(cell.model, start.params, ours, theirs, TOLERANCES["fp32"]):
        raise _not_repeatable_error(cell)


def why_not_on(device: str, cell: Cell) -> str | None:
    """Return why the plain loop cannot train the cell's module on `device` as it does on the CPU, or None if it can."""
    if reason := cell.model.info.why_immovable:
        return reason
    if differs := before_training(cell, partial(PlainStack, Engine("plain", device))):
        return f"on the GPU, it differs from the CPU in {differs}"
    try:
        check_repeatable(cell, device)
    except Exception as error:  # if the fault is the module's, the same check on the CPU raises it
        if is_out_of_memory(error):
            raise
        return f"on the GPU, it cannot be restored from a checkpoint ({summary(error)})"
    return None


def _not_repeatable_error(cell: Cell) -> UserCodeError:
    model, seed = cell.model, cell["seed"]
    first, second = (model.module(seed) for _ in range(2))
    if paths := list(Attributes.of(first).changed_since(Attributes.of(second))):
        return UserCodeError(
            f"{method_location(model.cls, '__init__')} gives {as_written(paths[0])} another value each time, "
            "so a stored cell could not be restored. "
            "Draw it from PyTorch's or NumPy's global generator, which fasticl seeds."
        )
    return UserCodeError(
        f"{method_location(model.cls, 'forward')} depends on something that is not in its weights or its attributes, "
        "such as the time, a file or an unseeded generator, so its results could not be repeated. "
        "Keep all its state on self."
    )
