"""Tells which optional members a task defines, and calls its code in the right context."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeAlias
from weakref import WeakSet

from torch import Tensor

from fasticl.errors import UserCodeError
from fasticl.tasks.prompts import Prompts, position_losses
from fasticl.usercode.gpu_names import NAMES_A_GPU, cpu_for_gpu
from fasticl.usercode.tracebacks import explain_user_errors, method_location, user_classes

AnyTask: TypeAlias = Any  # a `Task`, for the modules that `Task` itself imports
# Tasks from run folders that release 0.2.0 or an earlier one wrote, whose member `loss` had no part in training.
LOSS_IS_A_HELPER: "WeakSet[type]" = WeakSet()


def is_built_in(task: AnyTask) -> bool:
    """Returns whether the task's class is one of fasticl's. A user's subclass of such a class is not."""
    return type(task).__module__.startswith("fasticl.")


def task_context(task: AnyTask) -> AbstractContextManager[Any]:
    """Returns the context in which a task's methods run. If the task names a GPU, that is `cpu_for_gpu`."""
    return cpu_for_gpu(type(task._trained or task) in NAMES_A_GPU)  # noqa: SLF001


def hook_error(task: AnyTask, method: str, what: str) -> UserCodeError:
    """Builds an error that starts with the file and line of one of the task's methods."""
    return UserCodeError(f"{method_location(type(task), method)} {what}.")


def defines(cls: type, member: str) -> bool:
    """Returns whether the user wrote this member, in the class or in one of its bases."""
    return any(member in vars(base) for base in user_classes(cls))


def has_datasets(cls: type) -> bool:
    """Returns whether a task takes its prompts from `datasets`, in place of `sample`."""
    return defines(cls, "datasets") and not defines(cls, "sample")


def has_user_loss(cls: type) -> bool:
    """Returns whether a task replaces the built-in loss. `check_hooks` refuses to train with any other `loss`."""
    function = inspect.getattr_static(cls, "loss") if defines(cls, "loss") else None
    parameters = list(inspect.signature(function).parameters) if inspect.isfunction(function) else []
    return parameters[1:] == ["outputs", "prompts"] and cls not in LOSS_IS_A_HELPER


def generates(task: AnyTask) -> bool:
    """Returns whether a task's tests decode greedily. A method that happens to be called `generate` does not count."""
    return task is not None and task.generate is True


def takes(task: AnyTask, method: str, parameter: str) -> bool:
    """Returns whether one of the task's methods asks for an optional parameter, such as `pool` or `model`."""
    return defines(type(task), method) and parameter in inspect.signature(getattr(task, method)).parameters


def task_losses(task: AnyTask, prompts: Prompts, outputs: Tensor) -> Tensor:
    """Returns the task's loss [count, reads] of the outputs [count, reads, outputs]."""
    if not has_user_loss(type(task)):
        return position_losses(outputs, prompts.targets)
    with explain_user_errors(type(task), "loss"), task_context(task):
        losses = task.loss(outputs.clone(), prompts)  # it may change the outputs in place
    if not isinstance(losses, Tensor) or losses.shape != outputs.shape[:2] or not losses.is_floating_point():
        got = f"{losses.dtype} of shape {list(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
        raise hook_error(
            task,
            "loss",
            f"gave {got}, but must give a float for each read position: [count, reads] = {list(outputs.shape[:2])}. "
            "fasticl takes the mean, so pass reduction='none' to PyTorch's losses",
        )
    return losses.float()


def user_loss(task: AnyTask, prompts: Prompts) -> Callable[[Tensor], Tensor] | None:
    """Returns `task_losses` as a function of the outputs, or None if the task has the built-in loss."""
    return partial(task_losses, task, prompts) if has_user_loss(type(task)) else None
