"""A device named "fake", whose tensors hold real values and are as strict as CUDA's about meeting CPU tensors.

`install` changes PyTorch for the rest of the process, so only `tests/device/worker.py` calls it. The device says
nothing about CUDA's own kernels, streams, graphs or memory, or about Inductor.
"""

from collections import Counter

import torch
from torch import Tensor
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "fake"
CALLS = Counter()  # how often each op has run on the device
aten, _CPU = torch.ops.aten, torch.device("cpu")

# The ops that make a tensor from no other. Every op with an operand on the device reaches `OnDevice` by itself.
_FACTORIES = (
    "empty.memory_format empty_strided zeros ones full scalar_tensor arange arange.start arange.start_step eye eye.m "
    "linspace logspace rand randn rand.generator randn.generator randint randint.low randperm tril_indices triu_indices"
)
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_FLOATS_ONLY = {aten.mm, aten.bmm, aten.addmm, aten.mv, aten.dot}
_LIBRARIES = []  # a registration lasts only as long as its library object


class OnDevice(Tensor):
    """A tensor on the fake device. `contents` is a CPU tensor with the same shape and strides."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        self = Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=f"{NAME}:0"
        )
        torch._C._set_conj(self, values.is_conj())
        torch._C._set_neg(self, values.is_neg())
        self.contents = values
        return self

    def __repr__(self):
        return f"OnDevice({self.contents})"

    # With these two methods, `Module.to` keeps each parameter's identity, as it does for CUDA.
    def __tensor_flatten__(self):
        return ["contents"], None

    @staticmethod
    def __tensor_unflatten__(tensors, context, size, stride):
        return OnDevice(tensors["contents"])

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _run(op, *args, **kwargs or {})


def _map(function, value):
    if isinstance(value, list | tuple):
        return type(value)([_map(function, entry) for entry in value])
    return function(value) if isinstance(value, Tensor) else value


def _check(op, args, kwargs, on_cpu):
    """Raises where CUDA would. It accepts a CPU tensor only as a scalar, as an index, or in a copy."""
    packet = op.overloadpacket
    if packet in _FLOATS_ONLY and not (args[0].is_floating_point() or args[0].is_complex()):
        raise RuntimeError(f"{op} is not implemented for {args[0].dtype} on this device")
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'")
    if not on_cpu or packet is aten.copy_:
        return
    allowed = args[1] if packet in _INDEXING else ()
    strays = [tensor for tensor in on_cpu if tensor.ndim and not any(tensor is index for index in allowed)]
    if strays or ((op._schema.is_mutable or packet in _INDEXING) and args[0] is on_cpu[0]):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} found {NAME}:0 and cpu")


def _run(op, *args, **kwargs):
    """Runs an op on the contents of its operands, and puts the results on the device."""
    wrappers, on_cpu = {}, []

    def unwrap(tensor):
        if not isinstance(tensor, OnDevice):
            on_cpu.append(tensor)
            return tensor
        wrappers[id(tensor.contents)] = tensor
        return tensor.contents

    def wrap(tensor):
        if not op._schema.is_mutable:
            return OnDevice(tensor)
        if (wrapper := wrappers.get(id(tensor))) is None:
            return tensor if any(tensor is other for other in on_cpu) else OnDevice(tensor)
        if (wrapper.shape, wrapper.stride()) != (tensor.shape, tensor.stride()):
            _copy_shape(tensor, wrapper)
        return wrapper

    plain_args, plain_kwargs = _map(unwrap, args), {name: _map(unwrap, value) for name, value in kwargs.items()}
    _check(op, args, kwargs, on_cpu)
    CALLS[op] += 1
    if (target := kwargs.get("device")) is not None:
        if target.type != NAME:
            return op(*plain_args, **plain_kwargs)
        plain_kwargs["device"] = _CPU
    return _map(wrap, op(*plain_args, **plain_kwargs))


def _copy_shape(source, wrapper):
    """Gives a wrapper the shape and strides of `source`, after an op such as `unsqueeze_` has changed them."""
    with torch.utils._mode_utils.no_dispatch():
        was_included = torch._C._meta_in_tls_dispatch_include()
        torch._C._set_meta_in_tls_dispatch_include(True)
        try:
            wrapper.as_strided_(source.shape, source.stride(), source.storage_offset())
        finally:
            torch._C._set_meta_in_tls_dispatch_include(was_included)


def _to_numpy(tensor, *, force=False):
    if not force:
        if torch.overrides.has_torch_function_unary(tensor):  # a mode sees this call, as it sees CUDA's
            return torch.overrides.handle_torch_function(Tensor.numpy, (tensor,), tensor)
        raise TypeError(f"can't convert {NAME}:0 device type tensor to numpy. Use Tensor.cpu() first.")
    return tensor.contents.numpy(force=True).copy()


def _lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    gates = from_input + from_hidden + (0 if input_bias is None else input_bias + hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        from_input, from_hidden = from_input + input_bias, from_hidden + hidden_bias
    reset, update, _ = (from_input + from_hidden).sigmoid().chunk(3, 1)
    candidate = (from_input.chunk(3, 1)[2] + reset * from_hidden.chunk(3, 1)[2]).tanh()
    return candidate.lerp(hidden, update), from_input


def _swap_keeping_attributes(parameter, moved, swap=torch.utils.swap_tensors):
    """Lets a parameter keep its attributes and hooks in `Module.to`, as it does when it moves to CUDA."""
    attributes, hooks = vars(parameter), parameter._backward_hooks
    swap(parameter, moved)
    vars(parameter).update(attributes | vars(parameter))
    if hooks:
        parameter._backward_hooks = hooks


def install():
    """Registers the device with PyTorch."""
    _setup_privateuseone_for_python_backend(NAME)
    torch.autograd.set_multithreading_enabled(False)  # a Python backend has no streams for autograd's threads
    torch._C._set_only_lift_cpu_tensors(True)  # `torch.tensor` then fills a CPU tensor, and moves it with an op
    OnDevice.untyped_storage = lambda tensor: tensor.contents.untyped_storage()  # it has an address, as CUDA's does
    OnDevice.numpy, OnDevice.tolist = _to_numpy, lambda tensor: tensor.contents.tolist()
    _LIBRARIES.append(library := torch.library.Library("aten", "IMPL"))
    for name in _FACTORIES.split():
        packet, _, overload = name.partition(".")
        op = getattr(getattr(aten, packet), overload or "default")
        library.impl(op, lambda *args, op=op, **kwargs: _run(op, *args, **kwargs), "PrivateUse1")
    library.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")  # the CPU has no kernel for these two
    library.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradPrivateUse1")
    torch.utils.swap_tensors = _swap_keeping_attributes
    getattr(torch, NAME).get_amp_supported_dtype = lambda: [torch.bfloat16]
