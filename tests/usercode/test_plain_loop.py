"""The plain loop behaves as PyTorch does, and only what affects a module's outputs decides its backend."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import fasticl
from fasticl.backends.choose import choose
from fasticl.errors import SettingsError, UserCodeError
from tests.helpers import ROOT, train
from tests.plain_loop import Sums, assert_as_in_a_plain_loop, grid_of


def backend_of(run):
    return run.table("cells")["backend"].item()


class Recomputed(nn.Module):
    def __init__(self, features, outputs, part: str = ""):
        super().__init__()
        self.part, self.first, self.last = part, nn.Linear(features, 4), nn.Linear(4, outputs)
        self.norm = nn.BatchNorm1d(4)

    def forward(self, x):
        if self.part == "first":  # its input needs no gradient, so PyTorch gives the layer none
            return self.last(checkpoint(self.first, x, use_reentrant=True).tanh())
        if self.part == "last":
            return checkpoint(self.last, self.first(x).tanh(), use_reentrant=True)
        return self.last(checkpoint(self.norm, self.first(x).mT, use_reentrant=False).mT.tanh())


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("part", ["first", "last", "norm"])
def test_activation_checkpointing_has_the_same_effects_as_in_pytorch(part, tmp_path):
    grid = grid_of(Recomputed, part=part)
    assert_as_in_a_plain_loop(train(grid, tmp_path, "auto"), grid.cells[0])


def test_a_reentrant_checkpoint_is_named_as_the_cause_of_the_plain_loop():
    assert "use_reentrant=False" in choose("auto", None, grid_of(Recomputed, part="last").cells[0]).why


def test_the_package_does_not_use_unittest_mocks():
    assert [path.name for path in (ROOT / "fasticl").rglob("*.py") if "unittest" in path.read_text()] == []


class Padded(fasticl.Task):
    """The target is the first token. Token 0 is padding, and the last position is always padded."""

    may_look_ahead = True

    def sample(self, rng):
        tokens = (1 + rng.integers(4, 6)) * (torch.arange(6) < 2 + rng.integers(4, 1))
        return fasticl.Prompts(tokens, tokens[:, :1], read=slice(0, 1), vocabulary=5)


class Encoder(nn.Module):
    def __init__(self, vocabulary, outputs, pools: bool = False):
        super().__init__()
        self.pools, self.words, self.out = pools, nn.Embedding(vocabulary, 4), nn.Linear(4, outputs)
        self.body = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True), 1)

    def forward(self, x):
        h = self.body(self.words(x), src_key_padding_mask=x == 0)
        return self.out(h + self.pools * h.mean(1, keepdim=True))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_model_whose_outputs_depend_on_pytorchs_nested_tensor_path_trains_in_a_plain_loop(tmp_path):
    grid = grid_of(Encoder, Padded, pools=True)
    run = train(grid, tmp_path, "reference")
    assert backend_of(run) == "plain"
    assert_as_in_a_plain_loop(run, grid.cells[0])
    inputs = run.prompts(4).inputs
    with torch.no_grad():
        torch.testing.assert_close(run.trace(inputs).output, run.model()(inputs))
    with pytest.raises(SettingsError, match="enable_nested_tensor=False"):
        run.evaluate(ablate="L0H0")


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_model_with_a_padding_mask_compiles_and_can_be_ablated(tmp_path):
    grid = grid_of(Encoder, Padded)
    run = train(grid, tmp_path, "auto")
    assert backend_of(run) == "cpu"
    assert_as_in_a_plain_loop(run, grid.cells[0])
    module, prompts = run.model(), run.prompts(16)
    module.body.layers[0].self_attn.out_proj.weight.detach()[:, 2:] = 0
    expected = functional.cross_entropy(module(prompts.inputs)[:, 0], prompts.targets[:, 0]).item()
    assert run.evaluate(ablate="L0H1")["loss"].item() == pytest.approx(expected, rel=1e-4)


class Keeps(nn.Module):
    def __init__(self, features, outputs, what: str = ""):
        super().__init__()
        self.what, self.first, self.last = what, nn.Linear(features, 4), nn.Linear(4, outputs)
        self.log_gain = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        self.gain = self.log_gain.exp()
        h = self.gain * self.first(x).tanh()
        self.kept = {
            "statistics": lambda: {"size": h.detach().square().mean(), "active": (h > 0).float().mean((0, 1))},
            "copy": lambda: h.mean(2),
            "penalty": lambda: h.abs().mean(),
            "penalties": lambda: [h.abs().mean((1, 2))],
            "decay": lambda: self.first.weight.norm(),
        }.get(self.what, lambda: None)()
        return self.last(h)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("what", ["statistics", "copy"])
def test_a_value_that_is_stored_only_for_inspection_causes_no_fallback(what, backend, tmp_path):
    grid = grid_of(Keeps, Sums, what=what)
    run = train(grid, tmp_path, backend)
    assert backend_of(run) == backend
    assert_as_in_a_plain_loop(run, grid.cells[0])


@pytest.mark.parametrize("what", ["penalty", "penalties", "decay"])
def test_a_penalty_that_is_kept_and_not_returned_is_refused(what):
    with pytest.raises(
        UserCodeError, match=r"\(Keeps.forward\) keeps a penalty in self.kept.*return \(outputs, penalty"
    ):
        grid_of(Keeps, what=what)
