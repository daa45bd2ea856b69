"""LSTM and GRU, with the parameters, equations and initial values of torch.nn's."""

from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fasticl.models.sequence import Initialiser, SequenceModel, uniform
from fasticl.tasks.prompts import Layout


class RecurrentBlock(nn.Module):
    """`rnn` holds the parameters. Its loop is written out here, since vmap cannot stack torch.nn's."""

    def __init__(self, layer: Any, inputs: int, width: int) -> None:
        super().__init__()
        self.rnn = layer(inputs, width, batch_first=True)

    def initialisers(self) -> Iterator[Initialiser]:
        for parameter in (self.rnn.weight_ih_l0, self.rnn.bias_ih_l0, self.rnn.weight_hh_l0, self.rnn.bias_hh_l0):
            yield Initialiser(parameter, uniform(self.rnn.hidden_size), hidden=parameter.ndim == 2)

    def forward(self, x: Tensor) -> Tensor:
        rnn, states = self.rnn, []
        state = memory = x.new_zeros(len(x), rnn.hidden_size)
        lstm, width = isinstance(rnn, nn.LSTM), rnn.hidden_size
        # A stack's step is bound by its launches, so as little as can be is left inside the loop.
        inputs, recurrent = x @ rnn.weight_ih_l0.T + rnn.bias_ih_l0, rnn.weight_hh_l0.T
        for from_input in (inputs + rnn.bias_hh_l0 if lstm else inputs).unbind(1):
            if lstm:
                admit, forget, fresh, emit = (from_input + state @ recurrent).chunk(4, dim=-1)
                memory = forget.sigmoid() * memory + admit.sigmoid() * fresh.tanh()
                state = emit.sigmoid() * memory.tanh()
            else:
                from_state = state @ recurrent + rnn.bias_hh_l0
                (gates, fresh), (more, kept) = (own.split([2 * width, width], -1) for own in (from_input, from_state))
                reset, update = (gates + more).sigmoid().chunk(2, dim=-1)
                fresh = (fresh + reset * kept).tanh()
                state = fresh + update * (state - fresh)
            states.append(state)
        return torch.stack(states, dim=1)


class Recurrent(SequenceModel):
    layer: ClassVar[type[nn.RNNBase]]
    compiles = False

    def __init__(self, layout: Layout, layers: int, width: int, read_out: str, direct_input: bool) -> None:
        inputs = [layout.features if direct_input else width, *[width] * (layers - 1)]
        blocks = [RecurrentBlock(self.layer, size, width) for size in inputs]
        super().__init__(layout, width, blocks, norm="none", read_out=read_out)
        if direct_input:
            self.embed = nn.Identity()
        self.activations = layers * layout.tokens * width * 20


class LstmModel(Recurrent):
    layer = nn.LSTM


class GruModel(Recurrent):
    layer = nn.GRU
