"""Runs a module once, on one sequence, and records what it does."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fasticl.backends.compiler.exact import MAX_EXACT_INTEGER, guarded, refuse_inexact
from fasticl.backends.compiler.ops import RULES
from fasticl.backends.compiler.recorder import Recorder, RefusedError
from fasticl.backends.compiler.scalars import stop
from fasticl.backends.compiler.statements import AttentionStatement, DropoutStatement, Traced
from fasticl.backends.compiler.values import BufferView
from fasticl.inspection.data_flow import ON_THE_HOST, READS_SHAPE, READS_VALUES, UNFILLED, is_view
from fasticl.interception.calls import Intercept
from fasticl.interception.running import running
from fasticl.stacking.model_spec import ModelSpec


@cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    from torch._decomp import core_aten_decompositions

    return dict(core_aten_decompositions())


class _Ops(TorchDispatchMode):
    """Sees each ATen op, below autograd."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder, self.paused, self._nested = recorder, False, False

    def __torch_dispatch__(self, op: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        return op(*arguments, **named) if self.paused else self._run(op, arguments, named)

    def _run(self, op: Any, arguments: Any, named: Any) -> Any:
        name = op.overloadpacket.__name__
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise RefusedError(f"random numbers other than dropout's ({name})")
        if name in UNFILLED:
            return op(*arguments, **named).zero_()
        if name in READS_SHAPE or not any(map(self.recorder.buffer_of, tree_leaves((arguments, named)))):
            return op(*arguments, **named)
        if name in READS_VALUES:
            raise RefusedError(ON_THE_HOST)
        if is_view(op):
            if op is torch.ops.aten.view.dtype:
                raise RefusedError("a view as another type")
            return op(*arguments, **named)
        if name.endswith("_") and hasattr(torch.ops.aten, name[:-1]):
            return self._in_place(getattr(torch.ops.aten, name[:-1]), op, arguments, named)
        return self._compute(op, arguments, named)

    def _in_place(self, twin: Any, op: Any, arguments: Any, named: Any) -> Tensor:
        target = arguments[0]
        if target.requires_grad and not torch.is_grad_enabled():
            raise RefusedError("a change in place under no_grad")
        overload = op.name().partition(".")[2]
        twin = getattr(twin, overload if overload in twin.overloads() else "default")
        result = self._compute(twin, arguments, named)
        self.recorder.overwrite(target, self.recorder.value(result))
        return target.copy_(result)

    def _detached(self, tensor: Tensor) -> Tensor:
        """Autograd has marked each tensor that it would not follow, after `detach` or under `no_grad`."""
        buffer = self.recorder.buffer_of(tensor)
        if self._nested or not buffer or not buffer.learns or (tensor.requires_grad and torch.is_grad_enabled()):
            return tensor
        copy = tensor.clone()
        self.recorder.write(copy, stop(self.recorder.view(tensor)))
        return copy

    def _compute(self, op: Any, arguments: Any, named: Any) -> Any:
        arguments, named = tree_map_only(Tensor, self._detached, (arguments, named))
        name = op.overloadpacket.__name__
        if name in RULES and "out" not in named:
            result = op(*arguments, **named)
            refuse_inexact(self.recorder, name, result, arguments, named)
            RULES[name](self.recorder, result, *arguments, **named)
            return guarded(self.recorder, name, result)
        nested, self._nested = self._nested, True
        with self:
            result = _decompositions().get(op, op.decompose)(*arguments, **named)
        self._nested = nested
        if result is NotImplemented:
            raise RefusedError(name.strip("_"))
        return result


class _TracedCalls(Intercept):
    """Keeps dropout and causal attention whole, and sees what passes ATen by."""

    def __init__(self, ops: _Ops) -> None:
        super().__init__(batch=1)
        self._ops, self._recorder = ops, ops.recorder

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        if function in (Tensor.tolist, Tensor.numpy, Tensor.__array__) and self._recorder.buffer_of(arguments[0]):
            raise RefusedError(ON_THE_HOST)
        return super().__torch_function__(function, types, arguments, named)

    def drop(self, x: Tensor, rate: float, site: int) -> Tensor:
        mask = torch.ones(x.shape[1:])
        self._recorder.add(DropoutStatement(self._recorder.bind(mask, lanes=True), rate, site, range(len(mask))))
        return x * mask

    def attend_causally(self, q: Tensor, k: Tensor, v: Tensor, rate: float, site: int) -> Tensor:
        q, k, v = (x[0].clone(memory_format=torch.contiguous_format) for x in (q, k, v))
        self._ops.paused = True
        # A stand-in for the result, laid out so that joining the heads is a view.
        out = (q + k + v).transpose(0, 1).clone(memory_format=torch.contiguous_format).transpose(0, 1)
        queries, keys, values = map(self._in_lanes, (q, k, v))
        self._ops.paused = False
        heads, tokens, _ = out.shape
        written = self._recorder.bind(
            out, lanes=True, weighted=True, learns=any(view.buffer.learns for view in (queries, keys, values))
        )
        kept = AttentionStatement.room(heads, tokens, tokens)
        self._recorder.add(AttentionStatement(queries, keys, values, written, kept, range(tokens), rate, site))
        return out[None]

    def _in_lanes(self, x: Tensor) -> BufferView:
        copy = torch.zeros(x.shape)
        view = self._recorder.bind(copy, lanes=True)
        self._recorder.write(copy, self._recorder.value(x))
        return view


def trace(model: ModelSpec, module: nn.Module, training: bool) -> Traced:
    recorder, layout, start = Recorder(), model.layout, 0
    for name, shape, _ in model.parameters:
        parameter = module.get_parameter(name)
        parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)  # a storage to itself
        if parameter.numel():
            recorder.bind(parameter, learns=True, weighted=True, home="params", start=start)
        start += torch.Size(shape).numel()
    if layout.symbols and layout.features > MAX_EXACT_INTEGER:
        raise RefusedError(f"whole numbers past {MAX_EXACT_INTEGER:,}")
    inputs = model.examples(1).clone()
    first = recorder.bind(inputs, lanes=True, pinned=True)
    ops = _Ops(recorder)
    plain_recurrence = torch.backends.mkldnn.flags(False, allow_tf32=None)  # oneDNN's LSTM is one opaque op
    with running(module, training), torch.enable_grad(), plain_recurrence, _TracedCalls(ops) as calls, ops:
        outputs = calls.read(module, inputs, layout)[0].clone(memory_format=torch.contiguous_format)
    kept = torch.zeros(outputs.shape)
    last = recorder.bind(kept, lanes=True, pinned=True)
    recorder.write(kept, recorder.value(outputs.detach()))
    constants = [(buffer, data) for data, buffer in recorder.constants.items()]
    return Traced(recorder.statements, first.buffer, last.buffer, constants)
