"""A PyTorch mode in which every GPU means the CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

_IN_PLACE_OPERATORS = {f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "floordiv", "and", "or", "xor")}


def written_tensor(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Returns the argument that a PyTorch function changes in place, or None."""
    name = getattr(function, "__name__", "")
    is_in_place = name in (*_IN_PLACE_OPERATORS, "__setitem__") or (name.endswith("_") and not name.endswith("__"))
    return args[0] if is_in_place and args else kwargs.get("out")


def is_gpu(device: Any) -> bool:
    """Returns whether a value names a GPU, as a device, a string or an index."""
    is_name = isinstance(device, str | torch.device)
    return torch.device(device).type not in ("cpu", "meta") if is_name else type(device) is int


def is_on_gpu(value: Any) -> bool:
    return isinstance(value, Tensor) and is_gpu(value.device)


class CpuForGpu(TorchFunctionMode):
    """Replaces each GPU that a call names with the CPU, and copies each operand that is on a GPU to the CPU."""

    _is_paused = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_attribute = getattr(function, "__name__", "") in ("__get__", "__set__")
        # `torch.load` attaches a storage to such an empty tensor, and the two must be on the same device.
        is_for_storage = function is torch.empty and args == ((0,),)
        if self._is_paused or is_attribute or is_for_storage:
            return function(*args, **kwargs)
        if function is Tensor.backward:
            # Given an edge instead of a tensor, backward leaves this mode on while a checkpoint recomputes.
            options = {name: value for name, value in kwargs.items() if name != "gradient"}
            with self:
                return torch.autograd.backward([get_gradient_edge(args[0])], [kwargs.get("gradient")], **options)
        if function is Tensor.cuda:
            return args[0].cpu()
        if function is Tensor.to and len(args) > 1 and is_gpu(args[1]):
            args = args[0], "cpu", *args[2:]
        if is_gpu(kwargs.get("device")):
            kwargs = kwargs | {"device": "cpu"}
        if any(map(is_on_gpu, tree_leaves((args, kwargs)))):
            written = written_tensor(function, args, kwargs)  # a write to a copy would be lost
            device = written.device if isinstance(written, Tensor) else "cpu"
            args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(device), (args, kwargs))
            return function(*args, **kwargs)
        result = function(*args, **kwargs)
        if not is_on_gpu(result):
            return result
        # Either `Tensor.type` named the GPU, or it is the default device. A new tensor needs the CPU's generator.
        return result.cpu() if function is Tensor.type else function(*args, **kwargs | {"device": "cpu"})
