"""A few numbers that follow from what a user's code does in a cell. They catch a change that its text does not show."""

import dataclasses
import io
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import lru_cache
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from fasticl.errors import UserCodeError
from fasticl.grid.cell import Cell, Pairing
from fasticl.grid.components import Component
from fasticl.process import seeded
from fasticl.usercode.tracebacks import explain_user_errors

if TYPE_CHECKING:
    from torch import nn

    from fasticl.inspection.module_factory import ModuleFactory
    from fasticl.tasks.base import Task
    from fasticl.tasks.prompts import Layout

Fingerprint = list[
    tuple[float, float]
]  # of each of some tensors: its norm, and a sum that depends on where its values are
_TOLERANCE = 1e-4  # of a tensor's size: another machine rounds otherwise
_COMPARED: "WeakSet[ModuleFactory]" = WeakSet()  # the stored copies that are known to do what their live classes do


def _sketch(*tensors: Any) -> Fingerprint:
    import torch

    flats = [tensor.detach().double().flatten().nan_to_num(0, 0, 0) for tensor in tensors if tensor is not None]
    return [(float(flat.norm()), float(flat @ torch.arange(len(flat)).double().cos())) for flat in flats]


def fingerprints_match(ours: Fingerprint, theirs: Fingerprint) -> bool:
    """As far as both go."""
    return all(math.dist(a, b) <= _TOLERANCE * max(a[0], b[0]) for a, b in zip(ours, theirs))


def _if_repeatable(sketch: Callable[[], Fingerprint]) -> Fingerprint:
    """Code that draws its own random numbers would seem to change every time, so only its text is compared."""
    first = sketch()
    return first if fingerprints_match(first, sketch()) else []


@lru_cache(maxsize=4096)
def _task_fingerprint(component: Component, task: "Task", layout: "Layout", steps: int) -> dict[str, Fingerprint]:
    """`component` is part of the cache's key, since what a class reads may have changed between two grids."""
    import torch

    from fasticl.tasks.evaluation import placeholder_predictor
    from fasticl.tasks.random import Random
    from fasticl_kernels.philox import Stream

    def tests() -> Fingerprint:
        tables, scores = task.evaluate(placeholder_predictor(layout, 8), layout)
        columns = [values for name, values in tables["results"].items() if name != "test"]
        return _sketch(*map(torch.tensor, [*columns, list(scores.values())]))

    drawn = [task.draw(Random(0, Stream.TRAIN, range(step, step + 1), 8)) for step in (0, steps - 1, steps // 2)]
    tensors = [tensor for prompts in drawn for tensor in (prompts.packed, prompts.targets, prompts.mask)]
    return {"task": _sketch(*tensors), "tests": _if_repeatable(tests)}


def _perturbed(module: "nn.Module") -> "nn.Module":
    """With other weights, since zeros hide what lies behind them."""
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
    """Its output as it starts, and in training mode with perturbed weights."""
    import torch

    from fasticl.interception.running import at_step

    layout = factory.layout
    inputs = layout._replace(picks=False).random_inputs(2, torch.Generator().manual_seed(0))
    packed = layout.random_inputs(2, torch.Generator().manual_seed(0))

    @torch.no_grad()
    def outputs() -> Fingerprint:
        module = factory.module()
        with seeded(0):
            start = module.eval()(inputs.clone())
        with at_step(_perturbed(module), True, 2) as calls, calls:
            return _sketch(start, calls.read(module, packed.clone(), layout))

    try:
        return _if_repeatable(outputs)
    except (RuntimeError, IndexError, AssertionError, ValueError):  # it takes only inputs like its task's
        return []


def fingerprint(cell: Cell) -> dict[str, Fingerprint]:
    """Of its 'task' in training, its 'tests' and its 'model', where these are a user's."""
    task, model = cell.pairing.task, cell.pairing.model
    of_task = _task_fingerprint(task, cell.task, cell.layout, cell["steps"]) if task.code else {}
    return of_task | ({"model": model_fingerprint(cell.factory)} if model.code else {})


def _gradients(factory: "ModuleFactory", task: "Task") -> Fingerprint:
    """A module's output and each parameter's gradient on the task's prompts, and its output in eval mode."""
    import torch

    from fasticl.tasks.random import Random
    from fasticl_kernels.philox import Stream

    module, inputs = _perturbed(factory.module()), task.draw(Random(0, Stream.TEST, range(1), 5)).inputs
    with (
        seeded(0),
        torch.enable_grad(),
        warnings.catch_warnings(action="ignore"),
        explain_user_errors(factory.cls, "forward"),
    ):
        outputs = module.train()(inputs.clone())
        if outputs.requires_grad:
            outputs.sin().sum().backward()
        return _sketch(outputs, *(parameter.grad for parameter in module.parameters()), module.eval()(inputs))


def _as_stored(component: Component) -> Component:
    code = component.code and component.code.stored
    return component if code is component.code else dataclasses.replace(component, code=code)


@lru_cache(maxsize=64)
def _stored_pairing(pairing: Pairing) -> Pairing:
    return Pairing(_as_stored(pairing.task), _as_stored(pairing.model))


def _differs(ours: Fingerprint, theirs: Fingerprint) -> bool:
    return bool(ours) and not (len(ours) == len(theirs) and fingerprints_match(ours, theirs))


@contextmanager
def _comparing(component: Component) -> Iterator[None]:
    """Around a run of the copy, which would repeat what the live class has printed or warned of."""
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
    """The fingerprint to store for a cell, once the folder's copy of its code has been seen to do the same."""
    live, stored = cell.pairing, _stored_pairing(cell.pairing)
    twin, found = dataclasses.replace(cell, pairing=stored), fingerprint(cell)
    if stored.task is not live.task:
        with _comparing(live.task):
            theirs = _task_fingerprint(stored.task, twin.task, twin.layout, cell["steps"])
            if any(_differs(found[part], theirs[part]) for part in theirs):
                raise UserCodeError("it gives other prompts or metrics.")
    if stored.model is not live.model and twin.factory not in _COMPARED:
        ours = _if_repeatable(lambda: _gradients(cell.factory, cell.task))
        with _comparing(live.model):
            if _differs(ours, _gradients(twin.factory, cell.task)):
                raise UserCodeError("it gives other outputs or gradients.")
        _COMPARED.add(twin.factory)
    return found
