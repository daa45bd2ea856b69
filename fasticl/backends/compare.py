"""Holds a faster path to a plain loop: for a few real steps before training, and for each cell after it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fasticl.backends.plain import PlainStack
from fasticl.backends.stack import Engine, Stack
from fasticl.errors import UserCodeError
from fasticl.grid.cell import Cell
from fasticl.inspection.inspect_module import perturb
from fasticl.inspection.user_model import UserModelSpec
from fasticl.optimisers.base import TrainingState
from fasticl.stacking.attributes import Attributes, as_written
from fasticl.stacking.extra_state import ExtraState
from fasticl.stacking.model_spec import ModelSpec
from fasticl.usercode.tracebacks import method_location

# Of a tensor's norm. Rounding in fp32 is near 1e-6, and a wrong term is seldom under 1e-2.
TOLERANCES = {"fp32": 1e-3, "bf16": 0.1}
STEPS = 3
_ATTEMPTS = 3  # a ReLU that rounds to its other side can spoil one
_MAX_PROMPTS = 64
# AdamW would make a whole step of the rounding in a gradient that should be zero, if epsilon were as small as usual.
_TRIAL = dict(steps=STEPS * _ATTEMPTS, lr=1e-3, warmup=0, schedule="constant", eps=1e-4, clip=1.0, weight_decay=0.1)
_PLAIN = Engine("plain")


class _TrialRun(NamedTuple):
    losses: Tensor
    state: TrainingState
    outputs: Tensor  # in a test


def agree(ours: Tensor, plain: Tensor, tolerance: float, floor: float = 0) -> bool:
    """What is not finite must be so in both, and so must a logit that rules its class out."""
    counts, theirs = (values.abs() < 1e30 for values in (ours, plain))
    ours, plain = ours[counts].double(), plain[counts].double()
    if not torch.equal(counts, theirs):
        return False
    scale = plain.where(plain > -1e4, 0).norm() if (plain > -1e4).any() else plain.norm()
    return bool(((ours - plain).abs() - 1e-6 * plain.abs()).relu().norm() <= tolerance * scale + floor)


def _trial(cell: Cell) -> Cell:
    optimiser = "muon" if cell["optimiser"] == "muon" else "adamw"
    settings = cell.settings | _TRIAL | {"batch": min(cell["batch"], _MAX_PROMPTS), "optimiser": optimiser}
    return Cell(cell.pairing, settings)


def _starts(cell: Cell) -> list[Tensor]:
    """The true starting weights, and shaken ones."""
    start = cell.model.initial(cell["seed"])
    shaken = start.clone()
    perturb(cell.model.views(shaken).values())
    return [start, shaken]


def _go_on(stack: Stack, first: int) -> _TrialRun:
    (cell,), losses = stack.cells, torch.zeros(0)
    while len(losses) < STEPS:
        losses = torch.cat([losses, stack.advance(first + len(losses), first + STEPS)[0]])
    probe = stack.predictor(0, min(cell["test_prompts"], _MAX_PROMPTS))
    outputs = probe.predict(cell.task.draw(probe.random()).packed) if losses.isfinite().all() else torch.zeros(0)
    return _TrialRun(losses, TrainingState(*(buffer.clone() for buffer in stack.state(0))), outputs)


def _outcome(stack: Stack, cell: Cell, start: Tensor, first: int) -> _TrialRun:
    stack.load([cell], [TrainingState.of_weights(start)])
    return _go_on(stack, first)


def _difference(model: ModelSpec, start: Tensor, ours: _TrialRun, plain: _TrialRun) -> str | None:
    tolerance = TOLERANCES["fp32"]
    if not agree(ours.losses, plain.losses, tolerance):
        return "the loss"
    if not plain.losses.isfinite().all():
        return None
    means = [model.views(outcome.state.exp_avg) for outcome in (ours, plain)]
    moves = [model.views(outcome.state.params - start) for outcome in (ours, plain)]
    for name in means[0]:  # a tensor whose true gradient is zero has only rounding
        if not agree(means[0][name], means[1][name], 2 * tolerance, 1e-5 * float(plain.state.exp_avg.norm())):
            return f"the gradient of {name}"
    for name, weights in model.views(start).items():
        floor = 1e-6 * (float(weights.norm()) + math.sqrt(weights.numel()))
        if not agree(moves[0][name], moves[1][name], 10 * tolerance, floor):
            return f"the update of {name}"
    return None if agree(ours.outputs, plain.outputs, tolerance, 1e-5) else "the outputs"


def before_training(cell: Cell, make: Callable[[Cell], Stack]) -> str | None:
    """What the stacks that `make` gives get wrong, if anything. An error in the plain loop is the user's."""
    cell = _trial(cell)
    plain, starts = PlainStack(_PLAIN, cell), _starts(cell)
    expected = _outcome(plain, cell, starts[0], 0)
    try:
        stack = make(cell)
        found = _outcome(stack, cell, starts[0], 0)
    except Exception as error:  # it ran in a plain loop, so whatever this is, the path is the cause
        cause = error.__cause__ or error
        return f"its first step ({str(cause).splitlines()[0].split('. ')[0].rstrip('.')})"
    for start in starts:
        for first in range(0, STEPS * _ATTEMPTS, STEPS):
            if first or start is not starts[0]:
                expected, found = (_outcome(each, cell, start, first) for each in (plain, stack))
            if not (difference := _difference(cell.model, start, found, expected)):
                break
        else:
            return difference
    return None


def after_training(stack: Stack, index: int, rest: ExtraState, inputs: Tensor, outputs: Tensor) -> bool:
    """Whether a cell's stored state, in a fresh module, gives the `outputs` that its results were made from.

    It raises if a plain loop has trained it, since there is nothing to fall back on; and if it sees ahead by now.
    """
    cell, model = stack.cells[index], stack.model
    plain = PlainStack.twin_of(stack, index, rest)
    if isinstance(stack, PlainStack):
        outputs, expected = stack.live_and_stored(inputs)
    else:  # dropout's masks follow a prompt's place in its batch
        outputs, expected = (
            stack.predict(index, inputs) if model.info.drops_in_evaluation else outputs,
            plain.predict(0, inputs),
        )
    if not agree(outputs, expected, TOLERANCES[stack.engine.precision], 1e-5):
        if isinstance(stack, PlainStack):
            raise _cannot_be_repeated(cell)
        return False
    if isinstance(model, UserModelSpec) and not cell.task.may_look_ahead:
        model.refuse_seeing_ahead_in(lambda: plain.stored_module().cpu())
    return True


def check_repeatable(cell: Cell) -> None:
    """Refuses a module whose plain loop, stored and brought back, does not go on as it would have."""
    cell = _trial(cell)
    unbroken, resumed = PlainStack(_PLAIN, cell), PlainStack(_PLAIN, cell)
    start = _outcome(unbroken, cell, cell.model.initial(cell["seed"]), 0).state
    resumed.load([cell], [start], [unbroken.extra_state(0)])
    ours, theirs = _go_on(resumed, STEPS), _go_on(unbroken, STEPS)
    extra_states = [stack.extra_state(0).stored_attributes()[1] for stack in (resumed, unbroken)]
    alike = extra_states[0].keys() == extra_states[1].keys() and all(
        ours.shape == theirs.shape and agree(ours.abs().double(), theirs.abs().double(), TOLERANCES["fp32"], 1e-6)
        for ours, theirs in zip(*(tensors.values() for tensors in extra_states))
    )
    if not alike or _difference(cell.model, start.params, ours, theirs):
        raise _cannot_be_repeated(cell)


def _cannot_be_repeated(cell: Cell) -> UserCodeError:
    model, seed = cell.model, cell["seed"]
    first, second = (model.module(seed) for _ in range(2))
    if paths := list(Attributes.of(first).changed_since(Attributes.of(second))):
        return UserCodeError(
            f"{method_location(model.cls, '__init__')} gives {as_written(paths[0])} another value each time, so a stored cell "
            "could not be brought back. Draw it from PyTorch's or NumPy's global generator, which fasticl seeds."
        )
    return UserCodeError(
        f"{method_location(model.cls, 'forward')} depends on something that is not in its weights or its attributes, such as "
        "the time, a file or an unseeded generator, so its results could not be repeated. Keep all its state on self."
    )
