"""Computes fingerprints: a few numbers that summarise what a user-defined task, model or optimiser computes in a cell.

A fingerprint detects a change of behaviour that the source text does not show, such as a changed global variable.
"""

import dataclasses
import io
import math
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import lru_cache
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from fasticl.errors import UserCodeError
from fasticl.grid.cell import Cell, Pairing
from fasticl.grid.components import Component
from fasticl.process import seeded
from fasticl.usercode.gpu_names import NAMES_A_GPU, cpu_for_gpu
from fasticl.usercode.tracebacks import explain_user_errors

if TYPE_CHECKING:
    from torch import nn

    from fasticl.inspection.module_factory import ModuleFactory
    from fasticl.tasks.base import Task
    from fasticl.tasks.prompts import Layout

# One pair for each tensor: its norm, and a weighted sum that depends on the positions of its values.
Fingerprint = list[tuple[float, float]]
# The parts that decide how a cell trains, each with the role of its class, and those that decide only its results.
TRAINING_PARTS = {"task": "task", "data": "task", "loss": "task", "model": "model", "optimiser": "optimiser"}
EVALUATION_PARTS = ("tests", "test data")
_TOLERANCE = 1e-4  # relative to a tensor's norm; it allows for the different rounding of another machine
_VERIFIED: "WeakSet[ModuleFactory]" = WeakSet()  # stored copies that are known to match their classes in memory


def _summarise(*tensors: Any) -> Fingerprint:
    import torch

    flats = [tensor.detach().double().flatten().nan_to_num(0, 0, 0) for tensor in tensors if tensor is not None]
    return [(float(flat.norm()), float(flat @ torch.arange(len(flat)).double().cos())) for flat in flats]


def fingerprints_match(expected: Fingerprint, actual: Fingerprint) -> bool:
    """Returns whether two fingerprints agree within the tolerance, comparing only the entries that both have."""
    return all(math.dist(a, b) <= _TOLERANCE * max(a[0], b[0]) for a, b in zip(expected, actual))


def _if_repeatable(compute: Callable[[], Fingerprint]) -> Fingerprint:
    """Returns the fingerprint if computing it twice gives the same result, and otherwise an empty one.

    Code that draws its own random numbers would seem to change every time, so only its source text is compared.
    """
    first = compute()
    return first if fingerprints_match(first, compute()) else []


def _data_fingerprints(task: "Task") -> dict[str, Fingerprint]:
    """Returns the digests of the training set ('data') and of all the sets that the task's tests use ('test data')."""
    from fasticl.tasks.datasets import TRAIN, datasets_of
    from fasticl.tasks.hooks import has_datasets

    conditions = {name: each for name, each in task.plan_conditions(0).items() if has_datasets(type(each))}
    summaries = [datasets_of(each).summaries[each._dataset_name] for each in conditions.values()]  # noqa: SLF001
    names = 1.0, float(zlib.crc32(ascii([*conditions]).encode()))
    return {
        "data": datasets_of(task).summaries[TRAIN].digest,
        "test data": [names, *(pair for summary in summaries for pair in summary.digest)],
    }


@lru_cache(maxsize=4096)
def _task_fingerprint(
    component: Component, task: "Task", layout: "Layout", steps: int, data_seed: int | None
) -> dict[str, Fingerprint]:
    """Returns the fingerprints of a task's training prompts ('task' or 'data'), its loss and its evaluation ('tests').

    `component` is only part of the cache's key: what a class reads may have changed between two grids.
    """
    import torch

    from fasticl.tasks.evaluation import placeholder_predictor
    from fasticl.tasks.hooks import has_user_loss, task_losses
    from fasticl.tasks.random import Random
    from fasticl_kernels.philox import Stream

    def evaluation() -> Fingerprint:
        tables, scores = task.evaluate(placeholder_predictor(layout, 8), layout)
        columns = [values for name, values in tables["results"].items() if name != "test"]
        return _summarise(*map(torch.tensor, [*columns, list(scores.values())]))

    drawn = [task.draw(Random(0, Stream.TRAIN, range(step, step + 1), 8)) for step in (0, steps - 1, steps // 2)]
    tensors = [tensor for prompts in drawn for tensor in (prompts.packed, prompts.targets, prompts.mask)]
    found = {"task": _summarise(*tensors)} if data_seed is None else _data_fingerprints(task)
    if has_user_loss(type(task)):
        outputs = Random(0, Stream.INIT, range(1), 8).normal(len(layout.reads), layout.outputs)
        found["loss"] = _summarise(*(task_losses(task, prompts, outputs) for prompts in drawn))
    return found | {"tests": _if_repeatable(evaluation)}


def optimiser_fingerprint(cell: Cell) -> Fingerprint:
    """Returns how far a user's optimiser moves the weights in its trial.

    The first number widens the tolerance to 2%, because an optimiser may compute in bf16.
    """
    from fasticl.inspection.optimiser_trial import try_optimiser

    assert cell.user_optimiser is not None
    distance = try_optimiser(cell.user_optimiser, cell.model).distance
    return [(0.02 / _TOLERANCE, math.log(distance) if distance else 0.0)]


def _perturbed(module: "nn.Module") -> "nn.Module":
    """Adds fixed noise to a module's trainable weights, because a zero weight hides the layers that feed it."""
    import torch

    from fasticl.tasks.random import Random
    from fasticl_kernels.philox import Stream

    noise, offset = 0.05 * Random(0, Stream.INIT, range(1), 1).normal(1 << 14)[0], 0
    for values in (parameter.detach() for parameter in module.parameters() if parameter.requires_grad):
        values.add_(noise[torch.arange(offset, offset + values.numel()) % len(noise)].view(values.shape))
        offset += values.numel()
    return module


@lru_cache(maxsize=4096)
def model_fingerprint(factory: "ModuleFactory") -> Fingerprint:
    """Returns the fingerprint of a model's initial output, and of its output in training mode once perturbed."""
    import torch

    from fasticl.interception.calls import split_penalty
    from fasticl.interception.running import at_step

    layout = factory.layout
    inputs = layout._replace(picks=False).random_inputs(2, torch.Generator().manual_seed(0))
    packed = layout.random_inputs(2, torch.Generator().manual_seed(0))

    @torch.no_grad()
    def outputs() -> Fingerprint:
        module = factory.module()
        with seeded(0), cpu_for_gpu(factory.cls in NAMES_A_GPU):
            start, _ = split_penalty(module.eval()(inputs.clone()))
        with at_step(_perturbed(module), True, 2) as calls, calls:
            trained = calls.read(module, packed.clone(), layout)
            return _summarise(start, trained, calls.penalty)

    try:
        return _if_repeatable(outputs)
    except (RuntimeError, IndexError, AssertionError, ValueError):  # the model rejects random inputs
        return []


def fingerprint(cell: Cell) -> dict[str, Fingerprint]:
    """Returns the fingerprints of a cell's user-defined parts, by `TRAINING_PARTS` and `EVALUATION_PARTS`."""
    task, model, optimiser = cell.pairing.task, cell.pairing.model, cell.pairing.optimiser
    found = _task_fingerprint(task, cell.task, cell.layout, cell["steps"], cell.data_seed) if task.code else {}
    found = found | ({"model": model_fingerprint(cell.factory)} if model.code else {})
    return found | ({"optimiser": optimiser_fingerprint(cell)} if optimiser and optimiser.code else {})


def _gradients(factory: "ModuleFactory", task: "Task") -> Fingerprint:
    """Returns the fingerprint of a module's outputs, in both modes, and gradients on a few of the task's prompts."""
    import torch

    from fasticl.interception.calls import split_penalty
    from fasticl.tasks.random import Random
    from fasticl_kernels.philox import Stream

    module, inputs = _perturbed(factory.module()), task.draw(Random(0, Stream.TEST, range(1), 5)).inputs
    with (
        seeded(0),
        torch.enable_grad(),
        warnings.catch_warnings(action="ignore"),
        explain_user_errors(factory.cls, "forward"),
        cpu_for_gpu(factory.cls in NAMES_A_GPU),
    ):
        outputs, penalty = split_penalty(module.train()(inputs.clone()))
        if outputs.requires_grad:
            (outputs.sin().sum() + (0 if penalty is None else penalty.sum())).backward()
        gradients = [parameter.grad for parameter in module.parameters()]
        return _summarise(outputs, *gradients, split_penalty(module.eval()(inputs))[0])


@lru_cache(maxsize=64)
def _as_stored(component: Component) -> Component:
    """Returns the component with its class replaced by the copy that a run folder would store."""
    code = component.code and component.code.stored
    return component if code is component.code else dataclasses.replace(component, code=code)


@lru_cache(maxsize=64)
def _stored_pairing(pairing: Pairing) -> Pairing:
    return Pairing(
        _as_stored(pairing.task), _as_stored(pairing.model), pairing.optimiser and _as_stored(pairing.optimiser)
    )


def _differs(expected: Fingerprint, actual: Fingerprint) -> bool:
    """Returns whether two fingerprints differ. An empty `expected` cannot be compared, and never differs."""
    return bool(expected) and not (len(expected) == len(actual) and fingerprints_match(expected, actual))


@contextmanager
def _comparing(component: Component) -> Iterator[None]:
    """Wraps a run of a class's stored copy, and explains an error as a mismatch with the class in memory.

    Output and warnings are suppressed, because the class in memory has already produced them.
    """
    try:
        with redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            yield
    except UserCodeError as error:
        raise UserCodeError(
            f"{component.name} in memory is not the code that the run folder would keep. The copy: {error}\n"
            "If you have edited a file since importing it, reload it or restart Python. In a notebook, run the cells "
            "that define the class and its bases again. Pass what you change from outside as a setting."
        ) from error


def verified_fingerprint(cell: Cell) -> dict[str, Fingerprint]:
    """Returns a cell's fingerprints, after checking that the stored copy of its code behaves like the original."""
    live, stored = cell.pairing, _stored_pairing(cell.pairing)
    stored_cell, found = dataclasses.replace(cell, pairing=stored), fingerprint(cell)
    if stored.task is not live.task:
        with _comparing(live.task):
            actual = _task_fingerprint(stored.task, stored_cell.task, stored_cell.layout, cell["steps"], cell.data_seed)
            if any(_differs(found[part], actual[part]) for part in actual):
                raise UserCodeError("it gives different prompts or metrics.")
    if stored.model is not live.model and stored_cell.factory not in _VERIFIED:
        expected = _if_repeatable(lambda: _gradients(cell.factory, cell.task))
        with _comparing(live.model):
            if _differs(expected, _gradients(stored_cell.factory, cell.task)):
                raise UserCodeError("it gives different outputs or gradients.")
        _VERIFIED.add(stored_cell.factory)
    if live.optimiser and stored.optimiser is not live.optimiser:
        with _comparing(live.optimiser):
            if _differs(found["optimiser"], optimiser_fingerprint(stored_cell)):
                raise UserCodeError("it takes different steps.")
    return found
