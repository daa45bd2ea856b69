"""Runs a module that was written for the CPU on another device."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

_TO_NUMPY = (Tensor.numpy, Tensor.__array__)
_IN_PLACE_OPERATORS = {f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "floordiv", "and", "or", "xor")}


def _written_tensor(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return the argument that a PyTorch function changes in place, or None."""
    name = getattr(function, "__name__", "")
    is_in_place = name in (*_IN_PLACE_OPERATORS, "__setitem__") or (name.endswith("_") and not name.endswith("__"))
    return args[0] if is_in_place and args else kwargs.get("out")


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
        written = _written_tensor(function, args, kwargs)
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


def move_module(module: nn.Module, device: torch.device | str) -> nn.Module:
    """Move a module to `device`, including the tensors in its plain attributes and in their lists, tuples and dicts.

    A container that holds a tensor is replaced by a copy, because the original may be a global that other instances
    use on the CPU. Attributes that were one object remain one object.
    """
    if torch.device(device).type == "cpu":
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
