"""Finds a built-in or user-defined task, model or optimiser, and reads its settings from its constructor."""

import dataclasses
import inspect
import pkgutil
import re
from collections.abc import Container, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from fasticl.errors import SettingsError, UserCodeError
from fasticl.settings import catalog
from fasticl.settings.setting import Kind, Setting, Value, normalise_name, suggest
from fasticl.usercode.code import UserCode, from_class, from_file

# A user-defined setting may not have these names, because an option or a table's column already does.
RESERVED = {setting.name for setting in catalog.TRAINING} | {
    "task", "model", "preset", "seeds", "backend", "out", "config", "step", "test", "loss", "phase", "threshold",
    "precision", "executor", "workers", "refine", "resolution", "budget", "baselines", "dry_run", "slurm", "help",
    "tensorboard", "checkpoint_every", "loss_se", "agreeing", "along", "criterion", "critical",
}  # fmt: skip
_KINDS: dict[str, Kind] = {"bool": "switch", "int": "count", "float": "real", "str": "text"}


@dataclass(frozen=True, eq=False)
class Component:
    """The class of a task, a model or a user's optimiser, with its settings.

    A built-in class is in `built_in`, and a user-defined one is in `code`. `settings` is keyed by the names of the
    constructor's arguments.
    """

    role: str  # "task", "model" or "optimiser"
    name: str
    settings: dict[str, Setting]
    built_in: Any = None
    code: UserCode | None = None
    # For an optimiser, the training settings that it receives, each with its own default or else None.
    shared: dict[str, Value | None] = field(default_factory=dict)

    @property
    def cls(self) -> Any:
        return self.code.cls if self.code else self.built_in

    @cached_property
    def has_datasets(self) -> bool:
        from fasticl.tasks.hooks import has_datasets

        return has_datasets(self.cls)

    def arguments(self, values: Iterable[Value]) -> dict[str, Any]:
        """Returns the constructor's keyword arguments, given one value for each of `settings`, in order."""
        return {name: setting.argument(value) for (name, setting), value in zip(self.settings.items(), values)}

    def names_beside(self, users_names: Container[str]) -> dict[str, str]:
        """Maps each constructor argument to the name of its setting in a cell.

        A name in `users_names` belongs to a user-defined class, so it gets the prefix `task_` or `model_` here.
        """
        return {name: f"{self.role}_{name}" if name in users_names else name for name in self.settings}


def find(role: str, given: Any) -> Component:
    """Returns the component for a built-in name, a 'file.py:Name' or a class."""
    if isinstance(given, type):
        return _pytorch_optimiser(given) or user_component(role, from_class(given))
    if not isinstance(given, str):
        raise SettingsError(f"A {role} is a name, 'file.py:Name' or a class, not {given!r}.")
    if ":" in given:
        return user_component(role, from_file(given.strip()))
    return find_built_in(role, given)


def names_a_class(given: Any) -> bool:
    """Returns whether one value of an option such as `--optimiser` names a class, and not a built-in choice."""
    if isinstance(given, str):
        return ":" in given or given.strip().startswith(catalog.PYTORCH_OPTIMISER) or given.endswith(".py")
    return isinstance(given, type)


def _pytorch_optimiser(cls: Any) -> Component | None:
    """Returns the component of one of the optimisers in `torch.optim`, or None for any other class."""
    import torch

    if not any(cls is value for value in vars(torch.optim).values()):
        return None
    settings, shared = _optimiser_settings(cls)
    return Component("optimiser", catalog.PYTORCH_OPTIMISER + cls.__name__, settings, built_in=cls, shared=shared)


def _find_pytorch_optimiser(given: str) -> Component:
    import torch

    classes = {
        catalog.PYTORCH_OPTIMISER + name: value
        for name, value in vars(torch.optim).items()
        if isinstance(value, type) and torch.optim.Optimizer in value.__mro__[1:]
    }
    given = {name.lower(): name for name in classes}.get(given.lower(), given)
    if given not in classes or not (component := _pytorch_optimiser(classes[given])):
        hint = f"Write {given}:ClassName." if given.endswith(".py") else suggest(given, classes)
        raise SettingsError(f"There is no optimiser '{given}'. {hint}")
    return component


def find_built_in(role: str, given: str) -> Component:
    if role == "optimiser":
        return _find_pytorch_optimiser(given.strip())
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
    import torch

    from fasticl.tasks.base import Task

    cls = code.cls
    base, base_name, built_in = {
        "task": (Task, "fasticl.Task", catalog.TASKS),
        "model": (torch.nn.Module, "torch.nn.Module", catalog.MODELS),
        "optimiser": (torch.optim.Optimizer, "torch.optim.Optimizer", catalog.OPTIMISERS),
    }[role]
    if not issubclass(cls, base):
        raise UserCodeError(f"{cls.__name__} must subclass {base_name}.")
    if cls.__name__ in built_in:
        raise UserCodeError(f"'{cls.__name__}' is the name of a built-in {role}. Rename your class.")
    if role == "optimiser":
        settings, shared = _optimiser_settings(cls)
        return _pytorch_optimiser(cls) or Component(role, cls.__name__, settings, code=code, shared=shared)
    settings = {}
    for name, parameter in inspect.signature(cls).parameters.items():
        is_method = role == "task" and name != "datasets" and callable(getattr(Task, name, None))
        if name in RESERVED or is_method:
            raise UserCodeError(f"{cls.__name__} has a setting '{name}', a name that fasticl uses. Rename it.")
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if not is_variadic and not (role == "model" and name in catalog.LAYOUT_ARGUMENTS):
            settings[name] = _user_setting(cls, parameter)
    return Component(role, cls.__name__, settings, code=code)


def _shared_default(name: str, default: Any) -> Value | None:
    """Returns an optimiser's default as a value of the training setting of that name, or None if it is not one."""
    with suppress(SettingsError):
        if name in catalog.OPTIMISER_ARGUMENTS and type(default) in (int, float):
            return catalog.SETTINGS[name].one(default)
    return None


def _optimiser_settings(cls: type) -> tuple[dict[str, Setting], dict[str, Value | None]]:
    """Returns `Component.settings` and `Component.shared` for an optimiser.

    The pair `betas` is `beta1` and `beta2`. An argument whose default is not a setting's value keeps that default.
    """
    settings, shared = {}, dict[str, Value | None]()
    for name, parameter in list(inspect.signature(cls).parameters.items())[1:]:
        default = parameter.default
        is_pair = name == "betas" and isinstance(default, tuple | list) and len(default) == 2
        defaults = dict(zip(("beta1", "beta2"), default)) if is_pair else {name: default}
        values = {argument: _shared_default(argument, value) for argument, value in defaults.items()}
        if name == "lr" or None not in values.values():
            shared |= values
        elif parameter.kind == parameter.VAR_KEYWORD:  # it passes them on to its base class
            shared.setdefault("lr", None)
        elif default is parameter.empty and parameter.kind != parameter.VAR_POSITIONAL:
            settings[name] = _user_setting(cls, parameter)  # which raises, and asks for a default
        else:
            is_real = type(default) is int and default == 0 and parameter.annotation is parameter.empty  # `momentum=0`
            with suppress(UserCodeError):
                settings[name] = _user_setting(cls, parameter.replace(default=0.0) if is_real else parameter)
    return settings, shared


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
