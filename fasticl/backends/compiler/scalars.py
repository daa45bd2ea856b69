"""The functions of one number that all elementwise ops come down to: their C++, and their derivatives."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from fasticl.backends.compiler.values import BufferView, Expression, Op, apply, parts

where, greater, equal, stop = (partial(apply, name) for name in ("where", "greater", "equal", "stop"))
exp, log, sqrt, sigmoid = (partial(apply, name) for name in ("exp", "log", "sqrt", "sigmoid"))


class Scalar(NamedTuple):
    code: str
    slopes: Callable[..., tuple[Any, ...]] | None = None  # (gradient, result, *arguments) to each argument's gradient
    costly: bool = False


def _larger(g: Any, y: Expression, a: Expression, b: Expression) -> tuple[Expression, Expression]:
    tie = where(equal(a, b), 0.5 * g, 0)
    return where(greater(a, b), g, tie), where(greater(b, a), g, tie)


SCALARS = {
    "total": Scalar("total"),
    "stop": Scalar("{}"),
    "add": Scalar("{} + {}", lambda g, y, a, b: (g, g)),
    "subtract": Scalar("{} - {}", lambda g, y, a, b: (g, -g)),
    "negate": Scalar("-{}", lambda g, y, x: (-g,)),
    "multiply": Scalar("{} * {}", lambda g, y, a, b: (g * b, g * a)),
    "exact_product": Scalar("{} * {} + 0.f"),  # which the C++ compiler cannot fuse with a sum that follows
    "valued": Scalar("{}", lambda g, y, value, sloped: (None, g)),  # the first's value, with the second's gradient
    "within": Scalar("within({}, {}, {}, fault)"),
    "divide": Scalar("{} / {}", lambda g, y, a, b: (g / b, -(g / b) * y), costly=True),
    "greater": Scalar("mask_to_float({} > {})"),
    "at_least": Scalar("mask_to_float({} >= {})"),
    "equal": Scalar("mask_to_float({} == {})"),
    "floor": Scalar("round_down({})"),
    "round": Scalar("round_to_even({})"),
    "quotient": Scalar("floor_quotient({}, {})", costly=True),
    "remainder": Scalar("remainder_of({}, {})", lambda g, y, a, b: (g, -g * apply("quotient", a, b)), costly=True),
    "where": Scalar("{} != 0 ? {} : {}", lambda g, y, c, a, b: (None, where(c, g, 0), where(c, 0, g))),
    "relu": Scalar("relu({})", lambda g, y, x: (where(greater(y, 0), g, 0),)),
    "maximum": Scalar("larger({}, {})", _larger),
    "abs": Scalar("magnitude({})", lambda g, y, x: (g * (greater(x, 0) - greater(0, x)),)),
    "sqrt": Scalar("square_root({})", lambda g, y, x: (0.5 * g / y,), costly=True),
    "rsqrt": Scalar("1.f / square_root({})", lambda g, y, x: (-0.5 * g * y * y * y,), costly=True),
    "exp": Scalar("exponential({})", lambda g, y, x: (g * y,), costly=True),
    "expm1": Scalar("exponential_minus_one({})", lambda g, y, x: (g * (y + 1),), costly=True),
    "log": Scalar("any_logarithm({})", lambda g, y, x: (g / x,), costly=True),
    "log1p": Scalar("logarithm_of_one_plus({})", lambda g, y, x: (g / (x + 1),), costly=True),
    "power": Scalar(
        "power({}, {})",
        lambda g, y, x, p: (g * p * apply("power", x, p - 1), where(equal(x, 0), 0, g * y * log(x))),
        costly=True,
    ),
    "sigmoid": Scalar("1.f / (1.f + exponential(-{}))", lambda g, y, x: (g * y * (1 - y),), costly=True),
    "softplus": Scalar("softplus({})", lambda g, y, x: (g * sigmoid(x),), costly=True),
    "tanh": Scalar("exact_tanh({})", lambda g, y, x: (g * (1 - y * y),), costly=True),
    "erf": Scalar("error_function({})", lambda g, y, x: (g * (2 / math.sqrt(math.pi)) * exp(-(x * x)),), costly=True),
    "sin": Scalar("sine({})", lambda g, y, x: (g * apply("cos", x),), costly=True),
    "cos": Scalar("cosine({})", lambda g, y, x: (-g * apply("sin", x),), costly=True),
}
_ROUGH = set("rsqrt exp expm1 log log1p power sigmoid softplus tanh erf sin cos".split())  # noqa: SIM905


def rough(value: Expression) -> bool:
    """Whether its last bits may not be PyTorch's."""
    return any(
        part.name in _ROUGH if isinstance(part, Op) else isinstance(part, BufferView) and part.buffer.rough
        for part in parts(value)
    )


def learns(value: Expression) -> bool:
    if isinstance(value, Op):
        return SCALARS[value.name].slopes is not None and any(map(learns, value.arguments))
    return isinstance(value, BufferView) and value.buffer.learns


def costly(value: Expression) -> bool:
    return any(isinstance(part, Op) and SCALARS[part.name].costly for part in parts(value))


def derivatives(value: Expression, gradient: Expression, result: Expression) -> dict[BufferView, Expression]:
    """The chain rule: what each view in `value` gets of `gradient`. `result` stands for the value itself."""
    owed: dict[Expression, Any] = {value: gradient}
    for part in reversed(list(dict.fromkeys(_inside_out(value)))):  # each after all that use it
        if isinstance(part, Op) and part in owed and (slopes := SCALARS[part.name].slopes):
            shares = slopes(owed[part], result if part == value else part, *part.arguments)
            for argument, share in zip(part.arguments, shares):
                if share is not None and learns(argument):
                    owed[argument] = owed[argument] + share if argument in owed else share
    return {part: share for part, share in owed.items() if isinstance(part, BufferView) and part.buffer.learns}


def _inside_out(value: Expression) -> Iterator[Expression]:
    for argument in value.arguments if isinstance(value, Op) else ():
        yield from _inside_out(argument)
    yield value
