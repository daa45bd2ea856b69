"""docs/results.md agrees with the stored results, which were judged by today's criteria on seeds from 1000."""

import click
import pandas as pd
import pytest

import fasticl
from bench import experiments, results
from bench.experiments import DIAGRAM, Provenance
from bench.stored_results import (
    TABLES,
    store_diagram,
    store_findings,
    store_folder,
    store_rows,
    stored_findings,
    stored_table,
)
from fasticl.recipes.claims import Verdict
from fasticl.recipes.findings import Findings, tally
from fasticl.recipes.reproduce import recipes_matching
from tests.helpers import ROOT, tiny


def test_the_page_and_the_readme_agree_with_the_stored_results():
    assert results.PAGE.read_text() == results.page()
    counts = tally([stored.findings for stored in stored_findings()]).removeprefix("Of ")
    assert counts in " ".join((ROOT / "README.md").read_text().split())


@pytest.mark.parametrize("name", recipes_matching(experiments.PAPERS))
def test_a_recipes_stored_verdicts_are_of_its_present_claims_and_models(name):
    """If this fails after a change to a recipe or a preset, the recipe has to be run again on new seeds."""
    (stored,) = [stored for stored in stored_findings() if stored.recipe == name]
    claims = fasticl.Recipe(name, "small", seeds=1).claims
    assert [(found.claim, found.source) for found in stored.findings.verdicts] == [(c.says, c.source) for c in claims]
    assert stored.criteria == experiments.criteria_digest(name)
    assert all(seed >= experiments.FIRST_SEED for seed in stored.seeds)


@pytest.mark.parametrize("name", [*TABLES, DIAGRAM])
def test_the_stored_tables_have_only_new_seeds(name):
    assert stored_table(name)["seed"].min() >= experiments.FIRST_SEED


def test_verdicts_are_replaced_by_more_seeds_and_changed_criteria_need_new_seeds(tmp_path):
    def store(commit, criteria, seeds):
        verdict = Verdict("a claim", "", "holds", seeds={seed: [0.0] for seed in seeds})
        store_findings(Findings("a", "", [verdict], [0]), criteria, Provenance(commit, ""), tmp_path)
        return stored_findings(tmp_path)[0].verdicts[0].provenance.commit

    assert [store(str(count), "old", range(count)) for count in (6, 2, 10)] == ["6", "6", "10"]
    with pytest.raises(click.ClickException, match="--first-seed 10"):
        store("changed", "new", range(12))
    assert store("changed", "new", range(10, 12)) == "changed"


def test_a_run_of_some_of_a_recipes_claims_keeps_the_verdicts_on_the_others(tmp_path):
    def store(commit, *claims):
        verdicts = [Verdict("", "", outcome, seeds={seed: [0.0] for seed in range(n)}) for outcome, n, _ in claims]
        findings = Findings("a", "", verdicts, [seconds for *_, seconds in claims])
        store_findings(findings, "same", Provenance(commit, ""), tmp_path)
        stored = stored_findings(tmp_path)[0].verdicts
        return [(one.provenance.commit, one.verdict.outcome, one.seconds_left) for one in stored]

    store("first", ("holds", 6, 0), ("undecided", 0, 60))
    assert store("second", ("undecided", 0, 90), ("undecided", 10, 30)) == [
        ("first", "holds", 0),
        ("second", "undecided", 30),
    ]
    # An unfinished run does not undo a decision, and a second try on fewer seeds does not make one.
    assert store("third", ("undecided", 6, 5), ("holds", 6, 0)) == [("first", "holds", 0), ("second", "undecided", 30)]
    assert store("fourth", ("fails", 10, 0), ("fails", 10, 0)) == [("fourth", "fails", 0)] * 2


def test_a_models_rows_come_from_the_one_run_that_got_furthest(tmp_path):
    def store(commit, seed, steps):
        rows = {"model": "gru", "seed": seed, "step": steps, "test": "id-class", "accuracy": 0.5}
        store_rows("paper-guidance", pd.DataFrame(rows | {"commit": commit, "processor": "a"}), tmp_path)
        return stored_table("paper-guidance", tmp_path)["commit"].tolist()

    assert store("0123", 1, [1, 2]) == ["0123"] * 2
    assert store("lost", 1, [1]) == ["0123"] * 2
    assert store("longer", 1, [1, 2, 3]) == ["longer"] * 3
    assert store("other", 2, [1]) == ["longer"] * 3 + ["other"]


@pytest.mark.parametrize("evals", [1, 2])
def test_a_run_folder_is_stored_with_its_spread_and_its_provenance(evals, tmp_path, monkeypatch, no_figures):
    monkeypatch.setattr(experiments, "current_provenance", lambda: Provenance("abc", "one machine"))
    out = experiments.output_folder(tmp_path)
    run = fasticl.train(tiny("cap", phi=90, evals=evals), out=out / "cap-rung-mine", quiet=True)
    store_folder(out, tmp_path)
    rows = stored_table("cap-rung", tmp_path)
    last = rows[(rows["step"] == rows["step"].max()) & (rows["delta"] == 175)].iloc[0]
    assert (rows["step"].nunique(), *last[["rung", "commit", "processor"]]) == (evals, "mine", "abc", "one machine")
    assert last["spread"] == pytest.approx(run.table("scores")["spread"].item(), rel=1e-3)
    assert last["mse"] == pytest.approx(run.results().query("delta == 175")["mse"].item(), rel=1e-3)

    monkeypatch.setattr(experiments, "current_provenance", lambda: Provenance("abc", "another machine"))
    with pytest.raises(click.ClickException, match="another machine"):
        experiments.output_folder(tmp_path)


def test_a_phase_diagram_is_stored_only_if_it_is_complete_and_has_no_fewer_seeds(tmp_path, no_figures):
    def store(commit, run):
        store_diagram(run, Provenance(commit, "a"), tmp_path)
        return set(stored_table(DIAGRAM, tmp_path)["commit"])

    def grid(seeds):
        return tiny("cap", phi=[30, 90], n=[4, 8], seed=seeds)

    run = fasticl.train(grid([0]), out=tmp_path / "one", quiet=True)
    assert store("one", run) == {"one"}
    rows = stored_table(DIAGRAM, tmp_path)
    assert rows["phase"].tolist() == run.phases()["phase"].tolist()
    assert rows["loss_ood"].tolist() == pytest.approx(run.phases()["loss_ood"].tolist(), rel=1e-3)
    assert (tmp_path / f"{DIAGRAM}.png").exists()

    longer = fasticl.train(grid([0, 1]), out=tmp_path / "two", quiet=True)
    next(longer.path.glob("cells/*.safetensors")).unlink()
    assert store("unfinished", fasticl.Run(longer.path)) == {"one"}
    assert store("two", fasticl.train(grid([0, 1]), out=longer.path, quiet=True)) == {"two"}
    assert store("fewer", run) == {"two"}


def test_the_ladder_does_not_count_a_seed_at_an_angle_where_it_is_missing(monkeypatch):
    rows = stored_table("cap-rung").query("rung == 'dropout' and seed < 1003")
    for kept, seeds in [(rows, "3"), (rows.query("phi != 120 or seed != 1002"), "2 or 3")]:
        monkeypatch.setattr(results, "stored_table", lambda name, kept=kept: kept)
        table = results.ladder_table()
        assert f"| `dropout` | {seeds} | 4,000 |" in table
        assert "| `longer` | 0 |" in table


def test_the_ladders_spread_is_the_median_over_seeds_at_the_last_step(monkeypatch):
    models = [(1000, 1, 9.0), (1000, 2, 0.2), (1001, 2, 0.7), (1002, 2, 0.3)]
    rows = [("dropout", 105, seed, step, delta, spread) for seed, step, spread in models for delta in (10, 175)]
    stored = pd.DataFrame(rows, columns=["rung", "phi", "seed", "step", "delta", "spread"])
    monkeypatch.setattr(results, "stored_table", lambda name: stored)
    table = results.ladder_spread_table()
    assert "| `dropout` | not trained | 0.30 (0.20 to 0.70) | not trained |" in table
    assert "`longer`" not in table


def test_one_angle_of_a_rung_trains_the_same_models_as_the_whole_rung():
    whole = experiments.grids("ladder", ["recipe"], 1000, None)["cap-rung-recipe"]
    part = experiments.grids("ladder", ["recipe"], 1000, "1001", phi="120")["cap-rung-recipe"]
    expected = [cell.id for cell in whole.cells if (cell["phi"], cell["seed"]) == (120, 1001)]
    assert len(expected) == 1
    assert [cell.id for cell in part.cells] == expected


def test_the_long_runs_are_the_beginning_of_the_papers_own():
    for name, grid in experiments.grids("paper-guidance", [], 1000, None).items():
        cell = grid.cells[0].settings
        whole = fasticl.Grid(task="hcg", model=cell["model"], preset="paper", test_sizes=8).cells[0].settings
        assert {key for key in cell if cell[key] != whole[key]} <= {"seed", "steps", "evals"}, name
        assert set(range(32_768, cell["steps"] + 1, 32_768)) <= set(grid.cells[0].evaluation_steps())
