"""A compiled module gives prompts that share a prefix the loss and the gradients of the separate prompts."""

import math
import random
from functools import cache

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fasticl
from fasticl.backends import choose as choosing
from fasticl.backends.choose import fresh_stack
from fasticl.backends.compiler import build, share
from fasticl.backends.compiler.statements import Sharing
from fasticl.backends.compiler.trace import trace
from fasticl.backends.cpu import cpu_stack
from fasticl.backends.cpu.shared_prefix import joined
from fasticl.backends.stack import Engine
from fasticl.tasks.prompts import Layout, Prompts
from fasticl_kernels.cpu.model import Kernel
from tests.compiler.pieces import Chain
from tests.compiler.test_modules import NAMES, assert_same_gradients, user_model
from tests.helpers import tiny

LOOK_AHEAD = ("lookups", "reordered", "moments", "extremes", "logarithms")
CAUSAL = [name for name in NAMES if name not in LOOK_AHEAD]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def assert_matches_separate_prompts(model, prefix, queries, groups, half_filled, params=None):
    """Returns the number of reads that were computed once."""
    layout, generator, batch = model.layout, torch.Generator().manual_seed(0), groups * queries
    reads, first_of_group = (batch, len(layout.reads)), torch.arange(batch) // queries * queries
    inputs, classes = layout.random_inputs(batch, generator), torch.randint(layout.outputs, reads, generator=generator)
    targets = classes if layout.classes else torch.randn(*reads, layout.outputs, generator=generator)
    in_prefix = sum(token < prefix for token in layout.reads)
    inputs[:, :prefix], targets[:, :in_prefix] = inputs[first_of_group, :prefix], targets[first_of_group, :in_prefix]
    prompts = Prompts(inputs, targets, layout.read, torch.rand(reads, generator=generator))

    sharing = Sharing(prefix, layout.tokens - prefix, queries)
    shared = build.generate_shared(model, sharing, half_filled)
    kernel, sequences = Kernel(shared.shape), joined(prompts, layout, sharing, shared.reads)
    params = model.initial(0) if params is None else params
    kernel.gradients(params * torch.nan, *sequences[:2], sequences.mask)  # its NaNs must not reach the next call
    assert_same_gradients(model, params, prompts, *kernel.gradients(params, *sequences[:2], sequences.mask))
    return shared.reads


def chain(pieces, tokens=9, reads=None, width=6, symbols=False, classes=False):
    layout = Layout(tokens, reads or range(tokens), 3, symbols, 2, classes)
    return user_model(Chain, (("pieces", "+".join(pieces)), ("width", width), ("symbols", symbols)), layout)


def shared_reads(model, prefix, queries=8):
    """Returns the number of reads that are computed once, or None if the prompts are left separate. Builds nothing."""
    sharing = Sharing(prefix, model.layout.tokens - prefix, queries)
    found = share.share_prefix(trace(model, model.template(), training=True), model.layout, sharing)
    return found and found[1]


@pytest.fixture
def always_shares(monkeypatch):
    monkeypatch.setattr(share, "_MAX_WORK", math.inf)


BUILT_IN = dict(
    rope=dict(positions="rope", local_layers=1, width=12, heads=3),
    hybrid=dict(model="hybrid", blocks="mamba2+attention+deltanet+mamba", layers=4, width=4, state=2),
    alibi=dict(positions="alibi", activation="swiglu", norm="rms"),
    sinusoidal=dict(positions="sinusoidal", mlp_ratio=0),
    linear=dict(attention="linear", positions="rope", local_layers=1),
    transformer={},
    **{name: dict(model=name) for name in ("mamba", "lstm", "gru")},
    **{name: dict(model=name, layers=2, width=8) for name in ("deltanet", "mamba2")},
    theory=dict(model="linear-attention"),
)


@pytest.mark.parametrize(
    ("name", "half_filled"),
    [
        (name, half) if (name, half) in (("rope", True), ("hybrid", False)) else slow(name, half)
        for name in BUILT_IN
        for half in (False, True)
    ],
)
def test_every_built_in_architecture_shares_its_whole_prefix(name, half_filled):
    model = tiny(**BUILT_IN[name], examples=7).cells[0].model
    params = model.initial(0) + 0.2 * torch.randn(model.size, generator=torch.Generator().manual_seed(0))
    assert assert_matches_separate_prompts(model, 10, 3, 19, half_filled, params) == 5


@pytest.mark.parametrize("piece", CAUSAL)
def test_a_causal_layer_is_found_to_be_causal(piece):
    assert shared_reads(chain([piece]), 6) == 6


@pytest.mark.usefixtures("always_shares")
@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 24))])
def test_random_modules_match_the_separate_prompts_whether_or_not_they_are_causal(seed):
    draw = random.Random(seed)
    tokens, pieces = draw.choice([3, 5, 8, 13]), draw.choices(CAUSAL if seed % 2 else NAMES, k=4)
    reads = range(draw.randrange(3), tokens, draw.choice([1, 2, 3]))
    model = chain(pieces, tokens, reads, draw.choice([4, 6, 10, 16]), draw.random() < 0.3, draw.random() < 0.5)
    prefix = draw.randrange(1, tokens)
    shared = assert_matches_separate_prompts(model, prefix, draw.randint(2, 5), draw.choice([1, 7, 19]), seed % 4 > 1)
    if seed % 2:
        assert shared == sum(token < prefix for token in reads)


class Mixing(nn.Module):
    """Applies `mix`, a function across the tokens, between two linear layers, and then causal attention."""

    def __init__(self, features, outputs, mix):
        super().__init__()
        self.embed, self.mix, self.out = nn.Linear(features, 4), mix, nn.Linear(4, outputs)

    def forward(self, x):
        x = self.mix(self.embed(x))
        return self.out(x + F.scaled_dot_product_attention(x, x, x, is_causal=True))


def mixing(mix):
    return user_model(Mixing, (("mix", mix),), Layout(12, range(12), 3, False, 2, False))


def attention(x, allowed, masked=-math.inf, sign=1):
    return (sign * x @ x.mT).masked_fill(~allowed, masked).softmax(-1) @ x


def up_to(ahead):
    return torch.ones(12, 12, dtype=torch.bool).tril(ahead)


def test_a_module_that_looks_two_tokens_ahead_shares_two_tokens_fewer_and_its_finite_mask_is_checked():
    model = mixing(lambda x: attention(x, up_to(2), masked=-1e9, sign=-1))
    assert assert_matches_separate_prompts(model, 9, 4, 3, False) == 7
    kernel = Kernel(build.generate_shared(model, Sharing(9, 3, 4)).shape)
    inputs, targets = torch.ones(1, 21, 3), torch.zeros(1, 27, 2)
    assert kernel.gradients(model.initial(0), inputs, targets, None)[0].isfinite()
    assert kernel.gradients(model.initial(0), 1e5 * inputs, targets, None)[0].isnan()  # all scores are below the mask


def test_the_prefix_is_shared_along_an_axis_that_holds_both_heads_and_tokens(monkeypatch):
    def mix(x):
        rows = x.unflatten(2, (2, 2)).transpose(1, 2).flatten(1, 2)
        for _ in range(6):
            rows = (rows @ torch.tensor([[1.0, 0.5], [-0.5, 1.0]], dtype=x.dtype)).tanh()
        return rows.unflatten(1, (2, -1)).transpose(1, 2).flatten(2)

    monkeypatch.setattr(share, "_MAX_WORK", 0.4)
    assert assert_matches_separate_prompts(mixing(mix), 10, 8, 3, True) == 10


@pytest.mark.usefixtures("always_shares")
@pytest.mark.parametrize(
    ("mix", "reads"),
    [
        (lambda x: x + F.pad(x, (0, 0, -1, 1)), 8),
        (lambda x: x - x.mean(1, keepdim=True), 0),
        (lambda x: x + 1e-30 * x[:, -1:], 0),
        (lambda x: x + (x[:, -1:] - x[:, -1:].detach()), 0),  # only the gradient depends on the last token
        (lambda x: attention(x, up_to(-1), masked=-1e9), 0),  # the first row is all masked, and so attends everywhere
        (lambda x: attention(x, up_to(0), masked=torch.finfo().min), 9),
        (lambda x: attention(x, up_to(0), masked=-50), 0),
        (lambda x: attention(x, up_to(0) | (x[..., :1] > 1)), 0),
        (lambda x: F.scaled_dot_product_attention(x, x, x, up_to(1)), 8),
        (lambda x: F.scaled_dot_product_attention(x, x, x, up_to(0) & (x[..., :1].mT > 0)), 9),
        (lambda x: F.scaled_dot_product_attention(x, x, x, up_to(0) | (x[..., :1].mT > 0)), 0),
        (lambda x: x + torch.where(x[:, -1:] > 0, 2.0, 3.0), 0),
        (lambda x: x.gather(1, (x > 0).long() * 11), 0),
    ],
)
def test_only_the_outputs_that_cannot_depend_on_a_later_token_are_shared(mix, reads):
    assert shared_reads(mixing(mix), 9) == reads


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: F.dropout(x, 0.1),
        lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1, is_causal=True),
        lambda x: F.scaled_dot_product_attention(x, x, x),
    ],
)
def test_a_module_with_dropout_or_with_little_to_share_keeps_its_prompts_separate(mix):
    assert shared_reads(mixing(mix), 9) is None


class Table(fasticl.Task):
    """A shared table of vectors, and then unshared ones. With `picks`, each prompt is read at its own positions."""

    picks: bool = False
    queries: int = 3

    def sample(self, rng):
        x = torch.cat([rng.per_prefix(rng.normal(9, 2), self.queries), rng.normal(2, 2)], dim=1)
        targets, sharing = x.cumsum(1)[..., 0], dict(prefix=9, queries=self.queries)
        if not self.picks:
            return fasticl.Prompts(x, targets, **sharing)
        read = (11 * rng.uniform(2)).long()
        return fasticl.Prompts(x, targets.gather(1, read), read, **sharing)


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        (dict(batch=6), True),
        (dict(batch=7), False),
        slow(dict(batch=6, picks=True), True),
        slow(dict(batch=6, train_prompts=12), False),
        slow(dict(batch=6, dropout=0.2), False),
    ],
)
def test_training_matches_the_plain_backend(settings, shares):
    (cell,) = tiny(Table, positions="rope", layers=1, **settings).cells
    fast, plain = (fresh_stack(Engine(backend), [cell]) for backend in ("cpu", "plain"))
    torch.testing.assert_close(fast.advance(0, 8), plain.advance(0, 8), rtol=1e-4, atol=0)
    assert (fast._kernel.shape.tokens > cell.layout.packed[0]) == shares


@pytest.mark.parametrize(
    ("batch", "queries"), [(6, 3), slow(300, 3), slow(130, 4), slow(160, 20), slow(400, 20), slow(128, 128)]
)
def test_the_comparison_with_the_plain_loop_runs_the_kernel_that_trains(monkeypatch, batch, queries):
    """The comparison has passed for separate prompts first, which must not count for joined ones."""
    separate, cell = tiny(Table, positions="rope", layers=1, batch=batch, queries=[1, queries]).cells
    trained, train = [], Kernel.train
    monkeypatch.setattr(Kernel, "train", lambda self, *rest: trained.append(self.shape) or train(self, *rest))
    monkeypatch.setattr(cpu_stack, "joined", lambda *given: joined(*given)._replace(mask=None))  # a wrong loss
    monkeypatch.setattr(choosing, "_why_unusable", cache(choosing._why_unusable.__wrapped__))
    assert choosing.choose("cpu", None, separate).backend == "cpu"
    assert choosing.choose("cpu", None, cell).backend == ("cpu" if batch % queries else "reference")
    compared = trained[-1]
    fresh_stack(Engine("cpu"), [cell]).advance(0, 1)
    assert trained[-1] is compared
