"""The `lstm` and `gru` architectures, with the parameters, equations and initialisation of `torch.nn`."""

from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fasticl.models.sequence import Initialiser, SequenceModel, uniform
from fasticl.tasks.prompts import Layout


class RecurrentBlock(nn.Module):
    """One LSTM or GRU layer.

    `rnn` only holds the parameters. The loop over tokens is written out, because vmap cannot batch PyTorch's version.
    """

    def __init__(self, layer: Any, inputs: int, width: int) -> None:
        super().__init__()
        self.rnn = layer(inputs, width, batch_first=True)

    def initialisers(self) -> Iterator[Initialiser]:
        for parameter in (self.rnn.weight_ih_l0, self.rnn.bias_ih_l0, self.rnn.weight_hh_l0, self.rnn.bias_hh_l0):
            yield Initialiser(parameter, uniform(self.rnn.hidden_size), hidden=parameter.ndim == 2)

    def forward(self, x: Tensor) -> Tensor:
        rnn, states = self.rnn, []
        state = cell_state = x.new_zeros(len(x), rnn.hidden_size)
        is_lstm, width = isinstance(rnn, nn.LSTM), rnn.hidden_size
        # Kernel launches dominate the time of a stack's step, so as much work as possible is done before the loop.
        inputs, recurrent = x @ rnn.weight_ih_l0.T + rnn.bias_ih_l0, rnn.weight_hh_l0.T
        for from_input in (inputs + rnn.bias_hh_l0 if is_lstm else inputs).unbind(1):
            if is_lstm:
                input_gate, forget_gate, cell_gate, output_gate = (from_input + state @ recurrent).chunk(4, dim=-1)
                cell_state = forget_gate.sigmoid() * cell_state + input_gate.sigmoid() * cell_gate.tanh()
                state = output_gate.sigmoid() * cell_state.tanh()
            else:
                from_state = state @ recurrent + rnn.bias_hh_l0
                gates_from_input, candidate_from_input = from_input.split([2 * width, width], -1)
                gates_from_state, candidate_from_state = from_state.split([2 * width, width], -1)
                reset_gate, update_gate = (gates_from_input + gates_from_state).sigmoid().chunk(2, dim=-1)
                candidate = (candidate_from_input + reset_gate * candidate_from_state).tanh()
                state = candidate + update_gate * (state - candidate)
            states.append(state)
        return torch.stack(states, dim=1)


class Recurrent(SequenceModel):
    """A sequence of recurrent layers. With `direct_input`, the first layer reads the tokens with no embedding."""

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
