"""Computes every column of a task's results on one batch of prompts, for the model and for each baseline."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from fasticl.process import seeded
from fasticl.settings.schema import free_name
from fasticl.tasks.evaluation import Chunk
from fasticl.tasks.generation import exact_match
from fasticl.tasks.hooks import AnyTask, generates, hook_error, takes, task_context, task_losses
from fasticl.tasks.prompts import Prompts
from fasticl.tasks.scoring import distance
from fasticl.usercode.tracebacks import explain_user_errors

_COLUMNS = ("test", "position", "step", "seed", "model", "loss", "loss_se", "accuracy", "error")


def call_with_model(task: AnyTask, method: str, chunk: Chunk, *arguments: Any) -> dict[str, Any]:
    """Calls a task's metrics or probe. If the method has a parameter `model`, it gets a fresh copy of the model."""
    given = {"model": chunk.module()} if chunk.module and takes(task, method, "model") else {}
    with (
        seeded(chunk.seed) if given else nullcontext(),  # this also holds the lock that running a module needs
        explain_user_errors(type(task), method),
        task_context(task),
        torch.no_grad(),
    ):
        return dict(getattr(task, method)(*arguments, **given))


def _standard_metrics(task: AnyTask, prompts: Prompts, outputs: Tensor) -> dict[str, Tensor]:
    found = {"loss": task_losses(task, prompts, outputs)}
    if not prompts.targets.is_floating_point():
        found["accuracy"] = (outputs.argmax(-1) == prompts.targets).float()
    if generates(task) or generates(task._trained):  # noqa: SLF001
        found["exact_match"] = exact_match(prompts, outputs)
    return found


def _metrics(task: AnyTask, prompts: Prompts, chunk: Chunk, outputs: Tensor, is_model: bool) -> dict[str, Tensor]:
    """Returns the standard metrics and the task's own. Those that need the model are left out if there is none."""
    standard = _standard_metrics(task, prompts, outputs)
    if takes(task, "test_metrics", "model") and not (is_model and chunk.module):
        return standard
    custom = call_with_model(task, "test_metrics", chunk, prompts, outputs)
    for name, values in custom.items():
        if name in (*_COLUMNS, *standard, *vars(task)):
            raise hook_error(task, "test_metrics", f"names a metric '{name}', which is already a column. Rename it")
        if getattr(values, "shape", None) not in (outputs.shape[:1], outputs.shape[:2]):
            wanted = f"[count, reads] = {list(outputs.shape[:2])}, or [count]"
            raise hook_error(task, "test_metrics", f"must give '{name}' as a tensor {wanted}")
    return standard | {name: values.detach().float() for name, values in custom.items()}


def measure(task: AnyTask, prompts: Prompts, chunk: Chunk, outputs: Tensor) -> dict[str, Tensor]:
    """Returns the columns before averaging. A baseline's are named COLUMN_BASELINE."""
    columns, distances = _metrics(task, prompts, chunk, outputs, is_model=True), {}
    for baseline, predicted in task._baselines(prompts, chunk).items():  # noqa: SLF001
        if not isinstance(predicted, Tensor) or predicted.numel() != outputs.numel() or baseline == "se":
            wanted = f"[count, reads, outputs] = {list(outputs.shape)}"
            raise hook_error(
                task, "test_baselines", f"must give '{baseline}' as a tensor {wanted}, and not name it 'se'"
            )
        predicted = predicted.float().reshape(outputs.shape)
        found = _metrics(task, prompts, chunk, predicted, is_model=False)
        baseline_columns = {f"{name}_{baseline}": values for name, values in found.items()}
        if clashes := baseline_columns.keys() & columns.keys():
            raise hook_error(task, "test_baselines", f"gives a second column '{min(clashes)}'. Rename the baseline")
        columns |= baseline_columns
        distances[f"distance_{baseline}"] = distance(outputs, predicted, not prompts.targets.is_floating_point())
    return columns | {free_name(name, columns): values for name, values in distances.items()}
