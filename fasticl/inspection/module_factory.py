"""A user's nn.Module class with its settings: all that it takes to make the module of any seed."""

import inspect
import io
import warnings
from contextlib import nullcontext, redirect_stdout
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from fasticl.process import seeded
from fasticl.settings.catalog import LAYOUT_ARGUMENTS
from fasticl.tasks.prompts import Layout
from fasticl.usercode.tracebacks import explain_user_errors

_WARNED: WeakKeyDictionary[type, set[str]] = WeakKeyDictionary()  # what each class's constructor has warned of


@dataclass(eq=False)
class ModuleFactory:
    cls: Any
    settings: tuple[tuple[str, Any], ...]
    layout: Layout
    family: Any = None  # what an inspection has found, once there is a task to draw prompts from
    _was_made: bool = False

    def module(self, seed: int = 0) -> nn.Module:
        """As after `torch.manual_seed(seed)`. It is made many times, and what it prints or warns of is shown once."""
        layout = self.layout
        known = dict(zip(LAYOUT_ARGUMENTS, (layout.features, layout.features, layout.outputs, layout.tokens)))
        wanted = {name: known[name] for name in inspect.signature(self.cls).parameters if name in known}
        printing = redirect_stdout(io.StringIO()) if self._was_made else nullcontext()
        with seeded(seed):
            with printing, warnings.catch_warnings(record=True, action="always") as caught:
                with explain_user_errors(self.cls, "__init__"):
                    module = self.cls(**wanted, **dict(self.settings))
                self._shape_lazy_parts(module)
            self._was_made = True
            self._warn_once(caught)
        return module

    def _shape_lazy_parts(self, module: nn.Module) -> None:
        """By the dry run that PyTorch's lazy modules ask for."""
        if any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
            inputs = self.layout._replace(picks=False).random_inputs(2, torch.Generator())
            with explain_user_errors(self.cls, "forward"), torch.no_grad():
                module.eval()(torch.zeros_like(inputs))
            module.train()

    def _warn_once(self, caught: list[warnings.WarningMessage]) -> None:
        warned = _WARNED.setdefault(self.cls, set())
        for warning in caught:
            if str(warning.message) not in warned:
                warned.add(str(warning.message))
                warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
