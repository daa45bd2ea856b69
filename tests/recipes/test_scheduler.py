"""`reproduce --decide` and `--all`, and the claims that are refused before training."""

import pytest

import fasticl
from fasticl.recipes.findings import Findings, open_claims_table
from fasticl.runs.estimate import CellCosts
from fasticl.training.convergence import PromptLosses
from fasticl.training.progress import Progress
from tests.helpers import assert_same_cells, cli, options, stop_after

TASK = '''
import fasticl

class Dial(fasticl.Task):
    """Its metrics do not depend on training."""
    k: float = 1.0

    def sample(self, rng):
        x = rng.normal(4, 2)
        x[:, 0, 0] = rng.seed
        return fasticl.Prompts(x, x[..., 1])

    def test_metrics(self, prompts, outputs):
        seed = prompts.inputs[:, 0, 0]
        return {"fall": 5.1 + 0.1 * seed - self.k, "wins": (seed != 2).float(), "odd": seed % 2}
'''
HEAD = 'task = "dial.py:Dial"\nk = "1:12:1"\nmodel = "gru"\nwidth = 5\nsteps = 2\nbatch = 5\ntest_prompts = 2\n'


def claim(measure, relation="above", against=0.5, margin=0):
    keys = dict(says='"It"', measure=measure, relation=f'"{relation}"', against=against, margin=margin)
    return "[[claim]]\n" + "".join(f"{key} = {value}\n" for key, value in keys.items())


@pytest.fixture
def recipe_of(tmp_path, no_figures, monkeypatch):
    monkeypatch.setattr(PromptLosses, "convergence_flags", lambda *_: {})  # as if two steps were enough to converge

    def write(*claims):
        (tmp_path / "dial.py").write_text(TASK)
        (tmp_path / "mine.toml").write_text(HEAD + "".join(claims))
        return fasticl.Recipe(tmp_path / "mine.toml", "laptop", out=tmp_path / "run")

    return write


def trained(recipe):
    return fasticl.Run(recipe.options.out).table("cells").groupby("k")["seed"].agg(list).to_dict()


def reason_given_for(verdict):
    return open_claims_table([Findings("mine", "", [verdict], seconds_left=[0])])[-1]


def test_only_the_cells_that_a_claim_reads_are_trained_and_only_for_as_many_seeds_as_it_needs(recipe_of):
    recipe = recipe_of(
        claim('{ column = "wins", where = { k = 1 } }'), claim('{ column = "fall", where = { k = "last" } }')
    )
    verdicts = fasticl.decide(recipe, quiet=True)
    assert [(verdict.outcome, len(verdict.seeds)) for verdict in verdicts] == [("holds", 10), ("fails", 6)]
    assert trained(recipe) == {1: list(range(10)), 12: list(range(6))}
    assert fasticl.decide(recipe, hours=0, quiet=True) == verdicts


def test_near_a_crossing_only_the_cells_that_bracket_it_are_trained(recipe_of):
    recipe = recipe_of(claim('{ column = "fall", along = "k", level = 0 }', "near", 8, 1))
    (verdict,) = fasticl.decide(recipe, quiet=True)
    assert (verdict.outcome, verdict.ours) == ("fails", "5.35 [5.1, 5.6] (6 seeds)")
    assert trained(recipe) == {5: list(range(6)), 6: list(range(6)), 7: [0, 1], 8: [0, 1]}


def test_decide_gives_up_on_a_claim_whose_median_lies_on_its_threshold(recipe_of):
    (edge,) = fasticl.decide(recipe_of(claim('{ column = "odd", where = { k = 1 } }')), quiet=True)
    assert edge.outcome == "undecided"
    assert 20 <= len(edge.seeds) <= 40
    assert reason_given_for(edge).endswith("| more than 40 seeds |")


def test_decide_gives_up_on_a_claim_whose_models_do_not_converge(recipe_of, monkeypatch):
    monkeypatch.setattr(PromptLosses, "convergence_flags", lambda *_: {"at_chance": True})
    (verdict,) = fasticl.decide(recipe_of(claim('{ column = "wins", where = { k = 1 } }')), quiet=True)
    assert (verdict.outcome, len(verdict.seeds)) == ("undecided", 6)
    assert reason_given_for(verdict).endswith("| models that converge |")


def test_an_interrupted_or_edited_evaluation_is_run_again(recipe_of, monkeypatch):
    def recipe(k):
        measure = '{ table = "eval", column = "fall", where = { k = 1 } }'
        return recipe_of(claim(measure), f"[[eval]]\nset = {{ k = {k} }}\n")

    def ctrl_c(*_, **__):
        raise KeyboardInterrupt

    for step in ("set_recipe_evaluations", "evaluate_folder"):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(f"fasticl.evaluation.stored_models.{step}", ctrl_c)
            fasticl.decide(recipe(1), quiet=True)
    assert [fasticl.decide(recipe(k), quiet=True)[0].outcome for k in (1, 9)] == ["holds", "fails"]


def test_decide_stops_when_its_hours_are_spent(recipe_of, tmp_path):
    recipe_of(claim('{ column = "wins", where = { k = 1 } }'))
    words = ["--steps", 10**7, "--preset", "laptop", "--out", tmp_path / "run"]
    result = cli("reproduce --decide --hours 0.0015", tmp_path / "mine.toml", *words)
    assert (result.exit_code, "undecided" in result.stdout) == (0, True)


@pytest.mark.parametrize(
    ("measure", "message"),
    [
        ('{ column = "odd", where = { k = 1, test = "x" } }', "picks test=x, which no row"),
        ('{ column = "loss" }', "several values of k. Select one value"),
        ('{ table = "positions", column = "loss", where = { k = 1 } }', "several values of position"),
        ('{ column = "fall", along = "k", level = 0, rising = true }', "fall falls along k. Delete `rising`"),
    ],
)
@pytest.mark.parametrize("command", ["train-grid --config", "reproduce --decide"])
def test_a_claim_that_cannot_be_judged_correctly_is_refused_before_training(
    measure, message, command, recipe_of, tmp_path
):
    recipe_of(claim(measure))
    assert message in cli(command, tmp_path / "mine.toml", "--out", tmp_path / "run").output
    assert not (tmp_path / "run").exists()


def test_a_seed_that_the_folder_lacks_counts_against_a_claim(recipe_of, tmp_path):
    recipe_of(claim('{ column = "fall", where = { k = 1 } }'))
    six, ten = (fasticl.Recipe(tmp_path / "mine.toml", "laptop", k=1, seeds=n, out=tmp_path / "run") for n in (6, 10))
    run = six.run(quiet=True)
    assert [recipe.verdicts(run)[0].outcome for recipe in (six, ten)] == ["holds", "undecided"]


def reproduce_all(out, *more):
    return cli("reproduce --all cap-stages,cap-bound", *options(steps=3, out=out), *more)


@pytest.mark.slow
def test_reproduce_all_shares_cells_writes_one_page_and_resumes_after_an_interruption(tmp_path, monkeypatch):
    monkeypatch.setattr(CellCosts, "seconds", lambda self, cell: 1.0)  # the order must not depend on a timing
    whole = reproduce_all(tmp_path / "whole")
    assert whole.exit_code == 0, whole.output
    assert whole.output.index("Round 1, cap-stages") < whole.output.index("cap-bound:")
    stages, bound = (fasticl.Run(tmp_path / "whole" / name) for name in ("cap-stages", "cap-bound"))
    assert set(bound.table("cells")["phi"]) == {45, 60, 75, 90, 105}
    assert [name for name in bound.table("eval") if name.startswith("mse_")] == [
        "mse_se",
        "mse_bayes",
        "mse_in_cap_bound",
    ]
    assert sum(int(line.split()[1]) for line in whole.output.splitlines() if line.startswith("Training ")) == 36
    page = (tmp_path / "whole/results.md").read_text()
    assert "Of 4 claims" in page
    assert "[figure-3](cap-bound/figure-3.png)" in page
    published, own = page.split("### Our own additions")
    assert "(Goddard et al., Figure 3)" in published
    assert "beats predicting 0" in own and "beats predicting 0" not in published

    with monkeypatch.context() as patch:
        stop_after(patch, Progress, "reached", 20)
        assert reproduce_all(tmp_path / "broken").exit_code == 130
    assert reproduce_all(tmp_path / "broken").exit_code == 0
    assert (tmp_path / "broken/results.md").read_text() == page
    assert_same_cells(stages, fasticl.Run(tmp_path / "broken/cap-stages"))


def test_a_claim_that_needs_very_little_training_is_not_reported_as_needing_none(tmp_path, monkeypatch):
    monkeypatch.setattr(CellCosts, "seconds", lambda self, cell: 1e-6)
    assert reproduce_all(tmp_path, "--dry-run").output.count("for at least 1 s more") == 4
    assert (
        "for at least 1 s more" in cli("reproduce cap-stages --decide --dry-run", *options(out=tmp_path / "one")).output
    )
    assert reproduce_all(tmp_path, "--hours=0").exit_code == 0
    assert "more than 40 seeds" not in (tmp_path / "results.md").read_text()


def test_reproduce_all_keeps_a_users_page_and_its_dry_run_writes_nothing(tmp_path):
    assert "for at least" in reproduce_all(tmp_path / "dry", "--dry-run").output
    assert not (tmp_path / "dry").exists()
    (tmp_path / "results.md").write_text("mine")
    assert "results-fasticl.md has the figures" in reproduce_all(tmp_path, "--hours=0").output
    assert (tmp_path / "results.md").read_text() == "mine"
    assert "No recipe's name" in cli("reproduce --all nothing").output
    assert "--hours needs" in cli("reproduce cap-stages --hours 1").output
