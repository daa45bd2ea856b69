"""Describes a user-defined `nn.Module` to a stack, and checks that the module can be trained correctly."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from fasticl.errors import UserCodeError
from fasticl.inspection.influence import ForwardFunction, sees_other_sequences, token_that_sees_ahead
from fasticl.inspection.inspect_module import inspect_module, perturb
from fasticl.inspection.module_factory import ModuleFactory
from fasticl.interception.calls import Intercept, split_penalty
from fasticl.interception.devices import module_context, move_module
from fasticl.interception.running import at_step, outputs_of
from fasticl.process import trace_without_values
from fasticl.stacking.attributes import Attributes, same
from fasticl.stacking.extra_state import ExtraState
from fasticl.stacking.model_spec import DropoutCounters, Forward, ModelSpec, ModuleInfo, StackOutputs, Weights
from fasticl.tasks.base import Task
from fasticl.tasks.prompts import Prompts
from fasticl.tasks.random import Random
from fasticl.usercode.tracebacks import explain_user_errors, method_location
from fasticl_kernels.philox import Stream

_MAX_GRAPH_OPS = 3000  # ops in a forward pass. torch.compile would take many minutes on a longer graph


class ModuleFamily:
    """The modules that one factory constructs for all seeds. They are inspected once, on the prompts of one task."""

    def __init__(self, factory: ModuleFactory, draw: Callable[[int], Prompts]) -> None:
        self.factory, self.draw = factory, draw
        self._models: dict[int, UserModelSpec] = {}

    @classmethod
    def of(cls, factory: ModuleFactory, task: Task) -> "ModuleFamily":
        """Return the factory's family, creating it on the first call."""
        if factory.family is None:
            factory.family = cls(factory, lambda count: task.draw(Random(0, Stream.TEST, range(1), count)))
        return factory.family

    @cached_property
    def info(self) -> ModuleInfo:
        return inspect_module(self.factory, self.draw)

    def model(self, seed: int) -> "UserModelSpec":
        """Return the spec for a seed.

        A seed shares the spec of seed 0, and so its stack and compiled code, unless their modules differ in more than
        their trained weights.
        """
        if seed not in self._models:
            factory = self.factory
            if seed and (self.why_impure or same(self._constants(seed), self._first_constants)):
                self._models[seed] = self.model(0)
            else:
                self._models[seed] = UserModelSpec(factory.cls, factory.settings, factory.layout, self, seed)
        return self._models[seed]

    def _constants(self, seed: int) -> list[Any]:
        """Return a seed's attributes, buffers and the untrained weights that it reads, as a tree to compare."""
        module, info = self.factory.module(seed), self.info
        trees = [[path, tree] for path, tree in Attributes.of(module).trees.items() if path not in info.scratch]
        constant = info.shapes.keys() - info.trained - info.unread
        return trees + [value.detach() for name, value in module.named_parameters() if name in constant]

    @cached_property
    def _first_constants(self) -> list[Any]:
        return self._constants(0)

    def _perturbed_module(self, seed: int = 0) -> nn.Module:
        module = self.factory.module()
        perturb(map(module.get_parameter, self.info.trained), seed)
        return module

    def _runner(self, make: Callable[[], nn.Module], training: bool) -> ForwardFunction:
        """Return a function that runs the module from `make`. An impure module is constructed anew for each run."""
        module = None if self.info.why_impure else make()

        def run(inputs: Tensor) -> Tensor:
            with explain_user_errors(self.factory.cls, "forward"):
                return outputs_of(make() if module is None else module, inputs, training)

        return run

    @cached_property
    def _prompts(self) -> Prompts:
        """The prompts for the checks on what the outputs depend on: 64, or as few as 16 for a large model."""
        return self.draw(max(min(64, (1 << 25) // self.info.activations), 16))

    @cached_property
    def _mixes_sequences(self) -> dict[bool, bool]:
        """Whether the outputs depend on other sequences of the batch, by the value of `training`."""
        inputs = self._prompts.inputs
        return {
            mode: sees_other_sequences(self._runner(self._perturbed_module, mode), inputs) for mode in (True, False)
        }

    @cached_property
    def penalty_mixes_sequences(self) -> bool:
        """Whether the penalty of a batch differs from the mean of the penalties that its sequences get on their own."""
        if not self.info.has_penalty:
            return False
        module, inputs = self._perturbed_module(), self._prompts.inputs[:8]

        @torch.no_grad()
        def mean_penalty(batch: Tensor) -> Tensor:
            with at_step(module, True, len(batch)), Intercept(len(batch)):  # which turns dropout off
                return torch.as_tensor(split_penalty(module(batch.clone()))[1]).mean()

        try:
            alone = torch.stack([mean_penalty(sequence) for sequence in inputs.split(1)])
        except Exception:  # it runs on a whole batch
            return True
        return not abs(mean_penalty(inputs) - alone.mean()) <= 1e-5 * alone.abs().mean()

    @cached_property
    def why_impure(self) -> str | None:
        if self.info.why_impure:
            return self.info.why_impure
        return "its outputs depend on other sequences of the batch" if any(self._mixes_sequences.values()) else None

    @cached_property
    def token_that_sees_ahead(self) -> int | None:
        """The position of a prediction that depends on later tokens, or None if the module appears causal.

        Training and eval mode are tried with different weights, because a leak may happen to cancel for one set.
        """
        makers = {training: partial(self._perturbed_module, int(training)) for training in (False, True)}
        tokens = (self.token_that_sees_ahead_in(make, training) for training, make in makers.items())
        return next((token for token in tokens if token is not None), None)

    def token_that_sees_ahead_in(self, make: Callable[[], nn.Module], training: bool = False) -> int | None:
        return token_that_sees_ahead(self._runner(make, training), self._prompts, self._mixes_sequences[training])


@dataclass(frozen=True)
class UserModelSpec(ModelSpec):
    """The spec of a user-defined model, whose properties come from inspecting the module."""

    family: ModuleFamily
    seed: int  # the seed that gives the frozen weights, buffers and other constants

    def module(self, seed: int = 0) -> nn.Module:
        return self.family.factory.module(seed)

    @cached_property
    def info(self) -> ModuleInfo:
        return self.family.info

    @property
    def why_impure(self) -> str | None:
        return self.family.why_impure

    @property
    def penalty_mixes_sequences(self) -> bool:
        return self.family.penalty_mixes_sequences

    def initial(self, seed: int) -> Tensor:
        return _initial_state(self, seed)[0]

    def extra_state(self, seed: int) -> ExtraState:
        return _initial_state(self, seed)[1]

    def why_needs_plain_loop(self, state: ExtraState) -> str | None:
        initial = self.extra_state(state.seed)
        read = state.tensors.keys() - self.info.unread
        fits = self.family.model(state.seed) is self and not state.moments and not state.updates
        if fits and all(same(state.tensors[name], initial.tensors.get(name)) for name in read):
            return None
        return "it warm-starts from a model that had different frozen weights or buffers"

    def fill(self, module: nn.Module, device: str = "cpu") -> nn.Module:
        """Run a new module in both modes if its first calls fill caches, and return it."""
        for training in (True, False) if self.info.fills_itself else ():
            with explain_user_errors(self.cls, "forward"):
                outputs_of(module, self.family.draw(2).inputs.to(device), training)
        return module

    def template(self, device: str = "cpu") -> nn.Module:
        return self.fill(move_module(self.module(self.seed), device), device)

    def examples(self, count: int) -> Tensor:
        return self.family.draw(count).packed

    @cached_property
    def _graph_length(self) -> int | None:
        """The number of ops in a traced forward pass, or None if the module cannot be traced without real values."""
        forward, counters = self.stacked("cpu"), DropoutCounters(torch.zeros(1, dtype=torch.int64), torch.tensor(0))
        try:
            weights, inputs = self.views(self.initial(self.seed)[None]), self.examples(2)[None]
            return len(trace_without_values(forward, weights, inputs, counters).graph.nodes)
        except Exception:  # the module runs eagerly, so any error here is caused by tracing
            return None

    @property
    def captures(self) -> bool:
        return self._graph_length is not None

    @property
    def compiles(self) -> bool:
        return self._graph_length is not None and self._graph_length <= _MAX_GRAPH_OPS

    def stacked(self, device: str, intercept: type[Intercept] = Intercept) -> Forward:
        inner = super().stacked(device, intercept)

        def forward(weights: Weights, inputs: Tensor, counters: DropoutCounters | None) -> StackOutputs:
            with explain_user_errors(self.cls, "forward"), module_context(self.cls, device):
                return inner(weights, inputs.clone(), counters)  # the module may change its inputs in place

        return forward

    def check(self, task: Task) -> None:
        if self.info.refusal:
            raise UserCodeError(self.info.refusal)
        if not task.may_look_ahead:
            self._refuse_seeing_ahead(self.family.token_that_sees_ahead)

    def refuse_seeing_ahead_in(self, make: Callable[[], nn.Module]) -> None:
        """Raise if a prediction of the module from `make`, such as a trained one, depends on later tokens."""
        self._refuse_seeing_ahead(self.family.token_that_sees_ahead_in(make))

    def _refuse_seeing_ahead(self, token: int | None) -> None:
        if token is not None:
            raise UserCodeError(
                f"{method_location(self.cls, 'forward')} can see its own labels: its prediction at token {token} "
                "depends on later tokens. Mask its attention, and pad its convolutions only on the left. If later "
                "tokens give nothing away, set may_look_ahead = True in your task."
            )

    def notes(self, optimiser: str) -> list[str]:
        name, notes = self.cls.__name__, []
        if self.info.drops_in_evaluation:
            notes.append(
                f"Warning: {name} has dropout in eval mode too, so its evaluations are noisy, as they would be in "
                "PyTorch. If you did not intend that, use a dropout rate of 0 when self.training is false."
            )
        if optimiser == "muon" and not any(parameter.hidden for parameter in self.parameters):
            notes.append(f"{name} has no matrix between hidden layers for Muon to update, so AdamW trains all of it.")
        return notes


@lru_cache(maxsize=4)
def _initial_state(model: UserModelSpec, seed: int) -> tuple[Tensor, ExtraState]:
    """Return a seed's initial flat buffer and extra state, including any caches that the module's first calls fill."""
    module, info = model.module(seed), model.info
    weights = [module.get_parameter(name).detach().flatten() for name in info.trained]
    flat, state = torch.cat([torch.zeros(0), *weights]), ExtraState.of(module, seed, info.trained)
    if info.fills_itself and not model.why_impure:
        before = Attributes.of(module)
        state = state.after_running(model.fill(module), info.trained, before)
        kept = {path: tree for path, tree in state.attributes.items() if path not in info.scratch}
        state = dataclasses.replace(state, attributes=kept)
    return flat, state
