"""Makes a task's own `sample` part of the GPU's step, for all of a stack's cells at once.

Each cell's `sample` is traced. The numbers and tables in the graph become tensors with a model axis, so cells that
differ in their settings share one graph under vmap.
"""

import warnings
from collections.abc import Hashable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fasticl.backends.stack import FusedSampler
from fasticl.grid.cell import Cell
from fasticl.grid.components import Component
from fasticl.inspection.user_loss import UserLoss
from fasticl.process import trace_without_values
from fasticl.tasks.base import Task
from fasticl.tasks.hooks import is_built_in, task_context
from fasticl.tasks.prompts import layout_of, zero_masked_targets
from fasticl.tasks.random import Random
from fasticl_kernels import philox
from fasticl_kernels.philox import Stream

# These ops accept a tensor in position of a number.
_TAKE_TENSORS = set("add sub rsub mul div floor_divide remainder clamp gt ge lt le eq ne".split())  # noqa: SIM905
_MAX_GRAPH_OPS = 4000


class _TracedSample(NamedTuple):
    graph: fx.GraphModule
    form: Hashable  # a hash of the graph without the values in `tensors`
    tensors: tuple[Tensor, ...]  # the graph's integers, its floats, and then its tables


@torch.library.custom_op("fasticl::philox_draw", mutates_args=())
def _draw(normal: bool, seed: Tensor, stream: int, draw: int, index: Tensor, step: Tensor, count: int) -> Tensor:
    """Draw Philox numbers as one node in place of over a hundred, which keeps tracing quick. `_replay` expands it."""
    return _philox(normal, seed, stream, draw, index, step, count).contiguous()


@_draw.register_fake
def _(normal: bool, seed: Tensor, stream: int, draw: int, index: Tensor, step: Tensor, count: int) -> Tensor:
    return index.new_empty(len(index), count, dtype=torch.float32 if normal else torch.int64)


def _philox(normal: bool, *counters: Any) -> Tensor:
    return (philox.normals if normal else philox.words)(*counters)


class _TraceableRandom(Random):
    """A `Random` whose draws each appear as one node in a trace."""

    _words, _normals = staticmethod(partial(_draw, False)), staticmethod(partial(_draw, True))


def _sample(task: Task, loss: UserLoss | None, batch: int, seed: Any, step: Tensor) -> tuple[Tensor, ...]:
    """Return one step's inputs, targets and mask from the task's own code, as `Stack.draw` would."""
    rng = (_TraceableRandom if isinstance(seed, Tensor) else Random)(seed, Stream.TRAIN, range(1), batch)
    rng.step = step.expand(batch)
    with task_context(task):
        prompts = zero_masked_targets(task.sample(rng))
    layout, tensors = layout_of(prompts), (prompts.packed, prompts.targets)
    inputs, targets = (tensor.float() if tensor.is_floating_point() else tensor.long() for tensor in tensors)
    mask = torch.ones(targets.shape[:2]) if prompts.mask is None else prompts.mask.float()
    for tokens, limit in ((inputs[:, : layout.tokens], layout.features), (targets, layout.outputs)):
        if not tokens.is_floating_point():  # the host cannot check tokens, so one out of range gives a NaN loss
            mask = mask.where(((tokens >= 0) & (tokens < limit)).flatten(1).all(1, keepdim=True), torch.nan)
    return inputs, loss.pack(prompts) if loss else targets, mask


def _liftable(node: fx.Node) -> list[int]:
    """Return the positions of the node's arguments that are numbers and could be replaced by tensors."""
    packet = getattr(node.target, "overloadpacket", None)
    if packet is None or packet.__name__ not in _TAKE_TENSORS:
        return []
    return [position for position, value in enumerate(node.args) if position and type(value) in (int, float)]


def _lift(graph: fx.GraphModule) -> _TracedSample:
    """Collect the graph's numbers and tables into tensors, and hash the structure that remains."""
    numbers: dict[type, list[Any]] = {int: [], float: []}
    tables, form = [], []
    for node in graph.graph.nodes:
        arguments = list(node.args)
        for position in _liftable(node):
            numbers[type(arguments[position])].append(arguments[position])
            arguments[position] = type(arguments[position])
        if node.op == "get_attr":
            tables.append(getattr(graph, node.target))
            arguments = [tables[-1].shape, tables[-1].dtype]
        form.append(repr((node.target, arguments, node.kwargs)))
    integers, floats = torch.tensor(numbers[int], dtype=torch.int64), torch.tensor(numbers[float], dtype=torch.float64)
    return _TracedSample(graph, hash(tuple(form)), (integers, floats, *tables))


def _replay(graph: fx.GraphModule, seed: Tensor, step: Tensor, *tensors: Tensor) -> Any:
    """Run the graph for one cell, with that cell's `tensors` in place of the graph's numbers and tables."""
    numbers = {int: iter(tensors[0].unbind()), float: iter(tensors[1].unbind())}
    given, values = iter([seed, step, *tensors[2:]]), dict[fx.Node, Any]()
    for node in graph.graph.nodes:
        arguments, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        arguments, function = list(arguments), node.target
        for position in _liftable(node):
            number, function = arguments[position], getattr(torch, node.target.overloadpacket.__name__)
            arguments[position] = next(numbers[type(number)]).to(torch.result_type(arguments[0], number))
        if node.op == "output":
            return arguments[0]
        if node.op != "call_function":
            values[node] = next(given)
        elif function is torch.ops.aten.lift_fresh_copy.default:
            values[node] = arguments[0]
        elif function is torch.ops.fasticl.philox_draw.default:
            values[node] = _philox(*arguments).contiguous()
        elif function is torch.ops.aten.slice_scatter.default:  # vmap's rule needs its ends inside the tensor
            arguments += [0, None, None, 1][len(arguments) - 2 :]
            whole, part, axis, *ends = arguments
            values[node] = function(whole, part, axis, *slice(*ends).indices(whole.shape[axis]))
        elif function is torch.ops.aten.copy.default:  # vmap has no rule for it
            values[node] = arguments[1].to(arguments[0].dtype).expand(arguments[0].shape)
        else:
            values[node] = function(*arguments, **{**kwargs, "device": step.device} if "device" in kwargs else kwargs)


@lru_cache(maxsize=1024)
def _trace(task: Task, loss: UserLoss | None, batch: int, origin: Component) -> _TracedSample | None:
    """Trace the task's `sample`. Return None if it reads values on the host, or the graph is wrong or too large.

    `origin` is only part of the cache's key, since a class's globals may have changed between two grids.
    """
    seed, step = torch.tensor(3), torch.tensor(7)
    expected = _sample(task, loss, batch, 3, step)  # this runs first, so that the task's caches hold real tensors
    try:
        with warnings.catch_warnings(action="ignore"):
            function = torch.func.functionalize(lambda seed, step: _sample(task, loss, batch, seed, step))
            traced = _lift(trace_without_values(function, seed, step))
            found = _sampler([traced]).draw(seed[None], step, *(tensor[None] for tensor in traced.tensors))
        torch.testing.assert_close([tensor[0] for tensor in found if tensor is not None], list(expected))
    except Exception:  # the task ran eagerly, so any error here is caused by tracing
        return None
    return traced if len(traced.graph.graph.nodes) <= _MAX_GRAPH_OPS else None


def _sampler(traces: Sequence[_TracedSample]) -> FusedSampler:
    def draw(seeds: Tensor, step: Tensor, *tensors: Tensor) -> Any:
        return torch.vmap(lambda seed, *per_cell: _replay(traces[0].graph, seed, step, *per_cell))(seeds, *tensors)

    return FusedSampler(tuple(map(torch.stack, zip(*(traced.tensors for traced in traces)))), draw)


@lru_cache(maxsize=1024)
def _trace_for(device: str, task: Task, loss: UserLoss | None, batch: int, origin: Component) -> _TracedSample | None:
    """Return `_trace`, unless the graph of a user-defined task fails on `device`, or gives other prompts there."""
    traced = _trace(task, loss, batch, origin)
    if traced is None or device == "cpu" or is_built_in(task):
        return traced
    sampler = _sampler([traced])
    arguments = torch.tensor([3]), torch.tensor(7), *sampler.tensors
    try:
        with warnings.catch_warnings(action="ignore"):
            expected, found = sampler.draw(*arguments), sampler.draw(*(tensor.to(device) for tensor in arguments))
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4, check_device=False)
    except Exception:  # for example, CUDA cannot multiply matrices of integers
        return None
    return traced


def form_of(cell: Cell, device: str = "cpu") -> Hashable:
    """Return a key that is equal for cells that can share a traced sampler, or None if the task cannot be traced."""
    traced = _trace_for(device, cell.task, cell.loss, cell["batch"], cell.pairing.task)
    return traced and traced.form


def traced_sampler(cells: Sequence[Cell], device: str = "cpu") -> FusedSampler | None:
    """Return one sampler for cells with the same `form_of`, or None if their task cannot be traced."""
    traces = [_trace_for(device, cell.task, cell.loss, cell["batch"], cell.pairing.task) for cell in cells]
    return None if traces[0] is None else _sampler([traced for traced in traces if traced])
