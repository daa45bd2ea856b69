"""Records the hidden states and attention maps of any module's forward pass."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from typing import Any, cast

from torch import Tensor, nn

from fasticl.inspection.attention_axes import UnknownAxesError, axes_of
from fasticl.interception.attention_maps import Maps
from fasticl.interception.calls import split_penalty
from fasticl.interception.running import has_fast_path
from fasticl.models.sequence import SequenceModel
from fasticl.tasks.evaluation import Trace
from fasticl.tasks.heads import Head


def _is_layer_list(module: nn.Module) -> bool:
    """Return whether a module is a list of layers. A `Sequential` of mixed types, such as an MLP, is one layer."""
    return isinstance(module, nn.ModuleList) or (
        isinstance(module, nn.Sequential) and len({type(part) for part in module}) == 1 < len(module)
    )


def _layers(module: nn.Module) -> list[nn.Module]:
    """Return the submodules whose outputs are the hidden states.

    They are the module's children. A child that is a list of layers, or wraps a whole model, is replaced by its layers.
    """
    children, layers = list(module.children()), []
    has_layer_list = any(map(_is_layer_list, children))
    for child in children:
        wraps = any(map(_is_layer_list, child.modules())) if len(children) > 1 else any(True for _ in child.children())
        if isinstance(child, nn.ModuleList | nn.Sequential) and (_is_layer_list(child) or not wraps):
            layers += [layer for entry in child.children() for layer in _entries(entry)]
        else:
            layers += _layers(child) if wraps and not has_layer_list else [child]
    return layers


def _entries(entry: nn.Module) -> list[nn.Module]:
    """Flatten nested `ModuleList` and `ModuleDict` containers, which are never called themselves."""
    if isinstance(entry, nn.ModuleList | nn.ModuleDict):
        return [layer for part in entry.children() for layer in _entries(part)]
    return [entry]


class _UnknownMaps(Sequence[Tensor]):
    """A placeholder for attention maps whose axes were not found.

    It raises the error when it is read, so that the trace's output and hidden states can still be used.
    """

    def __init__(self, error: UnknownAxesError) -> None:
        self._error = error

    def __getitem__(self, index: Any) -> Any:
        raise self._error

    def __len__(self) -> int:
        raise self._error


def trace_module(module: nn.Module, inputs: Tensor, ablated: Collection[Head] = ()) -> Trace:
    """Run a module with the `ablated` heads off, and return its output, hidden states and attention maps.

    The hidden states are copies of the layers' outputs [B, T, ...], in the order in which the layers ran.
    """
    if isinstance(module, SequenceModel):
        return module.trace(inputs, ablated)
    try:
        axes, unknown = axes_of(module, inputs), None
    except UnknownAxesError as error:
        axes, unknown = [], _UnknownMaps(error)
    states: list[tuple[Tensor, Tensor]] = []

    def record_output(part: nn.Module, arguments: Any, output: Any) -> None:
        output = output[0] if isinstance(output, tuple) else output
        if isinstance(output, Tensor) and output.shape[:2] == inputs.shape[:2]:
            states.append((output, output.clone()))
        elif isinstance(output, Tensor) and output.ndim > 2 and output.shape[1::-1] == inputs.shape[:2]:
            states.append((output, output.transpose(0, 1).clone()))  # PyTorch's layers default to tokens first

    with ExitStack() as hooks, Maps(len(inputs), axes, ablated) as attention:
        for layer in dict.fromkeys(_layers(module)):
            hooks.enter_context(layer.register_forward_hook(record_output))
        output, _ = split_penalty(module(inputs.clone()))
    attention.check_count()
    hidden = [copy for state, copy in states if state is not output]
    output = split_penalty(module(inputs.clone()))[0] if has_fast_path(module) and not ablated else output
    return Trace(output, hidden, attention.maps if unknown is None else cast(list[Tensor], unknown))
