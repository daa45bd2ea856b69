"""An adapter that puts Hugging Face's GPT-2, unchanged, between a linear read-in and a linear read-out."""

from torch import nn
from transformers import GPT2Config, GPT2Model


class Gpt2(nn.Module):
    def __init__(self, features, outputs, width: int = 32, layers: int = 2):
        super().__init__()
        self.read_in, self.read_out = nn.Linear(features, width), nn.Linear(width, outputs)
        self.body = GPT2Model(GPT2Config(n_embd=width, n_layer=layers, n_head=4, use_cache=False))

    def forward(self, x):
        return self.read_out(self.body(inputs_embeds=self.read_in(x)).last_hidden_state)
