"""Unmodified models from other libraries, at width 32 with two layers and four heads.

Each has its library's default dropout and MLP ratio, and uses fused attention where that is an option.
"""

from typing import Any

from torch import Tensor, nn

WIDTH, LAYERS, HEADS = 32, 2, 4


class _Adapter(nn.Module):
    """Wraps a library's model in a linear read-in and read-out. The model's word embedding is never used."""

    def __init__(self, features: int, outputs: int, body: nn.Module) -> None:
        super().__init__()
        self.read_in, self.body, self.read_out = nn.Linear(features, WIDTH), body, nn.Linear(WIDTH, outputs)

    def hidden(self, x: Tensor) -> Any:
        return self.body(inputs_embeds=x, use_cache=False).last_hidden_state

    def forward(self, x: Tensor) -> Tensor:
        return self.read_out(self.hidden(self.read_in(x)))


class Gpt2(_Adapter):
    def __init__(self, features: int, outputs: int) -> None:
        from transformers import GPT2Config, GPT2Model

        config = GPT2Config(n_embd=WIDTH, n_layer=LAYERS, n_head=HEADS)
        super().__init__(features, outputs, GPT2Model(config))


class Llama(_Adapter):
    def __init__(self, features: int, outputs: int) -> None:
        from transformers import LlamaConfig, LlamaModel

        gated = 86  # the default's ratio to the width, 11,008 to 4,096
        sizes: dict[str, Any] = dict(num_hidden_layers=LAYERS, num_attention_heads=HEADS, intermediate_size=gated)
        super().__init__(features, outputs, LlamaModel(LlamaConfig(hidden_size=WIDTH, **sizes)))


class Mamba(_Adapter):
    def __init__(self, features: int, outputs: int) -> None:
        from transformers import MambaConfig, MambaModel

        super().__init__(features, outputs, MambaModel(MambaConfig(hidden_size=WIDTH, num_hidden_layers=LAYERS)))


class XTransformer(_Adapter):
    def __init__(self, features: int, outputs: int) -> None:
        from x_transformers import Decoder

        layers = Decoder(dim=WIDTH, depth=LAYERS, heads=HEADS, attn_dim_head=WIDTH // HEADS, attn_flash=True)
        super().__init__(features, outputs, layers)

    def hidden(self, x: Tensor) -> Any:
        return self.body(x)


class Encoder(_Adapter):
    def __init__(self, features: int, outputs: int, tokens: int) -> None:
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, batch_first=True)
        super().__init__(features, outputs, nn.TransformerEncoder(layer, LAYERS))
        self.register_buffer("later", nn.Transformer.generate_square_subsequent_mask(tokens))

    def hidden(self, x: Tensor) -> Any:
        return self.body(x, self.get_buffer("later"), is_causal=True)
