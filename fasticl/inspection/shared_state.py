"""Finds the state that user-defined code keeps outside its instances: in globals, classes and functions."""

import sys
import types
from typing import Any

from torch import nn

from fasticl.stacking.attributes import Attributes
from fasticl.usercode.tracebacks import is_installed, names_in, user_classes, user_methods


def _named_globals(function: types.FunctionType) -> dict[str, Any]:
    """Return the globals that a function refers to, including those in the user's other files, like `config.step`."""
    names = sorted(set(names_in(function.__code__)))
    found = {name: function.__globals__[name] for name in names if name in function.__globals__}
    for prefix, value in list(found.items()):
        if isinstance(value, types.ModuleType) and not is_installed(getattr(value, "__file__", None)):
            found |= {f"{prefix}.{name}": vars(value)[name] for name in names if name in vars(value)}
    return found


def _is_user_defined(cls: type) -> bool:
    """Return whether a class is user-defined. A class from an interactive session or a notebook has no file."""
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return not is_installed(file) if file else cls.__module__ not in sys.builtin_module_names


def shared_state(instance: Any) -> Attributes:
    """Capture the values that all instances of a module, task or optimiser share, by their names in the user's code."""
    is_module, values = isinstance(instance, nn.Module), dict[str, Any]()
    parts = list(instance.modules()) if is_module else [instance]
    pending: list[Any] = list(dict.fromkeys(map(type, parts)))
    for definition in pending:  # grows as helpers are found
        if isinstance(definition, type):
            methods = [
                method for method in user_methods(definition, True) if not is_installed(method.__code__.co_filename)
            ]
            bases = [base for base in user_classes(definition) if _is_user_defined(base)]
            members = [(base, *member) for base in bases for member in vars(base).items()]
            found = {f"{base.__name__}.{name}": value for base, name, value in members if not name.startswith("__")}
            values |= found
            pending += [method for method in methods if method not in pending]
        elif not is_installed(definition.__code__.co_filename):
            found = _named_globals(definition)
            values |= found | {definition.__qualname__: definition}
            code = [value for value in found.values() if isinstance(value, type | types.FunctionType)]
            pending += [value for value in dict.fromkeys(code) if value not in pending]
    return Attributes(values, (*parts, *(instance.parameters() if is_module else ())))
