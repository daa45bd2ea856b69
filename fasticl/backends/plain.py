"""The `plain` backend, which trains one cell as an ordinary module with torch.optim.

It defines the results that the other backends must reproduce.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.utils._pytree import tree_map_only

from fasticl.backends.plain_user_optimiser import PlainUserOptimiser
from fasticl.backends.stack import Engine, Stack
from fasticl.errors import SettingsError, UserCodeError
from fasticl.grid.cell import Cell
from fasticl.inspection.attention_axes import axes_of
from fasticl.inspection.tracing import trace_module
from fasticl.interception.attention_maps import Maps
from fasticl.interception.calls import Intercept
from fasticl.interception.devices import move_module
from fasticl.interception.running import at_step, has_fast_path
from fasticl.optimisers.base import TrainingState
from fasticl.optimisers.plain import PlainOptimiser
from fasticl.stacking.attributes import Attributes, CannotRestoreError
from fasticl.stacking.extra_state import ExtraState
from fasticl.tasks.evaluation import Trace
from fasticl.tasks.heads import Head
from fasticl.tasks.hooks import task_losses
from fasticl.tasks.prompts import Prompts, map_tensors, mean_loss, position_losses
from fasticl.usercode.tracebacks import explain_user_errors, method_location

_PIECE_ACTIVATIONS = 1 << 26  # the most activations that an evaluation computes at a time


class PlainStack(Stack):
    """Trains one cell in a plain PyTorch loop.

    An evaluation runs in a fresh module that is given the state a checkpoint would store, so it cannot affect training.
    """

    joins_evaluations = False  # a module's outputs may depend on other sequences of the batch

    def __init__(self, engine: Engine, cell: Cell, size: int = 1) -> None:
        super().__init__(engine, cell, size)
        self._names, self._has_user_optimiser = self.model.info.trained, False  # this loop runs one itself
        self.ablated: Collection[Head] = ()  # the heads that are switched off

    @classmethod
    def from_stack(cls, stack: Stack, index: int, device: str | None = None) -> "PlainStack":
        """Return a plain stack that holds one cell of another stack in its current state, by default on its device."""
        stack_copy = cls(Engine("plain", device or stack.engine.device), stack.cells[index])
        stack_copy.load([stack.cells[index]], [stack.state(index)], [stack.extra_state(index)])
        return stack_copy

    def load(
        self, cells: Sequence[Cell], states: Sequence[TrainingState], extra_states: Sequence[ExtraState] = ()
    ) -> None:
        super().load(cells, states)
        (self._cell,), (self._state,) = cells, states
        self._extra_state = extra_states[0] if extra_states else ExtraState(self._cell["seed"])
        self._trained: nn.Module | None = None  # created at the first step
        self._user_optimiser: PlainUserOptimiser | None = None
        self._evaluated: tuple[nn.Module, Attributes] | None = None
        self._is_synced = True  # whether `_state` and `_extra_state` are up to date with `_trained`

    def _restore(self, module: nn.Module) -> nn.Module:
        """Load the cell's weights and extra state into `module`, and return it."""
        try:
            self.extra_state(0).put_into(module, self.model.views(self.state(0).params), self.engine.device)
        except CannotRestoreError as error:
            raise UserCodeError(f"{method_location(self.model.cls, 'forward')}: {error}") from None
        return module

    def stored_module(self) -> nn.Module:
        """Return a fresh module with the cell's state."""
        return self._restore(move_module(self.model.module(self._extra_state.seed), self.engine.device))

    def _start_training(self, step: int) -> nn.Module:
        """Create the module and its optimiser, with the state that they had at `step`."""
        module = move_module(self.model.module(self._extra_state.seed), self.engine.device)
        self._as_constructed = ExtraState.of(module, self._extra_state.seed, self._names), Attributes.of(module)
        self._restore(module)
        if self._cell.user_optimiser:
            self._user_optimiser = PlainUserOptimiser(self._cell, module, self._extra_state.optimiser)
            return module
        self._optimiser = PlainOptimiser(module, self.model.hidden, self._cell.settings)
        moments = (
            self.model.views(torch.stack([self._state.exp_avg, self._state.exp_avg_sq])) | self._extra_state.moments
        )
        for name, values in moments.items():
            if self._optimiser.has_state and (updates := self._extra_state.updates.get(name, step)):
                self._optimiser.set_moments(name, values, updates)
        return module

    def _sync_state(self) -> None:
        """Copy the state of the training module and its optimiser into `_state` and `_extra_state`."""
        if self._is_synced or self._trained is None:
            return
        fresh, attributes = self._as_constructed
        self._extra_state = fresh.after_running(self._trained, self._names, attributes)
        self._state = TrainingState(*(torch.zeros(self.model.size) for _ in TrainingState._fields))
        for name, values in self.model.views(self._state.params).items():
            values.copy_(self._trained.get_parameter(name).detach())
        if self._user_optimiser:
            self._extra_state.optimiser = self._user_optimiser.state()
        else:
            self._sync_moments(self._trained)
        self._is_synced = True

    def _sync_moments(self, module: nn.Module) -> None:
        params, exp_avg, exp_avg_sq = map(self.model.views, self._state)
        for name, _ in module.named_parameters():
            moments, updates = self._optimiser.moments(name) or (None, 0 if self._optimiser.has_state else self._step)
            if name in params and moments is not None:
                exp_avg[name].copy_(moments[0])
                exp_avg_sq[name].copy_(moments[1])
            elif moments is not None:
                self._extra_state.moments[name] = moments.cpu()
            if updates != self._step and (name in params or moments is not None):
                self._extra_state.updates[name] = updates

    def state(self, index: int) -> TrainingState:
        self._sync_state()
        return self._state

    def extra_state(self, index: int) -> ExtraState:
        self._sync_state()
        return self._extra_state

    @contextmanager
    def _step_of(self, module: nn.Module, training: bool, batch: int, step: int) -> Iterator[Intercept]:
        """Set up one call of the module. Its ops are intercepted only to give dropout counter-based masks."""
        device, info = self.engine.device, self.model.info
        drops = info.drops_in_training if training else info.drops_in_evaluation
        with (
            at_step(module, training, batch, self._cell["seed"], step, device) as calls,
            calls if drops and not has_fast_path(module) else nullcontext(),
        ):
            yield calls

    def _outputs(self, module: nn.Module, inputs: Tensor, step: int = 0) -> Tensor:
        with self._step_of(module, False, len(inputs), step) as calls:
            return calls.read(module, inputs.clone(), self.layout).float()

    def _ablated_outputs(self, module: nn.Module, inputs: Tensor, step: int, ablated: Collection[Head]) -> Tensor:
        with at_step(module, False, len(inputs), self._cell["seed"], step, inputs.device) as counters:
            axes = axes_of(module, self.layout.unpack(inputs)[0] if self.layout.picks else inputs)
            with Maps(len(inputs), axes, ablated, counters.seed, counters.step) as calls:
                outputs = calls.read(module, inputs.clone(), self.layout).float()
        calls.check_count()
        return outputs

    def _check_fast_path_agrees(self, module: nn.Module, inputs: Tensor) -> None:
        """Raise unless the module gives the same outputs without PyTorch's fast path, which an ablation cannot use."""
        plain, intercepted = self._outputs(module, inputs), self._ablated_outputs(module, inputs, 0, ())
        if not torch.allclose(plain, intercepted, rtol=1e-3, atol=1e-4, equal_nan=True):
            raise SettingsError(
                f"--ablate cannot switch off a head of {self.model.cls.__name__}: its outputs depend on PyTorch's fast "
                "path, which gives zeros at padding. Give nn.TransformerEncoder enable_nested_tensor=False."
            )

    def piece_size(self) -> int:
        longer = max(self.layout.tokens / self.model.layout.tokens, 1)
        return max(int(_PIECE_ACTIVATIONS / (self.model.info.activations * longer**2)), 1)

    def _has_changed(self, module: nn.Module, before: Attributes) -> bool:
        return bool(self.model.why_impure and Attributes.of(module).changed_since(before))

    def _module_to_evaluate(self) -> nn.Module:
        """Return a module with the stored state. It is rebuilt if an earlier evaluation changed its attributes."""
        if self._evaluated is None or self._has_changed(*self._evaluated):
            module = self.stored_module()
            self._evaluated = module, Attributes.of(module)
        return self._evaluated[0]

    @torch.no_grad()
    def _predict(self, index: int, inputs: Tensor, step: int | None) -> Tensor:
        module = self._module_to_evaluate()
        with explain_user_errors(self.model.cls, "forward"):
            if not self.ablated:
                return self._outputs(module, inputs, step or 0)
            if step is None and has_fast_path(module.eval()):
                self._check_fast_path_agrees(module, inputs)
            return self._ablated_outputs(module, inputs, step or 0, self.ablated)

    @torch.no_grad()
    def trace(self, inputs: Tensor) -> Trace:
        """Return the hidden states and attention maps in evaluation mode, on the device of the unpacked `inputs`."""
        module, seed, device = self._module_to_evaluate(), self._cell["seed"], self.engine.device
        with explain_user_errors(self.model.cls, "forward"), at_step(module, False, len(inputs), seed, 0, device):
            trace = trace_module(module, inputs.to(device), self.ablated)
        return tree_map_only(Tensor, lambda tensor: tensor.to(inputs.device), trace)

    @torch.no_grad()
    def live_and_stored(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the evaluation outputs of the module that was trained, and of a fresh one with its stored state.

        The trained module is then discarded, so call this only when training has ended.
        """
        stored = self.stored_module()
        with explain_user_errors(self.model.cls, "forward"):
            live = self._outputs(self.stored_module() if self._trained is None else self._trained, inputs)
            self._trained = None
            return live, self._outputs(stored, inputs)

    def _for_model(self, prompts: Prompts) -> Prompts:
        """Leave the prompts as they are for a user-defined loss, which then runs on the CPU like all of its task."""
        return prompts if self.loss else super()._for_model(prompts)

    def _prepare(self, block: range) -> None:
        self._prompts = self.draw(self._cell, self.data_steps(block))
        self._learning_rates = self.learning_rates(self._cell, block)

    def _run(self, steps: range) -> Tensor:
        if self._trained is None:
            self._trained = self._start_training(steps.start)
        self._is_synced, self._evaluated, self._step = False, None, steps.start
        losses = torch.full((1, len(steps)), torch.nan)
        with self.timing("steps"), explain_user_errors(self.model.cls, "forward"), torch.enable_grad():
            for taken, step in enumerate(steps):
                gradient = partial(self._gradient, self._trained, step)
                loss, lr = gradient(), float(self._learning_rates[step % self.block])
                update = (
                    partial(self._user_optimiser.step, step, gradient) if self._user_optimiser else self._optimiser.step
                )
                if not (loss.isfinite() and update(lr)):
                    break
                losses[0, taken], self._step = loss, step + 1
        return losses

    def _gradient(self, module: nn.Module, step: int) -> Tensor:
        """Run one step's forward and backward passes, which set the parameters' `grad`, and return the loss."""
        rows = slice(step % self.block * self.batch, (step % self.block + 1) * self.batch)
        prompts = map_tensors(lambda tensor: tensor[rows], self._prompts)
        inputs = prompts.packed.to(self.engine.device) if self.loss else prompts.inputs
        module.zero_grad()
        with self._step_of(module, True, self.batch, step) as calls:  # checkpointed layers rerun in the backward pass
            outputs = calls.read(module, inputs.clone(), self.layout).float()
            if self.loss:
                with torch.device("cpu"):
                    losses = task_losses(self._cell.task, map_tensors(Tensor.clone, prompts), outputs.cpu())
            else:
                losses = position_losses(outputs, prompts.targets)
            loss = mean_loss(losses, prompts.mask).to(outputs.device) + calls.mean_penalty(outputs)
            if loss.requires_grad:
                # Given an edge instead of a tensor, backward leaves the modes on while a checkpoint recomputes.
                torch.autograd.backward([get_gradient_edge(loss)])
        return loss.detach()
