"""The state of a cell's module that is not in the flat buffer, and the form in which that state is stored."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fasticl.stacking import attributes
from fasticl.stacking.attributes import Attributes, Tree, same


def _state_dict(module: nn.Module) -> dict[str, Tensor]:
    return {name: value for name, value in module.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}


def _storable(tensor: Tensor) -> Tensor:
    """Return a dense CPU tensor. bf16 is converted to fp32, which is exact, because NumPy has no bf16."""
    values = tensor.detach().to_dense().cpu()
    return values.float() if values.dtype == torch.bfloat16 else values


@dataclass
class ExtraState:
    """The buffers, untrained weights and attributes of a cell's module. A built-in model has none.

    It also holds the state of a user's optimiser, which can have any form.

    A user-defined module is rebuilt by calling its constructor with `seed`, and is then updated from these values.
    """

    seed: int = 0
    tensors: dict[str, Tensor] = field(default_factory=dict)  # buffers, and frozen, unused or non-fp32 weights
    changed: list[str] = field(default_factory=list)  # the names of the `tensors` that changed after construction
    shared: dict[str, str] = field(default_factory=dict)  # maps each alias of a shared tensor to its first name
    attributes: dict[str, Tree] = field(default_factory=dict)  # the attributes that changed after construction
    moments: dict[str, Tensor] = field(default_factory=dict)  # [2, ...]: the optimiser's moments for trained `tensors`
    updates: dict[str, int] = field(default_factory=dict)  # the update count of each parameter that missed some steps
    optimiser: dict[str, Tree] = field(default_factory=dict)  # from `UserOptimiser.state`

    @classmethod
    def of(cls, module: nn.Module, seed: int, in_buffer: Collection[str]) -> "ExtraState":
        """Capture the extra state of a newly constructed module. `in_buffer` names the flat buffer's parameters."""
        state, first_names = cls(seed), {id(value): name for name, value in module.named_parameters()}
        for name, value in _state_dict(module).items():
            if (first := first_names.setdefault(id(value), name)) != name:
                state.shared[name] = first
            elif name not in in_buffer:
                state.tensors[name] = _storable(value).clone()
        return state

    def after_running(self, module: nn.Module, in_buffer: Collection[str], before: Attributes) -> "ExtraState":
        """Capture the same module's extra state after it has run. `before` holds its attributes at construction."""
        state = ExtraState.of(module, self.seed, in_buffer)
        state.changed = [name for name, value in state.tensors.items() if not same(value, self.tensors.get(name))]
        state.attributes = Attributes.of(module).changed_since(before)
        return state

    def put_into(self, module: nn.Module, weights: Mapping[str, Tensor], device: torch.device | str = "cpu") -> None:
        """Load this extra state and `weights` into a newly constructed module."""
        parameters = dict(module.named_parameters(remove_duplicate=False))
        values = {**self.tensors, **weights}
        with torch.no_grad():
            for name in values.keys() & parameters.keys():
                parameters[name].copy_(values[name])
            attributes.restore(module, self.attributes, device)
            for name, target in _state_dict(module).items():
                if name in values.keys() - parameters.keys() and not same(_storable(target), values[name]):
                    target.copy_(values[name])


def to_json(trees: Mapping[str, Tree]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return trees as JSON with each tensor replaced by a name, and the tensors by those names."""
    tensors: dict[str, Tensor] = {}

    def stored(tree: Tree) -> Any:
        if not isinstance(tree, Tensor):
            return list(map(stored, tree)) if isinstance(tree, list) else tree
        name = str(len(tensors))
        tensors[name] = _storable(tree)
        return {"name": name}

    return {path: stored(tree) for path, tree in trees.items()}, tensors


def from_json(stored: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Tree]:
    """Rebuild the trees from the two results of `to_json`."""

    def tree(value: Any) -> Tree:
        if isinstance(value, dict):
            return tensors[value["name"]]
        return list(map(tree, value)) if isinstance(value, list) else value

    return {path: tree(value) for path, value in stored.items()}
