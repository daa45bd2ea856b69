"""The built-in models in plain PyTorch, as baselines for the benchmarks.

They are written to be fast: they use fused attention and fused AdamW, and train on one batch that is drawn in advance.
With `stacked=True`, a module uses only operations that vmap supports.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from fasticl.grid.cell import Cell
from fasticl.tasks.prompts import Prompts, position_losses
from fasticl.tasks.random import Random


class Attention(nn.Module):
    """A transformer block: causal attention, then an MLP."""

    def __init__(self, cell: Cell, stacked: bool) -> None:
        super().__init__()
        width, hidden = cell["width"], cell["width"] * cell["mlp_ratio"]
        self.heads, self.dropout_rate, self.stacked = cell["heads"], cell["dropout"], stacked
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, cell["qkv_bias"]))
        self.mix = nn.Sequential(nn.Linear(width, width), nn.Dropout(self.dropout_rate))
        activation = nn.GELU("tanh") if cell["activation"] == "gelu" else nn.ReLU()
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, hidden),
            activation,
            nn.Linear(hidden, width),
            nn.Dropout(self.dropout_rate),
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if self.stacked:  # vmap has no rule for the CPU's fused attention, and the compiler fuses this well
            causal_mask = torch.full((x.shape[1],) * 2, -math.inf, dtype=q.dtype, device=x.device).triu(1)
            scores = q @ k.mT / math.sqrt(q.shape[-1]) + causal_mask
            mixed = functional.dropout(scores.softmax(-1), self.dropout_rate) @ v
        else:
            mixed = functional.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout_rate, is_causal=True)
        x = x + self.mix(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Mamba(nn.Module):
    """A Mamba block. Everything but the recurrence itself is computed for all tokens at once."""

    def __init__(self, cell: Cell, stacked: bool) -> None:
        super().__init__()
        width, channels, self.state = cell["width"], cell["width"] * cell["expand"], cell["state"]
        self.rank = math.ceil(width / 16)
        self.expand = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * channels, False))
        self.conv = nn.Conv1d(channels, channels, cell["conv"], groups=channels, padding=cell["conv"] - 1)
        self.select, self.step = nn.Linear(channels, self.rank + 2 * self.state, False), nn.Linear(self.rank, channels)
        self.log_rate = nn.Parameter(torch.arange(1.0, self.state + 1).log()[:, None].repeat(1, channels))
        self.skip, self.contract = nn.Parameter(torch.ones(channels)), nn.Linear(channels, width, False)
        nn.init.constant_(self.step.bias, -4.6)  # a step of 0.01, as in Mamba's initialisation

    def forward(self, x: Tensor) -> Tensor:
        u, z = self.expand(x).chunk(2, dim=-1)
        u = functional.silu(self.conv(u.mT)[..., : x.shape[1]].permute(2, 0, 1).contiguous())  # [T, B, E]
        low_rank, B, C = self.select(u).split([self.rank, self.state, self.state], dim=-1)
        dt = functional.softplus(self.step(low_rank))
        decays, drives = (dt[:, :, None] * -self.log_rate.exp()).exp(), B[..., None] * (dt * u)[:, :, None]
        states = [torch.zeros_like(drives[0])]
        for decay, drive in zip(decays.unbind(), drives.unbind()):
            states.append(torch.addcmul(drive, decay, states[-1]))
        y = (torch.stack(states[1:]) * C[..., None]).sum(2) + self.skip * u
        return x + self.contract(y.transpose(0, 1) * functional.silu(z))


class Lstm(nn.Module):
    """An LSTM layer."""

    def __init__(self, cell: Cell, stacked: bool) -> None:
        super().__init__()
        width = cell["width"]
        self.fused = None if stacked else nn.LSTM(width, width, batch_first=True)
        if stacked:  # vmap does not support nn.LSTM
            self.from_input, self.from_state = nn.Linear(width, 4 * width), nn.Linear(width, 4 * width)

    def forward(self, x: Tensor) -> Tensor:
        if self.fused is not None:
            return self.fused(x)[0]
        states, memory = [torch.zeros_like(x[:, 0])], torch.zeros_like(x[:, 0])
        for gates in self.from_input(x).unbind(1):
            input_gate, forget_gate, cell_gate, output_gate = (gates + self.from_state(states[-1])).chunk(4, dim=-1)
            memory = forget_gate.sigmoid() * memory + input_gate.sigmoid() * cell_gate.tanh()
            states.append(output_gate.sigmoid() * memory.tanh())
        return torch.stack(states[1:], dim=1)


class Network(nn.Module):
    """A whole model with the same shape as the cell's. It returns only the positions that the loss reads."""

    def __init__(self, cell: Cell, stacked: bool) -> None:
        super().__init__()
        layout, width, name = cell.layout, cell["width"], cell["model"]
        block = {"transformer": Attention, "mamba": Mamba, "lstm": Lstm}[name]
        self.read = layout.read
        self.embed = nn.Embedding(layout.features, width) if layout.symbols else nn.Linear(layout.features, width)
        self.position = nn.Parameter(0.02 * torch.randn(layout.tokens, width)) if name == "transformer" else 0
        self.blocks = nn.Sequential(
            nn.Dropout(cell["dropout"] if cell.settings.get("embed_dropout") else 0),
            *(block(cell, stacked) for _ in range(cell["layers"])),
        )
        self.out = nn.Sequential(
            nn.Identity() if name == "lstm" else nn.LayerNorm(width), nn.Linear(width, layout.outputs)
        )

    def forward(self, inputs: Tensor) -> Tensor:
        return self.out(self.blocks(self.embed(inputs) + self.position)[:, self.read])


def batch_of(cell: Cell, device: str) -> Prompts:
    prompts = cell.task.draw(Random(0, 2, range(1), cell["batch"]))
    return prompts._replace(inputs=prompts.inputs.to(device), targets=prompts.targets.to(device))


def _in_bf16(device: str) -> bool:
    return device == "cuda"


def _captured(step: Callable[[], int], device: str) -> Callable[[], int]:
    """Return the step as the replay of a CUDA graph on a GPU, and unchanged on a CPU."""
    if device != "cuda":
        return step
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            models = step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()

    def replay(keep: object = step) -> int:  # the graph holds the addresses of the step's tensors
        graph.replay()
        return models

    return replay


def plain_loop(cell: Cell, device: str, make: Callable[[], nn.Module] | None = None) -> Callable[[], int]:
    """Return a function that takes one training step of one model, and returns 1, the model-steps taken.

    If `make` is given, it constructs the module to train in place of `Network`.
    """
    network, (inputs, targets, *_) = (
        (make() if make else Network(cell, stacked=False)).to(device),
        batch_of(cell, device),
    )
    parameters = list(network.parameters())
    optimiser = torch.optim.AdamW(parameters, 1e-4, fused=True, capturable=device == "cuda")

    def step() -> int:
        with torch.autocast(device, torch.bfloat16, enabled=_in_bf16(device), cache_enabled=False):
            outputs = network(inputs)[:, cell.layout.read if make else slice(None)].float()
        if cell.layout.classes:
            loss = functional.cross_entropy(outputs.flatten(0, 1), targets.flatten())
        else:
            loss = functional.mse_loss(outputs[..., 0], targets)
        optimiser.zero_grad()
        loss.backward()
        if cell["clip"]:
            nn.utils.clip_grad_norm_(parameters, cell["clip"], foreach=True)
        optimiser.step()
        return 1

    return _captured(step, device)


def compiled_vmap(
    cell: Cell, device: str, models: int, make: Callable[[], nn.Module] | None = None
) -> Callable[[], int]:
    """Return a function that takes one training step of a stack, and returns the model-steps taken.

    The gradients and the per-model clipping run under vmap, compiled as one graph, and fused AdamW follows. `make` is
    as in `plain_loop`.
    """
    networks = [(make() if make else Network(cell, stacked=True)).to(device) for _ in range(models)]
    weights = {name: value.detach() for name, value in torch.func.stack_module_state(networks)[0].items()}  # type: ignore[arg-type]
    inputs, targets = (tensor.expand(models, *tensor.shape).contiguous() for tensor in batch_of(cell, device)[:2])
    optimiser, clip = torch.optim.AdamW(weights.values(), 1e-4, fused=True, capturable=device == "cuda"), cell["clip"]

    def loss(params: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        if _in_bf16(device):
            params = {name: value.bfloat16() for name, value in params.items()}
            x = x.bfloat16() if x.is_floating_point() else x
        with sdpa_kernel(SDPBackend.MATH) if make else nullcontext():  # vmap has no rule for the CPU's fused attention
            outputs = torch.func.functional_call(networks[0], params, (x,))
            outputs = outputs[:, cell.layout.read if make else slice(None)]
        return position_losses(outputs.float(), y).mean()

    def gradients(params: dict[str, Tensor], x: Tensor, y: Tensor) -> list[Tensor]:
        grads = list(torch.func.grad(loss)(params, x, y).values())
        if not clip:
            return grads
        scale = (clip / (torch.stack([grad.square().sum() for grad in grads]).sum().sqrt() + 1e-6)).clamp(max=1)
        return [grad * scale for grad in grads]

    def stacked(params: dict[str, Tensor], x: Tensor, y: Tensor) -> list[Tensor]:
        return [grad.contiguous() for grad in torch.vmap(gradients, randomness="different")(params, x, y)]

    compiled = torch.compile(stacked, fullgraph=True, dynamic=False)

    def step() -> int:
        for weight, grad in zip(weights.values(), compiled(weights, inputs, targets)):
            weight.grad = grad
        optimiser.step()
        return models

    return _captured(step, device)
