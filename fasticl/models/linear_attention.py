"""Linear attention as theorists study it (von Oswald et al. 2023; Ahn et al. 2023; Zhang et al. 2024)."""

from torch import Tensor, nn
from torch.nn.functional import pad

from fasticl.models.layers import LinearAttention
from fasticl.models.sequence import SequenceModel
from fasticl.tasks.prompts import Layout


class _FirstCoordinates(nn.Module):
    """That many, with zeros past the last."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def forward(self, x: Tensor) -> Tensor:
        return x[..., : self.count] if self.count <= x.shape[-1] else pad(x, (0, self.count - x.shape[-1]))


class BareLinearAttention(SequenceModel):
    """No embedding, norm, feature map or MLP. It works on the tokens, and its outputs are their first coordinates."""

    def __init__(self, layout: Layout, layers: int, heads: int, rank: int, init_scale: float) -> None:
        width = max(layout.features, layout.outputs)
        super().__init__(
            layout, width, [LinearAttention(width, heads, rank, init_scale) for _ in range(layers)], "none"
        )
        self.embed, self.readout = _FirstCoordinates(width), _FirstCoordinates(layout.outputs)
        self.activations = layers * layout.tokens * heads * (4 * width + 3 * layout.tokens)
