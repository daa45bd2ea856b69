"""Tests with `generate = True` match decoding one token at a time, at any length that a model can take."""

import math

import pytest
import torch

import fasticl
from fasticl.tasks.evaluation import placeholder_predictor
from fasticl.tasks.generation import decode
from fasticl.tasks.prompts import Prompts, layout_of
from tests.helpers import cli, train
from tests.study.loop import grid_of
from tests.study.parts import Counting

TRANSFORMER = dict(width=8, heads=2, layers=1)


@torch.no_grad()
def one_token_at_a_time(module, tokens, reads):
    """Returns the outputs at `reads`, from a model that sees nothing after the token that it reads."""
    tokens, outputs = tokens.tolist(), []
    for read in reads:
        outputs.append(module(torch.tensor([tokens[: read + 1]]))[0, -1])
        tokens[read + 1 : read + 2] = [int(outputs[-1].argmax())]
    return torch.stack(outputs)


def generated_metrics(module, prompts):
    reads = [row.nonzero()[:, 0] for row in prompts.mask]
    outputs = [one_token_at_a_time(module, tokens, read.tolist()) for tokens, read in zip(prompts.inputs, reads)]
    is_right = [out.argmax(-1) == targets[read] for out, targets, read in zip(outputs, prompts.targets, reads)]
    return [sum(bool(pick(row)) for row in is_right) / len(is_right) for pick in (lambda row: row[-1], torch.all)]


@pytest.mark.parametrize("picks", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_decoding_in_parallel_gives_the_outputs_of_decoding_in_order(seed, picks):
    torch.manual_seed(seed)
    embed, gru, head = torch.nn.Embedding(3, 8), torch.nn.GRU(8, 8, batch_first=True), torch.nn.Linear(8, 3)
    module = lambda tokens: head(5 * gru(embed(tokens))[0])  # noqa: E731
    tokens, mask = torch.randint(3, (2, 9, 12)), (torch.rand(2, 9, 6) < 0.7).float()
    read = torch.rand(18, 12).argsort(1)[:, :6] if picks else slice(1, None, 2)
    prompts = Prompts(tokens.flatten(0, 1), tokens.flatten(0, 1)[:, :6], read, vocabulary=3)
    layout, positions = layout_of(prompts), read if picks else torch.arange(12)[read].expand(18, -1)

    @torch.no_grad()
    def predict(packed):
        inputs, at = layout.unpack(packed.flatten(0, 1)) if picks else (packed.flatten(0, 1), positions[:1])
        return module(inputs)[torch.arange(len(inputs))[:, None], at].unflatten(0, packed.shape[:2])

    found = decode(predict, prompts.packed.unflatten(0, (2, 9)), mask, layout).flatten(0, 1)
    for outputs, inputs, at, weights in zip(found, prompts.inputs, positions, mask.flatten(0, 1)):
        order = [read for read in at.argsort().tolist() if weights[read]]
        if order:
            torch.testing.assert_close(outputs[order], one_token_at_a_time(module, inputs, at[order].tolist()))


@pytest.mark.parametrize("backend", ["cpu", "reference", "plain"])
def test_results_match_generating_with_the_stored_model(backend, tmp_path, no_figures):
    run = train(grid_of(Counting, seeds=3, steps=25, lr=0.03, test_prompts=32), tmp_path, backend)
    for row in run.results().itertuples():
        prompts = run.prompts(32, test=row.test, seed=row.seed)
        assert prompts.inputs.shape[1] == {"train": 5, "longer": 8}[row.test]
        assert [row.accuracy, row.exact_match] == generated_metrics(run.model(seed=row.seed), prompts)
    assert 0 < run.results()["exact_match"].mean() < 1
    assert run.evaluate(backend=backend)["exact_match"].tolist() == run.results()["exact_match"].tolist()


class Reversal(fasticl.Task):
    """Words of different lengths, then a separator, then the word backwards and an end token."""

    generate = True

    def datasets(self):
        def sample(length):
            word = torch.randint(2, (length,)).tolist()
            tokens = [*word, 2, *word[::-1], 3]
            return tokens[:-1], [-100] * length + tokens[length + 1 :]

        return {"train": [sample(1 + i % 2) for i in range(40)], "longer": [sample(3 + i % 2) for i in range(12)]}


def test_a_dataset_of_answers_of_different_lengths_is_generated(tmp_path, no_figures):
    run = train(grid_of(Reversal, steps=60, lr=0.05, test_prompts=40), tmp_path, "reference")
    for row in run.results().itertuples():
        prompts = run.prompts(99, test=row.test)
        start = prompts.read.start
        padded = prompts._replace(
            **{name: torch.nn.functional.pad(getattr(prompts, name), (start, 0)) for name in ("targets", "mask")}
        )
        assert [row.accuracy, row.exact_match] == pytest.approx(generated_metrics(run.model(), padded))
    positions = run.table("positions").groupby("test")["token"]
    assert positions.min().to_dict() == {"longer": 3, "train": 1}


class WithPhases(Counting):
    phases = {"extrapolates": "longer_error"}  # noqa: RUF012


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    with pytest.warns(UserWarning, match="skip the evaluation on 'longer', because transformer has positions for 5"):
        grid = grid_of(WithPhases, model=["transformer", "gru"], evals=2, **TRANSFORMER)
    return train(grid, tmp_path_factory.mktemp("mixed"), "reference", draw=True)


def test_a_cell_that_cannot_take_a_test_is_skipped_with_its_reason(mixed):
    rows = mixed.results().set_index(["model", "test"])
    assert rows["skipped"].dropna().to_dict() == {
        ("transformer", "longer"): "transformer has positions for 5 tokens, not for 8"
    }
    assert rows["loss"].isna().tolist() == rows["exact_match"].isna().tolist() == rows["skipped"].notna().tolist()
    assert set(mixed.table("cells")["status"]) == {"done"}
    assert mixed.phases().set_index("model")["phase"]["transformer"] == "skipped"
    assert {"exact_match.png", "phase-diagram.png"} <= {path.name for path in mixed.path.iterdir()}
    assert cli("report", mixed.path).exit_code == 0 and mixed.to_xarray()["loss"].isnull().sum() == 1


def test_eval_skips_only_the_cells_and_lengths_that_do_not_fit(mixed):
    with pytest.warns(UserWarning, match="Some cells are skipped"):
        table = mixed.evaluate(set={"length": [2, 9]}, name="lengths")
    skipped = table[table["skipped"].notna()]
    assert set(zip(skipped["model"], skipped["set_length"])) == {("transformer", 9)} and len(table) == 8
    assert all(map(math.isfinite, table.drop(skipped.index)["loss"]))
    with pytest.raises(fasticl.SettingsError, match="positions for 5 tokens"):
        mixed.evaluate(set={"length": 9}, where={"model": "transformer"})


def test_where_selects_cells_now_and_when_more_are_trained(tmp_path, no_figures):
    run = train(grid_of(Counting, lr=[0.01, 0.02]), tmp_path)
    assert cli("eval", tmp_path, "--where=lr=0.02").exit_code == 0
    assert fasticl.Run(tmp_path).table("eval")["lr"].tolist() == [0.02] * 2
    wider = train(grid_of(Counting, lr=[0.01, 0.02], seeds=2), tmp_path)
    assert wider.table("eval")[["lr", "seed"]].drop_duplicates().values.tolist() == [[0.02, 0], [0.02, 1]]
    assert "No cell has lr=0.5" in cli("eval", tmp_path, "--where=lr=0.5").output
    assert "Did you mean 'length'" in cli("eval", tmp_path, "--where=lenght=5").output
    assert len(run.evaluate(where={"seed": [1]}, name="other")) == 4


class NotTheNextToken(Counting):
    def sample(self, rng):
        prompts = super().sample(rng)
        return prompts._replace(targets=prompts.inputs)


class Real(fasticl.Task):
    generate = True

    def sample(self, rng):
        return fasticl.Prompts(x := rng.normal(3, 1), x[..., 0])


class LooksAhead(Counting):
    may_look_ahead = True


class LargerVocabulary(Counting):
    def sample(self, rng):
        return super().sample(rng)._replace(vocabulary=self.length)


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (NotTheNextToken, "target at token 1 that is not the next input token"),
        (Real, "integer inputs and targets"),
        (LooksAhead, "only a causal model"),
        (LargerVocabulary, "another length, but not another size"),
    ],
)
def test_a_task_that_cannot_be_generated_is_refused(task, message):
    with pytest.raises(fasticl.UserCodeError, match=message):
        grid_of(task)


def test_a_method_called_generate_is_not_the_switch():
    class Older(Counting):
        def generate(self, rng):
            return Counting.sample(self, rng)

        def sample(self, rng):
            return self.generate(rng)

    layout = Older().layout()
    assert "exact_match" not in Older().evaluate(placeholder_predictor(layout, 2), layout).tables["results"]
