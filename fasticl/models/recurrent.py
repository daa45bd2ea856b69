"""LSTM and GRU, with the equations, order of gates and initial values of torch.nn's."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from fasticl.models import base, modules
from fasticl.models.base import Model, Parameter, Pass, Weights
from fasticl.tasks.prompts import Layout


@dataclass(frozen=True)
class Recurrent(Model):
    layers: int
    width: int

    gates: ClassVar[int]
    torch_layer: ClassVar[type[nn.RNNBase]]
    compiles = False

    def cell(self, from_input: Tensor, from_state: Tensor, state: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """One token: the new state and memory."""
        raise NotImplementedError

    def parameters(self, layout: Layout) -> list[Parameter]:
        D, init = self.width, base.uniform(self.width)
        found = base.embedding(layout, D, base.normal(1), base.uniform(layout.features))
        for layer in range(self.layers):
            for side in ("ih", "hh"):
                found.append(Parameter(f"blocks.{layer}.rnn.weight_{side}_l0", (self.gates * D, D), init, hidden=True))
                found.append(Parameter(f"blocks.{layer}.rnn.bias_{side}_l0", (self.gates * D,), init))
        return found + base.linear("readout", D, layout.outputs, init, hidden=False)

    def forward(self, weights: Weights, inputs: Tensor, layout: Layout, how: Pass) -> Tensor:
        x = base.embed(weights, inputs, layout)
        for layer in range(self.layers):
            input_side, state_side = (
                [weights[f"blocks.{layer}.rnn.{part}_{side}_l0"] for part in ("weight", "bias")]
                for side in ("ih", "hh")
            )
            state = memory = torch.zeros_like(x[:, :, :1])
            states = []
            for from_input in base.project(x, *input_side).split(1, dim=2):
                state, memory = self.cell(from_input, base.project(state, *state_side), state, memory)
                states.append(state)
            x = torch.cat(states, dim=2)
        return base.read_out(weights, x, layout)

    def module(self, layout: Layout) -> nn.Module:
        blocks = [modules.RecurrentBlock(self.torch_layer, self.width) for _ in range(self.layers)]
        return modules.SequenceModel(layout, self.width, blocks, final_norm=False)

    def body(self) -> tuple[str, tuple[int, ...]]:
        return "Recurrent", (self.width, self.layers, self.gates)

    def activations(self, layout: Layout) -> int:
        return self.layers * layout.tokens * self.width * 20


class Lstm(Recurrent):
    gates, torch_layer = 4, nn.LSTM

    def cell(self, from_input: Tensor, from_state: Tensor, state: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        admit, forget, fresh, emit = (from_input + from_state).chunk(4, dim=-1)
        memory = forget.sigmoid() * memory + admit.sigmoid() * fresh.tanh()
        return emit.sigmoid() * memory.tanh(), memory


class Gru(Recurrent):
    gates, torch_layer = 3, nn.GRU

    def cell(self, from_input: Tensor, from_state: Tensor, state: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        split = 2 * self.width
        reset, update = (from_input[..., :split] + from_state[..., :split]).sigmoid().chunk(2, dim=-1)
        fresh = (from_input[..., split:] + reset * from_state[..., split:]).tanh()
        return fresh + update * (state - fresh), memory
