"""Refuses a loss or a metric that depends on a target of weight 0 that fasticl has replaced."""

from contextlib import suppress

import torch
from torch import Tensor

from fasticl.process import seeded
from fasticl.tasks.hooks import (
    AnyTask,
    defines,
    has_datasets,
    has_user_loss,
    hook_error,
    takes,
    task_context,
)
from fasticl.tasks.prompts import Prompts, layout_of, map_tensors
from fasticl.tasks.random import Random
from fasticl.tasks.samples import IGNORED
from fasticl_kernels.philox import Stream

_PROMPTS = 32


def _rng() -> Random:
    return Random(0, Stream.TRAIN, range(1), _PROMPTS)


def _other_targets(task: AnyTask, prompts: Prompts, is_masked: Tensor) -> list[Tensor]:
    """Returns the targets as the task's author may expect to find them."""
    targets = prompts.targets
    if not has_datasets(type(task)):
        with task_context(task), torch.no_grad():
            return [task.sample(_rng()).targets.to(targets.dtype)]
    is_masked = is_masked[..., None] if targets.ndim > 2 else is_masked
    others = [targets + 1] if targets.is_floating_point() else [IGNORED, layout_of(prompts).outputs - 1]
    return [torch.where(is_masked, other, targets) for other in others]


def _counted_values(task: AnyTask, method: str, prompts: Prompts, counts: Tensor) -> Tensor:
    """Calls the method on made-up outputs, and returns all the values that reach an average."""
    prompts, generator = map_tensors(Tensor.clone, prompts), torch.Generator().manual_seed(0)
    outputs = torch.randn(*counts.shape, layout_of(prompts).outputs, generator=generator)
    with seeded(0), task_context(task), torch.no_grad():
        found = [task.loss(outputs, prompts)] if method == "loss" else task.test_metrics(prompts, outputs).values()
    return torch.cat([values[counts if values.ndim == 2 else counts.any(1)].double() for values in found])


def check_ignores_masked_targets(task: AnyTask) -> None:
    """Raises UserCodeError if the task's loss or metrics would change with the value of a replaced target."""
    is_defined = {
        "loss": has_user_loss(type(task)),
        "test_metrics": defines(type(task), "test_metrics") and not takes(task, "test_metrics", "model"),
    }
    if not any(is_defined.values()) or (prompts := task.draw(_rng())).mask is None:
        return
    counts = prompts.mask > 0
    for targets in _other_targets(task, prompts, ~counts):
        for method in filter(is_defined.get, is_defined) if not torch.equal(targets, prompts.targets) else ():
            differs = False
            with suppress(Exception):  # code that cannot take a target such as -100 does not expect one
                ours, theirs = (
                    _counted_values(task, method, each, counts) for each in (prompts, prompts._replace(targets=targets))
                )
                differs = bool(((ours - theirs).abs() > 1e-5 * (1 + ours.abs())).any())
            if differs:
                raise hook_error(
                    task,
                    method,
                    f"depends on targets of weight 0, but fasticl replaces those, such as {IGNORED}, NaN and padding, "
                    "by valid values. Use prompts.mask > 0 to find the targets that count",
                )
