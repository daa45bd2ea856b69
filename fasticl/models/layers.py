"""The causal residual layers that `fasticl.nn` exports, and from which hybrid models are built.

Each layer maps [batch, tokens, width] to the same shape, and draws its initial weights from PyTorch's global generator.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from fasticl.models import deltanet, mamba, mamba2, recurrent, transformer
from fasticl.models.sequence import Initialiser, initialise, normal
from fasticl.settings.setting import choice


class Attention(transformer.TransformerBlock):
    """A transformer block: causal softmax attention and then a ReLU MLP, each a residual branch after a LayerNorm.

    Args:
        width: The size of each input and output token.
        heads: The number of attention heads, which must divide `width`.
        mlp_ratio: The MLP's hidden size as a multiple of `width`. With 0, the block has no MLP.
        positions: The position encoding: `"none"`, `"rope"`, `"alibi"` (the slopes of the ALiBi authors' code) or
            `"alibi-geometric"` (the slopes of their paper's text).

    Raises:
        SettingsError: If `heads` does not divide `width`, if `positions` is unknown, or if `positions` is `"rope"`
            and the size of a head is odd.

    Example:
        This model maps 3 input features to 1 output through layers of three kinds:

        >>> import torch
        >>> model = torch.nn.Sequential(
        ...     torch.nn.Linear(3, 16),
        ...     fasticl.nn.Mamba(16),
        ...     fasticl.nn.Attention(16, heads=4, positions="rope"),
        ...     fasticl.nn.Gru(16),
        ...     torch.nn.Linear(16, 1),
        ... )
        >>> model(torch.randn(8, 10, 3)).shape
        torch.Size([8, 10, 1])
    """

    def __init__(self, width: int, heads: int = 2, mlp_ratio: int = 2, positions: str = "none") -> None:
        positions = choice("positions", positions, ("none", "rope", "alibi", "alibi-geometric"))
        switches = transformer.Switches(positions, "softmax", "layer", "relu", True, 0.0, False)
        super().__init__(width, heads, width * mlp_ratio, switches, is_local=False)
        initialise(self.initialisers())


class Mamba(mamba.MixerBlock):
    """A Mamba block (Gu and Dao 2023): a selective state-space mixer, as a residual branch after a LayerNorm.

    The state dict of the attribute `mixer` loads into `mamba_ssm.Mamba`.

    Args:
        width: The size of each input and output token.
        state: The size of each channel's state.
        conv: The kernel size of the causal convolution.
        expand: The number of the mixer's channels, as a multiple of `width`.
    """

    def __init__(self, width: int, state: int = 16, conv: int = 4, expand: int = 2) -> None:
        super().__init__(width, mamba.MambaMixer(width, expand * width, state, conv), residual=True)


class Mamba2(mamba.MixerBlock):
    """A Mamba-2 block (Dao and Gu 2024): a mixer with one group, as a residual branch after a LayerNorm.

    The state dict of the attribute `mixer` loads into `mamba_ssm.Mamba2`. The mixer is computed in its quadratic
    form, so its cost grows with the square of the number of tokens.

    Args:
        width: The size of each input and output token.
        heads: The number of heads, which must divide `expand * width`.
        state: The size of each channel's state.
        conv: The kernel size of the causal convolution.
        expand: The number of the mixer's channels, as a multiple of `width`.

    Raises:
        SettingsError: If `heads` does not divide `expand * width`.
    """

    def __init__(self, width: int, heads: int = 2, state: int = 16, conv: int = 4, expand: int = 2) -> None:
        super().__init__(width, mamba2.Mamba2Mixer(width, expand * width, heads, state, conv), residual=True)


class DeltaNet(deltanet.DeltaNetBlock):
    """A DeltaNet block: the delta rule and then a SwiGLU MLP, each a residual branch after an RMSNorm.

    Args:
        width: The size of each input and output token.
        heads: The number of heads, which must divide `width`.
        mlp_ratio: The MLP's hidden size as a multiple of `width`. With 0, the block has no MLP.
        conv: The kernel size of the causal convolution of the queries, keys and values.

    Raises:
        SettingsError: If `heads` does not divide `width`.
    """

    def __init__(self, width: int, heads: int = 2, mlp_ratio: int = 2, conv: int = 4) -> None:
        super().__init__(width, heads, width * mlp_ratio, conv)
        initialise(self.initialisers())


class Lstm(mamba.MixerBlock):
    """One LSTM layer with the equations of `torch.nn.LSTM`, as a residual branch after a LayerNorm.

    Args:
        width: The size of each input and output token, and of the hidden state.
    """

    def __init__(self, width: int) -> None:
        super().__init__(width, recurrent.RecurrentBlock(nn.LSTM, width, width), residual=True)


class Gru(mamba.MixerBlock):
    """One GRU layer with the equations of `torch.nn.GRU`, as a residual branch after a LayerNorm.

    Args:
        width: The size of each input and output token, and of the hidden state.
    """

    def __init__(self, width: int) -> None:
        super().__init__(width, recurrent.RecurrentBlock(nn.GRU, width, width), residual=True)


class LinearAttention(nn.Module):
    """Linear attention with no normalisation, feature map or MLP, as theory papers define it.

    Each head adds to a token `z` the mean of `(Qz · Ks) Vs` over the earlier tokens `s`. The first token passes
    through unchanged.

    Args:
        width: The size of each input and output token.
        heads: The number of heads. Each head has its own `Q`, `K` and `V`.
        rank: The number of rows of `Q` and `K`. With 0, they have `width` rows.
        init_scale: The standard deviation of the initial weights.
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
        averaging = is_earlier / is_earlier.sum(1, keepdim=True).clamp(min=1)
        # With the products in this order, a token whose output is never read is never multiplied by a weight.
        queries = (x @ (self.query.mT @ self.key).transpose(0, 1).flatten(1)).unflatten(2, (len(self.value), -1))
        scores = (queries.flatten(1, 2) @ x.mT).unflatten(1, queries.shape[1:3]) * averaging[:, None].to(x.dtype)
        means = (scores.flatten(1, 2) @ x).unflatten(1, queries.shape[1:3])
        return x + means.flatten(2) @ self.value.mT.flatten(0, 1)
