"""Runs a module that was written for the CPU on another device."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fasticl.usercode.cpu_for_gpu import written_tensor
from fasticl.usercode.gpu_names import NAMES_A_GPU, cpu_for_gpu
from fasticl.usercode.tracebacks import user_methods

_TO_NUMPY = (Tensor.numpy, Tensor.__array__)


class _MoveOperands(TorchFunctionMode):
    """Repeats a call that failed on tensors from two devices, with all of them on one.

    This covers the CPU tensors that `move_module` cannot reach: those in globals, closures and caches, and those that
    come from NumPy. PyTorch checks devices before it computes, so the failed call has changed nothing.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _TO_NUMPY:
            return function(args[0].cpu(), *args[1:], **kwargs)
        try:
            return function(*args, **kwargs)
        except RuntimeError:
            if len({leaf.device for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)}) < 2:
                raise
        written = written_tensor(function, args, kwargs)
        device = written.device if isinstance(written, Tensor) else self._device
        args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(device), (args, kwargs))
        return function(*args, **kwargs)


@contextmanager
def on_device(device: torch.device | str) -> Iterator[None]:
    """Make new tensors on `device`, and copy CPU tensors to it where they are used. On the CPU it does nothing.

    Enter it before any `Intercept`, so that a repeated call does not count its dropout sites twice.
    """
    if (device := torch.device(device)).type == "cpu":
        yield
        return
    with device, _MoveOperands(device):
        yield


def module_context(cls: type, device: torch.device | str = "cpu") -> AbstractContextManager[Any]:
    """Return the context in which a module of this class runs on `device`, whichever devices its code names."""
    return cpu_for_gpu(cls in NAMES_A_GPU) if torch.device(device).type == "cpu" else on_device(device)


def _forward_with(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    device = next(module.parameters()).device
    with cpu_for_gpu(True) if device.type == "cpu" else on_device(device):
        return forward(*args, **kwargs)


def follow_parameters(module: nn.Module) -> nn.Module:
    """Make a module that names a GPU run on the device of its parameters, even when the user calls it. Return it."""
    for part in module.modules() if type(module) in NAMES_A_GPU else ():
        if user_methods(type(part)):
            part.forward = partial(_forward_with, module, part.forward)
    return module


def move_module(module: nn.Module, device: torch.device | str) -> nn.Module:
    """Move a module to `device`, including the tensors in its plain attributes and in their lists, tuples and dicts.

    A container that holds a tensor is replaced by a copy, because the original may be a global that other instances
    use on the CPU. Attributes that were one object remain one object.
    """
    if torch.device(device).type == "cpu" and type(module) not in NAMES_A_GPU:
        return module
    copies: dict[int, tuple[Any, Any]] = {}  # each original is kept beside its replacement, so that no id is reused

    def moved(value: Any) -> Any:
        if id(value) not in copies:
            copies[id(value)] = value, value  # a container may contain itself
            if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
                copies[id(value)] = value, value.to(device)
            elif type(value) in (list, tuple, dict):
                old = list(value.values() if isinstance(value, dict) else value)
                new = list(map(moved, old))
                if any(ours is not theirs for ours, theirs in zip(new, old)):
                    copies[id(value)] = value, dict(zip(value, new)) if isinstance(value, dict) else type(value)(new)
        return copies[id(value)][1]

    for part in module.modules():
        vars(part).update({name: moved(value) for name, value in vars(part).items()})  # this includes the buffers
    copies.clear()  # `to` may refuse a parameter to which an old list still holds a weak reference
    return module.to(device)
