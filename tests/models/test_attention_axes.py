"""Attention maps are found by tracing the data flow, whatever the order of their axes in a module."""

import math
import os
import random

import pytest
import torch
from torch import nn
from torch.nn import functional

import fasticl
from fasticl.errors import SettingsError
from fasticl.inspection.attention_axes import UnknownAxesError
from fasticl.inspection.tracing import trace_module
from fasticl.tasks.heads import Head, head_scores
from tests.helpers import train
from tests.plain_loop import Successor, grid_of, loss_of

LAYOUTS = int(os.environ.get("FASTICL_LAYOUTS", 60))
WIDTH, VOCABULARY = 8, 8
SOFTMAXES = {
    "method": lambda scores, axis: scores.softmax(axis),
    "function": lambda scores, axis: functional.softmax(input=scores, dim=axis),
    "logarithm": lambda scores, axis: scores.log_softmax(axis).exp(),
    "by-hand": lambda scores, axis: scores.exp() / scores.exp().sum(axis, keepdim=True),
}


class Layer(nn.Module):
    """An attention layer that stores its true map, [batch, heads, queries, keys], and zeroes the heads in `off`.

    `axes` is the layout of the softmax's input. 'hb q k' merges the heads and the batch, with the heads outermost.
    """

    def __init__(self, heads=2, axes="b h q k", how="method", dtype=torch.float32, sink=None, causal=True):
        super().__init__()
        self.heads, self.axes, self.how, self.dtype, self.sink, self.causal = heads, axes, how, dtype, sink, causal
        self.qkv, self.mix, self.off = nn.Linear(WIDTH, 9 * heads), nn.Linear(3 * heads, WIDTH), []

    def weights(self, scores):
        if self.sink is not None:
            parts = [scores, torch.zeros_like(scores[..., :1])]
            scores = torch.cat(parts if self.sink == "last" else parts[::-1], 3)
        groups, order = self.axes.split(), ["bhqk".index(name) for name in self.axes.replace(" ", "")]
        sizes = dict(zip("bhqk", scores.shape))
        merged = scores.permute(order).reshape([math.prod(sizes[name] for name in group) for group in groups])
        weights = SOFTMAXES[self.how](merged.to(self.dtype), groups.index("k")).float()
        weights = weights.reshape(scores.permute(order).shape).movedim((0, 1, 2, 3), order)
        return weights[..., {None: slice(None), "last": slice(-1), "first": slice(1, None)}[self.sink]]

    def fused(self, q, k, v, bias):
        """Calls PyTorch's fused attention with the batch and head axes in either order, merged or separate."""
        order = (0, 1) if self.axes.index("b") < self.axes.index("h") else (1, 0)
        q, k, v = (x.movedim(order, (0, 1)) for x in (q, k, v))
        given = [x.flatten(0, 1) if len(self.axes.split()) < 4 else x for x in (q, k, v)]
        return functional.scaled_dot_product_attention(*given, bias, scale=1).view(v.shape).movedim((0, 1), order)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, 3)).permute(2, 0, 3, 1, 4)
        bias = torch.full((x.shape[1],) * 2, -math.inf if self.causal else 0.0).triu(1)
        scores = q @ k.mT + bias
        if self.how == "fused":
            self.map, mixed = scores.detach().softmax(3), self.fused(q, k, v, bias)
        else:
            self.map = self.weights(scores)
            mixed = self.map @ v
        is_on = torch.tensor([head not in self.off for head in range(self.heads)])
        return self.mix((mixed * is_on[:, None, None]).transpose(1, 2).flatten(2))


class Router(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.gate, self.experts = nn.Linear(WIDTH, experts), nn.Linear(WIDTH, experts * WIDTH)

    def forward(self, x):
        return (self.gate(x).softmax(-1)[..., None] * self.experts(x).unflatten(2, (-1, WIDTH))).sum(2)


class Recurrence(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0]


class Net(nn.Module):
    def __init__(self, *blocks, residual=True, end="logits", autocast=False):
        super().__init__()
        self.residual, self.end, self.autocast = residual, end, autocast
        self.words, self.blocks = nn.Embedding(VOCABULARY, WIDTH), nn.ModuleList(blocks)
        self.out = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        with torch.autocast("cpu", enabled=self.autocast):
            x = self.words(tokens)
            for block in self.blocks:
                x = block(x) + self.residual * x
        x = {"mean": x.mean(1, keepdim=True), "last": x[:, -1:]}.get(self.end, x).expand_as(x)
        logits = self.out(x.float().tanh())
        return logits.softmax(-1).log() if self.end == "softmax" else logits


def drawn(number):
    """Returns a random module and its inputs. Axes often have equal sizes, so a shape cannot identify them."""
    draw = random.Random(number)
    tokens, causal = draw.choice([2, 3, 4, 6, 8, 8, 12]), draw.random() < 0.7
    blocks = []
    for _ in range(draw.randint(1, 3)):
        axes = "".join(name + draw.choice(["", " "]) for name in draw.sample("bhqk", 4)).replace("k", " k ")
        how = draw.choice([*SOFTMAXES, "fused"])
        dtype = draw.choice([torch.float32, torch.float64, torch.bfloat16, torch.float16])
        sink = draw.choice([None, None, "first", "last"])
        blocks.append(Layer(draw.choice([1, 2, 3, tokens]), axes, how, dtype, sink, causal))
    for other in (Router(draw.choice([3, tokens])), Recurrence(WIDTH, WIDTH, batch_first=True)):
        if draw.random() < 0.4:
            blocks.insert(draw.randint(0, len(blocks)), other)
    end = draw.choice(["logits", "logits", "softmax", "softmax", "mean", "last"])
    module = Net(*blocks, residual=not causal or draw.random() < 0.8, end=end, autocast=draw.random() < 0.15)
    return module, torch.randint(VOCABULARY, (draw.choice([1, 2, 3, tokens]), tokens))


@torch.no_grad()
def assert_as_by_hand(module, inputs):
    layers = [layer for layer in module.modules() if isinstance(layer, Layer)]
    tolerance = dict(rtol=0, atol=0.03 if module.autocast else 1e-3)
    found = list(trace_module(module, inputs).attention)
    module(inputs)
    expected, prompts = [layer.map.float() for layer in layers], fasticl.Prompts(inputs, inputs)
    torch.testing.assert_close(found, expected, **tolerance)
    torch.testing.assert_close(head_scores(prompts, found), head_scores(prompts, expected), equal_nan=True, **tolerance)
    for number, layer in enumerate(layers):
        head = random.Random(number).randrange(layer.heads)
        ablated = trace_module(module, inputs, [Head(number, head)]).output
        layer.off = [head]
        torch.testing.assert_close(ablated, module(inputs), **tolerance)
        layer.off = []


def test_head_scores_and_ablations_match_a_manual_computation_and_few_layouts_are_refused():
    refused = []
    for number in range(LAYOUTS):
        torch.manual_seed(number)
        module, inputs = drawn(number)
        try:
            assert_as_by_hand(module, inputs)
        except UnknownAxesError:
            refused.append(number)
            is_causal = all(layer.causal for layer in module.modules() if isinstance(layer, Layer))
            mixes_tokens = not (is_causal and module.residual) or module.end in ("mean", "last")
            assert mixes_tokens, f"layout {number} is causal and residual, so its axes should be traceable"
        except AssertionError as error:
            raise AssertionError(f"layout {number}") from error
    assert len(refused) <= LAYOUTS / 10, refused


class Positional(Layer):
    """An attention layer whose map is the same for every prompt, and has no batch axis."""

    def weights(self, scores):
        positions = torch.arange(scores.shape[2])
        ahead = (positions - positions[:, None]) * torch.arange(1.0, self.heads + 1)[:, None, None]
        return ahead.masked_fill(ahead > 0, -math.inf).softmax(-1).expand_as(scores)


class Renormalised(Layer):
    """An attention layer that applies its mask after the softmax."""

    def weights(self, scores):
        weights = scores.softmax(-1).tril()
        return weights / weights.sum(-1, keepdim=True)


class PlusOne(Layer):
    def weights(self, scores):
        weights = scores.exp()
        weights /= 1 + weights.sum(-1, keepdim=True)
        return weights


class Detached(Layer):
    def weights(self, scores):
        return scores.softmax(-1).detach()


class Silent(Layer):
    def __init__(self):
        super().__init__()
        nn.init.zeros_(self.mix.weight), nn.init.zeros_(self.qkv.weight)


class TopOne(Router):
    def forward(self, x):
        share, chosen = self.gate(x).softmax(-1).max(-1, keepdim=True)
        every = self.experts(x).unflatten(2, (-1, WIDTH))
        return share * every.take_along_dim(chosen[..., None], 2)[:, :, 0]


@pytest.mark.parametrize("make", [Positional, lambda: Renormalised(causal=False), PlusOne, Detached, Silent])
def test_unusual_attention_layers_do_not_shift_the_numbering_of_heads(make):
    torch.manual_seed(0)
    assert_as_by_hand(Net(make(), Layer()), torch.randint(VOCABULARY, (2, 8)))


class TopTwo(Router):
    def forward(self, x):
        scores = self.gate(x)
        shares = scores.masked_fill(scores < scores.topk(2).values[..., -1:], -math.inf).softmax(-1)
        return (shares[..., None] * self.experts(x).unflatten(2, (-1, WIDTH))).sum(2)


@pytest.mark.parametrize(("router", "end"), [(TopOne, "logits"), (TopTwo, "logits"), (TopTwo, "mean")])
def test_a_router_with_as_many_experts_as_tokens_is_not_taken_for_an_attention_map(router, end):
    for seed in range(10):
        torch.manual_seed(seed)
        assert_as_by_hand(Net(Layer(), router(4), Layer(), end=end), torch.randint(VOCABULARY, (2, 4)))


class Prefixed(Layer):
    def forward(self, x):
        return super().forward(torch.cat([torch.ones_like(x[:, :2]), x], 1))[:, 2:]


def test_a_map_is_cut_to_the_prompts_tokens_at_each_length():
    torch.manual_seed(0)
    module = Net(Prefixed(axes="b qh k"))
    for tokens in (4, 9):
        (found,) = trace_module(module, torch.randint(VOCABULARY, (1, tokens))).attention
        torch.testing.assert_close(found, module.blocks[0].map[..., 2:, 2:])


class Library(nn.Module):
    def __init__(self, batch_first, need_weights):
        super().__init__()
        self.attention, self.need_weights = nn.MultiheadAttention(WIDTH, 4, batch_first=batch_first), need_weights

    def forward(self, x):
        x = x if self.attention.batch_first else x.transpose(0, 1)
        mixed = self.attention(x, x, x, need_weights=self.need_weights)[0]
        self.map = self.attention(x, x, x, average_attn_weights=False)[1]  # does not affect the output
        return mixed if self.attention.batch_first else mixed.transpose(0, 1)


@pytest.mark.parametrize(("batch_first", "need_weights"), [(True, True), (False, True), (False, False)])
def test_the_traced_maps_of_multihead_attention_equal_those_that_it_returns(batch_first, need_weights):
    torch.manual_seed(0)
    module = Net(*(Library(batch_first, need_weights) for _ in range(2))).eval()
    found = trace_module(module, torch.randint(VOCABULARY, (4, 4))).attention
    torch.testing.assert_close(found, [block.map for block in module.blocks])


class Chunked(Layer):
    def forward(self, x):
        return super().forward(x.reshape(-1, 4, WIDTH)).view_as(x)


class Reversed(Layer):
    def forward(self, x):
        return super().forward(x.flip(1)).flip(1)


class OverQueries(Layer):
    def weights(self, scores):
        return scores.softmax(2)


class OneAtATime(Layer):
    def forward(self, x):
        return torch.cat([Layer.forward(self, sequence) for sequence in x.split(1)])


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (Chunked, r"no axes of its softmax, at .*test_attention_axes.py:\d+ can be traced to queries and keys"),
        (Reversed, "through all the tokens in order"),
        (OverQueries, "can be traced to queries and keys"),
        (OneAtATime, "the number of its softmaxes depends on the batch"),
    ],
)
def test_maps_that_cannot_be_read_are_refused_and_the_hidden_states_are_still_given(layer, cause):
    torch.manual_seed(0)
    module, inputs = Net(layer(causal=False)), torch.randint(VOCABULARY, (2, 8))
    trace = trace_module(module, inputs)
    torch.testing.assert_close(trace.hidden[0], module.words(inputs))
    with pytest.raises(UnknownAxesError, match=cause):
        list(trace.attention)


class Counting(Layer):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return self.calls * super().forward(x)


def test_tracing_leaves_the_module_unchanged():
    module, inputs = Net(Counting()), torch.randint(VOCABULARY, (2, 8))
    before = {name: value.clone() for name, value in module.state_dict().items()}
    trace_module(module, inputs)
    assert module.blocks[0].calls == 1
    torch.testing.assert_close(dict(module.state_dict()), before, rtol=0, atol=0)


class Trained(Net):
    def __init__(self):
        super().__init__(Router(6), Layer(3, "k hb q", dtype=torch.float64, sink="last"))


def test_a_run_scores_and_ablates_heads_as_by_hand(tmp_path):
    run = train(grid_of(Trained, Successor), tmp_path, "plain")
    module, prompts, losses = run.model(), run.prompts(16), []
    for module.blocks[1].off in ([], [0], [1], [2]):
        losses.append(loss_of(module, prompts).item())
    assert run.evaluate(ablate="each")["loss"].tolist() == pytest.approx(losses, rel=1e-5)
    previous = module.blocks[1].map.diagonal(-1, 2, 3).mean((0, 2))
    assert run.evaluate(probe="heads")["previous_token"].tolist() == pytest.approx(previous.tolist(), rel=1e-5)


class DividesLast(Layer):
    def forward(self, x):
        weights = (x @ x.mT / WIDTH).exp().tril()
        return weights @ x / weights.sum(-1, keepdim=True)


class Unseen(Net):
    def __init__(self):
        super().__init__(DividesLast())


def test_ablating_attention_that_cannot_be_detected_is_refused_with_the_cause(tmp_path):
    with pytest.raises(SettingsError, match="divided by their sum only after they have been used"):
        train(grid_of(Unseen, Successor), tmp_path, "plain").evaluate(ablate="each")
