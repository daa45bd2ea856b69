"""Listing the calls of the public ops, so that the very kernels that a program needs can be built and checked."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from inspect import signature
from typing import Any, NamedTuple, ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class Call(NamedTuple):
    name: str
    arguments: tuple[Any, ...]  # all of them, in order


_lists: dict[int, list[Call]] = {}


@contextmanager
def listing() -> Iterator[list[Call]]:
    """Collect the calls made inside the block."""
    calls: list[Call] = []
    _lists[id(calls)] = calls
    try:
        yield calls
    finally:
        del _lists[id(calls)]


def listed(op: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    @wraps(op)
    def call(*arguments: Parameters.args, **named: Parameters.kwargs) -> Result:
        for calls in _lists.values():
            bound = signature(op).bind(*arguments, **named)
            bound.apply_defaults()
            calls.append(Call(op.__name__, bound.args))
        return op(*arguments, **named)

    return call
