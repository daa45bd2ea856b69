"""Describes a task's own `loss` to a stack, and checks that it depends only on the outputs and the prompts.

A stack gives the loss one float tensor in place of the targets. It holds the fields of the prompts that the loss reads.
"""

import math
import warnings
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fasticl.inspection.shared_state import shared_state
from fasticl.interception.devices import module_context
from fasticl.process import GLOBAL_STATE, seeded, trace_without_values
from fasticl.stacking.attributes import Attributes, as_written
from fasticl.tasks.base import Task
from fasticl.tasks.hooks import hook_error, task_losses
from fasticl.tasks.prompts import Prompts, layout_of, map_tensors
from fasticl.tasks.random import Random
from fasticl.usercode.tracebacks import explain_user_errors
from fasticl_kernels.philox import Stream

_PROMPTS = 7
_MAX_EXACT_INTEGER = 1 << 24  # in a float


def _fields(prompts: Prompts) -> list[Tensor]:
    """Return the tensors of a batch, in the order in which `map_tensors` visits them."""
    return [leaf for leaf in tree_leaves(prompts) if isinstance(leaf, Tensor)]


def _with_fields(prompts: Prompts, fields: list[Tensor]) -> Prompts:
    remaining = iter(fields)
    return map_tensors(lambda _: next(remaining), prompts)


def _examples(task: Task) -> tuple[Tensor, Prompts]:
    """Return made-up outputs, for a few training prompts."""
    prompts = task.draw(Random(0, Stream.TRAIN, range(1), _PROMPTS))
    layout = layout_of(prompts)
    outputs = torch.randn(_PROMPTS, len(layout.reads), layout.outputs, generator=torch.Generator().manual_seed(0))
    return outputs, prompts


def _loss_and_gradient(task: Task, outputs: Tensor, prompts: Prompts) -> tuple[Tensor, Tensor]:
    with torch.enable_grad():
        losses = task_losses(task, prompts, outputs := outputs.detach().requires_grad_())
        if not losses.requires_grad:
            raise hook_error(task, "loss", "has no gradient. Compute it from `outputs`, with differentiable operations")
        with explain_user_errors(type(task), "loss"):
            return losses.detach(), torch.autograd.grad(losses, outputs, torch.ones_like(losses))[0]


def _same(first: tuple[Tensor, ...], second: tuple[Tensor, ...], tolerance: float) -> bool:
    return all(
        bool((ours.cpu() - theirs).nan_to_num(0).norm() <= tolerance * theirs.nan_to_num(0, 0, 0).norm())
        and torch.equal(ours.cpu().isnan(), theirs.isnan())
        for ours, theirs in zip(first, second)
    )


@dataclass(frozen=True)
class UserLoss:
    """A task's own loss. Tasks whose losses are equal compute the same function, so their cells can share a stack."""

    form: Hashable  # the operations and constants of the loss and of its gradient
    task: Task = field(compare=False)
    reads: tuple[bool, ...] | None = field(compare=False)  # for each of `_fields`; None if the loss cannot be traced
    examples: tuple[Tensor, Prompts] = field(compare=False)  # made-up outputs, and a few prompts

    def pack(self, prompts: Prompts) -> Tensor:
        """Return all that the loss reads from the prompts, as floats [count, size]."""
        assert self.reads is not None
        if len(_fields(prompts)) != len(self.reads):
            raise hook_error(self.task, "sample", "must give the same extras in every call, and a mask in all or none")
        fields = [values.reshape(len(values), -1) for values, is_read in zip(_fields(prompts), self.reads) if is_read]
        return torch.cat([values.float() for values in fields] or [torch.zeros(len(prompts.inputs), 1)], 1)

    def example(self, count: int) -> tuple[Tensor, Tensor]:
        """Return new arguments for a call on `count` prompts."""
        outputs, prompts = self.examples
        return outputs[:count].clone(), self.pack(prompts)[:count].clone()

    def __call__(self, outputs: Tensor, data: Tensor) -> Tensor:
        """Return the losses [count, reads], on the device of the arguments. `data` comes from `pack`."""
        fields, start, prompts = [], 0, self.examples[1]
        for example, is_read in zip(_fields(prompts), self.reads or ()):
            shape, size = (len(data), *example.shape[1:]), math.prod(example.shape[1:])
            if is_read:
                fields.append(data[:, start : start + size].reshape(shape).to(example.dtype, copy=True))
                start += size
            else:  # the loss may still use its shape
                fields.append(torch.zeros((), dtype=example.dtype, device=data.device).expand(shape))
        with explain_user_errors(type(self.task), "loss"), module_context(type(self.task), data.device):
            return self.task.loss(outputs.clone(), _with_fields(prompts, fields)).float()

    def for_stack(self, outputs: Tensor, data: Tensor) -> Tensor:
        """Return the losses [M, count, reads] of a stack's models."""
        with GLOBAL_STATE, warnings.catch_warnings(action="ignore"):  # vmap warns about ops that it runs slowly
            return torch.vmap(self)(outputs, data)

    def why_not_stacked(self, device: str) -> str | None:
        """Return why the loss must run in the plain loop, or None if `for_stack` is right on this device."""
        if self.reads is None:
            return "the task's loss reads a tensor's values in Python"
        outputs, prompts = self.examples
        integers = [values for values, is_read in zip(_fields(prompts), self.reads) if is_read]
        if any(values.dtype == torch.int64 and values.abs().max() > _MAX_EXACT_INTEGER for values in integers):
            return f"the task's loss reads integers larger than {_MAX_EXACT_INTEGER:,}"
        with suppress(Exception), torch.enable_grad():  # it is known to run in eager PyTorch
            stacked = outputs[None].to(device).requires_grad_()
            losses = self.for_stack(stacked, self.pack(prompts)[None].to(device))
            found = losses.detach()[0], torch.autograd.grad(losses.sum(), stacked)[0][0]
            if _same(found, _loss_and_gradient(self.task, outputs, prompts), 1e-4):
                return None
        return "the task's loss does not run under vmap as it does in PyTorch"

    @cached_property
    def mixes_prompts(self) -> bool:
        """Whether a prompt's loss or gradient in a batch differs from the one that it has on its own."""
        outputs, prompts = self.examples
        with suppress(Exception):
            alone = [
                _loss_and_gradient(self.task, outputs[[row]], map_tensors(lambda x: x[[row]], prompts))  # noqa: B023
                for row in range(_PROMPTS)
            ]
            together = _loss_and_gradient(self.task, outputs, prompts)
            return not _same(tuple(map(torch.cat, zip(*alone))), together, 1e-6)
        return True


def _check_keeps_no_state(task: Task) -> None:
    """Raise if the loss changes an attribute or a global after its first call, which may fill a cache."""

    def state() -> list[Attributes]:
        own = {as_written(name): value for name, value in vars(task).items() if not hasattr(Task, name)}
        return [Attributes(own, (task,)), shared_state(task)]

    before = state()
    _loss_and_gradient(task, *_examples(task))
    if changed := [name for now, then in zip(state(), before) for name in now.changed_since(then)]:
        raise hook_error(
            task,
            "loss",
            f"changes {changed[0]} as it runs, but cells share their task. For a loss that changes over training, pass "
            "rng.step in the prompts' extras",
        )


def inspect_loss(task: Task, is_first: bool) -> UserLoss:
    """Describe a task's loss, or raise if no backend could train with it.

    The slowest check is made only if the task `is_first` of its class.
    """
    (outputs, prompts), found = _examples(task), []
    for seed in (0, 1):
        with seeded(seed):
            found.append(_loss_and_gradient(task, outputs, map_tensors(Tensor.clone, prompts)))
    if is_first:
        _check_keeps_no_state(task)
    if not _same(found[0], found[1], tolerance=0):
        raise hook_error(
            task,
            "loss",
            "gave different results for the same arguments. Draw any random numbers with the prompts, and pass them "
            "in the extras",
        )

    def run(outputs: Tensor, *fields: Tensor) -> tuple[Tensor, Tensor]:
        return _loss_and_gradient(task, outputs, _with_fields(prompts, list(fields)))

    try:
        traced = trace_without_values(run, outputs, *map(Tensor.clone, _fields(prompts)))
    except Exception:  # it runs eagerly, so any error here is caused by tracing
        return UserLoss(object(), task, None, (outputs, prompts))
    nodes = traced.graph.nodes
    constants = [getattr(traced, node.target) for node in nodes if node.op == "get_attr"]
    reads = tuple(bool(node.users) for node in nodes if node.op == "placeholder")[1:]
    shapes = tuple((values.shape, values.dtype) for values in (outputs, *_fields(prompts), *constants))
    form: Any = type(task), traced.code, shapes, *(values.detach().double().numpy().tobytes() for values in constants)
    return UserLoss(form, task, reads, (outputs, prompts))
