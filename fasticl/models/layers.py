"""Causal layers from [batch, tokens, width] to the same, each with its own residual connection.

`--blocks` is made of them, and `fasticl.nn` offers them. Each draws its first weights from PyTorch's generator.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from fasticl.models import deltanet, mamba, mamba2, recurrent, transformer
from fasticl.models.sequence import Initialiser, initialise, normal
from fasticl.settings.setting import choice


class Attention(transformer.TransformerBlock):
    """The transformer's block: softmax attention, then a ReLU MLP, each after a LayerNorm.

    `positions` is 'none', 'rope', 'alibi' or 'alibi-geometric'. With a `mlp_ratio` of 0 it has no MLP.
    """

    def __init__(self, width: int, heads: int = 2, mlp_ratio: int = 2, positions: str = "none") -> None:
        positions = choice("positions", positions, ("none", "rope", "alibi", "alibi-geometric"))
        switches = transformer.Switches(positions, "softmax", "layer", "relu", True, 0.0, False)
        super().__init__(width, heads, width * mlp_ratio, switches, is_local=False)
        initialise(self.initialisers())


class Mamba(mamba.MixerBlock):
    """Mamba's mixer after a LayerNorm. The state dict of its `mixer` loads into `mamba_ssm.Mamba`."""

    def __init__(self, width: int, state: int = 16, conv: int = 4, expand: int = 2) -> None:
        super().__init__(width, mamba.MambaMixer(width, expand * width, state, conv), residual=True)


class Mamba2(mamba.MixerBlock):
    """Mamba-2's mixer after a LayerNorm. The state dict of its `mixer` loads into `mamba_ssm.Mamba2`."""

    def __init__(self, width: int, heads: int = 2, state: int = 16, conv: int = 4, expand: int = 2) -> None:
        super().__init__(width, mamba2.Mamba2Mixer(width, expand * width, heads, state, conv), residual=True)


class DeltaNet(deltanet.DeltaNetBlock):
    """The delta rule, then a SwiGLU MLP, each after an RMSNorm."""

    def __init__(self, width: int, heads: int = 2, mlp_ratio: int = 2, conv: int = 4) -> None:
        super().__init__(width, heads, width * mlp_ratio, conv)
        initialise(self.initialisers())


class Lstm(mamba.MixerBlock):
    """One layer of an LSTM after a LayerNorm."""

    def __init__(self, width: int) -> None:
        super().__init__(width, recurrent.RecurrentBlock(nn.LSTM, width, width), residual=True)


class Gru(mamba.MixerBlock):
    """One layer of a GRU after a LayerNorm."""

    def __init__(self, width: int) -> None:
        super().__init__(width, recurrent.RecurrentBlock(nn.GRU, width, width), residual=True)


class LinearAttention(nn.Module):
    """The bare layer. Each head adds to token z the mean, over the earlier tokens s, of (Q z . K s) V s.

    Q and K have `rank` rows, or with 0 as many as the width. Every weight starts with a std of `init_scale`.
    """

    def __init__(self, width: int, heads: int = 1, rank: int = 0, init_scale: float = 0.1) -> None:
        super().__init__()
        self.init_scale = init_scale
        self.query, self.key = (nn.Parameter(torch.empty(heads, rank or width, width)) for _ in range(2))
        self.value = nn.Parameter(torch.empty(heads, width, width))
        initialise(self.initialisers())

    def initialisers(self) -> Iterator[Initialiser]:
        return (Initialiser(parameter, normal(self.init_scale)) for parameter in self.parameters())

    def forward(self, x: Tensor) -> Tensor:
        is_earlier = torch.ones(x.shape[1], x.shape[1], device=x.device).tril(-1)
        shares = is_earlier / is_earlier.sum(1, keepdim=True).clamp(min=1)
        # In this order, a token that is never read costs no product with a weight.
        sought = (x @ (self.query.mT @ self.key).transpose(0, 1).flatten(1)).unflatten(2, (len(self.value), -1))
        scores = (sought.flatten(1, 2) @ x.mT).unflatten(1, sought.shape[1:3]) * shares[:, None].to(x.dtype)
        means = (scores.flatten(1, 2) @ x).unflatten(1, sought.shape[1:3])
        return x + means.flatten(2) @ self.value.mT.flatten(0, 1)
