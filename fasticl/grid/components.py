"""Finds a built-in or user-defined task or model, and reads its settings from its constructor."""

import dataclasses
import inspect
import pkgutil
import re
from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import Any

from fasticl.errors import SettingsError, UserCodeError
from fasticl.settings import catalog
from fasticl.settings.setting import Kind, Setting, Value, normalise_name, suggest
from fasticl.usercode.code import UserCode, from_class, from_file

# A user-defined setting may not have these names, because an option or a table's column already does.
_RESERVED = {setting.name for setting in catalog.TRAINING} | {
    "task", "model", "preset", "seeds", "backend", "out", "config", "step", "test", "loss", "phase", "threshold",
    "precision", "executor", "workers", "refine", "resolution", "budget", "baselines", "dry_run", "slurm", "help",
    "tensorboard", "checkpoint_every", "loss_se", "agreeing", "along", "criterion", "critical",
}  # fmt: skip
_KINDS: dict[str, Kind] = {"bool": "switch", "int": "count", "float": "real", "str": "text"}


@dataclass(frozen=True, eq=False)
class Component:
    """A task class or a model class, with its settings.

    A built-in class is in `built_in`, and a user-defined one is in `code`. `settings` is keyed by the names of the
    constructor's arguments.
    """

    role: str  # "task" or "model"
    name: str
    settings: dict[str, Setting]
    built_in: Any = None
    code: UserCode | None = None

    @property
    def cls(self) -> Any:
        return self.code.cls if self.code else self.built_in

    def arguments(self, values: Iterable[Value]) -> dict[str, Any]:
        """Returns the constructor's keyword arguments, given one value for each of `settings`, in order."""
        return {name: setting.argument(value) for (name, setting), value in zip(self.settings.items(), values)}

    def names_beside(self, users_names: Container[str]) -> dict[str, str]:
        """Maps each constructor argument to the name of its setting in a cell.

        A name in `users_names` belongs to a user-defined class, so it gets the prefix `task_` or `model_` here.
        """
        return {name: f"{self.role}_{name}" if name in users_names else name for name in self.settings}


def find(role: str, given: Any) -> Component:
    """Returns the component for a built-in name, a 'file.py:Name' or a class. `role` is 'task' or 'model'."""
    if isinstance(given, type):
        return user_component(role, from_class(given))
    if not isinstance(given, str):
        raise SettingsError(f"A {role} is a name, 'file.py:Name' or a class, not {given!r}.")
    if ":" in given:
        return user_component(role, from_file(given.strip()))
    return find_built_in(role, given)


def find_built_in(role: str, given: str) -> Component:
    name, built_in = normalise_name(given), catalog.TASKS if role == "task" else catalog.MODELS
    if name not in built_in:
        hint = f"Write {given}:ClassName." if name.endswith(".py") else suggest(name, built_in)
        raise SettingsError(f"There is no {role} '{given}'. {hint}")
    cls = pkgutil.resolve_name(built_in[name])
    arguments = [
        argument for argument in inspect.signature(cls).parameters if argument not in ("layout", "evaluated_on")
    ]
    return Component(role, name, {argument: catalog.SETTINGS[argument] for argument in arguments}, built_in=cls)


def user_component(role: str, code: UserCode) -> Component:
    """Checks a user-defined class, and makes a setting of each of its constructor's arguments."""
    from torch import nn

    from fasticl.tasks.base import Task

    cls, base = code.cls, Task if role == "task" else nn.Module
    if not issubclass(cls, base):
        raise UserCodeError(f"{cls.__name__} must subclass {'fasticl.Task' if role == 'task' else 'torch.nn.Module'}.")
    if cls.__name__ in (catalog.TASKS if role == "task" else catalog.MODELS):
        raise UserCodeError(f"'{cls.__name__}' is the name of a built-in {role}. Rename your class.")
    settings = {}
    for name, parameter in inspect.signature(cls).parameters.items():
        if name in _RESERVED or (role == "task" and callable(getattr(Task, name, None))):
            raise UserCodeError(f"{cls.__name__} has a setting '{name}', a name that fasticl uses. Rename it.")
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if not is_variadic and not (role == "model" and name in catalog.LAYOUT_ARGUMENTS):
            settings[name] = _user_setting(cls, parameter)
    return Component(role, cls.__name__, settings, code=code)


def _user_setting(cls: type, parameter: inspect.Parameter) -> Setting:
    """Infers a setting's kind and default from a constructor argument's annotation and default."""
    name, default, annotation = parameter.name, parameter.default, parameter.annotation
    words = re.findall(r"\w+", str(annotation))  # the annotation may be a union or a string
    allowed = [word for word in words if word in _KINDS]
    default_type = allowed[0] if default is None and allowed else type(default).__name__
    if default_type not in _KINDS:
        raise UserCodeError(
            f"{cls.__name__}'s setting '{name}' needs a default that is an int, float, bool or str, or None with one "
            f"of those in its annotation. Write, for example, {name}: int = 4"
        )
    # An int default is read as a float if the annotation allows floats. Otherwise the annotation decides if it names
    # one type, and the default's type decides if it names none or several.
    is_float = default_type == "int" and "float" in allowed
    kind = _KINDS["float" if is_float else allowed[0] if len(allowed) == 1 else default_type]
    setting = catalog.SETTINGS["n"] if name == "n" else Setting(name, kind, default, infinite=kind != "switch")
    setting = dataclasses.replace(
        setting, optional=default is None or (kind != "text" and bool({"None", "Optional"} & {*words}))
    )
    return dataclasses.replace(
        setting, default=default if isinstance(default, str) and kind == "text" else setting.one(default)
    )
