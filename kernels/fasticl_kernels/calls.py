"""Records calls to the public ops, so that exactly the kernels that a program needs can be compiled and checked."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from inspect import signature
from typing import Any, NamedTuple, ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class Call(NamedTuple):
    """One recorded call to an op."""

    name: str
    arguments: tuple[Any, ...]  # every argument in positional order, including defaults


_active_lists: dict[int, list[Call]] = {}


@contextmanager
def record_calls() -> Iterator[list[Call]]:
    """Yields a list that collects every call to a `listed` op inside the `with` block."""
    calls: list[Call] = []
    _active_lists[id(calls)] = calls
    try:
        yield calls
    finally:
        del _active_lists[id(calls)]


def recorded(op: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorates an op so that `listing` records its calls."""

    @wraps(op)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        for calls in _active_lists.values():
            bound = signature(op).bind(*args, **kwargs)
            bound.apply_defaults()
            calls.append(Call(op.__name__, bound.args))
        return op(*args, **kwargs)

    return call
