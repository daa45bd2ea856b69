"""Small layers from x [B, T, D] to the same shape, which between them use every kind of op that the compiler covers.

Each layer is a function of `w` and `x`. Calling `w(*shape)` returns the layer's next parameter. D is even.
"""

import math

import torch
from torch import nn
from torch.nn import functional as F


def sizes(x):
    return x.shape[1], x.shape[2]


def heads(w, x):
    return F.linear(x, w(3 * x.shape[2], x.shape[2])).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)


def joined(x):
    return x.transpose(1, 2).flatten(2)


def earlier(x):
    return torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril()


def causal(w, x):
    return joined(F.scaled_dot_product_attention(*heads(w, x), is_causal=True))


def self_attention_with_one_tensor(w, x):
    return F.scaled_dot_product_attention(x, x, x, is_causal=True, scale=0.2)


def one_key_head(w, x):
    q, k, v = heads(w, x)
    return joined(F.scaled_dot_product_attention(q, k[:, :1], v[:, :1], is_causal=True, enable_gqa=True))


def learned_keys(w, x):
    q, k, v = heads(w, x)
    return joined(F.scaled_dot_product_attention(q, w(*k.shape[1:]).expand_as(k), v, is_causal=True))


def masked(w, x):
    return joined(F.scaled_dot_product_attention(*heads(w, x), attn_mask=earlier(x).triu(-2).tril(-1)))


def relative_bias(w, x):
    positions = torch.arange(x.shape[1])
    bias = w(2, 2 * len(positions))[:, positions[:, None] - positions].masked_fill(~earlier(x), -math.inf)
    return joined(F.scaled_dot_product_attention(*heads(w, x), attn_mask=bias))


def distance_bias(w, x):
    ahead = torch.arange(x.shape[1]) - torch.arange(x.shape[1])[:, None]
    bias = (torch.tensor([0.7, -0.1])[:, None, None] * ahead).masked_fill(~earlier(x), -math.inf).to(x.dtype)
    return joined(F.scaled_dot_product_attention(*heads(w, x), attn_mask=bias, scale=0.3))


def by_hand(w, x):
    q, k, v = heads(w, x)
    scores = torch.einsum("bhtd,bhsd->bhts", q, k).masked_fill(~earlier(x), -math.inf)
    return torch.einsum("bhts,bhsd->bthd", scores.softmax(-1), v).reshape(x.shape)


def linear_attention(w, x):
    q, k, v = heads(w, x)
    memory = (F.elu(k)[..., None] * v[..., None, :]).cumsum(2)
    return joined((q[..., None, :] @ memory).squeeze(-2) + (q @ k.mT).tril() @ v) / x.shape[1]


def convolutions(w, x):
    T, D = sizes(x)
    wide = F.conv1d(F.pad(x.mT, (4, 0)), w(2 * D, D // 2, 3), w(2 * D), dilation=2, groups=2)
    return F.conv1d(F.glu(wide, 1), w(D, 1, 2), padding=1, groups=D)[..., :T].mT


def recurrence(w, x):
    state, matrix, states = x.new_zeros(len(x), x.shape[2]), w(x.shape[2], x.shape[2]), []
    for t in range(x.shape[1]):
        state = torch.tanh(x[:, t] + state @ matrix)
        states.append(state)
    return torch.stack(states, 1)


def filled_in_place(w, x):
    out, state, decay = torch.zeros_like(x), 0, w(x.shape[2]).sigmoid()
    for t in range(x.shape[1]):
        out[:, t] = state = decay * state + x[:, t]
    return out


def changed_in_place(w, x):
    y = x * 2
    y[:, ::2] += x[:, ::2].sin()
    y[..., 0] = 1
    y.masked_fill_(x > 1, 0.5)
    return F.relu(y.add_(w(1)), inplace=True)


def lookups(w, x):
    T, D = sizes(x)
    tokens = (x[..., 0] * 3).floor().remainder(5).long()
    best = x.argmax(-1, keepdim=True)
    found = F.embedding(tokens, w(5, D), padding_idx=1) + F.one_hot(tokens, 5).to(x.dtype) @ w(5, D)
    return found + x.gather(-1, best) + x[torch.arange(len(x))[:, None], tokens % T] + w(T, D)[torch.arange(T)]


def reordered(w, x):
    return x.flip(1, 2) + x.roll(1, 1) * x.index_select(2, torch.arange(x.shape[2]) // 2) + x.mT.reshape(x.shape)


def sliced_and_joined(w, x):
    a, b = x[..., ::2], x[..., 1::2]
    shifted = F.pad(x, (0, 0, 1, -1), value=0.5)
    return torch.stack([-b, a], -1).flatten(2) + torch.cat([b, a * b], -1) + shifted + a.repeat(1, 1, 2)


def norms(w, x):
    D = x.shape[2]
    grouped = F.group_norm(x.flatten(0, 1), 1, w(D), w(D)).view_as(x)
    return F.layer_norm(x, (D,), w(D), w(D)) + F.rms_norm(x, (D,), w(D), 1e-5) + F.normalize(x, dim=-1) + grouped


def moments(w, x):
    spread = x.var(-1, keepdim=True) + (x + w(x.shape[2])).std((1, 2), keepdim=True, unbiased=False)
    return x.mean(1, keepdim=True) * spread + x.sum(-1)[..., None] * x.norm(1, -1, True) / 20


def extremes(w, x):
    ties = x.clamp(-0.5, 0.5).amax(-1, keepdim=True) + x.amin(1, keepdim=True)
    return ties + x.max(-1, keepdim=True).values + torch.maximum(x, w(x.shape[2])) + x.minimum(-x)


def logarithms(w, x):
    return x.log_softmax(-1) + x.logsumexp(1, keepdim=True) + F.logsigmoid(x) + (x * x + 1).log() + x.abs().log1p()


def activations(w, x):
    smooth = F.gelu(x) + F.gelu(x, approximate="tanh") + F.silu(x) + F.softplus(x, 2) + F.mish(x) + x.erf()
    return (smooth + F.leaky_relu(x) + F.relu6(3 * x) + F.selu(x) + F.hardswish(x)) / 5


def powers(w, x):
    size = x.abs() + 0.5
    return (
        x**3 / 9 + size**1.5 + size ** w(1) + 2 ** x.cos() + size.rsqrt() + size.sqrt() + 1 / size + x.tanh().expm1()
    ) / 8


def choices(w, x):
    inside = (x > -0.5) & ~(x >= 0.7) | (x == 0)
    return torch.where(inside, x, x.sign() * w(1)) + inside.any(-1, keepdim=True) * x + torch.lerp(x, x * x, 0.25)


def running(w, x):
    return x.sigmoid().cumprod(1) + x.cumsum(-1) / 3


def stopped(w, x):
    with torch.no_grad():
        scale = x.abs().mean(-1, keepdim=True)
    return x * x.detach() + scale * x + ((4 * x).round() / 4 - x).detach() + w(1).data * x


def work_on_weights(w, x):
    D = x.shape[2]
    matrix = F.normalize(w(D, 3) @ w(3, D) + torch.eye(D, dtype=x.dtype), dim=0) * w(D).exp()
    return x @ matrix + (x @ matrix.T) * matrix.diagonal() + (x @ w(D))[..., None]


def mlp(w, x):
    D = x.shape[2]
    gate, value = F.linear(x, w(4 * D, D), w(4 * D)).chunk(2, -1)
    return F.linear(gate.relu() * value, w(D, 2 * D), w(D))


def token_mixing(w, x):
    return w(x.shape[1], x.shape[1]).tril() @ x


PIECES = [
    value
    for value in list(globals().values())
    if getattr(value, "__code__", None) and value.__code__.co_varnames[:2] == ("w", "x")
]
PIECES.remove(heads)


class Chain(nn.Module):
    """A residual network of the layers that `pieces` names. A layer that is named twice shares its weights."""

    def __init__(self, features, outputs, tokens, pieces: str = "mlp", width: int = 6, symbols: bool = False):
        super().__init__()
        self.embed, self.out = (nn.Embedding if symbols else nn.Linear)(features, width), nn.Linear(width, outputs)
        self.names, self.weights = list(filter(None, pieces.split("+"))), nn.ModuleDict()
        for name in self.names:
            parameters = self.weights[name] = nn.ParameterList()

            def new(*shape, parameters=parameters):
                parameters.append(nn.Parameter(torch.randn(shape) / math.sqrt(shape[-1] + 2)))
                return parameters[-1]

            globals()[name](new, torch.randn(2, tokens, width))

    def stream(self, x):
        x = self.embed(x)
        for name in self.names:
            weights = iter(self.weights[name])
            x = (x + globals()[name](lambda *_, weights=weights: next(weights), x)) * 0.6
        return x

    def forward(self, x):
        return self.out(self.stream(x))
