"""Compiled modules agree with eager PyTorch in fp64."""

import random

import pytest
import torch
from torch import nn

from fasticl.backends.compiler.build import generate
from fasticl.backends.compiler.recorder import RefusedError
from fasticl.inspection.module_factory import ModuleFactory
from fasticl.inspection.user_model import ModuleFamily
from fasticl.tasks.prompts import Layout, Prompts
from fasticl_kernels.cpu.model import Kernel
from tests.compiler.pieces import PIECES, Chain
from tests.oracle import oracle_loss

# Relative to each tensor's norm. One fp32 rounding has a relative error of 6e-8, and chains of norms and softmaxes
# magnify that a few hundred times.
TOLERANCE = 1e-4
NAMES = [piece.__name__ for piece in PIECES]


def user_model(cls, settings, layout, seed=0):
    """Returns the model for a user-defined module class, which is inspected on random inputs."""

    def draw(count):
        inputs = layout.random_inputs(count, torch.Generator().manual_seed(0))
        return Prompts(inputs, inputs, layout.read)

    return ModuleFamily(ModuleFactory(cls, settings, layout), draw).model(seed)


def assert_same_gradients(model, params, prompts, loss, grads, seed=0):
    """Compares a loss and a gradient with eager PyTorch's, and returns the module."""
    module = model.module(seed).double()
    for name, values in model.views(params).items():
        module.get_parameter(name).data.copy_(values)
    expected = oracle_loss(module, prompts)
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=TOLERANCE)
    for name, ours in model.views(grads).items():
        theirs = module.get_parameter(name).grad
        theirs = torch.zeros_like(ours) if theirs is None else theirs
        assert (ours - theirs).norm() <= TOLERANCE * theirs.norm() + 1e-6 * grads.norm(), name
    return module


def assert_matches_eager(model, batch, seed=0, half_filled=False):
    layout, generator = model.layout, torch.Generator().manual_seed(seed)
    reads = batch, len(layout.reads)
    classes = torch.randint(layout.outputs, reads, generator=generator)
    targets = classes if layout.classes else torch.randn(*reads, layout.outputs, generator=generator)
    prompts = Prompts(
        layout.random_inputs(batch, generator), targets, layout.read, torch.rand(reads, generator=generator)
    )
    kernel, params = Kernel(generate(model, half_filled)), model.initial(seed)
    kernel.gradients(params * torch.nan, *prompts[:2], prompts.mask)  # its NaNs must not reach the next call
    module = assert_same_gradients(model, params, prompts, *kernel.gradients(params, *prompts[:2], prompts.mask), seed)
    outputs = module.eval()(prompts.inputs if layout.symbols else prompts.inputs.double())[:, layout.read]
    assert (kernel.predict(params, prompts.inputs) - outputs).norm() <= TOLERANCE * outputs.norm()


def random_chain(seed, pieces):
    draw = random.Random(seed)
    tokens, symbols = draw.choice([3, 5, 8, 13]), draw.random() < 0.3
    reads = range(draw.randrange(3), tokens, draw.choice([1, 2, 3]))
    layout = Layout(tokens, reads, draw.randint(2, 5), symbols, draw.randint(2, 5), draw.random() < 0.5)
    settings = dict(pieces="+".join(pieces), width=draw.choice([4, 6, 10, 16]), symbols=symbols)
    return user_model(Chain, tuple(settings.items()), layout, seed), draw.choice([1, 7, 19])


@pytest.mark.parametrize("part", [*range(4), *(pytest.param(part, marks=pytest.mark.slow) for part in range(4, 8))])
def test_every_kind_of_op_matches_eager(part):
    """Parts 4 to 7 repeat parts 0 to 3, with half vectors in place of whole ones and the other way round."""
    assert_matches_eager(*random_chain(part % 4, NAMES[part % 4 :: 4]), part % 4, half_filled=part in (1, 3, 4, 6))


@pytest.mark.parametrize("seed", [10, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(11, 31))])
def test_random_modules_match_eager(seed):
    assert_matches_eager(*random_chain(seed, random.Random(seed).choices(NAMES, k=4)), seed, half_filled=seed % 2 == 0)


class TorchLayers(nn.Module):
    def __init__(self, features, outputs, tokens):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(features, 6, batch_first=True), nn.GRU(6, 4)
        self.block = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, activation="gelu")
        self.register_buffer("later", nn.Transformer.generate_square_subsequent_mask(tokens))
        self.attention, self.out = nn.MultiheadAttention(4, 1), nn.Linear(4, outputs)

    def forward(self, x):
        x = self.block(self.gru(self.lstm(x)[0].transpose(0, 1))[0], self.later, is_causal=True)
        return self.out(x + self.attention(x, x, x, attn_mask=self.later)[0]).transpose(0, 1)


def test_pytorchs_built_in_layers_match_eager():
    assert_matches_eager(user_model(TorchLayers, (), Layout(5, range(5), 3, False, 2, False)), 3)


class Wide(nn.Module):
    """Has one output for each function. The test gives it inputs with magnitudes from 1e-6 to 88."""

    FUNCTIONS = "exp expm1 log log1p tanh erf sin cos sigmoid floor round sqrt"

    def __init__(self):
        super().__init__()
        self.one = nn.Parameter(torch.ones(1))

    def forward(self, x):
        return self.one * torch.cat([getattr(x, name)() for name in self.FUNCTIONS.split()], -1)


def test_functions_keep_their_precision_and_their_edges():
    sizes, edges = torch.logspace(-6, 1.9, 500), [0, 2.5, -1, 0.49999997, 88.7, -87.3, torch.nan, torch.inf, -torch.inf]
    x = torch.cat([sizes, -sizes, torch.tensor(edges)])
    model = user_model(Wide, (), Layout(1, range(1), 1, False, 12, False))
    ours = Kernel(generate(model)).predict(torch.ones(1), x.view(-1, 1, 1))[:, 0].double()
    expected = model.module().double()(x.double()[:, None]).detach()
    waves = torch.tensor([name in ("sin", "cos") for name in Wide.FUNCTIONS.split()]) & (x.abs() > 1)[:, None]
    close = torch.isclose(ours, expected, rtol=1e-5, atol=2e-38, equal_nan=True) | (
        waves & ((ours - expected).abs() < 1e-6)
    )
    assert close.all(), [(x[row].item(), Wide.FUNCTIONS.split()[column]) for row, column in (~close).nonzero()][:9]


class Of(nn.Module):
    """Applies a function to each token's single feature, or to the token itself if it is an integer."""

    def __init__(self, function):
        super().__init__()
        self.one, self.function = nn.Parameter(torch.ones(1)), function

    def forward(self, x):
        return self.one * self.function(x if x.ndim > 2 else x[..., None])


def compiled_and_eager(function, x):
    symbols = not x.is_floating_point()
    model = user_model(Of, (("function", function),), Layout(1, range(1), 4 if symbols else 1, symbols, 1, False))
    inputs = x.view(-1, 1) if symbols else x.view(-1, 1, 1)
    kernel = Kernel(generate(model))
    return lambda rows=slice(None): kernel.predict(torch.ones(1), inputs[rows]).flatten(), lambda: function(x).float()


def test_integers_and_divisions_are_exact():
    def steps(t):
        signed, real = t - 2000, t.float()
        integers = (
            (t / 41).long() + signed // 7 + signed % -9 + torch.div(signed, 5, rounding_mode="trunc") + t * 977 % 64
        )
        return integers + (real * 0.1 - 0.5).floor() + (real * 0.1 % 0.3 > 0.15) + real // 0.7 + (real / 8).round()

    compiled, eager = compiled_and_eager(steps, torch.arange(4100))
    assert torch.equal(compiled(), eager())


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (lambda x: torch.arange(3.0)[(x / 10).long()].clamp(max=9) > 1, 20.0, 30.0),
        (lambda x: nn.functional.embedding((x / 10).long()[..., 0], torch.arange(3.0)[:, None]), 20.0, -10.0),
        (lambda t: (t * 4160 + t) % 2 == 1, 3, 4099),
        (lambda t: (t.to(torch.int8) + 100) > 0, 3, 100),
        (lambda t: nn.functional.one_hot(t[..., 0], 4).sum(-1, keepdim=True), 3, 4),
    ],
    ids=["index", "negative token", "past a float", "past its type", "one-hot"],
)
def test_a_bad_index_or_an_inexact_integer_makes_every_output_nan(function, good, bad):
    compiled, _ = compiled_and_eager(function, torch.tensor([good, bad]))
    assert compiled(slice(1, 2)).isnan().all()
    assert compiled(slice(0, 1)).item() == function(torch.tensor([[good]])).item()


@pytest.mark.parametrize(
    ("function", "what"),
    [(lambda t: (t + 1).log2().floor(), "to its last bit"), (lambda t: (t + 1) * 2**30 % 7, "integers larger than")],
)
def test_an_op_that_the_compiler_cannot_compute_exactly_is_refused(function, what):
    with pytest.raises(RefusedError, match=what):
        compiled_and_eager(function, torch.arange(4))


def test_softmax_has_the_same_range_as_pytorchs_and_accepts_fully_masked_rows():
    def function(x):
        pair, masked = torch.cat([x, 0 * x], -1), torch.cat([x, x], -1) - torch.inf
        return pair.softmax(-1).log()[..., :1] + masked.logsumexp(-1, keepdim=True).exp() + (x + 1e4).log_softmax(-1)

    x = torch.tensor([-85.0, -70, 0, 70])
    compiled, _ = compiled_and_eager(function, x)
    torch.testing.assert_close(compiled(), function(x[:, None])[:, 0], rtol=1e-5, atol=1e-6)
