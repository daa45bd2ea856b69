"""Constructs a user-defined module reproducibly, for any seed."""

import inspect
import io
import warnings
from contextlib import nullcontext, redirect_stdout
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from fasticl.interception.devices import module_context, move_module
from fasticl.process import seeded
from fasticl.settings.catalog import LAYOUT_ARGUMENTS
from fasticl.tasks.prompts import Layout
from fasticl.usercode.tracebacks import explain_user_errors

_WARNED: WeakKeyDictionary[type, set[str]] = WeakKeyDictionary()  # the warnings already shown, by class


@dataclass(eq=False)
class ModuleFactory:
    """A user-defined `nn.Module` class, with the settings and the task layout that its constructor needs."""

    cls: Any
    settings: tuple[tuple[str, Any], ...]
    layout: Layout
    family: Any = None  # the `ModuleFamily`, which is set once there is a task to draw prompts from
    _was_made: bool = False

    def module(self, seed: int = 0) -> nn.Module:
        """Construct the module as if after `torch.manual_seed(seed)`.

        fasticl constructs a module many times, so the constructor's printed output and warnings are shown only once.
        """
        layout = self.layout
        from_task = dict(zip(LAYOUT_ARGUMENTS, (layout.features, layout.features, layout.outputs, layout.tokens)))
        accepted = {name: from_task[name] for name in inspect.signature(self.cls).parameters if name in from_task}
        printing = redirect_stdout(io.StringIO()) if self._was_made else nullcontext()
        with seeded(seed):
            with printing, warnings.catch_warnings(record=True, action="always") as caught:
                with explain_user_errors(self.cls, "__init__"), module_context(self.cls):
                    module = self.cls(**accepted, **dict(self.settings))
                self._initialise_lazy_modules(move_module(module, "cpu"))  # it may hold a global that is on a GPU
            self._was_made = True
            self._warn_once(caught)
        return module

    def _initialise_lazy_modules(self, module: nn.Module) -> None:
        """Create the parameters of any lazy submodules, with the dry run that PyTorch requires."""
        if any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
            inputs = self.layout._replace(picks=False).random_inputs(2, torch.Generator())
            with explain_user_errors(self.cls, "forward"), module_context(self.cls), torch.no_grad():
                module.eval()(torch.zeros_like(inputs))
            module.train()

    def _warn_once(self, caught: list[warnings.WarningMessage]) -> None:
        warned = _WARNED.setdefault(self.cls, set())
        for warning in caught:
            if str(warning.message) not in warned:
                warned.add(str(warning.message))
                warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
