"""Inspection of a user-defined module: whether it looks ahead, which matrices are hidden, and its hidden states."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import fasticl
from fasticl.errors import UserCodeError
from fasticl.inspection.tracing import trace_module
from tests.helpers import ROOT, tiny, train
from tests.plain_loop import Successor, Sums, grid_of


class Mixes(nn.Module):
    def __init__(self, features, outputs, how: str = ""):
        super().__init__()
        self.first, self.last, self.how, self.calls = nn.Linear(features, 4), nn.Linear(4, outputs), how, 0
        self.gate, self.taps = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.randn(4, 4, 3))

    def forward(self, x):
        h, tokens = self.first(x), x.shape[1]
        if self.how.startswith("normed"):
            h = functional.batch_norm(h.mT, None, None, training=True).mT
        if self.how.endswith("centred"):
            h = functional.conv1d(h.mT, self.taps, padding=1).mT
        if self.how == "gated":
            h = h + self.gate * h.mean(1, keepdim=True)
        if self.how == "one-position":
            h = h + (torch.arange(tokens) == 2)[:, None] * h.roll(-1, 1)
        if self.how in ("in-training", "in-evaluation"):
            h = functional.scaled_dot_product_attention(
                h, h, h, is_causal=self.training == (self.how == "in-evaluation")
            )
        if self.how == "late":
            self.calls += self.training
            h = h + (self.calls > 5) * h.flip(1)
        if self.how == "fft":
            h = torch.fft.irfft(
                torch.fft.rfft(h, 2 * tokens, 1) * torch.fft.rfft(self.taps[0, :, :1], 2 * tokens, 0), dim=1
            )
            h = h[:, :tokens]
        if self.how == "across-the-batch":
            h = h - h.cumsum(0) / len(h)
        return self.last(h)


@pytest.mark.parametrize("how", ["centred", "normed-centred", "gated", "one-position", "in-training", "in-evaluation"])
def test_a_model_that_can_see_its_own_labels_is_refused(how):
    with pytest.raises(UserCodeError, match=r"test_inspection.py:\d+ \(Mixes.forward\) can see its own labels"):
        tiny(model=Mixes, how=how)


def test_a_model_that_starts_to_see_its_labels_during_training_is_refused(tmp_path):
    with pytest.raises(UserCodeError, match="can see its own labels"):
        train(grid_of(Mixes, how="late"), tmp_path)
    assert fasticl.Run(tmp_path).status().done == 0


class LookAheadAllowed(Sums):
    may_look_ahead: bool = True


def test_looking_ahead_is_allowed_where_later_tokens_reveal_no_labels_and_causal_models_are_accepted():
    assert len(tiny(model=Mixes, how="fft,across-the-batch,normed")) == 3
    assert "may_look_ahead" not in next(iter(grid_of(Mixes, LookAheadAllowed, how="centred")))
    assert len(tiny("bursty", Mixes, how="centred")) == 1  # the task reads only the last token


class Shuffled(nn.Module):
    """A model whose layers are constructed in a different order from the one in which they run."""

    def __init__(self, vocabulary, outputs, tokens):
        super().__init__()
        self.positions, self.head, self.words = (
            nn.Embedding(tokens, 8),
            nn.Linear(8, outputs),
            nn.Embedding(vocabulary, 8),
        )
        self.heads, self.mix = nn.Parameter(0.3 * torch.randn(2, 8, 4)), nn.Conv1d(8, 8, 2)
        self.middle, self.each, self.skip = nn.Linear(8, 8), nn.Conv1d(8, 8, 2, groups=8), nn.Linear(8, outputs)
        self.middle.weight._no_weight_decay = True

    def forward(self, x):
        h = self.middle(self.words(x) + self.positions.weight).tanh()
        h = torch.einsum("btd,hde->bthe", h, self.heads).flatten(2).tanh()
        mixed = self.mix(functional.pad(self.each(functional.pad(h.mT, (1, 0))), (1, 0))).mT
        return self.head(mixed) + self.skip(h)


def test_muon_updates_the_matrices_between_hidden_layers_on_every_backend(tmp_path):
    grid = grid_of(Shuffled, Successor, optimiser="muon")
    assert grid.cells[0].model.hidden == {"heads": (8, 4), "mix.weight": (8, 16), "middle.weight": (8, 8)}
    runs = {backend: train(grid, tmp_path / backend, backend) for backend in ("plain", "cpu", "reference")}
    for backend, run in runs.items():
        assert run.table("cells")["backend"].item() == backend
        torch.testing.assert_close(run.model().state_dict(), runs["plain"].model().state_dict(), rtol=0, atol=1e-4)
    adamw = train(grid_of(Shuffled, Successor), tmp_path / "adamw", "plain")
    assert (adamw.model().heads - runs["plain"].model().heads).abs().max() > 0.01


def test_a_user_defined_transformer_has_the_same_hidden_matrices_as_the_built_in_one():
    (cell,) = tiny(model=f"{ROOT}/docs/examples/my_models.py:Transformer", layers=1).cells
    assert set(cell.model.hidden) == {f"blocks.0.{name}.weight" for name in ("qkv.1", "mix", "mlp.1", "mlp.3")}


class AlwaysDrops(Mixes):
    def forward(self, x):
        h = self.first(x)
        return self.last(functional.scaled_dot_product_attention(h, h, h, is_causal=True, dropout_p=0.5))


def test_dropout_in_eval_mode_and_muon_without_a_hidden_matrix_are_announced(tmp_path, capsys):
    run = fasticl.train(tiny(model=AlwaysDrops, optimiser="muon", steps=2), tmp_path, backend="reference", draw=False)
    stderr = capsys.readouterr().err
    assert "has dropout in eval mode too" in stderr and "no matrix between hidden layers" in stderr
    model, inputs = run.model(), run.prompts(4).inputs
    assert not torch.equal(model(inputs), model(inputs))


def test_dropout_that_is_on_during_evaluation_stays_on_in_the_loaded_module(tmp_path):
    settings = dict(
        dropout=0.6, test_dropout=True, init_scale=3, readout_std=1, steps=1, test_prompts=1024, layers=1, batch=256
    )
    run = train(tiny(Sums, **settings), tmp_path, "reference")
    prompts = run.prompts(1024)
    loss = (run.model()(prompts.inputs)[..., 0] - prompts.targets).square().mean().item()
    assert loss == pytest.approx(run.results()["loss"].item(), abs=4 * run.results()["loss_se"].item())
    assert not torch.equal(run.model()(prompts.inputs), run.model()(prompts.inputs))


class InPlaceResidual(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(3, 8), nn.Linear(8, 1)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)) for _ in range(2))

    def forward(self, x):
        x = self.embed(x)
        for block in self.blocks:
            change = block(x)
            change += x
            x = change
        return self.head(x)


class Adapter(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)


@pytest.mark.parametrize("wrap", [lambda inner: inner, Adapter, lambda inner: Adapter(nn.Sequential(Adapter(inner)))])
def test_a_trace_records_copies_of_the_hidden_states_inside_a_wrapped_model(wrap):
    inner, x = InPlaceResidual(), torch.randn(2, 5, 3)
    embedded = inner.embed(x)
    first = inner.blocks[0](embedded)
    torch.testing.assert_close(
        trace_module(wrap(inner), x).hidden, [embedded, first, inner.blocks[1](first + embedded)]
    )
