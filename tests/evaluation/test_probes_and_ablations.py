"""The probe of attention heads, user-defined probes, and ablations."""

import math

import pandas as pd
import pytest
import torch
from torch.nn import functional

import fasticl
from fasticl.errors import SettingsError, UserCodeError
from fasticl.inspection.tracing import trace_module
from fasticl.tasks.heads import head_scores
from tests.helpers import cli, tiny, train

pytestmark = pytest.mark.usefixtures("no_figures")
RECALL = dict(vocab=12, pairs=2, length=10, steps=4)
TWO_MODELS = dict(model="transformer,gru", width=8, layers=2, heads=2, mlp_ratio=2)
MODULES = """
import torch
from torch import nn


class Fused(nn.Module):
    def __init__(self, vocabulary, outputs):
        super().__init__()
        self.embed, self.qkv, self.mix = nn.Embedding(vocabulary, 4), nn.Linear(4, 12), nn.Linear(4, outputs)

    def forward(self, x):
        q, k, v = self.qkv(self.embed(x)).unflatten(-1, (3, 2, 2)).permute(2, 0, 3, 1, 4)
        return self.mix(nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class Library(nn.Module):
    def __init__(self, vocabulary, outputs):
        super().__init__()
        self.embed, self.out = nn.Embedding(vocabulary, 4), nn.Linear(4, outputs)
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)

    def forward(self, x):
        x, later = self.embed(x), torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
        return self.out(self.attention(x, x, x, attn_mask=later)[0])
"""
TASK = """
import fasticl


class Copy(fasticl.Task):
    length: int = 5

    def sample(self, rng):
        tokens = rng.integers(4, self.length)
        return fasticl.Prompts(tokens, tokens, vocabulary=4)

    def probe_norms(self, prompts, trace):
        return {"norm": [state.norm(dim=-1).mean(1) for state in trace.hidden]}

    def probe_first_token(self, prompts, trace):
        return {"sink": [layer[..., 0].mean(2) for layer in trace.attention]}

    def probe_size(self, prompts, trace):
        return {"size": trace.output.square().mean((1, 2))}

    def probe_wrong(self, prompts, trace):
        return {"all": trace.output}
"""


class Circuit(torch.nn.Module):
    """A hand-built circuit: a previous-token head and a uniform head in layer 0, and an induction head in layer 1."""

    def forward(self, tokens):
        identity, positions = (
            functional.one_hot(tokens, 12).float(),
            torch.eye(tokens.shape[1]).expand(len(tokens), -1, -1),
        )
        queries = torch.stack([200 * positions.roll(-1, 2), 0 * positions], 1)
        before = functional.scaled_dot_product_attention(queries, positions[:, None], identity[:, None], is_causal=True)
        before = before[:, :1] * (torch.arange(tokens.shape[1]) > 0)[:, None]
        return functional.scaled_dot_product_attention(
            200 * identity[:, None], before, identity[:, None], is_causal=True
        )[:, 0]


@pytest.fixture(scope="module")
def recall(tmp_path_factory):
    grid = tiny("mqar", snapshots="0,1,2", **TWO_MODELS, **RECALL)
    return train(grid, tmp_path_factory.mktemp("recall"), "reference")


def test_hand_built_heads_get_their_known_scores():
    prompts = tiny("mqar", **RECALL).cells[0].task.draw(fasticl.Random(0, 3, range(1), 50))
    trace = trace_module(Circuit(), prompts.inputs)
    assert torch.equal(trace.output.argmax(-1).gather(1, prompts.read), prompts.targets)
    scores = {
        name: torch.cat(layers, 1).mean(0).tolist() for name, layers in head_scores(prompts, trace.attention).items()
    }
    assert scores["previous_token"][:2] == pytest.approx([1, sum(1 / t for t in range(2, 11)) / 9], abs=1e-4)
    by_chance = (prompts.inputs.gather(1, prompts.read - 1) == prompts.targets).float().mean().item()
    assert scores["induction"] == pytest.approx([by_chance, (1 / (prompts.read + 1)).mean().item(), 1], abs=1e-4)
    assert scores["entropy"][:2] == pytest.approx([0, math.log(math.factorial(10)) / 10], abs=1e-4)


def test_with_vector_tokens_the_induction_score_counts_attention_to_labels_of_the_query_class():
    prompts = tiny("bursty", dim=16, scatter=0.1).cells[0].task.draw(fasticl.Random(0, 3, range(1), 50))
    inputs = prompts.inputs
    of_its_class = ((inputs - inputs[:, -1:]).norm(dim=-1) < 0.4).roll(1, 1)[:, 1:]
    maps = torch.zeros(50, 2, 9, 9)
    maps[:, 0, -1, 1:], maps[:, 1, -1, 0] = of_its_class / of_its_class.sum(1, keepdim=True), 1
    assert head_scores(prompts, [maps])["induction"][0].mean(0).tolist() == pytest.approx([1, 0])


def test_every_head_of_every_snapshot_has_a_row_and_a_model_without_heads_has_none(recall):
    table = recall.evaluate(probe="heads", step="all", backend="reference")
    assert table[["step", "head"]].to_numpy().tolist() == [
        [step, head] for step in (0, 1, 2, 4) for head in ("L0H0", "L0H1", "L1H0", "L1H1")
    ]
    maps = recall.trace(recall.prompts(16, model="transformer").inputs, step=2, model="transformer").attention
    expected = maps[1][:, 0, range(1, 10), range(9)].mean().item()
    assert table.query("step == 2 and head == 'L1H0'")["previous_token"].item() == pytest.approx(expected)
    assert (recall.path / "eval-heads.csv").exists()
    assert set(recall.evaluate(step="log:2", backend="reference")["step"]) == {1, 4}


def loss_with_zeros(run, matrix, columns, **where):
    module, prompts = run.model(**where), run.prompts(16, **where)
    module.get_parameter(matrix).detach()[:, columns] = 0
    logits = module(prompts.inputs)[torch.arange(16)[:, None], prompts.read]
    return functional.cross_entropy(logits.flatten(0, 1), prompts.targets.flatten()).item()


def test_ablating_a_head_equals_zeroing_its_output_weights(recall):
    table = recall.evaluate(ablate="each,l1h1+L1H0", backend="reference").query("model == 'transformer'")
    losses = dict(zip(table["ablate"], table["loss"]))
    zeroed = {"none": (0, slice(0)), "L0H1": (0, slice(4, 8)), "L1H0": (1, slice(4)), "L1H0+L1H1": (1, slice(8))}
    assert len(set(losses.values())) == 6
    for name, (layer, columns) in zeroed.items():
        expected = loss_with_zeros(recall, f"blocks.{layer}.mix.weight", columns, model="transformer")
        assert losses[name] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("name", "matrix"), [("Fused", "mix.weight"), ("Library", "attention.out_proj.weight")])
def test_ablations_and_the_heads_probe_work_on_a_user_defined_model(name, matrix, tmp_path):
    (tmp_path / "mine.py").write_text(MODULES)
    run = train(tiny("mqar", f"{tmp_path}/mine.py:{name}", **RECALL), tmp_path / "run", "plain")
    assert run.evaluate(ablate="L0H1")["loss"].item() == pytest.approx(
        loss_with_zeros(run, matrix, slice(2, 4)), rel=1e-5
    )
    heads = run.evaluate(probe="heads", ablate="L0H1")
    assert (heads["entropy"] > 0).tolist() == [True, False]


def test_an_ablation_combines_with_the_evaluation_options_of_a_regression_task(tmp_path):
    run = train(tiny(steps=2), tmp_path, "reference")
    table = run.evaluate(ablate="none,L0H0", delta=0, context="1,3", baselines=["ridge"], backend="reference")
    assert table["mse"].nunique() == 4 and table["mse_ridge"].nunique() == 2
    assert run.table("nearest")["ablate"].tolist() == ["none", "L0H0"]


def test_a_task_can_define_probes_per_model_per_layer_and_per_head(tmp_path):
    (tmp_path / "copying.py").write_text(TASK)
    run = train(tiny(f"{tmp_path}/copying.py:Copy", steps=2), tmp_path / "run", "reference")
    trace = run.trace(run.prompts(16).inputs)
    norms = run.evaluate(probe="norms")
    assert norms["layer"].tolist() == [0, 1, 2]
    assert norms["norm"].tolist() == pytest.approx([state.norm(dim=-1).mean().item() for state in trace.hidden])
    assert len(run.evaluate(probe="first-token", set={"length": "3,5"})) == 8
    assert run.evaluate(probe="size")["size"].item() == pytest.approx(trace.output.square().mean().item())
    with pytest.raises(UserCodeError, match="must give 'all' as a tensor"):
        run.evaluate(probe="wrong")

    (tmp_path / "copying.py").write_text(TASK.replace(".square()", ".abs()"))
    train(tiny(f"{tmp_path}/copying.py:Copy", steps=2), tmp_path / "run", "reference")
    assert pd.read_csv(run.path / "eval-size.csv")["size"].item() == pytest.approx(trace.output.abs().mean().item())


def test_a_model_without_heads_may_join_a_folder_that_was_probed(tmp_path):
    train(tiny("mqar", **RECALL), tmp_path, "reference").evaluate(probe="heads", backend="reference")
    train(tiny("mqar", **TWO_MODELS, **RECALL), tmp_path, "reference")
    assert pd.read_csv(tmp_path / "eval-heads.csv")["head"].tolist() == ["L0H0", "L0H1", "L1H0", "L1H1"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--ablate L2H0", "from L0H0 to L1H1"),
        ("--ablate 1.0", "name a head like L1H0"),
        ("--probe head", "Did you mean 'heads'"),
        ("--probe heads --delta 0", "leave out --delta"),
        ("--step all", "Train with --snapshots"),
        ("--step log:1", "at least 2"),
    ],
)
def test_invalid_probe_ablation_and_step_options_are_refused(words, message, small_run):
    result = cli(f"eval {words}", small_run.path)
    assert result.exit_code == 1 and message in result.output


@pytest.mark.parametrize("eval_options", [dict(probe="heads"), dict(ablate="each")])
def test_probing_or_ablating_heads_is_refused_without_softmax_attention(eval_options, tmp_path):
    with pytest.raises(SettingsError, match="softmax attention"):
        train(tiny(model="gru", steps=1), tmp_path, "reference").evaluate(**eval_options)
