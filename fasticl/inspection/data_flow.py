"""Follows the data through a module's ops: what each tensor is made from, and what the module does with its weights."""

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
# The places of each product's two factors among its arguments.
_PRODUCTS = dict.fromkeys(("mm", "bmm", "mv", "convolution"), (0, 1)) | dict.fromkeys(("addmm", "baddbmm"), (1, 2))
_LOOK_UPS = ("embedding", "_embedding_bag", "index", "index_select", "gather")


def storage_of(tensor: Tensor) -> int:
    """The same for a tensor and its views. 0 for one that has no memory of its own."""
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0


def is_view(op: Any) -> bool:
    name = op.overloadpacket.__name__
    return op.is_view or torch.Tag.inplace_view in op.tags or name.startswith(("_unsafe_view", "unsafe_split"))


def _op_and_line(name: str) -> str:
    return name.strip("_") + user_code_location(traceback.extract_stack())


class Provenance(NamedTuple):
    """What a tensor is made from."""

    prompted: bool = False  # from the inputs
    learned: bool = False  # from a parameter that may train
    embedded: bool = False  # from the inputs, through a matrix or a table
    matrices: frozenset[str] = frozenset()  # for one that is made from weights alone
    last: frozenset[str] = frozenset()  # the matrices whose products reach it with no other in between
    meetings: frozenset[tuple[int, str]] = frozenset()  # the ops behind it that mix a batch's sequences, numbered

    def __or__(self, other: "Provenance") -> "Provenance":  # type: ignore[override]
        return Provenance(*(ours | theirs for ours, theirs in zip(self, other)))  # type: ignore[operator]


class DataFlow(TorchDispatchMode):
    """It may watch several calls of one module. `batch` is a prime that divides none of the module's sizes."""

    def __init__(self, module: nn.Module, batch: int) -> None:
        super().__init__()
        self._batch, self._parameters = batch, {storage_of(value): name for name, value in module.named_parameters()}
        self._sources = {
            storage_of(value): Provenance(
                learned=value.requires_grad, matrices=frozenset([name] if value.ndim > 1 else [])
            )
            for name, value in module.named_parameters()
        }
        self._alive: list[Any] = []  # so that no storage's address is used again
        self._inner: set[str] = set()
        self._ends: set[str] = set()
        self.numbers = 0  # in the last call's results that depend on its inputs
        self.filters: set[str] = set()  # the weights of convolutions
        self.read: set[int] = set()  # storages
        self.written: dict[int, str] = {}  # storages that were changed in place, each with the user's line
        self.causes: list[str] = []  # why it is no pure function of its weights and one sequence

    @property
    def hidden(self) -> set[str]:
        """The matrices that multiply a hidden state, and that touch neither the inputs nor the outputs."""
        return self._inner - self._ends

    def source(self, tensor: Any) -> Provenance:
        return self._sources.get(storage_of(tensor) or -1, Provenance()) if isinstance(tensor, Tensor) else Provenance()

    def begin(self, inputs: Tensor) -> None:
        self._sources[storage_of(inputs)] = Provenance(prompted=True)
        self._alive.append(inputs)
        self.read, self.written, self.numbers = set(), {}, 0

    def end(self, outputs: Tensor) -> None:
        self._ends |= self.source(outputs).last
        if meetings := self.source(outputs).meetings:
            self.causes.append(f"the sequences of a batch meet in {min(meetings)[1]}")

    def __torch_dispatch__(self, op: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        result, name = op(*arguments, **named), op.overloadpacket.__name__
        if torch.Tag.nondeterministic_seeded in op.tags:
            self.causes.append(f"it draws random numbers other than dropout's, in {_op_and_line(name)}")
        if is_view(op) or name in (*READS_SHAPE, *UNFILLED):
            return result
        given = [value for value in tree_leaves((arguments, named)) if isinstance(value, Tensor)]
        made = [value for value in tree_leaves(result) if isinstance(value, Tensor)]
        self.read.update(map(storage_of, given))
        for value, declared in zip(arguments, op._schema.arguments):  # noqa: SLF001
            if isinstance(value, Tensor) and declared.alias_info and declared.alias_info.is_write:
                self.written[storage_of(value)] = user_code_location(traceback.extract_stack())
        source = self._source_of_result(name, arguments, given)
        if name in READS_VALUES and (source.prompted or source.learned):
            self.causes.append(f"it has {ON_THE_HOST}, in {_op_and_line(name)}")
        has_batch = any(self.source(tensor).prompted and tensor.numel() % self._batch == 0 for tensor in given)
        if has_batch and made and made[0].numel() % self._batch:  # it counts only if it reaches the outputs
            source |= Provenance(meetings=frozenset([(len(self._alive), _op_and_line(name))]))
        self._sources |= {storage_of(value): source for value in made if storage_of(value) not in self._parameters}
        self._alive.append(made)
        self.numbers += sum(value.numel() for value in made) if source.prompted else 0
        return result

    def _source_of_result(self, name: str, arguments: Any, given: list[Tensor]) -> Provenance:
        source = Provenance()
        for tensor in given:
            source |= self.source(tensor)
        if name in _LOOK_UPS and not (table := self.source(arguments[0])).prompted:
            self._ends |= table.matrices
            source = source._replace(embedded=source.embedded or (source.prompted and bool(table.matrices)))
        if name in _PRODUCTS:
            weights, state = sorted(
                (self.source(arguments[place]) for place in _PRODUCTS[name]), key=lambda s: s.prompted
            )
            if state.prompted and weights.matrices:
                (self._inner if state.embedded else self._ends).update(weights.matrices)
                self.filters |= weights.matrices if name == "convolution" else set()
                added = self.source(arguments[0]).last if _PRODUCTS[name][0] else frozenset()
                source = source._replace(embedded=True, last=weights.matrices | added)
        return source._replace(matrices=frozenset()) if source.prompted else source
