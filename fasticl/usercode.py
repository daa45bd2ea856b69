"""Loads a user's own task or model, fingerprints it, and points errors at it."""

import ast
import hashlib
import inspect
import re
import sys
import sysconfig
import textwrap
import traceback
import types
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from fasticl.errors import FasticlError, UserCodeError
from fasticl.settings.setting import suggest


def _digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:16]


def _methods(cls: type, static: bool = False) -> list[types.FunctionType]:
    """The functions that the user wrote in this class and its bases. Fingerprints leave out the static ones."""
    own = [base for base in cls.__mro__ if base.__module__.split(".")[0] not in ("fasticl", "torch", "builtins", "abc")]
    members = [getattr(member, "fget", member) for base in own for member in vars(base).values()]
    members = [getattr(member, "__func__", member) for member in members] if static else members
    functions = [inspect.unwrap(member) for member in members if isinstance(member, types.FunctionType)]
    return [function for function in functions if function.__code__.co_filename != "<string>"]


def place(cls: type, method: str) -> str:
    """Where a user's method is, as file:line (Class.method)."""
    code = getattr(getattr(cls, method, None), "__code__", None)
    name = f"{cls.__name__}.{method}"
    return f"{code.co_filename}:{code.co_firstlineno} ({name})" if code else name


def users_line(frames: traceback.StackSummary) -> str:
    """', at file:line' for the innermost frame of a model's own code, if there is one."""
    libraries = [str(Path(__file__).parent), *{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")}]
    calls = [i for i, frame in enumerate(frames) if frame.name == "forward"]
    own = [frame for frame in frames[calls[0] :] if not frame.filename.startswith(tuple(libraries))] if calls else []
    return f", at {own[-1].filename}:{own[-1].lineno}" if own else ""


def _explain(error: BaseException, files: set[str], fallback: str) -> UserCodeError:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in files]
    where = f"{frames[-1].filename}:{frames[-1].lineno}, in {frames[-1].name}" if frames else fallback
    line = f"\n    {frames[-1].line}" if frames and frames[-1].line else ""
    return UserCodeError(f"{where}: {type(error).__name__}: {error}{line}")


@contextmanager
def blaming(cls: type, method: str) -> Iterator[None]:
    """Turns an exception inside a user's class into a message that names the line. Built-in classes are left be."""
    try:
        yield
    except Exception as error:
        functions = _methods(cls)
        passes = isinstance(error, FasticlError | MemoryError) or type(error).__name__ == "OutOfMemoryError"
        if passes or not functions:
            raise
        raise _explain(error, {function.__code__.co_filename for function in functions}, place(cls, method)) from error


def load_class(spec: str) -> tuple[type, str, str]:
    """From 'file.py:Name': the class, the spec with an absolute path, and a fingerprint that ignores comments."""
    file, _, name = spec.rpartition(":")
    path = Path(file).expanduser().resolve()
    try:
        tree = ast.parse(path.read_bytes(), str(path))
    except OSError as error:
        raise UserCodeError(
            f"Cannot read {file}: {error.strerror}. Write the path and class as file.py:Name."
        ) from None
    except (SyntaxError, ValueError) as error:
        line = getattr(error, "lineno", None) or 1
        raise UserCodeError(f"{path}:{line}: SyntaxError: {getattr(error, 'msg', error)}") from None
    fingerprint = _digest(ast.unparse(tree))
    module = types.ModuleType(f"_user_{fingerprint}")
    module.__file__ = str(path)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # the file may import its neighbours
    # Dataclasses look their module up. It is then unlisted, so that workers are sent the class itself, not its name.
    sys.modules[module.__name__] = module
    try:
        exec(compile(tree, str(path), "exec"), module.__dict__)
    except (Exception, SystemExit) as error:
        raise _explain(error, {str(path)}, str(path)) from error
    finally:
        del sys.modules[module.__name__]
    classes = {key: value for key, value in vars(module).items() if isinstance(value, type)}
    if name not in classes:
        raise UserCodeError(f"{path} has no class '{name}'. {suggest(name, classes) if classes else 'Define it.'}")
    return classes[name], f"{path}:{name}", fingerprint


def _constant(value: object) -> str:
    return repr(sorted(map(repr, value))) if isinstance(value, set | frozenset) else repr(value)


def training_digest(cls: type, starts: Sequence[str] | None) -> str:
    """Of the code that the named methods reach; with None, that all of them do. It varies with the version of Python.

    So a test, a metric or a helper for one can be added to a task's file, and leave this as it was.
    """
    methods = _methods(cls, static=True)
    waiting = [function for function in methods if starts is None or function.__name__ in starts]
    parts = [repr([(name, own.default) for name, own in inspect.signature(cls).parameters.items()])]
    for function in waiting:  # grows as helpers are found
        codes = [function.__code__]
        parts.append(repr((function.__defaults__, function.__kwdefaults__)))
        for code in codes:  # grows too
            codes += [value for value in code.co_consts if isinstance(value, types.CodeType)]
            constants = [_constant(value) for value in code.co_consts if not isinstance(value, types.CodeType)]
            parts.append(repr((code.co_code, code.co_names, constants)))
            for name in code.co_names:
                found = [method for method in methods if method.__name__ == name]
                for value in (function.__globals__.get(name), getattr(cls, name, None)):
                    if isinstance(value, types.FunctionType | type) and value.__module__ == function.__module__:
                        found += _methods(value, static=True) if isinstance(value, type) else [value]
                    elif (
                        value is not None and not callable(value) and not isinstance(value, types.ModuleType | property)
                    ):
                        parts.append(re.sub(r" at 0x\w+|_user_\w+", "", f"{name}={_constant(value)}"))
                waiting += [helper for helper in found if helper not in waiting]
    return _digest(*parts)


def fingerprint_class(cls: type) -> str:
    """For a class passed in from Python: its methods, and the functions and constants of its module that they name."""
    parts, waiting = [], _methods(cls)
    for function in waiting:  # grows as helpers are found
        try:
            parts.append(ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function)))))
        except (OSError, SyntaxError):  # typed at a prompt
            constants = [value for value in function.__code__.co_consts if not isinstance(value, types.CodeType)]
            parts.append(repr((function.__code__.co_code, function.__code__.co_names, constants)))
        for name in function.__code__.co_names:
            value = function.__globals__.get(name)
            if isinstance(value, bool | int | float | str):
                parts.append(f"{name}={value!r}")
            elif isinstance(value, types.FunctionType | type) and value.__module__ == function.__module__:
                found = _methods(value) if isinstance(value, type) else [value]
                waiting += [helper for helper in found if helper not in waiting]
    return _digest(*parts)
