"""Train whole grids of small in-context learners at once, and draw their phase diagrams.

Describe a sweep with `Grid`, train it with `train`, and read the results with `Run`. Subclass `Task` to define your own
task, and use `Recipe` to run an experiment from a TOML file.

The names in `__all__` are the public API, which docs/reference/python.md describes. Each name is imported when it is
first used, so that the command line starts without loading PyTorch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from fasticl.errors import BackendError as BackendError
from fasticl.errors import FasticlError as FasticlError
from fasticl.errors import RecipeError as RecipeError
from fasticl.errors import RunFolderError as RunFolderError
from fasticl.errors import SettingsError as SettingsError
from fasticl.errors import UserCodeError as UserCodeError

if TYPE_CHECKING:
    from fasticl import nn as nn
    from fasticl.api.estimate import estimate as estimate
    from fasticl.api.recipe import Recipe as Recipe
    from fasticl.api.reproduce import decide as decide
    from fasticl.api.reproduce import reproduce_all as reproduce_all
    from fasticl.api.run import Run as Run
    from fasticl.api.sample import sample_prompts as sample_prompts
    from fasticl.api.train import train as train
    from fasticl.grid.grid import Grid as Grid
    from fasticl.tasks.base import Task as Task
    from fasticl.tasks.prompts import Prompts as Prompts
    from fasticl.tasks.random import Random as Random
    from fasticl.training.evaluation_feed import Evaluation as Evaluation

__version__ = "0.2.0"

_MODULE_OF = {
    "Evaluation": "training.evaluation_feed",
    "Grid": "grid.grid",
    "Prompts": "tasks.prompts",
    "Random": "tasks.random",
    "Recipe": "api.recipe",
    "Run": "api.run",
    "Task": "tasks.base",
    "decide": "api.reproduce",
    "reproduce_all": "api.reproduce",
    "estimate": "api.estimate",
    "sample_prompts": "api.sample",
    "train": "api.train",
}
_ERRORS = ("BackendError", "FasticlError", "RecipeError", "RunFolderError", "SettingsError", "UserCodeError")
__all__ = sorted([*_ERRORS, "nn", *_MODULE_OF])


def __getattr__(name: str) -> Any:
    if name == "nn":
        return importlib.import_module("fasticl.nn")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'fasticl' has no attribute '{name}'")
    return getattr(importlib.import_module(f"fasticl.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
