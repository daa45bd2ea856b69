"""Describes a model to a stack: the layout of its flat parameter buffer, and a forward pass for many models at once."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call

from fasticl.interception.calls import Intercept
from fasticl.interception.devices import move_module
from fasticl.interception.running import outputs_of, running
from fasticl.models.sequence import AlwaysOnDropout
from fasticl.optimisers.base import Matrix
from fasticl.process import GLOBAL_STATE
from fasticl.stacking.extra_state import ExtraState
from fasticl.tasks.base import Task
from fasticl.tasks.prompts import Layout
from fasticl.tasks.random import Random
from fasticl_kernels.philox import Stream

Weights = dict[str, Tensor]  # views [M, ...] of the flat buffer


class DropoutCounters(NamedTuple):
    """The seeds and the step from which counter-based dropout masks are computed."""

    seeds: Tensor  # [M]
    step: Tensor  # []
    training: bool = True  # False in evaluation, where only always-on dropout acts


class StackOutputs(NamedTuple):
    """The results of a stack's forward pass."""

    outputs: Tensor  # [M, B, reads, outputs]
    penalty: Tensor | None = None  # [M]: the mean penalty in training, if the module returns one


# The forward pass of a stack, on inputs [M, B, tokens, ...].
Forward = Callable[[Weights, Tensor, DropoutCounters | None], StackOutputs]


class ParameterSpec(NamedTuple):
    """One parameter of the flat buffer. `hidden` marks a matrix between hidden layers, which Muon updates."""

    name: str
    shape: tuple[int, ...]
    hidden: bool


@dataclass(frozen=True)
class ModuleInfo:
    """The properties of a module that training needs.

    A built-in model declares them, and a user-defined model is inspected to find them.
    """

    # The flat buffer holds the fp32 parameters that get a gradient. Those exempt from weight decay come last.
    parameters: list[ParameterSpec]
    shapes: dict[str, tuple[int, ...]]  # of every parameter, trained or not
    hidden: dict[str, tuple[int, ...]]  # Muon's parameters, each with the rows and columns of its matrices
    activations: int  # how many numbers a forward pass computes for one sequence
    drops_in_training: bool
    drops_in_evaluation: bool
    no_decay: int = 0  # the number of weights that are exempt from weight decay
    other_weights: int = 0  # the number of trained weights that are not fp32, and so not in the flat buffer
    unread: set[str] = field(default_factory=set)  # parameters that no op reads
    fills_itself: bool = False  # whether the module's first calls fill a cache, such as a table of positions
    scratch: set[str] = field(default_factory=set)  # attributes that every call sets and no call reads
    why_impure: str | None = None  # why each cell needs its own instance of the module; None for a pure function
    why_immovable: str | None = None  # why the module would compute something else after a move to another device
    draws_random: bool = False  # whether it uses PyTorch's generators, whose numbers differ between devices
    has_penalty: bool = False  # whether it returns (outputs, penalty) in training
    refusal: str | None = None  # the error message, if the module cannot be trained as its author intended

    @property
    def trained(self) -> list[str]:
        """The names of the parameters in the flat buffer."""
        return [parameter.name for parameter in self.parameters]


def size_of(parameters: list[ParameterSpec]) -> int:
    return sum(math.prod(parameter.shape) for parameter in parameters)


def views_of(parameters: list[ParameterSpec], flat: Tensor) -> Weights:
    """Split flat [..., P] into one view for each parameter, by name."""
    pieces = flat.split([math.prod(parameter.shape) for parameter in parameters], dim=-1)
    return {p.name: piece.reshape(flat.shape[:-1] + p.shape) for p, piece in zip(parameters, pieces)}


@dataclass(frozen=True)
class ModelSpec:
    """A built-in model's class, settings and task layout. Cells with equal specs share a stack and compiled code.

    `UserModelSpec` is the subclass for user-defined models.
    """

    cls: Any
    settings: tuple[tuple[str, Any], ...]
    layout: Layout

    def module(self, seed: int = 0) -> Any:
        """Construct the model as an ordinary module. Its weights are placeholders; `initial` gives the real ones."""
        with GLOBAL_STATE, torch.random.fork_rng(devices=[]):
            return self.cls(self.layout, **dict(self.settings))

    @cached_property
    def _meta_module(self) -> Any:
        """The module on the meta device, where its parameters have shapes but no memory."""
        with torch.device("meta"):
            return self.cls(self.layout, **dict(self.settings))

    @cached_property
    def info(self) -> ModuleInfo:
        module = self._meta_module
        names = {parameter: name for name, parameter in module.named_parameters()}
        found = [ParameterSpec(names.pop(p), tuple(p.shape), hidden) for p, _, hidden in module.initialisers()]
        assert not names, f"{self.cls.__name__}.initialisers leaves out {', '.join(names.values())}"
        dropouts = [part for part in module.modules() if isinstance(part, nn.Dropout) and part.p]
        return ModuleInfo(
            parameters=found,
            shapes={name: shape for name, shape, _ in found},
            hidden={name: shape for name, shape, hidden in found if hidden},
            activations=module.activations,
            drops_in_training=bool(dropouts),
            drops_in_evaluation=any(isinstance(part, AlwaysOnDropout) for part in dropouts),
        )

    @property
    def parameters(self) -> list[ParameterSpec]:
        return self.info.parameters

    @cached_property
    def size(self) -> int:
        return size_of(self.parameters)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return self.info.shapes

    @property
    def hidden(self) -> dict[str, tuple[int, ...]]:
        return self.info.hidden

    @property
    def hidden_matrices(self) -> list[Matrix]:
        """The offset in the flat buffer and the shape of each matrix that Muon updates."""
        found, offset, hidden = [], 0, self.hidden
        for name, shape, _ in self.parameters:
            end = offset + math.prod(shape)
            if name in hidden:
                found += [Matrix(start, *hidden[name]) for start in range(offset, end, math.prod(hidden[name]))]
            offset = end
        return found

    @property
    def other_weights(self) -> int:
        return self.info.other_weights

    def views(self, flat: Tensor) -> Weights:
        """Split flat [..., P] into one view for each parameter, by name."""
        return views_of(self.parameters, flat)

    def initial(self, seed: int) -> Tensor:
        """Return the initial flat buffer [P] for a seed. It is the same on every backend."""
        numbers = self.views(Random(seed, Stream.INIT, range(1), 1).uniform(self.size)[0]).values()
        initialisers = self._meta_module.initialisers()
        flat = torch.cat([each.init(u).float().flatten() for each, u in zip(initialisers, numbers)])
        self._meta_module.adjust_initial_weights(self.views(flat))
        return flat

    def untrained_module(self) -> nn.Module:
        """Return the module with the initial weights of seed 0, in eval mode."""
        module = self.module()
        module.load_state_dict(self.views(self.initial(0)), strict=False)
        return module.eval()

    @property
    def why_impure(self) -> str | None:
        """The reason why each cell must run its own instance of the module, or None if cells can be stacked."""
        return None

    @property
    def penalty_mixes_sequences(self) -> bool:
        """Whether the module has a penalty that can be computed only on a whole batch."""
        return False

    @property
    def captures(self) -> bool:
        """Whether a training step can be captured in a CUDA graph."""
        return True

    @property
    def compiles(self) -> bool:
        """Whether the graph of a training step is short enough for torch.compile."""
        return self._meta_module.compiles

    def extra_state(self, seed: int) -> ExtraState:
        """Return a cell's initial extra state. Only the plain loop ever changes it."""
        return ExtraState()

    def why_needs_plain_loop(self, state: ExtraState) -> str | None:
        """Return why a cell with this stored state can be trained only in the plain loop, or None if it can stack."""
        return None

    def template(self, device: str = "cpu") -> nn.Module:
        """Return a module to trace, or to run under vmap with a stack's weights."""
        return move_module(self.module(), device)

    def examples(self, count: int) -> Tensor:
        """Return `count` packed inputs on which to trace the module."""
        return self.layout.random_inputs(count, torch.Generator().manual_seed(0))

    def stacked(self, device: str, intercept: type[Intercept] = Intercept) -> Forward:
        """Return the general forward pass for a stack, which runs the module under vmap."""
        module = self.template(device)
        first_names = {parameter: name for name, parameter in module.named_parameters()}
        trained = set(self.info.trained)
        # A submodule that is used twice gets one slot. A weight that two submodules share gets a slot in each.
        slots = {
            f"{path}.{name}".lstrip("."): first_names[parameter]
            for path, part in module.named_modules()
            for name, parameter in part.named_parameters(recurse=False, remove_duplicate=False)
            if first_names[parameter] in trained
        }

        def forward(weights: Weights, inputs: Tensor, counters: DropoutCounters | None) -> StackOutputs:
            training = bool(counters and counters.training)

            def forward_one(model_weights: Weights, x: Tensor, seed: Tensor | None = None) -> list[Tensor]:
                with intercept(len(x), seed, counters.step if counters else None) as calls:
                    placed = {slot: model_weights[name] for slot, name in slots.items()}
                    outputs = calls.read(partial(functional_call, module, placed, tie_weights=False), x, self.layout)
                return [outputs, calls.mean_penalty(outputs)] if training and self.info.has_penalty else [outputs]

            with running(module, training):
                return StackOutputs(*torch.vmap(forward_one)(weights, inputs, *([counters.seeds] if counters else [])))

        return forward

    def takes(self, layout: Layout) -> bool:
        """Return whether the model runs on prompts with this layout, whose length may differ from that in training."""
        return layout.tokens == self.layout.tokens or _takes(self, layout)

    def check(self, task: Task) -> None:
        """Raise if the module cannot be constructed with these settings, or cannot be trained on this task."""
        _ = self.parameters

    def notes(self, optimiser: str) -> list[str]:
        """Return the messages to show the user before training."""
        return []


@lru_cache(maxsize=1024)
def _takes(model: ModelSpec, layout: Layout) -> bool:
    try:
        outputs = outputs_of(model.module(), layout._replace(picks=False).random_inputs(2, torch.Generator()))
    except Exception:  # it runs on the training prompts, so the length is the cause
        return False
    return outputs.shape == (2, layout.tokens, layout.outputs)
