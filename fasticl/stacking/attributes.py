"""Captures a module's attributes and buffers as trees of plain values, and restores them, without pickling.

A tree is None, a number, a string, or a list whose first entry names its kind, such as `["tuple", [1, 2]]`. The tensors
in a tree are copies.
"""

import argparse
import enum
import functools
import io
import math
import random
import sys
import types
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from fasticl.errors import FasticlError

Tree: TypeAlias = Any
_MAX_DEPTH = 12
_CONTAINERS: dict[str, type] = {"list": list, "tuple": tuple, "set": set, "deque": deque}
# A cell's file may come from anyone, so these dtypes are the only PyTorch objects that it can name.
_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
_MODULE_INTERNALS = ("training", "_parameters", "_buffers", "_modules")
ITERATOR: Tree = ["iterator"]  # an iterator's position cannot be read
_UNCHANGED, _PARAMETER = "<unchanged>", "<parameter>"  # the kinds of tree that only an optimiser's state has


class CannotRestoreError(FasticlError):
    """An attribute has changed into something that cannot be rebuilt from plain values."""


def _fields(value: Any) -> dict[str, Any]:
    """Return an object's fields by name. Most standard-library objects, such as loggers and files, count as empty."""
    if isinstance(value, types.FunctionType):
        closure = zip(value.__code__.co_freevars, value.__closure__ or ())
        return {**dict(closure), "__defaults__": value.__defaults__, **vars(value)}
    for kind, names in (
        (types.CellType, ["cell_contents"]),
        (types.MethodType, ["__self__"]),
        (functools.partial, ["func", "args", "keywords"]),
    ):
        if isinstance(value, kind):
            return {name: getattr(value, name) for name in names if value != types.CellType()}
    is_stdlib = type(value).__module__.partition(".")[0] in sys.stdlib_module_names - {"__main__"}
    if isinstance(value, type) or (is_stdlib and not isinstance(value, types.SimpleNamespace | argparse.Namespace)):
        return {}
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()) if name[:2] != "__"]
    return getattr(value, "__dict__", {}) | {name: getattr(value, name) for name in slots if hasattr(value, name)}


def _label(value: Any) -> str:
    return getattr(value, "__qualname__", None) or type(value).__qualname__


def _generator_state(value: Any) -> Any:
    """Return the state of a random number generator, or None if `value` is not one."""
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, np.random.RandomState | torch.Generator):
        return value.get_state()
    return value.getstate() if isinstance(value, random.Random) else None


def _set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


class Attributes:
    """A snapshot of named values.

    `trees` maps each name to a tree, which holds copies of the value's tensors. `live` maps each name to the original
    tensors. The objects in `opaque` are recorded by their type alone, and `parameters` by their index.
    """

    def __init__(
        self, values: Mapping[str, Any], opaque: tuple[Any, ...] = (), parameters: Sequence[Tensor] = ()
    ) -> None:
        self._visited = {id(part): part for part in opaque}
        self._numbers = {id(parameter): number for number, parameter in enumerate(parameters)}
        self.live: dict[str, list[Tensor]] = {path: [] for path in values}
        self.trees = {path: self._read(value, self.live[path], 0) for path, value in values.items()}

    @classmethod
    def of(cls, module: nn.Module) -> "Attributes":
        """Capture the attributes and buffers of a module and its submodules, under paths such as 'blocks.0.calls'."""
        values = {
            f"{prefix}.{name}".lstrip("."): _attribute(part, name)
            for prefix, part in module.named_modules()
            for name in (*vars(part), *(f"{name}[buffer]" for name, _ in _buffers(part).items()))
            if name not in _MODULE_INTERNALS
        }
        return cls(values, (*module.modules(), *module.parameters()))

    def _read(self, value: Any, live: list[Tensor], depth: int) -> Tree:
        """Convert a value to a tree, and append the tensors inside it to `live`."""
        value = value.item() if isinstance(value, np.generic) else value
        if value is None or type(value) in (bool, int, float, str):
            return value
        if id(value) in self._numbers:
            return [_PARAMETER, self._numbers[id(value)]]
        if id(value) in self._visited or depth > _MAX_DEPTH:
            return ["object", _label(value), []]
        if isinstance(value, torch.dtype | torch.device | enum.Enum):
            return ["name", value.name if isinstance(value, enum.Enum) else str(value)]
        if isinstance(value, Tensor):
            live.append(value)
            return ["tensor", value.detach().to_dense().to("cpu", copy=True), str(value.dtype)]
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            return ["array", torch.from_numpy(value.copy()), value.dtype.name]
        if not isinstance(value, tuple):
            self._visited[id(value)] = value
        return self._read_inside(value, functools.partial(self._read, live=live, depth=depth + 1))

    @staticmethod
    def _read_inside(value: Any, read: Any) -> Tree:
        """Convert a container, generator or other object to a tree, calling `read` on each value inside it."""
        if isinstance(value, dict):
            return ["dict", [[read(key), read(entry)] for key, entry in value.items()]]
        for kind, container in _CONTAINERS.items():
            if isinstance(value, container):
                entries: Any = value
                return [kind, list(map(read, sorted(entries, key=repr) if kind == "set" else entries))]
        if (state := _generator_state(value)) is not None:
            return ["generator", read(state)]
        if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            return ITERATOR
        return ["object", _label(value), [[name, read(field)] for name, field in _fields(value).items()]]

    def changed_since(self, before: "Attributes") -> dict[str, Tree]:
        """Return the trees that differ from those in `before`. A deleted attribute has the tree `["gone"]`."""
        gone = {path: ["gone"] for path in before.trees.keys() - self.trees.keys()}
        return gone | {path: tree for path, tree in self.trees.items() if not same(tree, before.trees.get(path, []))}


def same(first: Tree, second: Tree) -> bool:
    """Return whether two trees are equal, counting NaN as equal to NaN."""
    if type(first) is not type(second):
        return False
    if isinstance(first, list):
        return len(first) == len(second) and all(map(same, first, second))
    if isinstance(first, Tensor):
        is_comparable = first.shape == second.shape and first.dtype == second.dtype
        return is_comparable and (
            torch.equal(first, second) or bool(((first == second) | (first.isnan() & second.isnan())).all())
        )
    return first == second or (isinstance(first, float) and math.isnan(first) and math.isnan(second))


def difference(tree: Tree, before: Tree) -> Tree:
    """Return the tree with a marker in place of each part that `before` has too. `restore_value` leaves those alone."""
    if same(tree, before):
        return [_UNCHANGED]
    if not (isinstance(tree, list) and isinstance(before, list) and same(tree[:-1], before[:-1])):
        return tree
    if tree[0] in ("list", "tuple", "deque") and len(tree[-1]) == len(before[-1]):
        return [tree[0], list(map(difference, tree[-1], before[-1]))]
    if tree[0] in ("dict", "object"):
        earlier = {repr(key): branch for key, branch in before[-1]}
        changes = [[key, difference(branch, earlier.get(repr(key), []))] for key, branch in tree[-1]]
        return [*tree[:-1], changes]
    return tree


def holds(tree: Tree, part: Tree) -> bool:
    """Return whether `part` is the tree itself or one of its subtrees, compared by identity."""
    return tree is part or (isinstance(tree, list) and any(holds(branch, part) for branch in tree))


def outline(tree: Tree) -> Tree:
    """Return the tree with each tensor replaced by None."""
    return None if isinstance(tree, Tensor) else list(map(outline, tree)) if isinstance(tree, list) else tree


def as_written(path: str) -> str:
    """Return an attribute's path as the user's code would write it, such as 'self.calls'."""
    return f"self.{path.removesuffix('[buffer]')}"


def _buffers(part: nn.Module) -> dict[str, Any]:
    return vars(part)["_buffers"]


def _is_hook_dict(name: str) -> bool:
    """Return whether an attribute is one of PyTorch's hook dictionaries, whose keys are arbitrary process-wide ids."""
    return name.startswith("_") and "_hooks" in name


def _attribute(part: nn.Module, name: str) -> Any:
    if name.endswith("[buffer]"):
        return dict(_buffers(part).items()).get(name.removesuffix("[buffer]"))
    value = vars(part).get(name)
    return tuple(value.values()) if isinstance(value, dict) and _is_hook_dict(name) else value


def restore(module: nn.Module, trees: Mapping[str, Tree], device: torch.device | str = "cpu") -> None:
    """Set the module's attributes to the values in `trees`.

    Containers and objects are filled in place, so that submodules which share one keep sharing it.
    """
    for path, tree in trees.items():
        prefix, _, name = path.rpartition(".")
        try:
            part = module.get_submodule(prefix)
            namespace = _buffers(part) if name.endswith("[buffer]") else vars(part)
            if same(tree, ["gone"]):
                namespace.pop(name.removesuffix("[buffer]"), None)
                continue
            value = _restored(_attribute(part, name), tree, device)
        except (AttributeError, LookupError, TypeError, ValueError):
            raise CannotRestoreError(
                f"Training changes {as_written(path)} into something that cannot be stored with a cell. Keep numbers, "
                "text and tensors, or lists and dicts of those."
            ) from None
        if not _is_hook_dict(name):
            namespace[name.removesuffix("[buffer]")] = value


def restore_value(current: Any, tree: Tree, parameters: Sequence[Tensor]) -> Any:
    """Return the value on the CPU that a tree with these `parameters` describes. A container is refilled in place."""

    def resolved(part: Tree) -> Tree:
        if not isinstance(part, list):
            return part
        return parameters[part[1]] if same(part[:1], [_PARAMETER]) else list(map(resolved, part))

    return _restored(current, resolved(tree), "cpu")


def _restored(current: Any, tree: Tree, device: torch.device | str) -> Any:
    """Return the value that `tree` describes, reusing the object `current` where possible."""
    if not isinstance(tree, list):
        return tree
    kind, *content = tree
    if kind == _UNCHANGED:
        return current
    if kind in ("tensor", "array"):
        return _restored_array(current, kind, content[0], content[1], device)
    if kind == "dict" or kind in _CONTAINERS:
        return _refilled(current, kind, content[0], device)
    if kind == "name":
        return _named(current, content[0], device)
    if kind == "generator":
        _set_generator_state(current, _restored(None, content[0], "cpu"))
        return current
    return _restored_object(current, kind, content, device)


def _restored_object(current: Any, kind: str, content: list[Any], device: torch.device | str) -> Any:
    if kind != "object" or _label(current) != content[0]:
        raise TypeError(f"a {content} cannot be made")
    fields = _fields(current)
    for name, branch in content[1]:
        if (value := _restored(fields.get(name), branch, device)) is not fields.get(name):
            setattr(current, name, value)
    return current


def _named(current: Any, name: str, device: torch.device | str) -> Any:
    """Return the enum member or dtype with this name. A stored device is replaced by `device`."""
    if isinstance(current, enum.Enum):
        return type(current)[name]
    return _DTYPES[name] if name.startswith("torch.") else torch.device(device)


def _restored_array(current: Any, kind: str, values: Tensor, dtype: str, device: torch.device | str) -> Any:
    if kind == "array":
        return values.numpy().astype(dtype)
    values = values.to(_DTYPES[dtype], copy=True)
    is_as_stored = isinstance(current, Tensor) and same(current.detach().to_dense().cpu(), values)
    return current if is_as_stored else values.to(device)


def _refilled(current: Any, kind: str, branches: list[Tree], device: torch.device | str) -> Any:
    """Return a container with the stored entries. A mutable `current` of the right type is refilled in place."""
    container = _CONTAINERS.get(kind, dict)
    current = current if isinstance(current, container) else container()
    if kind == "dict":
        keys = [_restored(None, key, device) for key, _ in branches]
        entries: Any = {key: _restored(current.get(key), branch, device) for key, (_, branch) in zip(keys, branches)}
    else:
        earlier = [*current, *[None] * len(branches)]
        entries = [_restored(entry, branch, device) for entry, branch in zip(earlier, branches)]
    if kind == "tuple":
        is_unchanged = len(entries) == len(current) and all(new is old for new, old in zip(entries, current))
        return current if is_unchanged else getattr(current, "_make", tuple)(entries)
    current.clear()
    (current.update if kind in ("dict", "set") else current.extend)(entries)
    return current
