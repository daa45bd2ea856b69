"""Finds the elements of each buffer that depend on the tokens after a prefix.

The pass walks forwards from the input. An element depends on those tokens if any element that it is computed from does.
Masks are the exception, so the pass also follows the elements that a constant makes 0 or minus infinity whatever the
prompt is. In

    (scores + mask).softmax(-1) @ values

a masked score is minus infinity, its weight is 0, and the output therefore does not depend on the value that this
weight multiplies. Those rules hold for all numbers, except where PyTorch's result would be NaN, as in `0 * inf`.

A finite mask, such as -1e9, gives a weight of 0 only while the row's largest score is far above it. The pass adds a
run-time check of that to the softmax.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, reduce

import numpy as np
from numpy.typing import NDArray

from fasticl.backends.compiler.narrow import Masks
from fasticl.backends.compiler.scalars import exp, needs_grad
from fasticl.backends.compiler.statements import AttentionStatement, Loop, Traced
from fasticl.backends.compiler.values import Buffer, BufferView, Expression, Mask, Op, apply

# What is known of each element. All kinds but `_DEPENDENT` are equal in all the prompts that have the same prefix.
_SHARED, _DEPENDENT, _ZERO, _MINUS_INFINITY, _FINITE_MASK, _NEGATIVE, _POSITIVE, _ONE = np.arange(8, dtype=np.int8)
_HIGHEST_MASK, _LOWEST_SCORE = -1e4, -9e3  # the exponential of their difference is 0
Kinds = NDArray[np.int8]


def _same_number(a: Kinds, b: Kinds) -> Mask:
    return (a == b) & ((a == _ZERO) | (a == _ONE) | (a == _MINUS_INFINITY))


# For each scalar function, pairs of a condition on its arguments' kinds and the kind of its result. The last pair that
# holds applies.
_RULES: dict[str, Callable[..., list[tuple[object, object]]]] = {
    "add": lambda a, b: [(a == _ZERO, b), (b == _ZERO, a), (a == _MINUS_INFINITY, a), (b == _MINUS_INFINITY, b)],
    "subtract": lambda a, b: [((b == _ZERO) | (a == _MINUS_INFINITY), a)],
    "multiply": lambda a, b: [
        ((a == _MINUS_INFINITY) & (b >= _POSITIVE), a),
        ((b == _MINUS_INFINITY) & (a >= _POSITIVE), b),
        ((a == _ZERO) | (b == _ZERO), _ZERO),
    ],
    "divide": lambda a, b: [((a == _ZERO) | ((a == _MINUS_INFINITY) & (b >= _POSITIVE)), a)],
    "where": lambda condition, a, b: [(_same_number(a, b), a), (condition == _ZERO, b), (condition > _ZERO, a)],
    "equal": lambda a, b: [((a >= _ZERO) & (b >= _ZERO) & (a != b), _ZERO), (_same_number(a, b), _ONE)],
    "stop": lambda x: [(True, x)],
    **dict.fromkeys(("exp", "sigmoid"), lambda x: [(x == _MINUS_INFINITY, _ZERO)]),
    **dict.fromkeys(("negate", "abs", "tanh"), lambda x: [(x == _ZERO, x)]),
    "relu": lambda x: [((x == _ZERO) | (x == _MINUS_INFINITY), _ZERO)],
}
_RULES["exact_product"] = _RULES["multiply"]


def _kinds_of_numbers(numbers: NDArray[np.float32]) -> Kinds:
    normal = np.abs(numbers) >= np.finfo(np.float32).tiny  # the kernels take smaller numbers for 0
    cases = [
        (numbers == 0, _ZERO),
        (numbers == 1, _ONE),
        (numbers == -np.inf, _MINUS_INFINITY),
        (numbers <= _HIGHEST_MASK, _FINITE_MASK),
        (normal & (numbers > 0), _POSITIVE),
        (normal & (numbers < 0), _NEGATIVE),
    ]
    return np.select([holds for holds, _ in cases], [kind for _, kind in cases], _SHARED)


@lru_cache(maxsize=256)
def _kind_of_number(number: float) -> Kinds:
    with np.errstate(over="ignore"):
        return _kinds_of_numbers(np.array(number, np.float32))


def _collapsed(kinds: Kinds) -> Kinds:
    """Return the array with size 1 along each axis where it is constant, which keeps a product's array small."""
    for axis in (axis for axis, size in enumerate(kinds.shape) if size > 1):
        first = kinds.take([0], axis)
        kinds = first if (kinds == first).all() else kinds
    return kinds


def _kinds_of(value: Expression, known: dict[Buffer, Kinds]) -> Kinds:
    """Return the kind of an expression in each iteration of its loop, as an array that broadcasts to the loop."""
    if isinstance(value, BufferView):
        return _collapsed(value.of(known[value.buffer])) if value.buffer in known else np.array(_SHARED)
    if not isinstance(value, Op):
        return _kind_of_number(value)
    arguments = [_kinds_of(argument, known) for argument in value.arguments]
    kinds = np.where(reduce(np.logical_or, (each == _DEPENDENT for each in arguments)), _DEPENDENT, _SHARED)
    for holds, kind in _RULES[value.name](*arguments) if value.name in _RULES else ():
        kinds = np.where(holds, kind, kinds)  # type: ignore[call-overload]
    return kinds


def _loop_kinds(loop: Loop, known: dict[Buffer, Kinds]) -> Kinds:
    """Return the kinds of a loop's output."""
    kinds, out = _kinds_of(loop.value, known), loop.out
    if loop.elementwise:
        return kinds
    for _, index in loop.lookups:
        kinds = np.where(_kinds_of(index, known) == _DEPENDENT, _DEPENDENT, kinds)
    summed = tuple(axis for axis in range(kinds.ndim) if not out.strides[axis])
    result = np.where((kinds == _DEPENDENT).any(summed, keepdims=True), _DEPENDENT, _SHARED)
    for kind in (_ZERO, _FINITE_MASK) if loop.largest else (_ZERO,):
        result = np.where((kinds == kind).all(summed, keepdims=True), kind, result)
    return result


def _with_finite_mask(loop: Loop, known: dict[Buffer, Kinds]) -> tuple[Loop, Kinds] | None:
    """If the loop is a softmax's `exp(score - largest)` with a finite mask, return it with its check, and its kinds.

    The result is also None if a row is all masked, since the softmax then attends to every token.
    """
    match loop.value:
        case Op("exp", (Op("subtract", (score, largest)),)) if loop.elementwise and not needs_grad(largest):
            is_masked = _kinds_of(score, known) == _FINITE_MASK
            if is_masked.any() and (_kinds_of(largest, known) <= _DEPENDENT).all():
                checked = exp(apply("subtract", score, apply("within", largest, _LOWEST_SCORE, np.inf)))
                return replace(loop, value=checked), np.where(is_masked, _ZERO, _loop_kinds(loop, known))
    return None


def _attention_kinds(attention: AttentionStatement, known: dict[Buffer, Kinds]) -> Kinds:
    """Return the kinds of attention's output: it is dependent from the first token with a dependent input on."""
    tokens = np.zeros(attention.k.sizes[1], bool)
    for view in (view for view in attention.reads if view.buffer in known):
        tokens |= (view.of(known[view.buffer]) == _DEPENDENT).any((0, 2))
    return np.where(np.logical_or.accumulate(tokens), _DEPENDENT, _SHARED)[None, :, None]


def dependent_elements(traced: Traced, first: int) -> tuple[Masks, list[Loop | AttentionStatement]]:
    """Return each buffer's mask of the elements that depend on the input's elements from `first` on.

    Also return the forward pass, with the run-time checks that the masks rely on. It must have no dropout.
    """
    known = {buffer: _kinds_of_numbers(np.frombuffer(data, np.float32)) for buffer, data in traced.constants}
    known[traced.input] = np.where(np.arange(traced.input.size) < first, _SHARED, _DEPENDENT)
    forward: list[Loop | AttentionStatement] = []
    for statement in traced.statements:
        if isinstance(statement, Loop):
            statement, kinds = _with_finite_mask(statement, known) or (statement, _loop_kinds(statement, known))
        else:
            assert isinstance(statement, AttentionStatement)
            kinds = _attention_kinds(statement, known)
        forward.append(statement)
        out = statement.out
        if out.buffer not in known and (kinds != _SHARED).any():
            known[out.buffer] = np.full(out.buffer.size, _SHARED)
        if out.buffer in known:
            out.of(known[out.buffer])[...] = kinds
    masks = Masks()
    masks.update({buffer: kinds == _DEPENDENT for buffer, kinds in known.items()})
    return masks, forward
