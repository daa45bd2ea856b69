"""Linear attention as theorists study it (von Oswald et al. 2023; Ahn et al. 2023; Zhang et al. 2024)."""

from torch import Tensor, nn
from torch.nn.functional import pad

from fasticl.models.layers import LinearAttention
from fasticl.models.sequence import SequenceModel
from fasticl.tasks.prompts import Layout


class _FirstCoordinates(nn.Module):
    """Keeps the first `count` coordinates of each token, and pads with zeros if the token has fewer."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def forward(self, x: Tensor) -> Tensor:
        return x[..., : self.count] if self.count <= x.shape[-1] else pad(x, (0, self.count - x.shape[-1]))


class BareLinearAttention(SequenceModel):
    """The `linear-attention` architecture, which has no embedding, normalisation, feature map or MLP.

    The layers work directly on the tokens, and the outputs are the first coordinates of each token.
    """

    def __init__(self, layout: Layout, layers: int, heads: int, rank: int, init_scale: float) -> None:
        width = max(layout.features, layout.outputs)
        super().__init__(
            layout, width, [LinearAttention(width, heads, rank, init_scale) for _ in range(layers)], "none"
        )
        self.embed, self.readout = _FirstCoordinates(width), _FirstCoordinates(layout.outputs)
        self.activations = layers * layout.tokens * heads * (4 * width + 3 * layout.tokens)
