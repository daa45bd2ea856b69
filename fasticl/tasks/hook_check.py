"""Refuses a member of a user-defined task that looks like a hook, but that fasticl would silently ignore."""

import dataclasses
import difflib
import inspect
import re
from typing import Any

from fasticl.errors import UserCodeError
from fasticl.tasks.base import CLASS_ATTRIBUTES, Task
from fasticl.tasks.hooks import defines, has_datasets, has_user_loss
from fasticl.usercode.tracebacks import is_installed, method_location, names_in, user_classes, user_methods

_LOSS = re.compile(r"((compute|get|train|training|custom)_)?(loss|losses|criterion|objective)(_fn|_func|_function)?")
_HOOKS = (
    "datasets", "tests", "test_on", "test_metrics", "test_baselines", "scores", "early_and_late", *CLASS_ATTRIBUTES
)  # fmt: skip


def _unused_members(cls: Any) -> list[str]:
    """Lists the public members that are not settings or members of `Task`, and that the task's code never names."""
    used, functions = {field.name for field in dataclasses.fields(cls)}, user_methods(cls, static=True)
    for function in functions:  # grows as helpers are found
        used |= (names := set(names_in(function.__code__)))
        helpers = [helper for name in names if inspect.isfunction(helper := function.__globals__.get(name))]
        functions += [f for f in helpers if f not in functions and not is_installed(f.__code__.co_filename)]
    members = [name for base in user_classes(cls) for name in vars(base) if not name.startswith(("_", "probe_"))]
    is_ignored = {"datasets": not has_datasets(cls)}
    return [name for name in members if name not in used and is_ignored.get(name, not hasattr(Task, name))]


def check_hooks(cls: Any) -> None:
    """Raises UserCodeError for an invalid `test_on` or `loss`, or for a hook that is misspelt or would be ignored."""
    if defines(cls, "loss") and not has_user_loss(cls):
        raise UserCodeError(
            f"{method_location(cls, 'loss')} would be ignored. The training loss must be the method "
            "loss(self, outputs, prompts), with exactly those argument names, from the start of training. If it is "
            "only a helper, rename it to _loss."
        )
    if cls.test_on not in ("last", "all"):
        raise UserCodeError(f"{cls.__name__}.test_on is {cls.test_on!r}. Set it to 'last' or 'all'.")
    missing = [
        hook for hook in _HOOKS if not defines(cls, hook) and not (hook == "datasets" and defines(cls, "sample"))
    ]
    spellings = {spelling: hook for hook in missing for spelling in (hook, re.sub("^test_(?!on)", "", hook))}
    for name in _unused_members(cls):
        if name == "datasets":
            raise UserCodeError(f"{method_location(cls, name)} would be ignored beside sample. Remove one of the two.")
        if _LOSS.fullmatch(name):
            raise UserCodeError(
                f"{method_location(cls, name)} would be ignored. To train with it, call it from a method "
                f"loss(self, outputs, prompts), and otherwise rename it to _{name}."
            )
        for near in difflib.get_close_matches(re.sub("^(get|compute|eval)_", "", name), spellings, 1, cutoff=0.85):
            raise UserCodeError(
                f"{method_location(cls, name)} would be ignored. Rename it to {spellings[near]} if you meant that, "
                f"and otherwise to _{name}."
            )
