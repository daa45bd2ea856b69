"""The first stage: runs a module or a loss once, on one sequence, and records its forward pass as statements.

The module runs on real tensors under two PyTorch modes. `_OpTracer` sees each ATen op and applies its rule from `ops`.
`_TracedCalls` works one level higher, where dropout and causal attention are still single calls, and records each as
one statement. Python loops are unrolled, and control flow that depends on a tensor's values is refused.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fasticl.backends.compiler.exact import MAX_EXACT_INTEGER, guard_integers, refuse_inexact
from fasticl.backends.compiler.ops import RULES
from fasticl.backends.compiler.recorder import Recorder, RefusedError
from fasticl.backends.compiler.scalars import stop
from fasticl.backends.compiler.statements import AttentionStatement, DropoutStatement, Traced
from fasticl.backends.compiler.values import Buffer, BufferView
from fasticl.inspection.data_flow import ON_THE_HOST, READS_SHAPE, READS_VALUES, UNFILLED, is_view
from fasticl.inspection.user_loss import UserLoss
from fasticl.interception.calls import Intercept
from fasticl.interception.devices import module_context
from fasticl.interception.running import running
from fasticl.process import GLOBAL_STATE
from fasticl.stacking.model_spec import ModelSpec


@cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    from torch._decomp import core_aten_decompositions

    return dict(core_aten_decompositions())


class _OpTracer(TorchDispatchMode):
    """Runs each ATen op, below autograd, and records it. While `paused` is true, ops run without being recorded."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder, self.paused, self._decomposing = recorder, False, False

    def __torch_dispatch__(self, op: Any, types: Any, arguments: Any = (), kwargs: Any = None) -> Any:
        return op(*arguments, **kwargs) if self.paused else self._run(op, arguments, kwargs)

    def _run(self, op: Any, arguments: Any, kwargs: Any) -> Any:
        """Run one op. View ops and ops on constants alone need no statement."""
        name = op.overloadpacket.__name__
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise RefusedError(f"random numbers other than dropout's ({name})")
        if name in UNFILLED:
            return op(*arguments, **kwargs).zero_()
        if name in READS_SHAPE or not any(map(self.recorder.buffer_of, tree_leaves((arguments, kwargs)))):
            return op(*arguments, **kwargs)
        if name in READS_VALUES:
            raise RefusedError(ON_THE_HOST)
        if is_view(op):
            if op is torch.ops.aten.view.dtype:
                raise RefusedError("viewing a tensor as another dtype")
            return op(*arguments, **kwargs)
        if name.endswith("_") and hasattr(torch.ops.aten, name[:-1]):
            return self._in_place(getattr(torch.ops.aten, name[:-1]), op, arguments, kwargs)
        return self._compute(op, arguments, kwargs)

    def _in_place(self, out_of_place: Any, op: Any, arguments: Any, kwargs: Any) -> Tensor:
        """Record an op such as `add_` as its out-of-place form, `add`, followed by a write to its first argument."""
        target = arguments[0]
        if target.requires_grad and not torch.is_grad_enabled():
            raise RefusedError("an in-place op under no_grad")
        overload = op.name().partition(".")[2]
        out_of_place = getattr(out_of_place, overload if overload in out_of_place.overloads() else "default")
        result = self._compute(out_of_place, arguments, kwargs)
        self.recorder.overwrite(target, self.recorder.value(result))
        return target.copy_(result)

    def _detached(self, tensor: Tensor) -> Tensor:
        """Return the tensor, or a copy that stops the gradient if autograd would not follow the tensor.

        That is the case after `detach` and under `no_grad`. Inside a decomposition, the arguments have been checked
        already.
        """
        buffer = self.recorder.buffer_of(tensor)
        if (
            self._decomposing
            or not buffer
            or not buffer.needs_grad
            or (tensor.requires_grad and torch.is_grad_enabled())
        ):
            return tensor
        copy = tensor.clone()
        self.recorder.write(copy, stop(self.recorder.view(tensor)))
        return copy

    def _compute(self, op: Any, arguments: Any, kwargs: Any) -> Any:
        """Record an op by its rule or, if it has none, by PyTorch's decomposition of it into simpler ops."""
        arguments, kwargs = tree_map_only(Tensor, self._detached, (arguments, kwargs))
        name = op.overloadpacket.__name__
        if name in RULES and "out" not in kwargs:
            result = op(*arguments, **kwargs)
            refuse_inexact(self.recorder, name, result, arguments, kwargs)
            RULES[name](self.recorder, result, *arguments, **kwargs)
            return guard_integers(self.recorder, name, result)
        was_decomposing, self._decomposing = self._decomposing, True
        with self:
            result = _decompositions().get(op, op.decompose)(*arguments, **kwargs)
        self._decomposing = was_decomposing
        if result is NotImplemented:
            raise RefusedError(name.strip("_"))
        return result


def _slopes_of(mask: Tensor, is_causal: bool, shape: torch.Size) -> tuple[float, ...] | None:
    """Return each head's slope if an attention mask is causal, and falls evenly with distance. `shape` is the keys'."""
    tokens = shape[-2]
    ahead = torch.arange(tokens) - torch.arange(tokens)[:, None]
    bias = torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask.float()
    bias = bias.expand(*shape[:-1], tokens).reshape(-1, tokens, tokens)
    bias = bias.masked_fill(ahead > 0, -math.inf) if is_causal else bias
    slopes = -bias[:, min(1, tokens - 1), 0]
    expected = (slopes[:, None, None] * ahead).masked_fill(ahead > 0, -math.inf)
    return tuple(slopes.tolist()) if torch.allclose(bias, expected, rtol=1e-6, atol=0) else None


class _TracedCalls(Intercept):
    """Records dropout and causal attention as single statements, and refuses reads of values that bypass ATen."""

    def __init__(self, ops: _OpTracer) -> None:
        super().__init__(batch=1)
        self._ops, self._recorder = ops, ops.recorder

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.tolist, Tensor.numpy, Tensor.__array__) and self._recorder.buffer_of(arguments[0]):
            raise RefusedError(ON_THE_HOST)
        return super().__torch_function__(function, types, arguments, kwargs)

    def drop(self, x: Tensor, rate: float, site: int) -> Tensor:
        mask = torch.ones(x.shape[1:])
        self._recorder.add(DropoutStatement(self._recorder.bind(mask, lanes=True), rate, site, range(len(mask))))
        return x * mask

    def _attention(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, dropout_p: float = 0.0,
        is_causal: bool = False, scale: float | None = None, enable_gqa: bool = False,
    ) -> Tensor:  # fmt: skip
        """Record attention as one statement also if a constant mask makes it causal, with or without ALiBi's bias."""
        fits = query.shape == key.shape == value.shape and query.ndim > 2 and dropout_p < 1
        is_constant = attn_mask is not None and not self._recorder.buffer_of(attn_mask)
        if not (fits and is_constant and (slopes := _slopes_of(attn_mask, is_causal, query.shape))):  # type: ignore[arg-type]
            return super()._attention(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
        scaled = query if scale is None else query * (scale * math.sqrt(query.shape[-1]))
        q, k, v = (x.reshape(1, -1, *x.shape[-2:]) for x in (scaled, key, value))
        return self.attend_causally(q, k, v, dropout_p, self._next_site(dropout_p), slopes).reshape(query.shape)

    def attend_causally(
        self, q: Tensor, k: Tensor, v: Tensor, rate: float, site: int, slopes: tuple[float, ...] = ()
    ) -> Tensor:
        q, k, v = (x[0].clone(memory_format=torch.contiguous_format) for x in (q, k, v))
        self._ops.paused = True
        # A placeholder for the result, laid out so that joining the heads is a view.
        out = (q + k + v).transpose(0, 1).clone(memory_format=torch.contiguous_format).transpose(0, 1)
        queries, keys, values = map(self._in_lanes, (q, k, v))
        self._ops.paused = False
        heads, tokens, _ = out.shape
        written = self._recorder.bind(
            out,
            lanes=True,
            depends_on_weights=True,
            needs_grad=any(view.buffer.needs_grad for view in (queries, keys, values)),
        )
        slopes = slopes or (0.0,) * heads
        self._recorder.add(AttentionStatement(queries, keys, values, written, range(tokens), slopes, rate, site))
        return out[None]

    def _in_lanes(self, x: Tensor) -> BufferView:
        """Copy `x` to a new buffer with lanes, which the attention kernel needs even if `x` is a constant."""
        copy = torch.zeros(x.shape)
        view = self._recorder.bind(copy, lanes=True)
        self._recorder.write(copy, self._recorder.value(x))
        return view


def trace(model: ModelSpec, module: nn.Module, training: bool) -> Traced:
    """Record the module's forward pass in training or evaluation mode. Raise `RefusedError` if it is unsupported."""
    recorder, layout, start = Recorder(), model.layout, 0
    for name, shape, _ in model.parameters:
        parameter = module.get_parameter(name)
        parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)  # no shared storage
        if parameter.numel():
            recorder.bind(parameter, needs_grad=True, depends_on_weights=True, region="params", start=start)
        start += torch.Size(shape).numel()
    if layout.symbols and layout.features > MAX_EXACT_INTEGER:
        raise RefusedError(f"integers larger than {MAX_EXACT_INTEGER:,}")
    inputs = model.examples(1).clone()
    input_view = recorder.bind(inputs, lanes=True, materialised=True)
    ops = _OpTracer(recorder)
    without_onednn = torch.backends.mkldnn.flags(False, allow_tf32=None)  # oneDNN's LSTM is one opaque op
    with (
        running(module, training),
        module_context(model.cls),
        torch.enable_grad(),
        without_onednn,
        _TracedCalls(ops) as calls,
        ops,
    ):
        outputs = calls.read(module, inputs, layout)[0].clone(memory_format=torch.contiguous_format)
        if model.info.has_penalty:
            outputs = torch.cat([outputs.flatten(), calls.mean_penalty(outputs)[None] if training else torch.zeros(1)])
    return _traced(recorder, input_view.buffer, outputs)


def trace_loss(loss: UserLoss) -> Traced:
    """Record a user-defined loss. Raise `RefusedError` if it is unsupported."""
    recorder, (outputs, data) = Recorder(), loss.example(1)
    flags = dict(lanes=True, materialised=True)
    predictions = recorder.bind(outputs.requires_grad_(), needs_grad=True, depends_on_weights=True, **flags).buffer
    data_buffer = recorder.bind(data, **flags).buffer
    ops = _OpTracer(recorder)
    with GLOBAL_STATE, torch.enable_grad(), _TracedCalls(ops), ops:
        losses = loss(outputs, data)[0].clone(memory_format=torch.contiguous_format)
    return _traced(recorder, data_buffer, losses)._replace(predictions=predictions)


def _traced(recorder: Recorder, inputs: Buffer, outputs: Tensor) -> Traced:
    """Finish a recording, by copying the outputs to a buffer of their own."""
    output_copy = torch.zeros(outputs.shape)
    output_view = recorder.bind(output_copy, lanes=True, materialised=True)
    recorder.write(output_copy, recorder.value(outputs.detach()))
    constants = [(buffer, data) for data, buffer in recorder.constants.items()]
    return Traced(recorder.statements, inputs, output_view.buffer, constants)
