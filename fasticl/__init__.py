"""Train whole grids of small in-context learners at once, and draw their phase diagrams.

The names in `__all__` are the public API; docs/python.md describes them. Each is imported when first used, so that
the command line starts without torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from fasticl.errors import FasticlError

if TYPE_CHECKING:
    from fasticl.grid import Grid
    from fasticl.random import Random
    from fasticl.recipes.recipe import Recipe
    from fasticl.run import Run
    from fasticl.sample import sample_prompts
    from fasticl.tasks.base import Task
    from fasticl.tasks.prompts import Prompts
    from fasticl.training.estimate import estimate
    from fasticl.training.train import train

__version__ = "0.1.0"
__all__ = ["FasticlError", "Grid", "Prompts", "Random", "Recipe", "Run", "Task", "estimate", "sample_prompts", "train"]

_HOMES = {
    "Grid": "grid", "Prompts": "tasks.prompts", "Random": "random", "Recipe": "recipes.recipe", "Run": "run",
    "Task": "tasks.base", "estimate": "training.estimate", "sample_prompts": "sample", "train": "training.train",
}  # fmt: skip


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fasticl' has no attribute '{name}'")
    return getattr(importlib.import_module(f"fasticl.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
