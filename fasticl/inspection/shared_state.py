"""What a user's classes keep outside their modules: in globals, in the classes themselves, and in their functions."""

import sys
import types
from typing import Any

from torch import nn

from fasticl.stacking.attributes import Attributes
from fasticl.usercode.tracebacks import is_installed, names_in, user_classes, user_methods


def _named_globals(function: types.FunctionType) -> dict[str, Any]:
    """With what it names in the user's other files, as in `config.step`."""
    names = sorted(set(names_in(function.__code__)))
    found = {name: function.__globals__[name] for name in names if name in function.__globals__}
    for prefix, value in list(found.items()):
        if isinstance(value, types.ModuleType) and not is_installed(getattr(value, "__file__", None)):
            found |= {f"{prefix}.{name}": vars(value)[name] for name in names if name in vars(value)}
    return found


def _is_a_users(cls: type) -> bool:
    """One that was typed at a prompt or in a notebook has no file."""
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return not is_installed(file) if file else cls.__module__ not in sys.builtin_module_names


def shared_state(module: nn.Module) -> Attributes:
    """Each value under the name that the user's code has for it."""
    values: dict[str, Any] = {}
    waiting: list[Any] = list(dict.fromkeys(map(type, module.modules())))
    for thing in waiting:  # grows as helpers are found
        if isinstance(thing, type):
            methods = [method for method in user_methods(thing, True) if not is_installed(method.__code__.co_filename)]
            bases = [base for base in user_classes(thing) if _is_a_users(base)]
            members = [(base, *member) for base in bases for member in vars(base).items()]
            found = {f"{base.__name__}.{name}": value for base, name, value in members if not name.startswith("__")}
            values |= found
            waiting += [method for method in methods if method not in waiting]
        elif not is_installed(thing.__code__.co_filename):
            found = _named_globals(thing)
            values |= found | {thing.__qualname__: thing}
            code = [value for value in found.values() if isinstance(value, type | types.FunctionType)]
            waiting += [value for value in dict.fromkeys(code) if value not in waiting]
    return Attributes(values, (*module.modules(), *module.parameters()))
