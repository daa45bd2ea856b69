"""Follows data through a module's ATen ops, to find what each tensor depends on and how each weight is used."""

import traceback
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fasticl.usercode.tracebacks import user_code_location

ON_THE_HOST = "control flow or shapes that depend on data"
READS_VALUES = ("_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select")
READS_SHAPE = ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full")
UNFILLED = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
# The positions of each product's two factors among its arguments.
_PRODUCTS = dict.fromkeys(("mm", "bmm", "mv", "convolution"), (0, 1)) | dict.fromkeys(("addmm", "baddbmm"), (1, 2))
_LOOK_UPS = ("embedding", "_embedding_bag", "index", "index_select", "gather")


def storage_of(tensor: Tensor) -> int:
    """Return the address of a tensor's storage, which its views share, or 0 if it has no dense storage."""
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0


def is_view(op: Any) -> bool:
    name = op.overloadpacket.__name__
    return op.is_view or torch.Tag.inplace_view in op.tags or name.startswith(("_unsafe_view", "unsafe_split"))


def _op_and_line(name: str) -> str:
    return name.strip("_") + user_code_location(traceback.extract_stack())


class Provenance(NamedTuple):
    """What a tensor was computed from. The operator `|` combines the provenance of an op's inputs."""

    from_inputs: bool = False  # whether it depends on the inputs
    from_parameters: bool = False  # whether it depends on a parameter that requires a gradient
    embedded: bool = False  # whether it depends on the inputs through a weight matrix or an embedding table
    matrices: frozenset[str] = frozenset()  # the matrices that it was computed from, if it does not depend on inputs
    last: frozenset[str] = frozenset()  # the matrices whose products reach it with no other matrix in between
    batch_mixing: frozenset[tuple[int, str]] = frozenset()  # (order, description) of earlier ops that mix sequences

    def __or__(self, other: "Provenance") -> "Provenance":  # type: ignore[override]
        return Provenance(*(first | second for first, second in zip(self, other)))  # type: ignore[operator]


class DataFlow(TorchDispatchMode):
    """Tracks the provenance of every tensor over one or more calls of a module.

    `batch` must be a prime that divides none of the module's sizes. A tensor then has a batch axis exactly if `batch`
    divides its number of elements.
    """

    def __init__(self, module: nn.Module, batch: int) -> None:
        super().__init__()
        self._batch, self._parameters = batch, {storage_of(value): name for name, value in module.named_parameters()}
        self._provenance = {
            storage_of(value): Provenance(
                from_parameters=value.requires_grad, matrices=frozenset([name] if value.ndim > 1 else [])
            )
            for name, value in module.named_parameters()
        }
        self._alive: list[Any] = []  # keeps tensors alive, so that no storage address is reused
        self._inner: set[str] = set()  # matrices that multiply a hidden state
        self._outer: set[str] = set()  # matrices that touch the inputs or the outputs, and look-up tables
        self.activations = 0  # how many numbers the last call computed from its inputs
        self.filters: set[str] = set()  # the weights of convolutions
        self.read: set[int] = set()  # the storages that the last call read
        self.written: dict[int, str] = {}  # storages that were changed in place, each with the user's line
        self.draws_random = False  # whether any op has used one of PyTorch's generators
        self.causes: list[str] = []  # reasons why the module is not a pure function of its weights and one sequence

    @property
    def hidden(self) -> set[str]:
        """The matrices that multiply a hidden state, and that touch neither the inputs nor the outputs."""
        return self._inner - self._outer

    def provenance(self, tensor: Any) -> Provenance:
        return (
            self._provenance.get(storage_of(tensor) or -1, Provenance()) if isinstance(tensor, Tensor) else Provenance()
        )

    def begin(self, inputs: Tensor) -> None:
        """Start tracking a call on these inputs."""
        self._provenance[storage_of(inputs)] = Provenance(from_inputs=True)
        self._alive.append(inputs)
        self.read, self.written, self.activations = set(), {}, 0

    def end(self, outputs: Tensor) -> None:
        """Finish tracking the call that returned these outputs."""
        self._outer |= self.provenance(outputs).last
        if batch_mixing := self.provenance(outputs).batch_mixing:
            self.causes.append(f"its outputs depend on other sequences of the batch, through {min(batch_mixing)[1]}")

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = op(*args, **kwargs), op.overloadpacket.__name__
        if torch.Tag.nondeterministic_seeded in op.tags:
            self.draws_random = True
            self.causes.append(f"it draws random numbers other than dropout's, in {_op_and_line(name)}")
        if is_view(op) or name in (*READS_SHAPE, *UNFILLED):
            return result
        operands = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
        results = [value for value in tree_leaves(result) if isinstance(value, Tensor)]
        self.read.update(map(storage_of, operands))
        for value, declared in zip(args, op._schema.arguments):  # noqa: SLF001
            if isinstance(value, Tensor) and declared.alias_info and declared.alias_info.is_write:
                self.written[storage_of(value)] = user_code_location(traceback.extract_stack())
        provenance = self._provenance_of_result(name, args, operands)
        if name in READS_VALUES and (provenance.from_inputs or provenance.from_parameters):
            self.causes.append(f"it has {ON_THE_HOST}, in {_op_and_line(name)}")
        has_batch = any(
            self.provenance(tensor).from_inputs and tensor.numel() % self._batch == 0 for tensor in operands
        )
        if has_batch and results and results[0].numel() % self._batch:  # this matters only if it reaches the outputs
            provenance |= Provenance(batch_mixing=frozenset([(len(self._alive), _op_and_line(name))]))
        self._provenance |= {
            storage_of(value): provenance for value in results if storage_of(value) not in self._parameters
        }
        self._alive.append(results)
        self.activations += sum(value.numel() for value in results) if provenance.from_inputs else 0
        return result

    def _provenance_of_result(self, name: str, args: Any, operands: list[Tensor]) -> Provenance:
        provenance = Provenance()
        for tensor in operands:
            provenance |= self.provenance(tensor)
        if name in _LOOK_UPS and not (table := self.provenance(args[0])).from_inputs:
            self._outer |= table.matrices
            provenance = provenance._replace(
                embedded=provenance.embedded or (provenance.from_inputs and bool(table.matrices))
            )
        if name in _PRODUCTS:
            weights, state = sorted(
                (self.provenance(args[position]) for position in _PRODUCTS[name]), key=lambda s: s.from_inputs
            )
            if state.from_inputs and weights.matrices:
                (self._inner if state.embedded else self._outer).update(weights.matrices)
                self.filters |= weights.matrices if name == "convolution" else set()
                added = self.provenance(args[0]).last if _PRODUCTS[name][0] else frozenset()
                provenance = provenance._replace(embedded=True, last=weights.matrices | added)
        return provenance._replace(matrices=frozenset()) if provenance.from_inputs else provenance
