"""Runs a user's optimiser in the plain loop. If the module is on a GPU, the optimiser works on a copy on the CPU."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from fasticl.grid.cell import Cell
from fasticl.inspection.optimiser_trial import try_optimiser
from fasticl.stacking.user_optimiser import OptimiserState, UserOptimiser


@torch.no_grad()
def _copy(source: nn.Module, target: nn.Module) -> None:
    """Copy a module's weights and gradients into another, unless they are the same."""
    for theirs, ours in zip(source.parameters(), target.parameters()) if source is not target else ():
        ours.copy_(theirs)
        ours.grad = None if theirs.grad is None else theirs.grad.to(ours.device)


class PlainUserOptimiser:
    """The optimiser of one cell's module."""

    def __init__(self, cell: Cell, module: nn.Module, stored: OptimiserState) -> None:
        spec = cell.user_optimiser
        assert spec is not None
        self._cell, self._module = cell, module
        self._on_cpu = module if next(module.parameters()).is_cpu else cell.model.module(cell["seed"])
        self._needs_closure = try_optimiser(spec, cell.model).needs_closure
        _copy(module, self._on_cpu)
        self._optimiser = UserOptimiser(spec, cell.model, self._on_cpu, cell["seed"], stored)
        _copy(self._on_cpu, module)
        self.state = self._optimiser.state

    def _take_gradients(self) -> bool:
        """Clip the module's gradients and pass them to the optimiser's copy. Return whether they are finite."""
        norm = nn.utils.clip_grad_norm_(self._module.parameters(), self._cell["clip"] or math.inf)
        _copy(self._module, self._on_cpu)
        return bool(norm.isfinite())

    def step(self, number: int, gradient: Callable[[], Tensor], lr: float) -> bool:
        """Update the module, as `PlainOptimiser.step` does. `gradient` computes the same step's loss and gradients."""

        @torch.enable_grad()
        def closure() -> Tensor:
            _copy(self._on_cpu, self._module)
            loss = gradient()
            self._take_gradients()
            return loss.cpu()

        if not self._take_gradients():
            return False
        self._optimiser.step(number, lr / self._cell["lr"], closure if self._needs_closure else None)
        _copy(self._on_cpu, self._module)
        return True
