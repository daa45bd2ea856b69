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
from fasticl.process import trace_without_values
from fasticl.tasks.base import Task
from fasticl.tasks.prompts import layout_of, zero_masked_targets
from fasticl.tasks.random import Random
from fasticl_kernels import philox
from fasticl_kernels.philox import Stream

_TAKE_TENSORS = set("add sub rsub mul div floor_divide remainder clamp gt ge lt le eq ne".split())  # noqa: SIM905
_MAX_GRAPH_OPS = 4000


class _TracedSample(NamedTuple):
    graph: fx.GraphModule
    form: Hashable  # the graph without what `tensors` hold
    tensors: tuple[Tensor, ...]  # its whole numbers, its other numbers, then its tables


@torch.library.custom_op("fasticl::philox_draw", mutates_args=())
def _draw(normal: bool, seed: Tensor, stream: int, draw: int, index: Tensor, step: Tensor, count: int) -> Tensor:
    """One node, where Philox is over a hundred. That keeps a trace quick, and the replay writes it out."""
    return _philox(normal, seed, stream, draw, index, step, count).contiguous()


@_draw.register_fake
def _(normal: bool, seed: Tensor, stream: int, draw: int, index: Tensor, step: Tensor, count: int) -> Tensor:
    return index.new_empty(len(index), count, dtype=torch.float32 if normal else torch.int64)


def _philox(normal: bool, *counters: Any) -> Tensor:
    return (philox.normals if normal else philox.words)(*counters)


class _Marked(Random):
    _words, _normals = staticmethod(partial(_draw, False)), staticmethod(partial(_draw, True))


def _sample(task: Task, batch: int, seed: Any, step: Tensor) -> tuple[Tensor, ...]:
    rng = (_Marked if isinstance(seed, Tensor) else Random)(seed, Stream.TRAIN, range(1), batch)
    rng.step = step.expand(batch)
    prompts = zero_masked_targets(task.sample(rng))
    layout, tensors = layout_of(prompts), (prompts.packed, prompts.targets)
    inputs, targets = (tensor.float() if tensor.is_floating_point() else tensor.long() for tensor in tensors)
    mask = torch.ones(targets.shape[:2]) if prompts.mask is None else prompts.mask.float()
    for tokens, limit in ((inputs[:, : layout.tokens], layout.features), (targets, layout.outputs)):
        if not tokens.is_floating_point():  # the host cannot look, so a token out of range ends the run as NaN
            mask = mask.where(((tokens >= 0) & (tokens < limit)).flatten(1).all(1, keepdim=True), torch.nan)
    return inputs, targets, mask


def _liftable(node: fx.Node) -> list[int]:
    """The places of the numbers among its arguments that could be tensors."""
    packet = getattr(node.target, "overloadpacket", None)
    if packet is None or packet.__name__ not in _TAKE_TENSORS:
        return []
    return [place for place, value in enumerate(node.args) if place and type(value) in (int, float)]


def _lift(graph: fx.GraphModule) -> _TracedSample:
    numbers: dict[type, list[Any]] = {int: [], float: []}
    tables, form = [], []
    for node in graph.graph.nodes:
        arguments = list(node.args)
        for place in _liftable(node):
            numbers[type(arguments[place])].append(arguments[place])
            arguments[place] = type(arguments[place])
        if node.op == "get_attr":
            tables.append(getattr(graph, node.target))
            arguments = [tables[-1].shape, tables[-1].dtype]
        form.append(repr((node.target, arguments, node.kwargs)))
    wholes, reals = torch.tensor(numbers[int], dtype=torch.int64), torch.tensor(numbers[float], dtype=torch.float64)
    return _TracedSample(graph, hash(tuple(form)), (wholes, reals, *tables))


def _replay(graph: fx.GraphModule, seed: Tensor, step: Tensor, *tensors: Tensor) -> Any:
    numbers = {int: iter(tensors[0].unbind()), float: iter(tensors[1].unbind())}
    given, values = iter([seed, step, *tensors[2:]]), dict[fx.Node, Any]()
    for node in graph.graph.nodes:
        arguments, named = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        arguments, function = list(arguments), node.target
        for place in _liftable(node):
            number, function = arguments[place], getattr(torch, node.target.overloadpacket.__name__)
            arguments[place] = next(numbers[type(number)]).to(torch.result_type(arguments[0], number))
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
            values[node] = function(*arguments, **{**named, "device": step.device} if "device" in named else named)


@lru_cache(maxsize=1024)
def _trace(task: Task, batch: int, origin: Component) -> _TracedSample | None:
    """None if `sample` needs its values on the host, or if the graph does not give the same prompts.

    `origin` is part of the cache's key, since a class's globals may have changed between two grids.
    """
    seed, step = torch.tensor(3), torch.tensor(7)
    expected = _sample(task, batch, 3, step)  # first, so that what the task caches has real values
    try:
        with warnings.catch_warnings(action="ignore"):
            function = torch.func.functionalize(lambda seed, step: _sample(task, batch, seed, step))
            traced = _lift(trace_without_values(function, seed, step))
            found = _sampler([traced]).draw(seed[None], step, *(tensor[None] for tensor in traced.tensors))
        torch.testing.assert_close([tensor[0] for tensor in found if tensor is not None], list(expected))
    except Exception:  # the task runs as it is, so whatever this is, tracing is the cause
        return None
    return traced if len(traced.graph.graph.nodes) <= _MAX_GRAPH_OPS else None


def _sampler(each: Sequence[_TracedSample]) -> FusedSampler:
    def draw(seeds: Tensor, step: Tensor, *tensors: Tensor) -> Any:
        return torch.vmap(lambda seed, *own: _replay(each[0].graph, seed, step, *own))(seeds, *tensors)

    return FusedSampler(tuple(map(torch.stack, zip(*(traced.tensors for traced in each)))), draw)


def form_of(cell: Cell) -> Hashable:
    """Cells of one form can share a sampler. None if the cell's task cannot have one."""
    traced = _trace(cell.task, cell["batch"], cell.pairing.task)
    return traced and traced.form


def traced_sampler(cells: Sequence[Cell]) -> FusedSampler | None:
    each = [_trace(cell.task, cell["batch"], cell.pairing.task) for cell in cells]
    return None if each[0] is None else _sampler([traced for traced in each if traced])
