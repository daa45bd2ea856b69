"""Finds the op at which a batch's sequences meet. Lanes never do, so such a module fails its check."""

import traceback
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from fasticl.models.base import Model
from fasticl.models.intercept import Intercept
from fasticl.usercode.blame import users_line


class _Results(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: list[tuple[str, Tensor]] = []

    def __torch_dispatch__(self, op: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        result = op(*arguments, **named)
        name = op.overloadpacket.__name__
        if isinstance(result, Tensor) and "empty" not in name:
            self.seen.append((name + users_line(traceback.extract_stack()), result.nan_to_num().clone()))
        return result


@torch.no_grad()
def where_sequences_meet(model: Model) -> str | None:
    """Runs a batch of two, and again with each sequence changed. One number that follows both changes shows it."""
    module, inputs, runs = (
        model.module(),
        model.layout._replace(picks=False).random_inputs(3, torch.Generator().manual_seed(0)),
        [],
    )
    for pair in ([0, 1], [2, 1], [0, 2]):
        batch = inputs[pair]
        with model.running(module, training=True), Intercept(batch=2), _Results() as results:
            module(batch)
        runs.append(results.seen)
    for (place, plain), (_, first), (_, second) in zip(*runs):
        if plain.shape == first.shape == second.shape and ((plain != first) & (plain != second)).any():
            return f"the sequences of a batch meet in {place}"
    return None
