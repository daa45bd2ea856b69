"""Tells user-defined code from library code, and reports an error at the user's line that caused it."""

import functools
import inspect
import os
import sysconfig
import traceback
import types
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path

from fasticl.errors import FasticlError, UserCodeError

_LIBRARIES = (
    os.path.join(Path(__file__).parents[1], ""),
    *{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")},
)


_METHOD_WRAPPERS = (functools.cached_property, functools.partialmethod, functools.singledispatchmethod)


def is_installed(file: str | None) -> bool:
    """Whether a file belongs to Python, an installed package or fasticl, rather than to the user."""
    return file is None or file.startswith(_LIBRARIES)


def user_classes(cls: type) -> list[type]:
    """Returns the class and its bases, except those of fasticl, PyTorch and Python."""
    return [
        base for base in cls.__mro__ if base.__module__.split(".")[0] not in ("fasticl", "torch", "builtins", "abc")
    ]


def user_methods(cls: type, static: bool = False) -> list[types.FunctionType]:
    """Returns the functions that the user wrote in a class and its bases. `static` adds static and class methods."""
    members = [getattr(member, "fget", member) for base in user_classes(cls) for member in vars(base).values()]
    members = [member.func if isinstance(member, _METHOD_WRAPPERS) else member for member in members]
    if static:
        members = [getattr(member, "__func__", member) for member in members]
    functions = [inspect.unwrap(member) for member in members if isinstance(member, types.FunctionType)]
    written = [function for function in functions if isinstance(function, types.FunctionType)]  # not a built-in one
    return [function for function in written if function.__code__.co_filename != "<string>"]


def names_in(code: types.CodeType) -> Iterator[str]:
    """Yields the globals and attributes that a function names, including in its nested functions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from names_in(constant)


def method_location(cls: type, method: str) -> str:
    """Returns a method's location as "file:line (Class.method)", or "Class.method" if it has no code."""
    code = getattr(getattr(cls, method, None), "__code__", None)
    name = f"{cls.__name__}.{method}"
    return f"{code.co_filename}:{code.co_firstlineno} ({name})" if code else name


def user_code_location(frames: traceback.StackSummary, method: str = "forward") -> str:
    """Returns ", at file:line" for the innermost user-defined frame within a call of the method, or "" if none."""
    calls = [i for i, frame in enumerate(frames) if frame.name == method]
    user_frames = [frame for frame in frames[calls[0] :] if not is_installed(frame.filename)] if calls else []
    return f", at {user_frames[-1].filename}:{user_frames[-1].lineno}" if user_frames else ""


def explain(error: BaseException, files: Container[str], fallback: str) -> UserCodeError:
    """Returns a `UserCodeError` that shows the error's innermost line in `files`, or else the location `fallback`."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in files]
    where = f"{frames[-1].filename}:{frames[-1].lineno}, in {frames[-1].name}" if frames else fallback
    line = f"\n    {frames[-1].line}" if frames and frames[-1].line else ""
    return UserCodeError(f"{where}: {type(error).__name__}: {error}{line}")


@contextmanager
def explain_user_errors(cls: type, method: str) -> Iterator[None]:
    """Turns an exception inside a user-defined class into a `UserCodeError` that names the line.

    Exceptions from built-in classes, fasticl's own errors and out-of-memory errors pass through unchanged.
    """
    try:
        yield
    except Exception as error:
        functions = user_methods(cls)
        passes = isinstance(error, FasticlError | MemoryError) or type(error).__name__ == "OutOfMemoryError"
        if passes or not functions:
            raise
        raise explain(
            error, {function.__code__.co_filename for function in functions}, method_location(cls, method)
        ) from error
