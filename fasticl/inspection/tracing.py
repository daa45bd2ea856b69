"""Opens up the forward pass of any module."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from typing import Any, cast

from torch import Tensor, nn

from fasticl.inspection.attention_axes import UnknownAxesError, axes_of
from fasticl.interception.attention_maps import Maps
from fasticl.interception.running import has_fast_path
from fasticl.models.sequence import SequenceModel
from fasticl.tasks.evaluation import Trace
from fasticl.tasks.heads import Head


def _is_a_stack(module: nn.Module) -> bool:
    """Whether it is a list of layers. A sequence of single ops, such as an MLP, is one layer."""
    return isinstance(module, nn.ModuleList) or (
        isinstance(module, nn.Sequential) and len({type(part) for part in module}) == 1 < len(module)
    )


def _layers(module: nn.Module) -> list[nn.Module]:
    """Its children, with lists opened up, and likewise any child that wraps a whole model."""
    children, layers = list(module.children()), []
    has_stack = any(map(_is_a_stack, children))
    for child in children:
        wraps = any(map(_is_a_stack, child.modules())) if len(children) > 1 else any(True for _ in child.children())
        if isinstance(child, nn.ModuleList | nn.Sequential) and (_is_a_stack(child) or not wraps):
            layers += [layer for entry in child.children() for layer in _entries(entry)]
        else:
            layers += _layers(child) if wraps and not has_stack else [child]
    return layers


def _entries(entry: nn.Module) -> list[nn.Module]:
    """A list within a list is never called itself."""
    if isinstance(entry, nn.ModuleList | nn.ModuleDict):
        return [layer for part in entry.children() for layer in _entries(part)]
    return [entry]


class _Unknown(Sequence[Tensor]):
    """Stands for maps whose axes were not found, so that the rest of a trace can still be used."""

    def __init__(self, error: UnknownAxesError) -> None:
        self._error = error

    def __getitem__(self, index: Any) -> Any:
        raise self._error

    def __len__(self) -> int:
        raise self._error


def trace_module(module: nn.Module, inputs: Tensor, ablated: Collection[Head] = ()) -> Trace:
    """Its hidden states are copies of its layers' outputs [B, T, ...], in the order in which they ran."""
    if isinstance(module, SequenceModel):
        return module.trace(inputs, ablated)
    try:
        axes, unknown = axes_of(module, inputs), None
    except UnknownAxesError as error:
        axes, unknown = [], _Unknown(error)
    states: list[tuple[Tensor, Tensor]] = []

    def keep(part: nn.Module, arguments: Any, output: Any) -> None:
        output = output[0] if isinstance(output, tuple) else output
        if isinstance(output, Tensor) and output.shape[:2] == inputs.shape[:2]:
            states.append((output, output.clone()))
        elif isinstance(output, Tensor) and output.ndim > 2 and output.shape[1::-1] == inputs.shape[:2]:
            states.append((output, output.transpose(0, 1).clone()))  # PyTorch's own layers put the tokens first

    with ExitStack() as hooks, Maps(len(inputs), axes, ablated) as attention:
        for layer in dict.fromkeys(_layers(module)):
            hooks.enter_context(layer.register_forward_hook(keep))
        output = module(inputs.clone())
    attention.check_count()
    hidden = [copy for state, copy in states if state is not output]
    output = module(inputs.clone()) if has_fast_path(module) and not ablated else output
    return Trace(output, hidden, attention.maps if unknown is None else cast(list[Tensor], unknown))
