"""Writes an excerpt: a Python file with one class of a script or a notebook, and everything that the class uses.

An excerpt is generated from the objects in memory, and not from the statements that made them. It therefore has the
definitions that are in use, with their current values, and running it repeats none of the script's side effects.
Run folders store excerpts and their digests, so the generated text must not change.
"""

import ast
import base64
import copy
import dis
import inspect
import io
import math
import pickle
import re
import sys
import textwrap
import traceback
import types
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from fasticl.usercode import gpu_names
from fasticl.usercode.definitions import class_node, function_node, own_methods
from fasticl.usercode.source import MAX_FILE_BYTES
from fasticl.usercode.tracebacks import is_installed

_MAX_LITERAL_LENGTH = 1000  # a list, tuple or dictionary with more entries than this is pickled


def is_definition(value: Any) -> bool:
    """Whether the value is a class or a function, which may be decorated."""
    return inspect.isclass(value) or inspect.isroutine(value) or (callable(value) and hasattr(value, "__wrapped__"))


class _Pickler(pickle.Pickler):
    """Pickles user-defined classes and functions by their names in the excerpt, and equal tensors as equal bytes."""

    name_of: Callable[[Any], str]
    has_gpu_tensor = False

    def reducer_override(self, value: Any) -> Any:
        import torch

        from fasticl.usercode.cpu_for_gpu import is_on_gpu

        self.has_gpu_tensor |= is_on_gpu(value)
        if type(value) is torch.Tensor and not value.requires_grad and value.dtype != torch.bfloat16:
            return torch.tensor, (value.numpy(force=True),)
        if is_on_gpu(value):  # like the tensors above, it loads on the CPU
            rebuild = torch.nn.Parameter if isinstance(value, torch.nn.Parameter) else torch.Tensor.requires_grad_
            return rebuild, (value.detach().cpu(), value.requires_grad)
        if isinstance(value, type | types.FunctionType) and _is_user_defined(value):
            return eval, (self.name_of(value),)
        return NotImplemented


def _is_user_defined(definition: Any) -> bool:
    """Whether a class or a function comes from the user's code, rather than from Python or an installed package."""
    module = getattr(definition, "__module__", None) or "builtins"
    file = getattr(sys.modules.get(module), "__file__", None)
    return not is_installed(file) if file else module.partition(".")[0] not in (*sys.stdlib_module_names, "torch")


def _global_names(code: types.CodeType, is_deferred: bool = False) -> Iterator[tuple[str, bool]]:
    """Yields each global name that the code loads, and whether it is loaded only when a function is called."""
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_NAME", "LOAD_GLOBAL"):
            yield instruction.argval, is_deferred
        elif isinstance(inner := instruction.argval, types.CodeType):
            is_function = bool(inner.co_flags & inspect.CO_OPTIMIZED) and inner.co_name.isidentifier()
            yield from _global_names(inner, is_deferred or is_function)


def picked_entries(name: str, value: Any, text: str) -> dict[str, Any] | None:
    """Returns the entries of `value` that `text` uses, by expression, such as `config['width']` or `args.width`.

    It returns None if the text uses `name` in any other way, so that the whole value is needed. Writing only the
    entries in use keeps unrelated ones, such as a password in the same settings, out of the run folder.
    """
    is_mapping = isinstance(value, Mapping)
    picking = r"(?:\[|\.get\()'(\w+)'(?=[],)])" if is_mapping else r"\.(\w+)"
    keys = dict.fromkeys(re.findall(rf"(?<![\w.']){name}\b(?:{picking})?", text))
    if "" in keys or callable(value) or isinstance(value, types.ModuleType | defaultdict):
        return None
    if is_mapping:
        return {f"{name}[{key!r}]": value[key] for key in keys if key in value}
    attributes = getattr(value, "__dict__", {})
    return {f"{name}.{key}": attributes[key] for key in keys} if keys.keys() <= attributes.keys() else None


class Excerpt:
    """Builds the text of an excerpt.

    `script` is the name of the module that the excerpt must not import. `bound` maps each name that the file already
    defines to its value.
    """

    def __init__(self, script: str, bound: Mapping[str, Any] = {}) -> None:
        self.script, self.bound = script, dict(bound)
        self.lines: list[str] = []
        self.definitions: list[str] = []  # the lines that define a class or a function
        self.has_gpu_tensor = False  # whether a value that was written has a tensor on a GPU

    def text(self) -> bytes:
        return "\n".join(["from __future__ import annotations", *self.lines, ""]).encode()

    def _claim(self, name: str, value: Any) -> bool:
        """Reserves `name` for `value`, and returns whether the name is new. Raises if it stands for another value."""
        is_new = name not in self.bound
        if self.bound.setdefault(name, value) is not value:
            raise ValueError(f"it uses two different things named {name}")
        return is_new

    def _module(self, name: str) -> str:
        """Imports a module in the excerpt, and returns its name."""
        self.bind(name, sys.modules[name])
        return name

    def _importable_from(self, value: Any) -> str | None:
        """Returns the shortest name of a module from which the excerpt may import the definition, or None."""
        parts = (getattr(value, "__module__", None) or "__main__").split(".")
        if ".".join(parts) in (self.script, "__main__") or parts[0].startswith("_user_"):
            return None
        modules = (".".join(parts[: depth + 1]) for depth in range(len(parts)))
        return next((name for name in modules if getattr(sys.modules.get(name), value.__name__, None) is value), None)

    def bind(self, name: str, value: Any) -> None:
        """Adds the lines that make `name` refer to `value`."""
        if self.bound.get(name, self) is value:
            return
        if isinstance(value, types.ModuleType):
            line = f"import {value.__name__} as {name}".replace(f"import {name} as ", "import ")
        elif is_definition(value) and (module := self._importable_from(value)):
            line = f"from {module} import {value.__name__} as {name}".replace(f"import {name} as ", "import ")
        else:
            try:
                line = f"{name} = {self.expression(value)}"
            except (TypeError, AttributeError, pickle.PicklingError) as error:
                raise ValueError(f"{name} cannot be written to a file ({error})") from error
        if self._claim(name, value):
            self.lines.append(line)

    def expression(self, value: Any) -> str:
        """Returns a Python expression for the value, and adds any lines that the expression depends on."""
        kind = type(value)
        is_device = (kind.__module__, kind.__name__) == ("torch", "device")
        if (kind is str or is_device) and re.fullmatch(r"cuda(:\d+)?", str(value)) and gpu_names.has_gpu():
            name = f"({str(value)!r} if {self._module('torch')}.cuda.is_available() else 'cpu')"
            return f"torch.device{name}" if is_device else name  # the folder may be opened on a machine without a GPU
        if kind in (type(None), bool, int, str, bytes, range, float):
            return repr(value) if kind is not float or math.isfinite(value) else f"float('{value}')"
        if kind is dict and len(value) <= _MAX_LITERAL_LENGTH:
            keys = (repr(key) if type(key) is str else self.expression(key) for key in value)
            return f"{{{', '.join(f'{key}: {self.expression(entry)}' for key, entry in zip(keys, value.values()))}}}"
        if kind in (list, tuple) and len(value) <= _MAX_LITERAL_LENGTH:
            items = ", ".join(map(self.expression, value))
            return f"[{items}]" if kind is list else f"({items}{',' * (len(value) == 1)})"
        if is_definition(value) and not inspect.ismethod(value):
            if known := [name for name, bound in self.bound.items() if bound is value]:
                return known[0]
            if self._importable_from(value):
                self.bind(value.__name__, value)
                return value.__name__
            if _is_user_defined(value):
                return self._class(value) if isinstance(value, type) else self._function(value)
        pickler = _Pickler(file := io.BytesIO(), protocol=4)
        pickler.name_of = self.expression
        pickler.dump(value)
        self.has_gpu_tensor |= pickler.has_gpu_tensor
        data = base64.b64encode(file.getvalue())
        if len(data) + sum(map(len, self.lines)) > 0.9 * MAX_FILE_BYTES:
            raise pickle.PicklingError(f"a copied file holds at most {MAX_FILE_BYTES >> 20} MB")
        return f"{self._module('pickle')}.loads({self._module('base64')}.b64decode({data!r}))"

    def _class(self, cls: type) -> str:
        """Adds a class's definition, and returns its name."""
        methods = own_methods(cls)
        scope = dict(methods[0].__globals__ if methods else getattr(sys.modules.get(cls.__module__), "__dict__", {}))
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            scope |= frame.f_locals if cls.__qualname__.startswith(f"{frame.f_code.co_qualname}.<locals>") else {}
        for method in methods:
            scope |= inspect.getclosurevars(method).nonlocals
        self._claim(cls.__name__, cls)
        self._define(ast.unparse(class_node(cls)), scope | {base.__name__: base for base in cls.__bases__})
        return cls.__name__

    def _function(self, value: Any) -> str:
        """Adds a function's definition, and returns its name in the excerpt.

        A library's decorator is applied again. A user-defined decorator has produced a closure, which is written like
        any other closure.
        """
        function = inspect.unwrap(value, stop=lambda f: inspect.isfunction(f) and not is_installed(inspect.getfile(f)))
        node = copy.deepcopy(function_node(function))
        node.args.defaults = [ast.Name(self.expression(default)) for default in function.__defaults__ or ()]
        name = function.__code__.co_name.replace("<lambda>", "function")
        while name in self.bound or function.__globals__.get(name, value) is not value:
            name += "_"
        if isinstance(node, ast.Lambda):
            text = f"{name} = {ast.unparse(node)}"
        else:
            node.name, node.decorator_list = name, [] if function is value else node.decorator_list
            text = ast.unparse(node)
        self._claim(name, value)
        if closure := inspect.getclosurevars(function).nonlocals:
            body = textwrap.indent(f"{text}\nreturn {name}", "    ")
            text = (
                f"def {name}({', '.join(closure)}):\n{body}\n{name} = {name}(*{self.expression([*closure.values()])})"
            )
        self._define(text, function.__globals__)
        return name

    def _define(self, text: str, scope: Mapping[str, Any]) -> None:
        """Adds a definition, and the globals of `scope` that it uses.

        Globals that are used only inside functions come after the definition, because they may depend on it in turn.
        """
        names = [pair for pair in _global_names(compile(text, "", "exec")) if pair[0] in scope]
        names = [pair for pair in names if not pair[0].startswith("__") or pair[0] == "__file__"]
        for name in (name for name, is_deferred in names if not is_deferred):
            self._bind_used_part(name, scope[name], text)
        self.lines.append(f"\n{text}\n")
        self.definitions.append(text)
        for name in (name for name, is_deferred in names if is_deferred):
            self._bind_used_part(name, scope[name], text)

    def _bind_used_part(self, name: str, value: Any, text: str) -> None:
        """Binds `name` to the value, or to only those entries of it that `text` uses."""
        if name in self.bound or (entries := picked_entries(name, value, text)) is None:
            self.bind(name, value)
            lines = []
        else:
            empty = "{}" if isinstance(value, Mapping) else f"{self._module('types')}.SimpleNamespace()"
            lines = [f"{name} = {empty}", *(f"{path} = {self.expression(entry)}" for path, entry in entries.items())]
        if isinstance(value, types.ModuleType):  # importing a package need not import the modules in it
            inner = (value.__name__ + path for path in re.findall(rf"\b{name}(\.\w+)", text))
            lines = [f"import {module} as _" for module in dict.fromkeys(inner) if module in sys.modules]
        self.lines += [line for line in lines if line not in self.lines]
