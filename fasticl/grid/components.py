"""Finds a task or a model, built-in or a user's, and the settings that it has."""

import dataclasses
import inspect
import pkgutil
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from fasticl.errors import SettingsError, UserCodeError
from fasticl.settings import catalog
from fasticl.settings.setting import Kind, Setting, keyword, suggest
from fasticl.usercode import fingerprint_class, load_class

# Names that an option or a table's column already has.
_RESERVED = {setting.name for setting in catalog.TRAINING} | {
    "task", "model", "preset", "seeds", "backend", "out", "config", "step", "test", "loss", "phase", "threshold",
    "precision", "executor", "workers", "refine", "resolution", "budget", "baselines", "dry_run", "slurm", "help",
    "tensorboard", "checkpoint_every", "loss_se", "agreeing", "along", "criterion", "critical",
}  # fmt: skip
_KINDS: dict[str, Kind] = {"bool": "switch", "int": "count", "float": "real", "str": "text"}


@dataclass(frozen=True, eq=False)
class Component:
    """A task or model class. `source` and `fingerprint` are empty for a built-in one."""

    name: str
    cls: Any
    settings: dict[str, Setting]
    source: str = ""
    fingerprint: str = ""  # part of its cells' names
    text: str = ""  # the fingerprint of its text, where a folder knows the same code by an earlier one

    def values(self, settings: dict[str, Any], taken: Container[str]) -> tuple[Any, ...]:
        """Its own of a cell's settings. Those whose names a user's class has `taken` stay at their defaults."""
        lost = () if self.fingerprint else taken
        return tuple(own.default if name in lost else settings[name] for name, own in self.settings.items())


def _own_setting(cls: type, parameter: inspect.Parameter) -> Setting:
    name, default, annotation = parameter.name, parameter.default, parameter.annotation
    if name in _RESERVED:
        raise UserCodeError(f"{cls.__name__} has a setting '{name}', a name that fasticl uses. Rename it.")
    if type(default).__name__ not in _KINDS:
        raise UserCodeError(
            f"{cls.__name__}'s setting '{name}' needs a default that is an int, float, bool or str. "
            f"Write, for example, {name}: int = 4"
        )
    kind = _KINDS.get(getattr(annotation, "__name__", str(annotation)), _KINDS[type(default).__name__])
    setting = catalog.SETTINGS["n"] if name == "n" else Setting(name, kind, default)
    return dataclasses.replace(setting, default=default if kind == "text" else setting.one(default))


def find(role: str, given: Any) -> Component:
    """The 'task' or 'model' that a name, a 'file.py:Name' or a class stands for."""
    built_in = catalog.TASKS if role == "task" else catalog.MODELS
    if isinstance(given, str) and ":" not in given:
        name = keyword(given)
        if name not in built_in:
            hint = f"Write {given}:ClassName." if name.endswith(".py") else suggest(name, built_in)
            raise SettingsError(f"There is no {role} '{given}'. {hint}")
        cls = pkgutil.resolve_name(built_in[name])
        names = [own for own in inspect.signature(cls).parameters if own != "layout"]
        return Component(name, cls, {own: catalog.SETTINGS[own] for own in names})

    from torch import nn

    from fasticl.tasks.base import Task

    if isinstance(given, str):
        cls, source, fingerprint = load_class(given.strip())
    elif isinstance(given, type):
        cls, source, fingerprint = given, "", fingerprint_class(given)
    else:
        raise SettingsError(f"A {role} is a name, 'file.py:Name' or a class, not {given!r}.")
    if not issubclass(cls, Task if role == "task" else nn.Module):
        raise UserCodeError(f"{cls.__name__} must subclass {'fasticl.Task' if role == 'task' else 'torch.nn.Module'}.")
    if cls.__name__ in built_in:
        raise UserCodeError(f"'{cls.__name__}' is the name of a built-in {role}. Rename your class.")
    settings = {
        name: _own_setting(cls, parameter)
        for name, parameter in inspect.signature(cls).parameters.items()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        and not (role == "model" and name in catalog.LAYOUT_ARGUMENTS)
    }
    return Component(cls.__name__, cls, settings, source, fingerprint)
