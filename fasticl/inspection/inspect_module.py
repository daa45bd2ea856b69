"""Runs a user-defined module on real prompts, to find its trained parameters, its state, and whether it is pure.

A module is pure if its outputs depend only on its weights and on one sequence. An impure module cannot be stacked, so
each cell needs its own instance. `backends/compare.py` catches what this inspection misses, by comparing a backend with
the plain loop.
"""

import itertools
import math
import pickle
import random
import traceback
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction

from fasticl.errors import UserCodeError
from fasticl.inspection.data_flow import DataFlow, storage_of
from fasticl.inspection.module_factory import ModuleFactory
from fasticl.inspection.shared_state import shared_state
from fasticl.interception.calls import Intercept, split_penalty
from fasticl.interception.running import at_step
from fasticl.stacking.attributes import ITERATOR, Attributes, as_written, holds, outline, same
from fasticl.stacking.model_spec import ModuleInfo, ParameterSpec
from fasticl.tasks.prompts import Prompts
from fasticl.usercode.tracebacks import explain_user_errors, method_location, user_code_location

_PRIMES = (3, 5, 7, 11, 13, 17, 19, 23, 29, 31)


def perturb(weights: Iterable[Tensor], seed: int = 0) -> None:
    """Add noise to the weights in place, because weights that start at zero would hide the layers before them."""
    generator = torch.Generator().manual_seed(seed)
    for values in weights:
        spread = 0.05 if values.ndim < 2 else min(0.05, 0.3 / math.sqrt(max(values.shape)))
        values.detach().add_(spread * torch.randn(values.shape, generator=generator, device="cpu").to(values.device))


def _global_generator_states() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


def _last_address(tensor: Tensor) -> int:
    """Return the address of the last element of a tensor that is not empty."""
    offset = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.data_ptr() + offset * tensor.element_size()


def _graph_of(results: list[Any]) -> list[Any]:
    """Return the nodes of the autograd graph of these tensors."""
    nodes, seen = [result.grad_fn for result in results], set[Any]([None])
    for node in nodes:  # the list grows during the loop
        if node not in seen:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]  # type: ignore[union-attr]
    return nodes


def _custom_backward_causes(graph: list[Any]) -> list[str]:
    """Return a cause of impurity for each custom `autograd.Function` or reentrant checkpoint in the graph."""
    return [
        "it has a reentrant checkpoint (use_reentrant=False would be faster)"
        if isinstance(node, CheckpointFunction._backward_cls)  # noqa: SLF001
        else f"it has a custom backward pass ({type(node).__name__})"
        for node in graph
        if isinstance(node, torch.autograd.function.BackwardCFunction)
    ]


class _InspectedCalls(Intercept):
    """Detects gradient hooks, which `DataFlow` cannot see because registering one is not an ATen op."""

    def __init__(self, batch: int, causes: list[str]) -> None:
        super().__init__(batch)
        self._causes = causes

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.register_hook:
            self._causes.append(f"it sets a hook on a gradient{user_code_location(traceback.extract_stack())}")
        return super().__torch_function__(function, types, args, kwargs)


def inspect_module(factory: ModuleFactory, draw: Callable[[int], Prompts]) -> ModuleInfo:
    """Inspect the factory's module, or raise if no backend could train it. `draw(n)` returns n prompts."""
    return _Inspection(factory, draw).info()


class _Inspection:
    """Calls a new module four times, alternating between training and eval mode.

    The first two calls may fill caches. The weights are then perturbed, and the last two calls must change no state.
    """

    def __init__(self, factory: ModuleFactory, draw: Callable[[int], Prompts]) -> None:
        self.cls, self.layout, self.module = factory.cls, factory.layout, factory.module()
        self.parameters = dict(self.module.named_parameters())
        self.storages = {name: storage_of(value) for name, value in self.parameters.items()}
        sizes = math.prod({self.layout.tokens, *(size or 1 for p in self.parameters.values() for size in p.shape)})
        self.batch = next((prime for prime in _PRIMES if sizes % prime), _PRIMES[-1])
        self.flow, self.read = DataFlow(self.module, self.batch), set[int]()
        self.causes: list[str] = []  # reasons why the module is impure
        self.scratch: set[str] = set()
        self.drops = {True: False, False: False}  # whether dropout acts, by the value of `training`
        self.has_penalty = False  # whether it returns a penalty in training
        self.refusal: str | None = None  # the error message, if it keeps a penalty that it does not return

        self.attributes = initial = Attributes.of(self.module)
        self.constructed = [tensor for tensors in initial.live.values() for tensor in tensors]
        self._refuse_iterators()
        self.inputs = draw(4 * self.batch).inputs.split(self.batch)
        self._call(0)
        self._call(1)
        self.fills_itself = bool(self.attributes.changed_since(initial).keys() - self.scratch)
        shared = shared_state(self.module)
        perturb(value for value in self.parameters.values() if value.grad is not None)
        self._call(2)
        self._call(3)
        self._refuse_shared_changes(shared)

    def _call(self, number: int) -> None:
        """Run one forward pass, with a backward pass in training mode, and record what the module did."""
        training, inputs, before = number % 2 == 0, self.inputs[number].clone(), self.attributes
        varying = [(path, storage_of(t)) for path, tensors in before.live.items() for t in tensors if self._varies(t)]
        self.flow.begin(inputs)
        plain_recurrence = torch.backends.mkldnn.flags(False, allow_tf32=None)  # oneDNN's LSTM is one opaque op
        with explain_user_errors(self.cls, "forward"), at_step(self.module, training, self.batch), plain_recurrence:
            generators = _global_generator_states()
            with torch.set_grad_enabled(training), _InspectedCalls(self.batch, self.causes) as calls, self.flow:
                outputs, penalty = split_penalty(self.module(inputs))
                self._check_shape(outputs, inputs, training)
                has_penalty = training and self._is_penalty(penalty)
            self.has_penalty |= has_penalty
            if generators != _global_generator_states():
                self.causes.append("it draws random numbers outside PyTorch")
            results = [outputs, *([penalty] if has_penalty else [])]
            graph = _graph_of(results)
            self.causes += _custom_backward_causes(graph)
            if results := [result.float().sum() for result in results if result is not None and result.requires_grad]:
                torch.stack(results).sum().backward()
        self.flow.end(outputs)
        self.read |= self.flow.read
        self.drops[training] |= calls.drops
        self._detect_parameter_changes()
        self.attributes = Attributes.of(self.module)
        self._detect_attribute_changes(before, varying, is_warmed_up=number > 1)
        if training:
            self._detect_unused_penalty(graph)

    def _is_penalty(self, penalty: Any) -> bool:
        """Return whether a module's second result is a penalty rather than None, and raise if it is anything else."""
        is_tensor = isinstance(penalty, Tensor)
        if penalty is None or (
            is_tensor and penalty.is_floating_point() and penalty.shape in ((), (1,), (self.batch,))
        ):
            return is_tensor
        got = f"{penalty.dtype} of shape {list(penalty.shape)}" if is_tensor else f"a {type(penalty).__name__}"
        raise UserCodeError(
            f"{method_location(self.cls, 'forward')} gave {got} beside its outputs, for a batch of {self.batch}. A "
            "second result is a penalty to add to the loss: a float tensor of shape [batch], or a scalar tensor. If it "
            "is not meant as one, return only the outputs."
        )

    def _detect_unused_penalty(self, graph: list[Any]) -> None:
        """Detect a stored scalar (or one per sequence) with a gradient, which nothing that is returned uses."""
        for path, tensors in self.attributes.live.items():
            if any(t.numel() in (1, self.batch) and t.grad_fn and t.grad_fn not in graph for t in tensors):
                self.refusal = (
                    f"{method_location(self.cls, 'forward')} keeps a penalty in {as_written(path)}: it needs a "
                    "gradient, and no output depends on it. To add it to the loss, return (outputs, penalty). If it is "
                    "only for logging, detach it."
                )

    def _varies(self, tensor: Tensor) -> bool:
        """Return whether a tensor depends on the inputs or on a trainable parameter."""
        provenance = self.flow.provenance(tensor)
        return provenance.from_inputs or provenance.from_parameters

    def _check_shape(self, outputs: Any, inputs: Tensor, training: bool) -> None:
        expected = [self.batch, self.layout.tokens, self.layout.outputs]
        if not isinstance(outputs, Tensor) or list(outputs.shape) != expected:
            got = f"shape {list(outputs.shape)}" if isinstance(outputs, Tensor) else f"a {type(outputs).__name__}"
            raise UserCodeError(
                f"{method_location(self.cls, 'forward')} gave {got} for inputs {list(inputs.shape)}"
                f"{'' if training else ' in eval mode'}. It must give [batch, tokens, outputs] = {expected}."
                + (
                    " It may also return the pair (outputs, penalty)."
                    if isinstance(outputs, tuple | list | dict)
                    else ""
                )
            )
        if not outputs.is_floating_point():
            raise UserCodeError(
                f"{method_location(self.cls, 'forward')} gave {outputs.dtype}. It must give real numbers."
            )

    def _detect_parameter_changes(self) -> None:
        """Raise if the last call created a parameter, and record a cause of impurity if it changed one."""
        for name, value in self.module.named_parameters():
            if value is not self.parameters.get(name):
                raise UserCodeError(
                    f"{method_location(self.cls, 'forward')} makes the parameter {name}, which no optimiser would see. "
                    "Make it in __init__, or use one of PyTorch's lazy modules."
                )
            if storage_of(value) != self.storages[name] or storage_of(value) in self.flow.written:
                self.causes.append(f"it changes {name} as it runs{self.flow.written.get(storage_of(value), '')}")

    def _detect_attribute_changes(self, before: Attributes, varying: list[tuple[str, int]], is_warmed_up: bool) -> None:
        """Record a cause of impurity for each attribute that carries state between calls.

        The first calls may fill a cache. Later calls may only set attributes that no call reads, such as an attention
        map that is kept for logging. `varying` lists the attributes' tensors for which `_varies` held before this call.
        """
        changed, written = self.attributes.changed_since(before), self.flow.written
        for path, tensors in self.attributes.live.items():
            is_scratch = bool(tensors) and all(map(self._varies, tensors)) and not path.endswith("[buffer]")
            has_same_structure = same(outline(self.attributes.trees[path]), outline(before.trees.get(path)))
            if is_scratch and (has_same_structure or not is_warmed_up):
                self.scratch.add(path)
                continue
            lines = [written[storage_of(tensor)] for tensor in tensors if storage_of(tensor) in written]
            if is_warmed_up and (path in changed or lines):
                self.causes.append(f"it changes {as_written(path)} as it runs{''.join(lines[:1])}")
        kept = [path for path, storage in varying if storage in self.flow.read]
        self.causes += [f"it keeps {as_written(path)} from one call to the next" for path in kept]

    def _refuse_iterators(self) -> None:
        for path, tree in self.attributes.trees.items():
            if holds(tree, ITERATOR):
                raise UserCodeError(
                    f"{method_location(self.cls, '__init__')} keeps an iterator in {as_written(path)}, whose "
                    "position cannot be stored with a cell. Keep a number or a list."
                )

    def _refuse_shared_changes(self, before: Attributes) -> None:
        """Raise if the module changed a global or a class attribute, or keeps an iterator in one."""
        after = shared_state(self.module)
        iterators = [name for name, tree in after.trees.items() if holds(tree, ITERATOR)]
        if names := [*after.changed_since(before), *iterators]:
            raise UserCodeError(
                f"{method_location(self.cls, 'forward')} changes something in {names[0]}, which every cell would "
                "share. Keep it on self, where each cell has its own copy."
            )

    def _causes_in_parameters(self) -> list[str]:
        causes, storage_counts = [], Counter(filter(None, self.storages.values()))
        for name, value in self.parameters.items():
            aliases = [other for other, storage in self.storages.items() if storage == self.storages[name]]
            if storage_counts[self.storages[name]] > 1:
                causes.append(f"{' and '.join(aliases[:2])} share their memory")
            if value.grad is not None and (value.dtype != torch.float32 or value.grad.is_sparse):
                causes.append(f"{name} is {'sparse' if value.grad.is_sparse else value.dtype}")
            if value._backward_hooks or value._post_accumulate_grad_hooks:  # noqa: SLF001
                causes.append(f"{name} has a hook on its gradient")
        return causes

    def _why_immovable(self) -> str | None:
        """Name two tensors that share memory which may change, since moving them to a GPU would separate them."""
        named: list[tuple[str, Tensor]] = [*self.parameters.items()]
        for path, tensors in self.attributes.live.items():
            kept = [t for t in tensors if path not in self.scratch or any(t is old for old in self.constructed)]
            named += [(as_written(path), tensor) for tensor in kept]
        # A pure module writes only to its caches, and fills those on the device that trains it.
        changing = {*self.storages.values(), *(self.flow.written if self.causes else ())} - {0}
        in_order = sorted(
            (pair for pair in named if storage_of(pair[1]) in changing and pair[1].numel()),
            key=lambda pair: pair[1].data_ptr(),
        )
        for (first, lower), (second, upper) in itertools.pairwise(in_order):
            if lower is not upper and upper.data_ptr() <= _last_address(lower):
                return f"{first} and {second} share their memory, and would not on a GPU"
        return None

    def _hidden(self) -> dict[str, tuple[int, ...]]:
        """Return the parameters that Muon updates, each with the shape of its matrices.

        A matrix that got no gradient here may be used later in training, so it counts unless it is an embedding table.
        """
        tables = [part.weight for part in self.module.modules() if isinstance(part, nn.Embedding)]
        hidden: dict[str, tuple[int, ...]] = {}
        for name, value in self.parameters.items():
            is_unreached = value.grad is None and value.ndim == 2 and not any(value is table for table in tables)
            if (name in self.flow.hidden or is_unreached) and not value.is_complex():
                is_filter = name in self.flow.filters
                matrix = (len(value), value[0].numel()) if is_filter else (value.shape[-2], value.shape[-1])
                if min(*matrix, value.shape[1]) > 1:  # a depthwise convolution mixes no features
                    hidden[name] = matrix
        return hidden

    def info(self) -> ModuleInfo:
        with_gradient = {name: value for name, value in self.parameters.items() if value.grad is not None}
        no_decay = [name for name, value in with_gradient.items() if getattr(value, "_no_weight_decay", False)]
        trained = sorted(
            (name for name in with_gradient if with_gradient[name].dtype == torch.float32), key=no_decay.__contains__
        )
        causes, hidden = [*self.causes, *self._causes_in_parameters(), *self.flow.causes], self._hidden()
        if not (with_gradient or (causes and any(value.requires_grad for value in self.parameters.values()))):
            raise UserCodeError(f"{self.cls.__name__} has no parameters to train: none gets a gradient.")
        return ModuleInfo(
            parameters=[ParameterSpec(name, tuple(with_gradient[name].shape), name in hidden) for name in trained],
            shapes={name: tuple(value.shape) for name, value in self.parameters.items()},
            no_decay=sum(with_gradient[name].numel() for name in trained if name in no_decay),
            other_weights=sum(value.numel() for name, value in with_gradient.items() if name not in trained),
            unread={name for name, storage in self.storages.items() if storage not in self.read},
            hidden=hidden,
            activations=max(self.flow.activations // self.batch, 1),
            drops_in_training=self.drops[True],
            drops_in_evaluation=self.drops[False],
            fills_itself=self.fills_itself,
            scratch=self.scratch,
            why_impure=next(iter(causes), None),
            why_immovable=self._why_immovable(),
            draws_random=self.flow.draws_random,
            has_penalty=self.has_penalty,
            refusal=self.refusal,
        )
