"""The rules that translate ATen ops into loops, keyed by the ops' names.

An elementwise op is an entry of `ELEMENTWISE`, which builds an expression from its arguments:

    "silu": lambda x: x * sigmoid(x)

Any other op has a function in `RULES`. It receives the recorder `r`, the tensor `out` that PyTorch really computed, and
the op's arguments, and records how to compute `out`. Rules reshape the real tensors with PyTorch's view ops to get the
strides that they need. An op with no rule is traced through PyTorch's decomposition of it.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fasticl.backends.compiler.recorder import Recorder, RefusedError
from fasticl.backends.compiler.scalars import equal, exp, greater, log, sigmoid, sqrt, stop, where
from fasticl.backends.compiler.values import BufferView, apply

Rule = Callable[..., None]
AxisList = int | Sequence[int] | None


def _truncate(x: Any) -> Any:
    return where(greater(0, x), -apply("floor", -x), apply("floor", x))


def _divide(a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return a / b if isinstance(a, BufferView) else apply("divide", a, b)
    return apply("quotient", a, b) if rounding_mode == "floor" else _truncate(apply("divide", a, b))


def _multiply(a: Any, b: Any) -> Any:
    """Multiply, rounding the product as PyTorch does unless a factor depends on the weights.

    Arithmetic on the inputs alone may land exactly on a later threshold, as `t * 0.1 - 0.5` does for the token 5. A
    fused multiply-add would miss it.
    """
    is_weighted = any(isinstance(factor, BufferView) and factor.buffer.depends_on_weights for factor in (a, b))
    return a * b if is_weighted else apply("exact_product", a, b)


def _round(x: Any, decimals: int = 0) -> Any:
    return apply("round", x * 10.0**decimals) / 10.0**decimals


def _power(x: Any, exponent: Any) -> Any:
    if isinstance(exponent, BufferView) or not isinstance(x, BufferView):
        return apply("power", x, exponent)
    if exponent in (1, 2, 3, 4):
        return math.prod([x] * int(exponent))  # type: ignore[type-var]
    roots = {0.5: sqrt(x), -0.5: apply("rsqrt", x), -1: 1 / x}
    return roots.get(exponent, apply("power", x, exponent))


def _slope_at_a_bound(is_tensor: bool) -> float:
    """Measure the derivative of `clamp` exactly at its bound, which differs between PyTorch's releases."""
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.zeros(1, requires_grad=True)
        (x.clamp(min=torch.zeros(1)) if is_tensor else x.clamp(min=0)).sum().backward()
    return 0.0 if x.grad is None else x.grad.item()


_SLOPES_AT_A_BOUND = {is_tensor: _slope_at_a_bound(is_tensor) for is_tensor in (False, True)}


def _clamp_one_side(x: Any, bound: Any, slope: float, sign: int) -> Any:
    """Clamp `x` from below if `sign` is 1, or from above if it is -1. `slope` is the derivative at the bound."""
    low, high = (x, bound)[::sign]
    if slope in (0, 1):
        return where(greater(high, low) if slope else apply("at_least", high, low), bound, x)
    return where(
        greater(high, low), bound, where(equal(x, bound), apply("valued", x, slope * x + (1 - slope) * bound), x)
    )


def _clamp(x: Any, low: Any = None, high: Any = None, slope: float = 1) -> Any:
    x = x if low is None else _clamp_one_side(x, low, slope, 1)
    return x if high is None else _clamp_one_side(x, high, slope, -1)


def _gelu(x: Any, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return x * sigmoid(x * (math.sqrt(8 / math.pi) + math.sqrt(8 / math.pi) * 0.044715 * x * x))
    return x * (0.5 + 0.5 * apply("erf", x * math.sqrt(0.5)))


def _elu(x: Any, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    above = greater(x, 0)
    return scale * where(above, x, alpha * apply("expm1", where(above, 0, x) * input_scale))


def _root(x: Any) -> Any:
    """Return a square root whose derivative at 0 is 0, as in PyTorch's norms."""
    return where(equal(x, 0), 0, sqrt(where(equal(x, 0), 1, x)))


_SAME_NAME = "abs cos erf exp expm1 floor log log1p maximum relu rsqrt sigmoid sin sqrt tanh where"  # as in SCALARS
# Each function takes the op's arguments as expressions. Booleans are 1 or 0, and integers are floats.
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: partial(apply, name) for name in _SAME_NAME.split()},
    "clone": lambda x, **_: x,
    "add": lambda a, b, alpha=1: a + b * alpha,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "mul": _multiply,
    "div": _divide,
    "floor_divide": partial(_divide, rounding_mode="floor"),
    "remainder": partial(apply, "remainder"),
    "neg": lambda x: -x,
    "reciprocal": lambda x: 1 / x,
    "pow": _power,
    "addcmul": lambda x, a, b, value=1: x + a * b * value,
    "lerp": lambda a, b, weight: a + weight * (b - a),
    "log2": lambda x: log(x) / math.log(2),
    "exp2": lambda x: exp(x * math.log(2)),
    "ceil": lambda x: -apply("floor", -x),
    "trunc": _truncate,
    "round": _round,
    "sign": lambda x: greater(x, 0) - greater(0, x),  # type: ignore[operator]
    "minimum": lambda a, b: -apply("maximum", -a, -b),
    "hardtanh": lambda x, low=-1, high=1: where(greater(x, low), where(greater(high, x), x, high), low),
    "gelu": _gelu,
    "silu": lambda x: x * sigmoid(x),
    "mish": lambda x: x * apply("tanh", apply("softplus", x)),
    "elu": _elu,
    "leaky_relu": lambda x, slope=0.01: where(greater(x, 0), x, x * slope),
    "softplus": lambda x, beta=1, limit=20: where(greater(x * beta, limit), x, apply("softplus", x * beta) / beta),
    "log_sigmoid_forward": lambda x: -apply("softplus", -x),
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "gt": greater,
    "lt": lambda a, b: greater(b, a),
    "ge": partial(apply, "at_least"),
    "le": lambda a, b: apply("at_least", b, a),
    "eq": equal,
    "ne": lambda a, b: 1 - equal(a, b),  # type: ignore[operator]
    "isnan": lambda x: 1 - equal(x, x),  # type: ignore[operator]
    "logical_not": lambda x: equal(x, 0),
    "logical_and": lambda a, b: where(a, where(b, 1, 0), 0),
    "logical_or": lambda a, b: where(a, 1, where(b, 1, 0)),
}
RULES: dict[str, Rule] = {}


def _rule(*names: str) -> Callable[[Rule], Rule]:
    """Register the decorated function as the rule for the named ops."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def _elementwise(name: str, r: Recorder, out: Any, *arguments: Any, **kwargs: Any) -> None:
    out = out[0] if isinstance(out, tuple) else out
    if name.startswith("bitwise_") and out.dtype != torch.bool:
        raise RefusedError(f"{name} on integers")
    function = ELEMENTWISE[name.replace("bitwise_", "logical_")]
    value = function(*map(r.value, arguments), **{key: r.value(given) for key, given in kwargs.items()})
    r.write(out, where(value, 1, 0) if out.dtype == torch.bool and name in ("add", "maximum") else value)


RULES.update({name: partial(_elementwise, name) for name in (*ELEMENTWISE, "bitwise_not", "bitwise_and", "bitwise_or")})


@_rule("clamp", "clamp_min")
def _clamped(r: Recorder, out: Tensor, x: Tensor, low: Any = None, high: Any = None) -> None:
    slope = _SLOPES_AT_A_BOUND[isinstance(low, Tensor) or isinstance(high, Tensor)]
    r.write(out, _clamp(r.value(x), r.value(low), r.value(high), slope))


RULES.update(clamp_max=lambda r, out, x, high: _clamped(r, out, x, None, high))


@_rule("_to_copy")
def _convert(r: Recorder, out: Tensor, x: Any, **_: Any) -> None:
    value = r.value(x)
    if out.dtype == torch.bool:
        value = where(value, 1, 0)
    elif isinstance(x, Tensor) and x.is_floating_point() and not out.is_floating_point():
        value = _truncate(value)
    r.write(out, value)


@_rule("copy", "fill", "zero")
def _replace(r: Recorder, out: Tensor, _: Tensor, source: Any = 0, non_blocking: bool = False) -> None:
    _convert(r, out, source)


def _triangle(r: Recorder, out: Tensor, x: Tensor, diagonal: int = 0, *, name: str) -> None:
    r.write(out, where(r.value(getattr(torch.ones(x.shape[-2:]), name)(diagonal)), r.value(x), 0))


RULES.update({name: partial(_triangle, name=name) for name in ("tril", "triu")})


@_rule("mm", "bmm")
def _product(r: Recorder, out: Tensor, a: Tensor, b: Tensor) -> None:
    """Record a matrix product as an elementwise product over [..., rows, columns, inner], summed along `inner`."""
    r.write(out[..., None], r.view(a[..., None, :]) * r.view(b.mT[..., None, :, :]))


@_rule("addmm", "baddbmm")
def _affine(r: Recorder, out: Tensor, bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> None:
    _product(r, product := torch.zeros_like(out), a, b)
    r.write(out, r.view(product) * alpha + (r.value(bias) * beta if beta else 0))


@_rule("mv", "dot")
def _with_vector(r: Recorder, out: Tensor, a: Tensor, b: Tensor) -> None:
    r.write(out[..., None], r.view(a) * r.view(b))


def _reduced_shape(x: Tensor, axes: AxisList) -> list[int]:
    """Return the shape of a reduction of `x` with `keepdim=True`. No axes means all axes."""
    axes = [axes] if isinstance(axes, int) else axes or range(x.ndim)
    return [1 if axis in axes or axis - x.ndim in axes else size for axis, size in enumerate(x.shape)]


def _reduce(r: Recorder, x: Tensor, axes: AxisList, value: Any, largest: bool = False) -> Any:
    """Record the sum of `value`, which has the shape of `x`, along `axes`, and return a view of the result.

    With `largest`, record the maximum instead, through which no gradient flows.
    """
    return r.view(r.stored(_reduced_shape(x, axes), stop(value) if largest else value, x.shape, largest=largest))


def _mean(r: Recorder, x: Tensor, axes: AxisList, value: Any, correction: float = 0) -> Any:
    kept = _reduced_shape(x, axes)
    return r.view(r.stored(kept, _reduce(r, x, axes, value) / (x.numel() // math.prod(kept) - correction)))


def _moments(r: Recorder, x: Tensor, axes: AxisList, correction: float = 0) -> tuple[Any, Any]:
    """Record the mean and the variance along `axes`, and return their views."""
    mean = _mean(r, x, axes, r.view(x))
    centred = r.view(x) - stop(mean)  # the variance's derivative with respect to the mean is 0
    return mean, _mean(r, x, axes, centred * centred, correction)


def _is_extreme(r: Recorder, x: Tensor, axes: AxisList, sign: int) -> tuple[Any, Any]:
    """Return whether each element of `sign * x` is the maximum along `axes`, and that maximum.

    Both sides of the comparison are stored, because a recomputed value could be rounded differently.
    """
    signed = r.view(r.stored(x.shape, stop(r.view(x)) * sign))
    signed.buffer.materialised = True
    largest = _reduce(r, x, axes, signed, largest=True)
    return equal(signed, largest), largest


def _extreme(r: Recorder, x: Tensor, axes: AxisList, sign: int) -> Any:
    """Return the maximum if `sign` is 1, or the minimum if it is -1. Ties share the gradient equally."""
    wins, largest = _is_extreme(r, x, axes, sign)
    return apply("valued", largest * sign, _reduce(r, x, axes, where(wins, r.view(x), 0)) / _reduce(r, x, axes, wins))


def _first_extreme(r: Recorder, x: Tensor, axis: int | None, sign: int) -> Any:
    """Return the index of the first maximum if `sign` is 1, or of the first minimum if it is -1."""
    along = [size if kept == 1 else 1 for size, kept in zip(x.shape, _reduced_shape(x, axis))]
    negated_indices = r.value(-torch.arange(math.prod(along)).view(along))
    return -_reduce(r, x, axis, where(_is_extreme(r, x, axis, sign)[0], negated_indices, -math.inf), largest=True)


def _log_sum_exp(r: Recorder, x: Tensor, axes: AxisList) -> Any:
    largest = _reduce(r, x, axes, _clamp(r.view(x), -3e38), largest=True)  # a row may be all -inf
    return largest + log(_reduce(r, x, axes, exp(r.view(x) - largest)))


def _reduction(
    function: Callable[..., Any], r: Recorder, out: Tensor, x: Tensor, dim: AxisList = None, keepdim: bool = False,
    dtype: Any = None, **kwargs: Any,
) -> None:  # fmt: skip
    r.write(out.view(_reduced_shape(x, dim)), function(r, x, dim, **kwargs))


# Each function returns the result as an expression, with the reduced axes kept.
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "sum": lambda r, x, axes: _reduce(r, x, axes, r.view(x)),
    "mean": lambda r, x, axes: _mean(r, x, axes, r.view(x)),
    "var": lambda r, x, axes, correction=1: _moments(r, x, axes, correction)[1],
    "std": lambda r, x, axes, correction=1: _root(_moments(r, x, axes, correction)[1]),
    "amax": partial(_extreme, sign=1),
    "amin": partial(_extreme, sign=-1),
    "argmax": partial(_first_extreme, sign=1),
    "argmin": partial(_first_extreme, sign=-1),
    "logsumexp": _log_sum_exp,
    "any": lambda r, x, axes: _reduce(r, x, axes, where(r.view(x), 1, 0), largest=True),
    "all": lambda r, x, axes: 1 - _reduce(r, x, axes, equal(r.view(x), 0), largest=True),
}
RULES.update({name: partial(_reduction, function) for name, function in _REDUCTIONS.items()})


def _max(r: Recorder, out: Any, x: Tensor, dim: int | None = None, keepdim: bool = False, *, sign: int) -> None:
    if dim is None:
        return r.write(out, _extreme(r, x, None, sign))
    values, indices = (tensor.view(_reduced_shape(x, dim)) for tensor in out)
    r.write(indices, _first_extreme(r, x, dim, sign))
    _gather(r, values, x, dim, indices)


RULES.update(max=partial(_max, sign=1), min=partial(_max, sign=-1))


@_rule("linalg_vector_norm")
def _norm(r: Recorder, out: Tensor, x: Tensor, order: float = 2, dim: AxisList = None, *_: Any, **kwargs: Any) -> None:
    if order not in (1, 2):
        raise RefusedError(f"a norm of order {order}")
    total = _reduce(r, x, dim, apply("abs", r.view(x)) if order == 1 else r.view(x) * r.view(x))
    r.write(out.view(_reduced_shape(x, dim)), total if order == 1 else _root(total))


def _softmax(r: Recorder, out: Tensor, x: Tensor, dim: int, *_: Any, safe: bool = False) -> None:
    """Record a softmax. With `safe`, which attention uses, a fully masked row gives zeros instead of NaN."""
    largest = _reduce(r, x, dim, _clamp(r.view(x), -3e38) if safe else r.view(x), largest=True)
    weights = r.view(r.stored(x.shape, exp(r.view(x) - largest)))
    total = _reduce(r, x, dim, weights)
    r.write(out, weights * r.view(r.stored(_reduced_shape(x, dim), 1 / (total + equal(total, 0) if safe else total))))


RULES.update(_softmax=_softmax, _safe_softmax=partial(_softmax, safe=True))


@_rule("_log_softmax")
def _log_softmax(r: Recorder, out: Tensor, x: Tensor, dim: int, *_: Any) -> None:
    # Subtract the maximum first. Added to a large maximum, the logarithm would be lost to rounding.
    shifted = r.view(x) - _reduce(r, x, dim, r.view(x), largest=True)
    r.write(out, shifted - r.view(r.stored(_reduced_shape(x, dim), log(_reduce(r, x, dim, exp(shifted))))))


def _normed(r: Recorder, x: Tensor, axes: AxisList, eps: float) -> Any:
    mean, variance = _moments(r, x, axes)
    return (r.view(x) - mean) * r.view(r.stored(_reduced_shape(x, axes), apply("rsqrt", variance + eps)))


def _scaled(r: Recorder, value: Any, gain: Tensor | None, shift: Tensor | None) -> Any:
    return value * (1 if gain is None else r.value(gain)) + (0 if shift is None else r.value(shift))


@_rule("native_layer_norm")
def _layer_norm(r: Recorder, out: Any, x: Tensor, shape: list[int], gain: Any, shift: Any, eps: float) -> None:
    r.write(out[0], _scaled(r, _normed(r, x, range(-len(shape), 0), eps), gain, shift))


@_rule("native_group_norm")
def _group_norm(r: Recorder, out: Any, x: Tensor, gain: Any, shift: Any, *sizes: Any) -> None:
    batch, channels, _, groups, eps = sizes
    shape = batch, groups, channels // groups, -1
    gain, shift = (None if tensor is None else tensor.view(groups, -1, 1) for tensor in (gain, shift))
    r.write(out[0].view(shape), _scaled(r, _normed(r, x.view(shape), (2, 3), eps), gain, shift))


def _cumulative(r: Recorder, out: Tensor, x: Tensor, dim: int, dtype: Any = None, *, op: str) -> None:
    """Record a cumulative sum or product, as one statement for each index along `dim`."""
    totals, terms = out.unbind(dim), x.unbind(dim)
    r.write(totals[0], r.view(terms[0]))
    for before, total, term in zip(totals, totals[1:], terms[1:]):
        r.write(total, apply(op, r.view(before), r.view(term)))


RULES.update(cumsum=partial(_cumulative, op="add"), cumprod=partial(_cumulative, op="multiply"))


@_rule("cat")
def _join(r: Recorder, out: Tensor, tensors: list[Tensor], dim: int = 0) -> None:
    tensors = [tensor for tensor in tensors if tensor.numel()]
    for piece, tensor in zip(out.split([tensor.shape[dim] for tensor in tensors], dim), tensors):
        r.write(piece, r.value(tensor))


@_rule("stack")
def _stack(r: Recorder, out: Tensor, tensors: list[Tensor], dim: int = 0) -> None:
    for piece, tensor in zip(out.unbind(dim), tensors):
        r.write(piece, r.value(tensor))


@_rule("repeat")
def _repeat(r: Recorder, out: Tensor, x: Tensor, counts: list[int]) -> None:
    sizes = [*[1] * (len(counts) - x.ndim), *x.shape]
    spaced = x.view([size for length in sizes for size in (1, length)])
    r.write(out.view([size for pair in zip(counts, sizes) for size in pair]), r.view(spaced))


@_rule("constant_pad_nd")
def _pad(r: Recorder, out: Tensor, x: Tensor, pads: list[int], value: float = 0) -> None:
    for axis, (before, after) in enumerate(zip(pads[::2], pads[1::2]), 1):
        x = x.narrow(-axis, max(-before, 0), x.shape[-axis] + min(before, 0) + min(after, 0))
        first, out, last = out.split([max(before, 0), x.shape[-axis], max(after, 0)], -axis)
        r.write(first, value)
        r.write(last, value)
    r.write(out, r.value(x))


@_rule("convolution")
def _convolve(r: Recorder, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> None:
    stride, padding, dilation, transposed, _, groups = options
    if x.ndim != 3 or transposed:
        raise RefusedError("convolutions other than Conv1d")
    padded = torch.zeros(*x.shape[:2], x.shape[2] + 2 * padding[0])
    _pad(r, padded, x, [padding[0]] * 2)
    windows = padded.unfold(2, (weight.shape[2] - 1) * dilation[0] + 1, stride[0])[..., :: dilation[0]]
    windows = windows.unflatten(1, (groups, 1, -1)).transpose(3, 4)  # [batch, groups, 1, tokens, inputs, taps]
    total = torch.zeros_like(out)
    taps = r.view(weight.unflatten(0, (groups, -1, 1)))
    r.write(total.unflatten(1, (groups, -1))[..., None, None], r.view(windows) * taps)
    r.write(out, _scaled(r, r.view(total), None, None if bias is None else bias[:, None]))


def _non_negative(r: Recorder, index: Tensor) -> Tensor:
    """Return the indices with a run-time check that none is negative, for the ops that do not count from the end."""
    return r.stored(index.shape, apply("within", r.view(index), 0, math.inf)) if r.buffer_of(index) else index


@_rule("embedding")
def _embed(r: Recorder, out: Tensor, table: Tensor, tokens: Tensor, padding: int = -1, *options: bool) -> None:
    if any(options):
        raise RefusedError("an embedding with scale_grad_by_freq or sparse")
    if padding >= 0:
        fixed = r.view(torch.arange(len(table))[:, None] == padding)
        table = r.stored(table.shape, where(fixed, stop(r.view(table)), r.view(table)))
    r.look_up(out, table, {0: _non_negative(r, tokens)[..., None]}, {1: out.ndim - 1})


@_rule("gather")
def _gather(r: Recorder, out: Tensor, x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> None:
    r.look_up(
        out, x, {dim % x.ndim: _non_negative(r, index)}, {axis: axis for axis in range(x.ndim) if axis != dim % x.ndim}
    )


@_rule("index_select")
def _select(r: Recorder, out: Tensor, x: Tensor, dim: int, index: Tensor) -> None:
    _gather(r, out, x, dim, index.view(-1)[(..., *[None] * (x.ndim - 1 - dim % x.ndim))])


@_rule("flip")
def _flip(r: Recorder, out: Tensor, x: Tensor, dims: list[int]) -> None:
    backwards = {d % x.ndim: torch.arange(x.shape[d]).flip(0)[(..., *[None] * (x.ndim - 1 - d % x.ndim))] for d in dims}
    r.look_up(out, x, backwards, {axis: axis for axis in range(x.ndim) if axis not in backwards})


@_rule("index", "_unsafe_index")
def _index(r: Recorder, out: Tensor, x: Tensor, index_list: list[Tensor | None]) -> None:
    indices = {axis: index for axis, index in enumerate(index_list) if index is not None}
    if any(index.dtype == torch.bool for index in indices.values()):
        raise RefusedError("indexing by a mask")
    others = [axis for axis in range(x.ndim) if axis not in indices]
    # As in NumPy, the axes of the indices replace the indexed axes if those are adjacent, and otherwise come first.
    before = min(indices) if max(indices) - min(indices) < len(indices) else 0
    out_axes = {axis: i if i < before else i + out.ndim - len(others) for i, axis in enumerate(others)}
    widened = (..., *[None] * (len(others) - before))
    r.look_up(out, x, {axis: index[widened] for axis, index in indices.items()}, out_axes)
