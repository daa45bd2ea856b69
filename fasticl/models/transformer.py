"""A GPT-2-style transformer: pre-norm, ReLU, learned positions."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from fasticl.errors import SettingsError
from fasticl.models import base, modules
from fasticl.models.base import Init, Model, Parameter, Pass, Weights
from fasticl.tasks.prompts import Layout
from fasticl_kernels import attention, layers


@dataclass(frozen=True)
class Transformer(Model):
    layers: int
    width: int
    heads: int
    mlp_ratio: int
    dropout: float
    qkv_bias: bool
    init: str
    init_scale: float
    embed_std: float
    readout_std: float

    @property
    def ops(self) -> tuple[str, ...]:  # type: ignore[override]
        return "attention", "norm_linear", "linear_residual", "norm_mlp", *["dropout"] * bool(self.dropout)

    def __post_init__(self) -> None:
        if self.width % self.heads:
            fits = ", ".join(str(heads) for heads in range(1, self.width + 1) if self.width % heads == 0)
            raise SettingsError(
                f"Width {self.width} does not split into {self.heads} heads. Set heads to one of: {fits}."
            )

    def _matrix(self, fan_in: int) -> Init:
        return base.normal(self.init_scale / math.sqrt(fan_in if self.init == "fan-in" else 1))

    def parameters(self, layout: Layout) -> list[Parameter]:
        D, F, table = self.width, self.width * self.mlp_ratio, base.normal(self.embed_std)
        found = base.embedding(layout, D, table, self._matrix(layout.features))
        found.append(Parameter("position", (layout.tokens, D), table))
        for block in (f"blocks.{layer}" for layer in range(self.layers)):
            found += base.norm(f"{block}.attention_norm", D)
            found += base.linear(f"{block}.qkv", D, 3 * D, self._matrix(D), self.qkv_bias)
            found += base.linear(f"{block}.mix", D, D, self._matrix(D))
            found += base.norm(f"{block}.mlp_norm", D)
            found += base.linear(f"{block}.up", D, F, self._matrix(D))
            found += base.linear(f"{block}.down", F, D, self._matrix(F))
        readout = base.linear("readout", D, layout.outputs, base.normal(self.readout_std), hidden=False)
        return found + base.norm("norm", D) + readout

    def forward(self, weights: Weights, inputs: Tensor, layout: Layout, how: Pass) -> Tensor:
        x = base.embed(weights, inputs, layout) + weights["position"][:, None]
        if first := how.dropout(self.dropout, 0):
            x = how.op(layers, "dropout")(x, first)
        for layer in range(self.layers):
            attention_norm, qkv, mix, mlp_norm, up, down = (
                (weights[f"blocks.{layer}.{name}.weight"], weights.get(f"blocks.{layer}.{name}.bias"))
                for name in ("attention_norm", "qkv", "mix", "mlp_norm", "up", "down")
            )
            drops = [how.dropout(self.dropout, 3 * layer + site) for site in (1, 2, 3)]
            projected = how.op(layers, "norm_linear")(x, *attention_norm, *qkv)
            attended = how.op(attention, "attention")(projected, self.heads, drops[0])
            x = how.op(layers, "linear_residual")(attended, *mix, x, drops[1])
            x = how.op(layers, "norm_mlp")(x, *mlp_norm, *up, *down, drops[2])
        return base.read_out(weights, x, layout)

    def module(self, layout: Layout) -> nn.Module:
        shape = self.width, self.heads, self.width * self.mlp_ratio, self.qkv_bias, self.dropout
        blocks = [modules.TransformerBlock(*shape) for _ in range(self.layers)]
        return modules.SequenceModel(layout, self.width, blocks, positions=True, dropout=self.dropout)

    def body(self) -> tuple[str, tuple[int, ...]]:
        hidden = self.width * self.mlp_ratio
        return "Transformer", (self.width, self.layers, self.heads, hidden, self.qkv_bias, self.dropout > 0)

    def activations(self, layout: Layout) -> int:
        per_token = self.width * (12 + 2 * self.mlp_ratio) + 3 * self.heads * layout.tokens
        return self.layers * layout.tokens * per_token

    def unsupported_by_triton(self) -> str | None:
        from fasticl_kernels.checks import unsupported

        return unsupported(self.width, self.heads)

    def kernel_sizes(self) -> dict[str, Any]:
        sizes = {"width": self.width, "heads": self.heads, "hidden": self.width * self.mlp_ratio}
        return {**sizes, "dropout": self.dropout, "bias": self.qkv_bias}
