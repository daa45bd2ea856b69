"""Results that would be wrong or incomplete, work that would be lost, and limits that would be met too late."""

import json
import random
import shutil
import signal
import struct

import numpy as np
import pandas as pd
import pytest
import torch

import fasticl
from fasticl.errors import FolderError, SettingsError
from fasticl.figures import report, style
from fasticl.grid import machine
from fasticl.settings.setting import Setting
from fasticl.tasks.prompts import Layout
from fasticl.training.progress import Progress
from tests.helpers import assert_same_cells, checkpoints, cli, options, spawn, stored, tiny, train, wait_for

CLAIM = """
phi = [60, 120]
[[eval]]
baselines = false
[[claim]]
says = "Far from the pole"
measure = { table = "scores", column = "loss_ood" }
relation = "below"
against = { table = "eval", column = "mse" }
"""


@pytest.fixture(autouse=True)
def no_pictures(monkeypatch):
    """Drawing takes most of a command's time, and other tests look at it."""
    for module in (fasticl.figures, report):  # both already imported, or the second would keep the first one's stub
        monkeypatch.setattr(module, "render", lambda *_: b"")


@pytest.fixture
def folder(small_run, tmp_path):
    return shutil.copytree(small_run.path, tmp_path / "copy")


def recipe(tmp_path, text, **settings):
    (tmp_path / "recipe.toml").write_text(text)
    return cli("train-grid --config", tmp_path / "recipe.toml", *options(out=tmp_path / "run", **settings))


def test_a_claim_rests_on_its_recipes_own_cells(tmp_path):
    first, wider, last = (
        recipe(tmp_path, CLAIM, lr=lr).stdout.split("Published")[1] for lr in (2e-3, "2e-3,0.3", 2e-3)
    )
    assert first == last != wider


@pytest.mark.parametrize("released", [False, True])
def test_sorting_the_manifests_keys_changes_no_phase(released, small_run, folder):
    manifest = json.loads((folder / "run.json").read_text())
    if released:
        del manifest["task"]["order"]
    (folder / "run.json").write_text(json.dumps(manifest, sort_keys=True))
    assert set(fasticl.Run(folder).phases(100)["phase"]) == {"out-of-distribution"}
    assert fasticl.Run(folder).boundary().equals(small_run.boundary())


CONFIG = {"scale": 1.0, "gain": 1.0, "test": 2.0}


class Scaled(fasticl.Task):
    factor: float = 1.0

    def sample(self, rng):
        x = rng.normal(4, 2)
        return fasticl.Prompts(x, self.factor * CONFIG["scale"] * x[..., 0])

    def tests(self):
        return {"other": self.replace(factor=CONFIG["test"])}


class Gained(torch.nn.Linear):
    def __init__(self, features, outputs):
        super().__init__(features, outputs)

    def forward(self, x):
        return CONFIG["gain"] * super().forward(x)


def test_a_change_in_what_the_code_reads_never_returns_the_old_results(tmp_path, monkeypatch):
    def loss(out):
        return train(tiny(Scaled, Gained, steps=3), tmp_path / out).results()["loss"].item()

    first = loss("run")
    for key, name in (("scale", "Scaled"), ("gain", "Gained")):
        with monkeypatch.context() as patch:
            patch.setitem(CONFIG, key, 1.01)
            with pytest.raises(FolderError, match=f"when {name} gave other numbers"):
                loss("run")
            assert loss(key) != first
    monkeypatch.setitem(CONFIG, "test", 3.0)
    assert loss("run") == loss("fresh") != first


def test_one_value_is_one_cell_however_it_was_computed(tmp_path, monkeypatch):
    spellings = "0.1:0.3:0.1", np.arange(0.1, 0.35, 0.1), np.float32([0.1, 0.2, 0.3]), torch.arange(1, 4) / 10
    assert len({cell.id for noise in spellings for cell in tiny(noise_var=noise).cells}) == 3

    with monkeypatch.context() as patch:  # as the first release read them
        checked = Setting._checked
        patch.setattr(
            Setting, "_checked", lambda self, exact: float(exact) if self.kind == "real" else checked(self, exact)
        )
        old = stored(train(tiny(noise_var=[0.1 + 0.2, struct.unpack("f", struct.pack("f", 0.7))[0]]), tmp_path))
    assert stored(train(tiny(noise_var=[0.1 + 0.2, np.float32(0.7)]), tmp_path)).keys() == old.keys()


def test_diverged_seeds_are_counted_and_shown(folder):
    run = fasticl.Run(folder)
    scores = run.data.gathered.scores
    scores.loc[(scores["phi"] == 30) & ((scores["seed"] == 0) | (scores["n"] == 4)), ["loss_id", "loss_ood"]] = np.nan
    found = run.phases().query("phi == 30")
    assert found[["seeds", "agreeing", "diverged"]].to_numpy().tolist() == [[2, 2, 2], [2, 1, 1]]
    assert found["phase"].iloc[0] == "diverged"
    import matplotlib.colors

    assert matplotlib.colors.to_hex(run.figures()["phase-diagram"].axes[0].get_facecolor()) == style.NO_VALUE


def test_missing_cells_and_snapshots_are_mentioned(tmp_path):
    run = train(tiny(seeds=3, snapshots="10"), tmp_path)
    first, second, _ = run.data.cell_ids
    run.data.folder.cell(first).unlink()
    run.data.folder.snapshot(second, 10).unlink()
    for command in ("plot", "report", "eval --no-baselines"):
        assert "1 of 3 cells are not finished" in cli(command, tmp_path).output
    assert "1 of the snapshots" in cli("eval --no-baselines --step 10", tmp_path).output


def test_the_report_and_the_answers_keep_up_with_the_other_files(tmp_path):
    train(tiny(phi=60), tmp_path).evaluate(baselines=False, delta=0)
    cli("report", tmp_path)
    train(tiny(phi="60,90"), tmp_path)
    assert pd.read_csv(tmp_path / "eval.csv")["phi"].tolist() == [60, 90]
    assert "2 models" in (tmp_path / "report.html").read_text()
    for command in ("plot --threshold 100", "report"):
        cli(command, tmp_path)
        assert (tmp_path / "report.html").read_text().count('"phase":"out-of-distribution"') == 2


def test_a_figure_with_no_rows_is_not_written(tmp_path):
    result = recipe(tmp_path, '[[figure]]\nname = "mine"\nx = "phi"\ny = "mse"\nwhere = { delta = 1 }')
    assert "no row of results has delta=1" in result.output
    assert not (tmp_path / "run/mine.png").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (
            dict(schedule="constant", decay="0.1,0.5"),
            "--decay has no effect unless --schedule is linear or cosine, so the same",
        ),
        (dict(task="garg", function="linear", sparsity=1), "--sparsity has no effect"),
        (dict(resolution=2), "--resolution has no effect without --refine"),
    ],
)
def test_a_setting_with_no_effect_is_named(words, message, tmp_path):
    assert message in cli("train-grid", *options(out=tmp_path, **words)).output


@pytest.mark.parametrize("name", ["run.json", "results.csv", "cells/new.safetensors", "cells/../view.json"])
def test_export_leaves_a_run_folders_files_alone(name, folder):
    before = (folder / "run.json").read_bytes()
    result = cli("export", folder, folder / name, *["--phi", "30", "--n", "4", "--seed", "0"])
    assert "run folder's own files" in result.output
    assert (folder / "run.json").read_bytes() == before


def test_a_closed_terminal_writes_a_checkpoint(tmp_path):
    process = spawn("train-grid", *options(steps=10**7, checkpoint_every=60, out=tmp_path))
    wait_for(
        lambda: (tmp_path / "progress.json").exists() and json.loads((tmp_path / "progress.json").read_text())["steps"]
    )
    process.send_signal(signal.SIGHUP)
    process.communicate(timeout=60)
    assert checkpoints(tmp_path)


@pytest.mark.parametrize("task", ["cap-classify", "hcg", "markov"])
def test_a_test_in_chunks_gives_the_same_results(task, tmp_path, monkeypatch):
    grid = tiny(task, "gru", layers=1, steps=2, test_prompts=37)
    whole = train(grid, tmp_path / "whole", "reference")
    asked = whole.evaluate(backend="reference")
    monkeypatch.setattr(Layout, "test_chunk", 2)
    parts = train(grid, tmp_path / "parts", "reference")
    pd.testing.assert_frame_equal(parts.results(), whole.results(), rtol=1e-5)
    pd.testing.assert_frame_equal(parts.evaluate(backend="reference"), asked, rtol=1e-5)


def stop_after(monkeypatch, owner, method, calls):
    """As Ctrl-C would, once `method` has been called that often."""
    original, progress, left = getattr(owner, method), [], [calls]
    begin = Progress.begin
    monkeypatch.setattr(Progress, "begin", lambda self, *rest: (progress.append(self), begin(self, *rest))[1])

    def counted(*arguments):
        left[0] -= 1
        if left[0] <= 0 and progress:
            progress[0].interrupted = True
            progress[0].stop.set()
        return original(*arguments)

    monkeypatch.setattr(owner, method, counted)
    return left


@pytest.mark.parametrize("evals", [1, 2])
def test_ctrl_c_ends_a_test_at_once_and_loses_no_step(evals, tmp_path, monkeypatch):
    from fasticl.backends.cpu import CpuStack

    grid = tiny("hcg", evals=evals)
    with monkeypatch.context() as patch:
        left = stop_after(patch, CpuStack, "_predict", 1)
        with pytest.raises(KeyboardInterrupt):
            train(grid, tmp_path / "broken")
    assert (left, checkpoints(tmp_path / "broken")) == ([0], [30 // evals])
    assert_same_cells(train(grid, tmp_path / "broken"), train(grid, tmp_path / "whole"))


def test_a_dry_run_counts_testing_and_never_takes_a_huge_step(monkeypatch):
    from fasticl.backends.cpu import CpuStack

    batches, prepare = set(), CpuStack._prepare
    monkeypatch.setattr(CpuStack, "_prepare", lambda self, block: (batches.add(self.batch), prepare(self, block)))
    usual, tested, large = (
        fasticl.estimate(tiny(**more)) for more in ({}, dict(test_prompts=2**20), dict(batch=2**20))
    )
    assert max(batches) <= 256
    assert min(tested.seconds, large.seconds) > 100 * usual.seconds
    assert cli("train-grid --dry-run --workers 1", *options()).exit_code == 0


@pytest.mark.parametrize(("given", "advice"), [("180:15:-15", "15:180:15"), ("160:10:x0.5", "10:160:x2")])
def test_the_advice_for_a_backwards_range_works(given, advice):
    with pytest.raises(SettingsError, match=f"Write {advice}\\."):
        tiny(phi=given)
    assert len(tiny(phi=advice)) > 4


@pytest.mark.parametrize(("old", "new"), [("loss_ood", "loss_odd"), ('"mse"', '"mes"'), ('"scores"', '"scorse"')])
def test_a_misspelt_column_or_table_is_refused_before_training(old, new, tmp_path):
    assert f"Did you mean '{old.strip(chr(34))}'" in recipe(tmp_path, CLAIM.replace(old, new)).output
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("clip", [0, 1])
def test_a_divergence_advises_clipping_only_if_there_is_none(clip, tmp_path):
    output = cli("train-grid", *options(lr=1e6, clip=clip, out=tmp_path)).output
    assert "diverged" in output
    assert ("--clip 1" in output) == (not clip)


class Named(Scaled):
    label: str = "a"

    def tests(self):
        return {"=1+1": self}


def test_a_users_text_is_never_a_formula(tmp_path):
    run = train(tiny(Named, Gained, label=["@x", "'=y"], steps=1), tmp_path, "reference")
    assert [line.split(",")[1:3] for line in (tmp_path / "results.csv").read_text().splitlines()[1:]] == [
        ["''=y", "'=1+1"],
        ["'@x", "'=1+1"],
    ]
    run.evaluate(backend="reference")
    assert run.table("eval")["label"].tolist() == run.results()["label"].tolist() == ["'=y", "@x"]


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}),
        (
            "4:cpu,cpuacct:/a/b",
            {"cpu,cpuacct/a/cpu.cfs_quota_us": "300000", "cpu,cpuacct/a/cpu.cfs_period_us": "100000"},
        ),
    ],
)
def test_a_nested_quota_and_omp_num_threads_limit_the_cores(line, files, tmp_path, monkeypatch):
    for name, text in (files | {"own": line}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(machine.joblib, "cpu_count", lambda: 64)
    for asked, cores in (("", 3), ("2,1", 2), ("8", 3), ("0", 3)):
        monkeypatch.setenv("OMP_NUM_THREADS", asked)
        assert machine.cores() == cores


GRIDS = [dict(phi=60), dict(phi="60,120"), dict(phi="60,120", seeds=2), dict(phi="60,120", seeds=2, n="4,inf")]
EVAL = "eval --no-baselines --delta 0,90"


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 12))])
def test_any_order_of_commands_ends_as_one_clean_run_does(seed, tmp_path, monkeypatch):
    draw, folder, widest = random.Random(seed), tmp_path / "run", 0

    def train_grid(out):
        return cli("train-grid", *options(evals=2, out=out, **GRIDS[widest]))

    train_grid(folder)
    for action in draw.choices(["train", "widen", "interrupt", "delete", "delete", EVAL, "plot", "report"], k=9):
        if action in ("widen", "interrupt"):
            widest = min(widest + 1, len(GRIDS) - 1)
        if action == "delete":
            draw.choice(
                sorted(path for path in folder.rglob("*") if path.is_file() and path.suffix not in (".png", ".pdf"))
            ).unlink()
        elif action in ("train", "widen", "interrupt"):
            with monkeypatch.context() as patch:
                if action == "interrupt":
                    stop_after(patch, Progress, "reached", draw.randint(1, 4))
                assert train_grid(folder).exit_code in (0, 130)
        else:
            result = cli(action, folder)
            if result.exit_code:
                assert "not a run folder" in result.output or "No cell" in result.output
            else:
                status = fasticl.Run(folder).status()
                assert ("are not finished" in result.output) == bool(status.waiting + status.under_way)

    last = train_grid(folder)
    assert last.exit_code == train_grid(tmp_path / "clean").exit_code == 0
    if (folder / "eval.csv").exists() and "Run fasticl eval again" not in last.output:
        cli(EVAL, tmp_path / "clean")
    tables = {path.name for path in (tmp_path / "clean").glob("*.csv")}
    assert tables >= {path.name for path in folder.glob("*.csv")} - {"eval.csv"}
    for name in tables:
        assert (folder / name).read_bytes() == (tmp_path / "clean" / name).read_bytes(), name
