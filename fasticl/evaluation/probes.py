"""Runs one of a task's probes on a model's traces, and makes a table of what it finds."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fasticl.errors import SettingsError, UserCodeError
from fasticl.settings.schema import Columns
from fasticl.settings.setting import suggest
from fasticl.tasks.base import Task
from fasticl.tasks.evaluation import Chunk, Trace
from fasticl.tasks.heads import Head
from fasticl.usercode.tracebacks import explain_user_errors, method_location

PART_KEYS = ("layer", "head")
_Part = tuple[str, Any] | None  # a key with its value; None for the whole model


def method_of(task: Task, probe: str) -> str:
    """The name of the method behind `--probe`."""
    methods = [name for name in dir(task) if name.startswith("probe_") and callable(getattr(task, name))]
    if (method := f"probe_{probe.strip().replace('-', '_')}") not in methods:
        known = [name.removeprefix("probe_") for name in methods]
        raise SettingsError(
            f"{type(task).__name__} has no probe '{probe}'. {suggest(probe, known)} A task's method {method} adds one."
        )
    return method


def _parts(values: Any, count: int) -> Iterator[tuple[_Part, Tensor]]:
    """Raises ValueError unless the values have one of a probe's forms."""
    for layer, own in enumerate(values) if isinstance(values, list | tuple) else [(None, values)]:
        if not isinstance(own, Tensor) or own.shape[:1] != (count,) or own.ndim > (1 if layer is None else 2):
            raise ValueError
        if layer is None or own.ndim == 1:
            yield None if layer is None else ("layer", layer), own
        else:
            yield from ((("head", str(Head(layer, index))), head) for index, head in enumerate(own.unbind(1)))


def run_probe(task: Task, method: str, chunks: Iterator[Chunk], trace: Callable[[Tensor], Trace]) -> Columns:
    """Means over prompts like the training ones, with a row for the model, for each layer or for each head."""
    found: dict[str, dict[_Part, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
    for chunk in chunks:
        prompts = task.draw(chunk.random())
        traced = trace(prompts.inputs)
        with explain_user_errors(type(task), method), torch.no_grad(), chunk.device:
            measured = dict(getattr(task, method)(prompts, traced))
        for name, values in measured.items():
            try:
                for part, own in _parts(values, chunk.prompts):
                    found[str(name)][part].append(own.double())
            except ValueError:
                raise UserCodeError(
                    f"{method_location(type(task), method)} must give '{name}' as a tensor [count], or as a list with one for "
                    "each layer, [count] or [count, heads]."
                ) from None
    parts = list(dict.fromkeys(part for by_part in found.values() for part in by_part))
    if len({part and part[0] for part in parts}) > 1 or any(len(by_part) < len(parts) for by_part in found.values()):
        raise UserCodeError(
            f"{method_location(type(task), method)} gives values for different layers or heads. Make a probe for each kind."
        )
    if taken := [name for name in found if name in (*PART_KEYS, "step", "ablate") or name.startswith("set_")]:
        raise UserCodeError(
            f"{method_location(type(task), method)} names a value '{taken[0]}', which is a column. Rename it."
        )
    keys = {parts[0][0]: [part[1] for part in parts if part]} if parts and parts[0] else {}
    return keys | {name: [torch.cat(own[part]).nanmean().item() for part in parts] for name, own in found.items()}
