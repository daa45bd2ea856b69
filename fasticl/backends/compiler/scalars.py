"""The scalar functions from which all expressions are built, each with its C++ and its derivative.

`SCALARS` is the only place where a derivative is written down. `derivatives` applies the chain rule to a whole
expression: for `x * w` and an incoming gradient `g`, it returns `{x: g * w, w: g * x}`.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from fasticl.backends.compiler.values import BufferView, Expression, Op, apply, parts

where, greater, equal, stop = (partial(apply, name) for name in ("where", "greater", "equal", "stop"))
exp, log, sqrt, sigmoid = (partial(apply, name) for name in ("exp", "log", "sqrt", "sigmoid"))


class Scalar(NamedTuple):
    """A scalar function.

    `code` is its C++, with `{}` for each argument. `backward(g, y, *arguments)` takes the gradient `g` of the result
    `y`, and returns each argument's gradient, or None for an argument that has none. Without `backward`, the function
    stops the gradient. A `costly` function is slow enough that storing its result beats computing it twice.
    """

    code: str
    backward: Callable[..., tuple[Any, ...]] | None = None
    costly: bool = False


def _maximum_backward(g: Any, y: Expression, a: Expression, b: Expression) -> tuple[Expression, Expression]:
    """Return the gradients of `maximum`. A tie gives half to each argument, as in PyTorch."""
    tie = where(equal(a, b), 0.5 * g, 0)
    return where(greater(a, b), g, tie), where(greater(b, a), g, tie)


SCALARS = {
    "total": Scalar("total"),
    "stop": Scalar("{}"),  # stops the gradient, like `detach`
    "add": Scalar("{} + {}", lambda g, y, a, b: (g, g)),
    "subtract": Scalar("{} - {}", lambda g, y, a, b: (g, -g)),
    "negate": Scalar("-{}", lambda g, y, x: (-g,)),
    "multiply": Scalar("{} * {}", lambda g, y, a, b: (g * b, g * a)),
    "exact_product": Scalar("{} * {} + 0.f"),  # `+ 0.f` keeps the C++ compiler from fusing it with a later sum
    "valued": Scalar("{}", lambda g, y, a, b: (None, g)),  # has the value of a, but sends the gradient to b
    "within": Scalar("within({}, {}, {}, fault)"),  # x, with a fault if it is outside [low, high]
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
    "maximum": Scalar("larger({}, {})", _maximum_backward),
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
_APPROXIMATE = set("rsqrt exp expm1 log log1p power sigmoid softplus tanh erf sin cos".split())  # noqa: SIM905


def approximate(value: Expression) -> bool:
    """Return whether the expression's last bits may differ from PyTorch's."""
    return any(
        part.name in _APPROXIMATE if isinstance(part, Op) else isinstance(part, BufferView) and part.buffer.approximate
        for part in parts(value)
    )


def needs_grad(value: Expression) -> bool:
    """Return whether a gradient flows through the expression to any of its views."""
    if isinstance(value, Op):
        return SCALARS[value.name].backward is not None and any(map(needs_grad, value.arguments))
    return isinstance(value, BufferView) and value.buffer.needs_grad


def costly(value: Expression) -> bool:
    """Return whether the expression contains a costly function."""
    return any(isinstance(part, Op) and SCALARS[part.name].costly for part in parts(value))


def derivatives(value: Expression, gradient: Expression, result: Expression) -> dict[BufferView, Expression]:
    """Apply the chain rule: given the `gradient` of `value`, return the gradient of each view that it reads.

    `result` is used wherever a derivative needs the value itself, so that a stored result is not computed again.
    """
    grad_of: dict[Expression, Any] = {value: gradient}
    for part in reversed(list(dict.fromkeys(_post_order(value)))):  # each part after all of its users
        if isinstance(part, Op) and part in grad_of and (backward := SCALARS[part.name].backward):
            grads = backward(grad_of[part], result if part == value else part, *part.arguments)
            for argument, grad in zip(part.arguments, grads):
                if grad is not None and needs_grad(argument):
                    grad_of[argument] = grad_of[argument] + grad if argument in grad_of else grad
    return {part: grad for part, grad in grad_of.items() if isinstance(part, BufferView) and part.buffer.needs_grad}


def _post_order(value: Expression) -> Iterator[Expression]:
    """Yield each subexpression after its arguments."""
    for argument in value.arguments if isinstance(value, Op) else ():
        yield from _post_order(argument)
    yield value
