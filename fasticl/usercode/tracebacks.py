"""Points an error at the line of a user's code that caused it."""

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


def is_installed(file: str | None) -> bool:
    """Whether a file is Python's, a library's or fasticl's, and so not a user's own."""
    return file is None or file.startswith(_LIBRARIES)


def user_classes(cls: type) -> list[type]:
    """The class and its bases, but for those of fasticl, PyTorch and Python."""
    return [
        base for base in cls.__mro__ if base.__module__.split(".")[0] not in ("fasticl", "torch", "builtins", "abc")
    ]


def user_methods(cls: type, static: bool = False) -> list[types.FunctionType]:
    """The functions that the user wrote in this class and its bases; with `static`, its static methods too."""
    members = [getattr(member, "fget", member) for base in user_classes(cls) for member in vars(base).values()]
    if static:
        members = [getattr(member, "__func__", member) for member in members]
    functions = [inspect.unwrap(member) for member in members if isinstance(member, types.FunctionType)]
    written = [function for function in functions if isinstance(function, types.FunctionType)]  # not a built-in one
    return [function for function in written if function.__code__.co_filename != "<string>"]


def names_in(code: types.CodeType) -> Iterator[str]:
    """The globals and attributes that a function names."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from names_in(constant)


def method_location(cls: type, method: str) -> str:
    """Where a user's method is, as file:line (Class.method)."""
    code = getattr(getattr(cls, method, None), "__code__", None)
    name = f"{cls.__name__}.{method}"
    return f"{code.co_filename}:{code.co_firstlineno} ({name})" if code else name


def user_code_location(frames: traceback.StackSummary) -> str:
    """', at file:line' for the innermost frame of a model's own code, if there is one."""
    calls = [i for i, frame in enumerate(frames) if frame.name == "forward"]
    own = [frame for frame in frames[calls[0] :] if not is_installed(frame.filename)] if calls else []
    return f", at {own[-1].filename}:{own[-1].lineno}" if own else ""


def explain(error: BaseException, files: Container[str], fallback: str) -> UserCodeError:
    """The error at its innermost line in one of `files`, or else at `fallback`."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in files]
    where = f"{frames[-1].filename}:{frames[-1].lineno}, in {frames[-1].name}" if frames else fallback
    line = f"\n    {frames[-1].line}" if frames and frames[-1].line else ""
    return UserCodeError(f"{where}: {type(error).__name__}: {error}{line}")


@contextmanager
def explain_user_errors(cls: type, method: str) -> Iterator[None]:
    """Turns an exception inside a user's class into a message that names the line. Built-in classes are left be."""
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
