"""Compiled modules against eager PyTorch in fp64."""

import random

import pytest
import torch
from torch import nn

from fasticl.backends.compiler.build import generate
from fasticl.models.own import OwnModel
from fasticl.tasks.prompts import Layout, Prompts
from fasticl_kernels.cpu.model import Kernel
from tests.compiler.pieces import PIECES, Chain
from tests.oracle import oracle_loss

# Of each tensor's norm. fp32 has 6e-8 a rounding, and chains of norms and softmaxes magnify it a few hundred times.
TOLERANCE = 1e-4
NAMES = [piece.__name__ for piece in PIECES]


def assert_matches_eager(model, batch, seed=0):
    layout, generator = model.layout, torch.Generator().manual_seed(seed)
    reads = batch, len(layout.reads)
    classes = torch.randint(layout.outputs, reads, generator=generator)
    targets = classes if layout.classes else torch.randn(*reads, layout.outputs, generator=generator)
    prompts = Prompts(
        layout.random_inputs(batch, generator), targets, layout.read, torch.rand(reads, generator=generator)
    )
    kernel, params = Kernel(generate(model)), model.initial(seed)
    kernel.gradients(params * torch.nan, *prompts[:2], prompts.mask)  # whatever this leaves behind must not matter
    loss, grads = kernel.gradients(params, *prompts[:2], prompts.mask)

    module = model.module(seed).double()
    expected = oracle_loss(module, prompts)
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=TOLERANCE)
    for name, ours in model.views(grads).items():
        theirs = module.get_parameter(name).grad
        theirs = torch.zeros_like(ours) if theirs is None else theirs
        assert (ours - theirs).norm() <= TOLERANCE * theirs.norm() + 1e-6 * grads.norm(), name
    outputs = module.eval()(prompts.inputs if layout.symbols else prompts.inputs.double())[:, layout.read]
    assert (kernel.predict(params, prompts.inputs) - outputs).norm() <= TOLERANCE * outputs.norm()


def random_chain(seed, pieces):
    draw = random.Random(seed)
    tokens, symbols = draw.choice([3, 5, 8, 13]), draw.random() < 0.3
    reads = range(draw.randrange(3), tokens, draw.choice([1, 2, 3]))
    layout = Layout(tokens, reads, draw.randint(2, 5), symbols, draw.randint(2, 5), draw.random() < 0.5)
    settings = dict(pieces="+".join(pieces), width=draw.choice([4, 6, 10, 16]), symbols=symbols)
    return OwnModel(Chain, tuple(settings.items()), layout), draw.choice([1, 7, 19])


@pytest.mark.parametrize("part", range(4))
def test_every_kind_of_op_matches_eager(part):
    assert_matches_eager(*random_chain(part, NAMES[part::4]), part)


@pytest.mark.parametrize("seed", [10, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(11, 31))])
def test_random_modules_match_eager(seed):
    assert_matches_eager(*random_chain(seed, random.Random(seed).choices(NAMES, k=4)), seed)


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


def test_pytorchs_own_layers_match_eager():
    assert_matches_eager(OwnModel(TorchLayers, (), Layout(5, range(5), 3, False, 2, False)), 3)


class Wide(nn.Module):
    """One output for each function, of inputs from 1e-6 to 80 in size."""

    FUNCTIONS = "exp expm1 log log1p tanh erf sin cos sigmoid floor round sqrt"

    def __init__(self):
        super().__init__()
        self.one = nn.Parameter(torch.ones(1))

    def forward(self, x):
        return self.one * torch.cat([getattr(x, name)() for name in self.FUNCTIONS.split()], -1)


def test_functions_keep_their_precision_and_their_edges():
    sizes = torch.logspace(-6, 1.9, 500)
    x = torch.cat([sizes, -sizes.clamp(max=60), torch.tensor([0, 2.5, -1, torch.nan, torch.inf, -torch.inf])])
    model = OwnModel(Wide, (), Layout(1, range(1), 1, False, 12, False))
    ours = Kernel(generate(model)).predict(torch.ones(1), x.view(-1, 1, 1))[:, 0].double()
    expected = model.module().double()(x.double()[:, None]).detach()
    waves = torch.tensor([name in ("sin", "cos") for name in Wide.FUNCTIONS.split()]) & (x.abs() > 1)[:, None]
    close = torch.isclose(ours, expected, rtol=1e-5, atol=1e-30, equal_nan=True) | (
        waves & ((ours - expected).abs() < 1e-6)
    )
    assert close.all(), [(x[row].item(), Wide.FUNCTIONS.split()[column]) for row, column in (~close).nonzero()][:9]


class OutOfRange(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.arange(3.0)[:, None])

    def forward(self, x):
        return self.table[(x[..., 0] / 10).long()]


def test_an_index_out_of_range_gives_nan_and_reads_nothing():
    model = OwnModel(OutOfRange, (), Layout(1, range(1), 1, False, 1, False))
    found = Kernel(generate(model)).predict(
        model.initial(0), torch.tensor([20, -10, 30, -1e9, torch.nan]).view(5, 1, 1)
    )
    torch.testing.assert_close(found.flatten(), torch.tensor([2, 2, *[torch.nan] * 3]), equal_nan=True)
