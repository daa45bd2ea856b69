"""Runs one of a task's probes on a model's traces, and tabulates the measurements."""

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
from fasticl.tasks.metrics import call_with_model
from fasticl.usercode.tracebacks import method_location

PART_KEYS = ("layer", "head")
LINEAR = "probe_linear"  # fasticl runs this probe itself, unless the task has a method of that name
_Part = tuple[str, Any] | None  # ("layer", 0) or ("head", "L0H1"), or None for the whole model


def method_of(task: Task, probe: str) -> str:
    """Returns the name of the task's method for this value of `--probe`, or raises SettingsError."""
    methods = [LINEAR, *(name for name in dir(task) if name.startswith("probe_") and callable(getattr(task, name)))]
    if (method := f"probe_{probe.strip().replace('-', '_')}") not in methods:
        known = [name.removeprefix("probe_") for name in methods]
        raise SettingsError(
            f"{type(task).__name__} has no probe '{probe}'. {suggest(probe, known)} A task's method {method} adds one."
        )
    return method


def _parts(values: Any, count: int) -> Iterator[tuple[_Part, Tensor]]:
    """Splits one of a probe's values by layer or by head. Raises ValueError if it has none of the allowed shapes."""
    for layer, tensor in enumerate(values) if isinstance(values, list | tuple) else [(None, values)]:
        if not isinstance(tensor, Tensor) or tensor.shape[:1] != (count,) or tensor.ndim > (1 if layer is None else 2):
            raise ValueError
        if layer is None or tensor.ndim == 1:
            yield None if layer is None else ("layer", layer), tensor
        else:
            yield from ((("head", str(Head(layer, index))), head) for index, head in enumerate(tensor.unbind(1)))


def run_probe(task: Task, method: str, chunks: Iterator[Chunk], trace: Callable[[Tensor], Trace]) -> Columns:
    """Returns the probe's means over prompts like the training ones, with one row for the model, layer or head."""
    collected: dict[str, dict[_Part, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
    for chunk in chunks:
        prompts = task.draw(chunk.random())
        traced = trace(prompts.inputs)
        with chunk.device:
            measured = call_with_model(task, method, chunk, prompts, traced)
        for name, values in measured.items():
            try:
                for part, tensor in _parts(values, chunk.prompts):
                    collected[str(name)][part].append(tensor.detach().double())
            except ValueError:
                raise UserCodeError(
                    f"{method_location(type(task), method)} must give '{name}' as a tensor [count], or as a list with "
                    "one for each layer, [count] or [count, heads]."
                ) from None
    parts = list(dict.fromkeys(part for by_part in collected.values() for part in by_part))
    if len({part and part[0] for part in parts}) > 1 or any(
        len(by_part) < len(parts) for by_part in collected.values()
    ):
        raise UserCodeError(
            f"{method_location(type(task), method)} gives values for different layers or heads. "
            "Make a probe for each kind."
        )
    if taken := [name for name in collected if name in (*PART_KEYS, "step", "ablate") or name.startswith("set_")]:
        raise UserCodeError(
            f"{method_location(type(task), method)} names a value '{taken[0]}', which is a column. Rename it."
        )
    keys = {parts[0][0]: [part[1] for part in parts if part]} if parts and parts[0] else {}
    return keys | {
        name: [torch.cat(tensors[part]).nanmean().item() for part in parts] for name, tensors in collected.items()
    }
