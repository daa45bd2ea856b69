"""All of a cell's module that is not in the flat buffer, and the form in which that is stored."""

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
    """NumPy has no bf16, and fp32 holds every one."""
    values = tensor.detach().to_dense().cpu()
    return values.float() if values.dtype == torch.bfloat16 else values


@dataclass
class ExtraState:
    """A built-in model has none. A user's is what its constructor gives with `seed`, and then these values."""

    seed: int = 0
    tensors: dict[str, Tensor] = field(default_factory=dict)  # of the state dict: buffers, frozen and unused weights
    changed: list[str] = field(default_factory=list)  # those of the tensors that are not as the constructor left them
    shared: dict[str, str] = field(default_factory=dict)  # further names of tensors
    attributes: dict[str, Tree] = field(default_factory=dict)  # those that are not as the constructor left them
    moments: dict[str, Tensor] = field(default_factory=dict)  # [2, ...]: the optimiser's, for those of the tensors
    updates: dict[str, int] = field(default_factory=dict)  # for each parameter that has missed some of the steps

    @classmethod
    def of(cls, module: nn.Module, seed: int, in_buffer: Collection[str]) -> "ExtraState":
        """Of a module that has just been made."""
        rest, first_names = cls(seed), {id(value): name for name, value in module.named_parameters()}
        for name, value in _state_dict(module).items():
            if (first := first_names.setdefault(id(value), name)) != name:
                rest.shared[name] = first
            elif name not in in_buffer:
                rest.tensors[name] = _storable(value).clone()
        return rest

    def after_running(self, module: nn.Module, in_buffer: Collection[str], before: Attributes) -> "ExtraState":
        """Of the same module later. `before` are its attributes when it had just been made."""
        rest = ExtraState.of(module, self.seed, in_buffer)
        rest.changed = [name for name, value in rest.tensors.items() if not same(value, self.tensors.get(name))]
        rest.attributes = Attributes.of(module).changed_since(before)
        return rest

    def put_into(self, module: nn.Module, weights: Mapping[str, Tensor], device: torch.device | str = "cpu") -> None:
        """Makes a fresh module the one that this and these weights were taken from."""
        parameters = dict(module.named_parameters(remove_duplicate=False))
        values = {**self.tensors, **weights}
        with torch.no_grad():
            for name in values.keys() & parameters.keys():
                parameters[name].copy_(values[name])
            attributes.restore(module, self.attributes, device)
            for name, target in _state_dict(module).items():
                if name in values.keys() - parameters.keys() and not same(_storable(target), values[name]):
                    target.copy_(values[name])

    def stored_attributes(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """As JSON, in which each tensor is named; and the tensors by those names."""
        tensors: dict[str, Tensor] = {}

        def stored(tree: Tree) -> Any:
            if not isinstance(tree, Tensor):
                return list(map(stored, tree)) if isinstance(tree, list) else tree
            name = str(len(tensors))
            tensors[name] = _storable(tree)
            return {"name": name}

        return {path: stored(tree) for path, tree in self.attributes.items()}, tensors


def attributes_from(stored: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Tree]:
    """The inverse of `ExtraState.stored_attributes`."""

    def tree(value: Any) -> Tree:
        if isinstance(value, dict):
            return tensors[value["name"]]
        return list(map(tree, value)) if isinstance(value, list) else value

    return {path: tree(value) for path, value in stored.items()}
