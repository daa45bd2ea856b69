"""Mamba (Gu and Dao 2023). A mixer's parameters have the names and shapes of `mamba_ssm.Mamba`'s."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fasticl.models import base, modules
from fasticl.models.base import Model, Parameter, Pass, Weights
from fasticl.tasks.prompts import Layout
from fasticl_kernels import ssm


def _step_bias(uniform: Tensor) -> Tensor:
    """So that the step, its softplus, starts log-uniform between 0.001 and 0.1."""
    return torch.expm1(0.001 * 100 ** uniform.double()).log()


def _log_rates(like: Tensor) -> Tensor:
    """State n of every channel starts by decaying at rate n + 1."""
    return torch.arange(1, like.shape[1] + 1).log().expand_as(like)


@dataclass(frozen=True)
class Mamba(Model):
    layers: int
    width: int
    state: int
    conv: int
    expand: int
    block: str

    ops = ("causal_conv", "selective_scan")

    @property
    def _sizes(self) -> tuple[int, int, int, int]:
        """Channels, state, width of the convolution, and rank of the step's projection."""
        return self.expand * self.width, self.state, self.conv, math.ceil(self.width / 16)

    def parameters(self, layout: Layout) -> list[Parameter]:
        D, (E, N, W, rank), residual = self.width, self._sizes, self.block == "residual"
        found = base.embedding(layout, D, base.normal(1), base.uniform(layout.features))
        for layer in range(self.layers):
            mixer = f"blocks.{layer}.mixer"
            found += base.norm(f"blocks.{layer}.norm", D) * residual
            found += [
                Parameter(f"{mixer}.in_proj.weight", (2 * E, D), base.uniform(D), hidden=True),
                Parameter(f"{mixer}.conv1d.weight", (E, 1, W), base.uniform(W)),
                Parameter(f"{mixer}.conv1d.bias", (E,), base.uniform(W)),
                Parameter(f"{mixer}.x_proj.weight", (rank + 2 * N, E), base.uniform(E), hidden=True),
                Parameter(f"{mixer}.dt_proj.weight", (E, rank), base.uniform(rank)),
                Parameter(f"{mixer}.dt_proj.bias", (E,), _step_bias),
                Parameter(f"{mixer}.A_log", (E, N), _log_rates),
                Parameter(f"{mixer}.D", (E,), torch.ones_like),
                Parameter(f"{mixer}.out_proj.weight", (D, E), base.uniform(E), hidden=True),
            ]
        return (
            found
            + base.norm("norm", D) * residual
            + base.linear("readout", D, layout.outputs, base.uniform(D), hidden=False)
        )

    def _mixer(self, w: Weights, x: Tensor, how: Pass) -> Tensor:
        _, N, _, rank = self._sizes
        x, z = base.project(x, w["in_proj.weight"]).chunk(2, dim=-1)
        u = how.op(ssm, "causal_conv")(x, w["conv1d.weight"][:, :, 0], w["conv1d.bias"])
        low_rank, B, C = base.project(u, w["x_proj.weight"]).split([rank, N, N], dim=-1)
        dt = base.project(low_rank, w["dt_proj.weight"].to(u.dtype))
        y = how.op(ssm, "selective_scan")(u, dt, -w["A_log"].exp(), B, C, w["D"], z, w["dt_proj.bias"])
        return base.project(y, w["out_proj.weight"])

    def forward(self, weights: Weights, inputs: Tensor, layout: Layout, how: Pass) -> Tensor:
        x = base.embed(weights, inputs, layout)
        for layer in range(self.layers):
            prefix = f"blocks.{layer}.mixer."
            mixer = {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}
            if self.block == "residual":
                x = x + self._mixer(mixer, base.layer_norm(weights, f"blocks.{layer}.norm", x), how)
            else:
                x = self._mixer(mixer, x, how)
        return base.read_out(weights, x, layout)

    def module(self, layout: Layout) -> nn.Module:
        residual = self.block == "residual"
        blocks = [modules.MambaBlock(self.width, *self._sizes, residual) for _ in range(self.layers)]
        return modules.SequenceModel(layout, self.width, blocks, final_norm=residual)

    def body(self) -> tuple[str, tuple[int, ...]]:
        return "Mamba", (self.width, self.layers, *self._sizes, self.block == "residual")

    def activations(self, layout: Layout) -> int:
        return self.layers * layout.tokens * self.expand * self.width * (14 + 4 * self.state)

    def unsupported_by_triton(self) -> str | None:
        return f"the Triton kernels take --conv up to {ssm.MAX_TAPS}" if self.conv > ssm.MAX_TAPS else None

    def kernel_sizes(self) -> dict[str, Any]:
        return {"channels": self.expand * self.width, "states": self.state, "taps": self.conv, "length": 9}
