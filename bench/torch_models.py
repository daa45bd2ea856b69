"""The presets' transformer, Mamba and LSTM in plain PyTorch, written to be fast, as baselines for the benchmarks.

Each is a function of weights that have fasticl's names and shapes. Like fasticl, it computes a shared prefix once, and
the transformer's last layer computes only the positions that the loss reads.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from bench.workloads import shared_prefix
from fasticl.grid.cell import Cell
from fasticl.models.transformer import local_slopes

Weights = dict[str, Tensor]
# Maps a state [B, ...] and sequences [B, T, ...] to the outputs [B, T, ...] and the last state.
Recurrence = Callable[..., tuple[Tensor, Tensor]]

_CACHED_NUMBERS = 1 << 17  # an eager scan expands this many numbers of its states at a time, to stay in the cache


def attention_bias(cell: Cell, layer: int) -> Tensor:
    """Return a layer's causal mask and local bias for one prompt, as [1, heads or 1, tokens, tokens]."""
    slopes = local_slopes(cell["heads"]) if layer < cell["local_layers"] else [0.0]
    ahead = torch.arange(cell.layout.tokens) - torch.arange(cell.layout.tokens)[:, None]
    return (torch.tensor(slopes)[None, :, None, None] * ahead).masked_fill(ahead > 0, -math.inf)


def _linear(w: Weights, name: str, x: Tensor) -> Tensor:
    return functional.linear(x, w[f"{name}.weight"], w.get(f"{name}.bias"))


def _norm(w: Weights, name: str, x: Tensor) -> Tensor:
    """Apply the LayerNorm of this name, if the model has one."""
    if f"{name}.weight" not in w:
        return x
    return functional.layer_norm(x, x.shape[-1:], w[f"{name}.weight"], w[f"{name}.bias"])


def _scan(A: Tensor, block: int, state: Tensor, *sequences: Tensor) -> tuple[Tensor, Tensor]:
    """Run Mamba's scan from `state` [B, N, E]. All but the recurrence itself is computed `block` tokens at a time."""
    outputs = []
    for dt, drive, B, C in zip(*(tensor.transpose(0, 1).contiguous().split(block) for tensor in sequences)):
        states = []
        for decay, added in zip((dt[:, :, None] * A).exp().unbind(), (B[..., None] * drive[:, :, None]).unbind()):
            state = torch.addcmul(added, decay, state)
            states.append(state)
        outputs.append((torch.stack(states) * C[..., None]).sum(2))
    return torch.cat(outputs).transpose(0, 1), state


def _convolve(w: Weights, before: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """Apply Mamba's causal convolution. Its state is the tokens just before `x`."""
    padded = torch.cat([before, x], 1)
    # As an image with its channels last, the sequence needs no transposition in memory.
    weight, bias = w["mixer.conv1d.weight"][:, :, None], w["mixer.conv1d.bias"]
    outputs = functional.conv2d(padded[:, None].permute(0, 3, 1, 2), weight, bias, groups=x.shape[2])
    return outputs.permute(0, 2, 3, 1).flatten(1, 2), padded[:, x.shape[1] :]


def _fused_lstm(weights: list[Tensor], state: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """Run the operation behind `nn.LSTM`. The state is [B, 2, width]."""
    first = [part[None].contiguous() for part in state.unbind(1)]
    outputs, hidden, memory = torch.lstm(x, first, weights, True, 1, 0.0, True, False, True)
    return outputs, torch.stack([hidden[0], memory[0]], 1)


def _unrolled_lstm(weights: list[Tensor], state: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    from_input, from_state, input_bias, state_bias = weights
    (hidden, memory), outputs = state.unbind(1), []
    for gates in functional.linear(x, from_input, input_bias + state_bias).unbind(1):
        input_gate, forget_gate, cell_gate, output_gate = (gates + hidden @ from_state.T).chunk(4, dim=-1)
        memory = forget_gate.sigmoid() * memory + input_gate.sigmoid() * cell_gate.tanh()
        hidden = output_gate.sigmoid() * memory.tanh()
        outputs.append(hidden)
    return torch.stack(outputs, 1), torch.stack([hidden, memory], 1)


class Network:
    """Maps a cell's weights and inputs to its outputs at the positions that the loss reads.

    If the cell's prompts share a prefix, each input is one prefix followed by its queries, and is read at every token.
    With `stacked`, only operations that vmap and torch.compile support are used.
    """

    def __init__(self, cell: Cell, device: str, stacked: bool) -> None:
        self.settings, self.stacked, self.sharing = dict(cell.settings), stacked, shared_prefix(cell)
        self.read, self.dropout = slice(None) if self.sharing else cell.layout.read, cell.settings.get("dropout", 0.0)
        self.reads_all = bool(self.sharing) or len(cell.layout.reads) == cell.layout.tokens
        if cell["model"] == "transformer":
            self.biases = [attention_bias(cell, layer).to(device) for layer in range(cell["layers"])]

    def __call__(self, w: Weights, inputs: Tensor) -> Tensor:
        if inputs.is_floating_point():
            x = _linear(w, "embed", inputs)
        else:
            x = functional.embedding(
                inputs, w["embed.weight"].T + w["embed.bias"] if "embed.bias" in w else w["embed.weight"]
            )
        if "position" in w:
            position = w["position"]
            if self.sharing:
                prefix, query = position.split([self.sharing.prefix, self.sharing.length])
                position = torch.cat([prefix, query.repeat(self.sharing.queries, 1)])
            x = self._drop(x + position) if self.settings["embed_dropout"] else x + position
        model = self.settings["model"]
        for layer in range(self.settings["layers"]):
            start = f"blocks.{layer}."
            block = {name[len(start) :]: value for name, value in w.items() if name.startswith(start)}
            if model == "transformer":
                x = self._transformer(block, x, layer)
            else:
                x = self._mamba(block, x) if model == "mamba" else self._lstm(block, x)
        return _linear(w, "readout", _norm(w, "norm", x if model == "transformer" else x[:, self.read]))

    def _drop(self, x: Tensor) -> Tensor:
        return functional.dropout(x, self.dropout) if self.dropout else x

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        if self.stacked:  # vmap has no rule for the CPU's fused attention, and the compiler fuses this well
            return self._drop((q @ k.mT / math.sqrt(q.shape[-1]) + bias).softmax(-1)) @ v
        only_causal = bias.shape[1] == 1 and self.settings["heads"] > 1 and q.shape == k.shape
        mask = None if only_causal else bias
        return functional.scaled_dot_product_attention(q, k, v, mask, self.dropout, is_causal=only_causal)

    def _attend_with_prefix(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        """Let the prefix attend to itself, and each query to the prefix and to itself."""
        assert self.sharing
        prefix, length, queries = self.sharing
        (prefix_q, q), (prefix_k, k), (prefix_v, v) = (x.split([prefix, queries * length], 2) for x in (q, k, v))
        first = self._attend(prefix_q, prefix_k, prefix_v, bias[..., :prefix, :prefix])
        q, each = q / math.sqrt(q.shape[-1]), (queries, length)
        own = q.unflatten(2, each) @ k.unflatten(2, each).mT
        scores = torch.cat([(q @ prefix_k.mT).unflatten(2, each), own], -1) + bias[:, :, None, prefix:]
        to_prefix, to_own = scores.softmax(-1).split([prefix, length], -1)
        return torch.cat([first, to_prefix.flatten(2, 3) @ prefix_v + (to_own @ v.unflatten(2, each)).flatten(2, 3)], 2)

    def _transformer(self, w: Weights, x: Tensor, layer: int) -> Tensor:
        qkv = _linear(w, "qkv", _norm(w, "attention_norm", x)).unflatten(-1, (3, self.settings["heads"], -1))
        (q, k, v), bias = qkv.permute(2, 0, 3, 1, 4), self.biases[layer].to(qkv.dtype)
        if layer == self.settings["layers"] - 1 and not self.reads_all:
            x, q, bias = x[:, self.read], q[:, :, self.read], bias[:, :, self.read]
        mixed = self._attend_with_prefix(q, k, v, bias) if self.sharing else self._attend(q, k, v, bias)
        x = x + self._drop(_linear(w, "mix", mixed.transpose(1, 2).flatten(2)))
        hidden = _linear(w, "up", _norm(w, "mlp_norm", x))
        hidden = functional.gelu(hidden, approximate="tanh") if self.settings["activation"] == "gelu" else hidden.relu()
        return x + self._drop(_linear(w, "down", hidden))

    def _recur(self, recurrence: Recurrence, shape: tuple[int, ...], *sequences: Tensor) -> Tensor:
        """Run a recurrence from a zero state of this shape. Each query starts from the state that its prefix left."""
        zeros = sequences[0].new_zeros(len(sequences[0]), *shape)
        if not self.sharing:
            return recurrence(zeros, *sequences)[0]
        prefix, length, queries = self.sharing
        parts = [tensor.split([prefix, queries * length], 1) for tensor in sequences]
        first, state = recurrence(zeros, *(part[0] for part in parts))
        state = state[:, None].expand(-1, queries, *shape).flatten(0, 1)
        rest, _ = recurrence(state, *(part[1].reshape(len(state), length, -1) for part in parts))
        return torch.cat([first, rest.reshape(len(first), queries * length, -1)], 1)

    def _mamba(self, w: Weights, x: Tensor) -> Tensor:
        u, z = _linear(w, "mixer.in_proj", _norm(w, "norm", x)).chunk(2, dim=-1)
        u = functional.silu(self._recur(partial(_convolve, w), (self.settings["conv"] - 1, u.shape[2]), u))
        A, rank = -w["mixer.A_log"].exp().T.contiguous(), w["mixer.dt_proj.weight"].shape[1]
        low_rank, B, C = _linear(w, "mixer.x_proj", u).split([rank, len(A), len(A)], dim=-1)
        dt = functional.softplus(_linear(w, "mixer.dt_proj", low_rank))

        def scan(state: Tensor, *sequences: Tensor) -> tuple[Tensor, Tensor]:
            in_blocks = not self.stacked and state.is_cpu
            block = max(1, _CACHED_NUMBERS // state.numel()) if in_blocks else sequences[0].shape[1]
            return _scan(A, block, state, *sequences)

        y = self._recur(scan, tuple(A.shape), dt, dt * u, B, C)
        y = _linear(w, "mixer.out_proj", (w["mixer.D"] * u + y) * functional.silu(z))
        return x + y if self.settings["block"] == "residual" else y

    def _lstm(self, w: Weights, x: Tensor) -> Tensor:
        weights = [w[f"rnn.{name}_l0"] for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")]
        return self._recur(partial(_unrolled_lstm if self.stacked else _fused_lstm, weights), (2, x.shape[2]), x)
