"""Reads all that a module holds besides its parameters, as trees of plain values, and puts it back. Nothing is pickled.

A tree is None, a number or text; or a list that starts with its kind. Its tensors are copies.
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
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from fasticl.errors import FasticlError

Tree: TypeAlias = Any
_DEEPEST = 12
_CONTAINERS: dict[str, type] = {"list": list, "tuple": tuple, "set": set, "deque": deque}
# A cell's file may be anyone's, so it can name nothing of PyTorch's but these.
_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
_KEPT_APART = ("training", "_parameters", "_buffers", "_modules")
ITERATOR: Tree = ["iterator"]  # its place cannot be read


class CannotRestoreError(FasticlError):
    """An attribute has become something that is no plain value."""


def _fields(value: Any) -> dict[str, Any]:
    """What an object holds, by name. Python's own, such as a logger or a file, are not looked into."""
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
    is_pythons = type(value).__module__.partition(".")[0] in sys.stdlib_module_names - {"__main__"}
    if isinstance(value, type) or (is_pythons and not isinstance(value, types.SimpleNamespace | argparse.Namespace)):
        return {}
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()) if name[:2] != "__"]
    return getattr(value, "__dict__", {}) | {name: getattr(value, name) for name in slots if hasattr(value, name)}


def _label(value: Any) -> str:
    return getattr(value, "__qualname__", None) or type(value).__qualname__


def _generator_state(value: Any) -> Any:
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
    """Some named values as they are now. `live` has the tensors themselves, of which the `trees` have copies."""

    def __init__(self, values: Mapping[str, Any], parts: tuple[Any, ...] = ()) -> None:
        self._met = {id(part): part for part in parts}
        self.live: dict[str, list[Tensor]] = {path: [] for path in values}
        self.trees = {path: self._read(value, self.live[path], 0) for path, value in values.items()}

    @classmethod
    def of(cls, module: nn.Module) -> "Attributes":
        """Those of the module and of all its parts, with their buffers, by paths such as 'blocks.0.calls'."""
        values = {
            f"{prefix}.{name}".lstrip("."): _attribute(part, name)
            for prefix, part in module.named_modules()
            for name in (*vars(part), *(f"{name}[buffer]" for name, _ in _buffers(part).items()))
            if name not in _KEPT_APART
        }
        return cls(values, (*module.modules(), *module.parameters()))

    def _read(self, value: Any, live: list[Tensor], depth: int) -> Tree:
        value = value.item() if isinstance(value, np.generic) else value
        if value is None or type(value) in (bool, int, float, str):
            return value
        if id(value) in self._met or depth > _DEEPEST:
            return ["object", _label(value), []]
        if isinstance(value, torch.dtype | torch.device | enum.Enum):
            return ["name", value.name if isinstance(value, enum.Enum) else str(value)]
        if isinstance(value, Tensor):
            live.append(value)
            return ["tensor", value.detach().to_dense().to("cpu", copy=True), str(value.dtype)]
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            return ["array", torch.from_numpy(value.copy()), value.dtype.name]
        if not isinstance(value, tuple):
            self._met[id(value)] = value
        return self._read_inside(value, functools.partial(self._read, live=live, depth=depth + 1))

    @staticmethod
    def _read_inside(value: Any, read: Any) -> Tree:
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
        gone = {path: ["gone"] for path in before.trees.keys() - self.trees.keys()}
        return gone | {path: tree for path, tree in self.trees.items() if not same(tree, before.trees.get(path, []))}


def same(ours: Tree, theirs: Tree) -> bool:
    """NaN is the same as NaN."""
    if type(ours) is not type(theirs):
        return False
    if isinstance(ours, list):
        return len(ours) == len(theirs) and all(map(same, ours, theirs))
    if isinstance(ours, Tensor):
        alike = ours.shape == theirs.shape and ours.dtype == theirs.dtype
        return alike and (torch.equal(ours, theirs) or bool(((ours == theirs) | (ours.isnan() & theirs.isnan())).all()))
    return ours == theirs or (isinstance(ours, float) and math.isnan(ours) and math.isnan(theirs))


def holds(tree: Tree, part: Tree) -> bool:
    return tree is part or (isinstance(tree, list) and any(holds(branch, part) for branch in tree))


def outline(tree: Tree) -> Tree:
    """Without the values of its tensors."""
    return None if isinstance(tree, Tensor) else list(map(outline, tree)) if isinstance(tree, list) else tree


def as_written(path: str) -> str:
    return f"self.{path.removesuffix('[buffer]')}"


def _buffers(part: nn.Module) -> dict[str, Any]:
    return vars(part)["_buffers"]


def _is_table_of_hooks(name: str) -> bool:
    """Its keys are numbered across the whole process, so they mean nothing."""
    return name.startswith("_") and "_hooks" in name


def _attribute(part: nn.Module, name: str) -> Any:
    if name.endswith("[buffer]"):
        return dict(_buffers(part).items()).get(name.removesuffix("[buffer]"))
    value = vars(part).get(name)
    return tuple(value.values()) if isinstance(value, dict) and _is_table_of_hooks(name) else value


def restore(module: nn.Module, trees: Mapping[str, Tree], device: torch.device | str = "cpu") -> None:
    """Containers and objects are filled in place, so that parts which share one still do."""
    for path, tree in trees.items():
        prefix, _, name = path.rpartition(".")
        try:
            part = module.get_submodule(prefix)
            home = _buffers(part) if name.endswith("[buffer]") else vars(part)
            if same(tree, ["gone"]):
                home.pop(name.removesuffix("[buffer]"), None)
                continue
            value = _restored(_attribute(part, name), tree, device)
        except (AttributeError, LookupError, TypeError, ValueError):
            raise CannotRestoreError(
                f"Training changes {as_written(path)} into something that cannot be stored with a cell. Keep numbers, "
                "text and tensors, or lists and dicts of those."
            ) from None
        if not _is_table_of_hooks(name):
            home[name.removesuffix("[buffer]")] = value


def _restored(current: Any, tree: Tree, device: torch.device | str) -> Any:
    if not isinstance(tree, list):
        return tree
    kind, *content = tree
    if kind in ("tensor", "array"):
        return _restored_numbers(current, kind, content[0], content[1], device)
    if kind == "dict" or kind in _CONTAINERS:
        return _refilled(current, kind, content[0], device)
    if kind == "name":
        return _named(current, content[0], device)
    if kind == "generator":
        _set_generator_state(current, _restored(None, content[0], "cpu"))
        return current
    if kind != "object" or _label(current) != content[0]:
        raise TypeError(f"a {content} cannot be made")
    fields = _fields(current)
    for name, branch in content[1]:
        if (value := _restored(fields.get(name), branch, device)) is not fields.get(name):
            setattr(current, name, value)
    return current


def _named(current: Any, name: str, device: torch.device | str) -> Any:
    if isinstance(current, enum.Enum):
        return type(current)[name]
    return _DTYPES[name] if name.startswith("torch.") else torch.device(device)


def _restored_numbers(current: Any, kind: str, values: Tensor, dtype: str, device: torch.device | str) -> Any:
    if kind == "array":
        return values.numpy().astype(dtype)
    values = values.to(_DTYPES[dtype], copy=True)
    is_as_stored = isinstance(current, Tensor) and same(current.detach().to_dense().cpu(), values)
    return current if is_as_stored else values.to(device)


def _refilled(current: Any, kind: str, branches: list[Tree], device: torch.device | str) -> Any:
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
