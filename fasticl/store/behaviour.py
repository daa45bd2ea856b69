"""A few numbers that follow from what a user's code does. They catch a change that its text does not show."""

import math
from typing import Any

from fasticl.grid.cell import Cell
from fasticl.grid.components import Component
from fasticl.usercode import training_digest

_TRAINING_METHODS = ("sample", "draw", "layout", "__post_init__")
_TOLERANCE = 1e-4  # of a tensor's size: another machine rounds otherwise


def digest_of(component: Component) -> str:
    return training_digest(component.cls, _TRAINING_METHODS if hasattr(component.cls, "test_metrics") else None)


def _sketch(*tensors: Any) -> list[list[float]]:
    """Of each tensor: its norm, and a sum that depends on where its values are."""
    import torch

    flats = [tensor.detach().double().flatten().nan_to_num(0, 0, 0) for tensor in tensors if tensor is not None]
    return [[float(flat.norm()), float(flat @ torch.arange(len(flat)).double().cos())] for flat in flats]


def behaviour(cell: Cell) -> dict[str, list[list[float]]]:
    """Of its task in training, its tests and its model, where these are a user's."""
    import torch

    from fasticl.models.base import seeded
    from fasticl.tasks.base import Probe
    from fasticl.tasks.random import Random
    from fasticl_kernels.philox import Stream

    found, layout = {}, cell.layout
    if cell.task_component.fingerprint:
        drawn = [cell.task.draw(Random(0, Stream.TRAIN, range(step, step + 1), 8)) for step in (0, cell["steps"] - 1)]
        found["task"] = _sketch(*(tensor for own in drawn for tensor in (own.packed, own.targets, own.mask)))

        def predict(inputs: torch.Tensor) -> torch.Tensor:
            return inputs.flatten(1).float().mean(1)[:, None, None].repeat(1, len(layout.reads), layout.outputs)

        tables, scores = cell.task.evaluate(Probe(predict, 0, 8, Random, torch.device("cpu")))
        numbers = [values for name, values in tables["results"].items() if name != "test"]
        found["tests"] = _sketch(*map(torch.tensor, [*numbers, list(scores.values())]))
    if cell.model_component.fingerprint:
        inputs = layout._replace(picks=False).random_inputs(2, torch.Generator().manual_seed(0))
        with seeded(0), torch.no_grad():
            found["model"] = _sketch(cell.model.module().eval()(inputs))
    return found


def alike(ours: list[list[float]], theirs: list[list[float]]) -> bool:
    return len(ours) == len(theirs) and all(
        math.dist(a, b) <= _TOLERANCE * max(a[0], b[0]) for a, b in zip(ours, theirs)
    )
