"""`fasticl.nn`, and the models that are made of such layers: hybrids, linear attention and the MLP."""

import pytest
import torch

import fasticl
from fasticl.backends.choose import choose, fresh_stack
from fasticl.errors import SettingsError
from fasticl.models.mamba import MambaMixer
from tests.helpers import tiny

LAYERED_MODELS = {
    "hybrid": dict(blocks="mamba+attention", width=4, state=2),
    "linear-attention": dict(layers=2, heads=2, rank=2, init_scale=0.3),
    "mlp": dict(width=6),
}
TASKS = {"cap": {}, "cap-classify": dict(joint_tokens=True), "hcg": {}, "mqar": dict(vocab=12, pairs=2, length=10)}


@pytest.mark.parametrize("name", fasticl.nn.__all__)
def test_a_public_layer_is_causal_and_is_initialised_from_pytorchs_generator(name):
    def made(seed):
        torch.manual_seed(seed)
        return getattr(fasticl.nn, name)(8)

    x = torch.randn(2, 6, 8, generator=torch.Generator().manual_seed(0))
    layer = made(0)
    y = layer(x)
    assert torch.equal(made(0)(x), y) and not torch.allclose(made(1)(x), y) and y.shape == x.shape
    torch.testing.assert_close(layer(x[:, :4]), y[:, :4])
    y.square().sum().backward()
    assert all(parameter.grad.any() for parameter in layer.parameters())


def test_a_mamba_mixer_is_initialised_as_in_mamba():
    for mixer in (MambaMixer(8, 16, 4, 4), fasticl.nn.Mamba(8, state=4).mixer):
        torch.testing.assert_close(mixer.A_log.exp(), torch.arange(1.0, 5).expand(16, -1))
        steps = torch.nn.functional.softplus(mixer.dt_proj.bias)
        assert 0.001 <= steps.min() < steps.max() <= 0.1
    assert fasticl.nn.Mamba2(8).mixer.A_log.min() > 0


def test_linear_attention_matches_its_formula():
    layer, x = fasticl.nn.LinearAttention(3, heads=2, rank=2, init_scale=1), torch.randn(5, 3)
    expected = x.clone()
    for t in range(1, 5):
        for query, key, value in zip(layer.query, layer.key, layer.value):
            expected[t] += sum((query @ x[t]) @ (key @ earlier) * (value @ earlier) for earlier in x[:t]) / t
    torch.testing.assert_close(layer(x[None])[0], expected, rtol=1e-4, atol=1e-4)


def test_the_mlp_reads_the_flattened_prompt_with_zeros_for_later_tokens():
    (cell,) = tiny(model="mlp", width=6).cells
    module, x = cell.model.module(), torch.randn(2, 7, 3)
    module.load_state_dict(cell.model.views(torch.randn(cell.model.size)))
    first, second = module.blocks
    for t in range(7):
        flat = (x * (torch.arange(7) <= t)[:, None]).flatten(1)
        hidden = (flat @ first.weight.flatten(0, 1) + first.bias).relu()
        expected = module.readout((hidden @ second.weight.T + second.bias).relu())
        torch.testing.assert_close(module(x)[:, t], expected, rtol=1e-4, atol=1e-4)


def test_block_patterns_can_be_swept_and_a_setting_of_an_absent_layer_adds_no_cell():
    grid = fasticl.Grid(preset="laptop", blocks="attention, Mamba + attention", layers=3, state="2,4")
    kinds = [[type(block).__name__ for block in cell.model.module().blocks] for cell in grid.cells]
    assert kinds == [["Attention"] * 3, *[["Mamba", "Attention", "Mamba"]] * 2]
    assert grid.cells[1]["blocks"] == "mamba+attention"


@pytest.mark.parametrize(
    ("blocks", "message"),
    [("mamba+atention", "Did you mean 'attention'"), ("gru+gru+gru", "--layers 3"), ("gru+", "missing")],
)
def test_an_invalid_block_pattern_is_refused(blocks, message):
    with pytest.raises(SettingsError, match=message):
        fasticl.Grid(preset="laptop", blocks=blocks)


def assert_compiles_to_the_plain_loop(cell):
    engine = choose("cpu", None, cell)
    assert engine.backend == "cpu", engine.why
    ours, *others = (
        fresh_stack(candidate, [cell]).advance(0, 4)
        for candidate in (engine, *(choose(name, None, cell) for name in ("plain", "reference")))
    )
    for theirs in others:
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("model", LAYERED_MODELS)
def test_each_layered_model_compiles_for_every_kind_of_task(model, task):
    assert_compiles_to_the_plain_loop(
        tiny(task, model, optimiser="muon", **LAYERED_MODELS[model], **TASKS[task]).cells[0]
    )


@pytest.mark.slow
def test_every_layer_compiles_in_a_block_pattern_and_in_a_user_defined_module():
    class EveryLayer(torch.nn.Module):
        def __init__(self, features, outputs):
            super().__init__()
            layers = [getattr(fasticl.nn, name)(4) for name in fasticl.nn.__all__]
            self.all = torch.nn.Sequential(torch.nn.Linear(features, 4), *layers, torch.nn.Linear(4, outputs))

        def forward(self, x):
            return self.all(x)

    pattern = dict(blocks="attention+mamba+mamba2+deltanet+lstm+gru", layers=6, width=4, positions="rope")
    for grid in (tiny(model=EveryLayer), tiny(model="hybrid", **pattern)):
        assert_compiles_to_the_plain_loop(grid.cells[0])
