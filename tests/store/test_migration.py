"""format-1 and format-2 hold run folders as releases wrote them. They must always open. Never edit them."""

import json
import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

import fasticl
from fasticl.errors import RunFolderError
from fasticl.store import files
from tests.helpers import cli, copy_project, edit, read_only, stored, train
from tests.store.write_folders import CAP, OWN

pytestmark = [pytest.mark.usefixtures("no_figures"), pytest.mark.filterwarnings("ignore::UserWarning")]
HERE = Path(__file__).parent
FOLDERS = sorted(path.parent.relative_to(HERE).as_posix() for path in HERE.glob("format-*/*/*/run.json"))
OLD = [name for name in FOLDERS if name.startswith("format-1")]


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    copy_project(tmp_path / "project")
    monkeypatch.chdir(tmp_path)


def copy_of(name):
    return shutil.copytree(HERE / name, Path(Path(name).name))


def assert_has_its_tables(folder, original):
    """Format 1 trained a twin for each value of `decay`, which had no effect. One of each pair is shown."""
    for path in [path for path in original.glob("*.csv") if len(pd.read_csv(path))]:
        written, again = (
            pd.read_csv(file, dtype={"label": str}, keep_default_na=False, na_values=[""])
            for file in (path, folder / path.name)
        )
        written = (
            written.query("decay == 0.2").drop(columns="decay")
            if "format-2" not in str(original) and "decay" in written
            else written
        )
        # The first release gave a phase to models that had not converged.
        columns = [column for column in written if column != "phase" or "3fcacae" not in str(original)]
        if path.name == "boundary.csv":  # their two seeds had a bootstrap interval, where six are now needed
            columns = [column for column in columns if column not in ("low", "high")]
        if path.name == "boundary.csv" and original.name == "interrupted":
            # That release wrote that `spread` never falls below its level. But seed 0, the only seed with both cells,
            # starts below the level and rises through it.
            assert again.loc[again["criterion"] == "spread", "met"].tolist() == ["crosses the other way"]
            written, again = (table[table["criterion"] != "spread"] for table in (written, again))
        if "label" in written:
            again = again[again["label"].isin(written["label"])]
        pd.testing.assert_frame_equal(
            again[columns].reset_index(drop=True), written[columns].reset_index(drop=True), rtol=1e-6, obj=path.name
        )


@pytest.mark.parametrize("name", FOLDERS)
def test_every_table_comes_out_as_it_did(name):
    folder = copy_of(name)
    for _ in range(2):  # as it is migrated, and after
        fasticl.Run(folder).plot()
        assert_has_its_tables(folder, HERE / name)
    assert json.loads((folder / "run.json").read_text())["format"] == 2
    assert not fasticl.Run(folder).status().damaged


@pytest.mark.parametrize("name", OLD)
def test_the_migration_loses_no_file(name):
    folder = copy_of(name)
    before = {path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.suffix != ".json"}
    fasticl.Run(folder).plot()
    assert before <= {path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_kill_at_any_write_of_the_migration_loses_nothing(monkeypatch):
    name, write = "format-1/8b2f2b6/cap", files.atomic_write
    for writes in range(6):
        folder, left = shutil.copytree(HERE / name, Path(str(writes))), iter(range(writes))

        def dying(path, data, left=left):
            next(left)
            write(path, data)

        with monkeypatch.context() as patch, pytest.raises((StopIteration, RuntimeError)):
            for module in ("files", "outputs"):
                patch.setattr(f"fasticl.store.{module}.atomic_write", dying)
            fasticl.Run(folder).plot()
        fasticl.Run(folder).plot()
        assert_has_its_tables(folder, HERE / name)
        assert fasticl.Run(folder).data.evaluations["eval"].options["tasks"] == "pool"


@pytest.mark.parametrize("name", [name for name in FOLDERS if name.endswith("cap")])
def test_a_read_only_folder_is_read_and_evaluated(name, monkeypatch):
    folder = copy_of(name)
    before = sorted(folder.rglob("*"))
    read_only(monkeypatch)
    run = fasticl.Run(folder)
    assert (run.status().done, len(run.table("eval")), len(run.phases())) == (4, 8, 4)
    with pytest.warns(UserWarning, match="The evaluation results are not saved"):
        evaluated = run.evaluate(baselines=False)
    assert evaluated["mse"].tolist() == pytest.approx(run.results()["mse"].tolist(), rel=1e-4)
    printed = cli("eval --no-baselines", folder).stdout
    assert "mse_se" in printed and "eval.csv" not in printed
    early, late = (run.model(step=step, phi=60, lr=1e-2).readout.weight for step in (10, None))
    assert not torch.equal(early, late)
    assert sorted(folder.rglob("*")) == before


def test_the_first_releases_command_finishes_its_interrupted_cell():
    folder = copy_of("format-1/3fcacae/interrupted")
    (command,) = json.loads((folder / "run.json").read_text())["commands"]
    output = cli(shlex.join(shlex.split(command)[1:-1]), folder).output
    assert "Training 1 cell, 1 of them from checkpoints; 3 are already trained" in output
    assert [record.state for record, _ in stored(fasticl.Run(folder)).values()] == ["done"] * 4
    assert fasticl.Run(copy_of("format-1/3fcacae/hcg")).model(model="mamba")(torch.zeros(1, 5).long()).isfinite().all()


def own_grid():
    return fasticl.Grid("project/ramp.py:Ramp", label="1,01,NA", **OWN)


@pytest.mark.parametrize("name", [name for name in FOLDERS if name.endswith("own")])
def test_user_defined_code_resumes_to_the_results_of_an_unbroken_run(name, capsys):
    folder = copy_of(name)
    run = fasticl.train(own_grid(), folder, backend="cpu")
    said = capsys.readouterr().err
    assert "1 of them from checkpoints; 4 are already trained" in said and "evaluated again" not in said
    shutil.copytree(HERE / name, "fresh", ignore=shutil.ignore_patterns("*.safetensors", "*.csv", "answers"))
    fresh = train(own_grid(), "fresh")  # with the preset as it was
    for table in ("results", "training"):
        pd.testing.assert_frame_equal(
            *(one.table(table).drop(columns="backend", errors="ignore") for one in (run, fresh)), rtol=1e-2, atol=1e-4
        )
    if "3fcacae" not in name:  # its eval was for the regression tasks alone
        assert len(pd.read_csv(folder / "eval-steeper.csv")) == 48
    shutil.rmtree("project")
    assert fasticl.Run(folder.rename("moved")).model(model="Net", label="01", step=10)


@pytest.mark.parametrize("name", [name for name in OLD if name.endswith("own")])
def test_an_old_folders_file_is_not_run_without_trust_and_changed_code_is_refused(name):
    folder = copy_of(name)
    with pytest.raises(RunFolderError, match="has no copy of Ramp yet"):
        fasticl.Run(folder).evaluate()
    edit(
        folder / "run.json", '/example/project/ramp.py:Ramp",', f'{Path("project/ramp.py").resolve().as_posix()}:Ramp",'
    )
    with pytest.raises(RunFolderError, match=r"Read .*ramp.py, levels.py"):
        fasticl.Run(folder).prompts(label="1", model="gru")
    assert len(fasticl.Run(folder, trust=True).prompts(label="1", model="gru").inputs) == 8
    edit("project/ramp.py", "x[..., 0]", "x[..., 1]")
    with pytest.raises(RunFolderError, match="other code"):
        train(own_grid(), folder)


@pytest.mark.parametrize("name", [name for name in FOLDERS if name.endswith("cap")])
def test_a_wider_grid_finds_the_old_cells_and_keeps_their_evaluations(name, capsys):
    grid = fasticl.Grid(decay="0.2,0.4", noise_var=0.1 + 0.2, **CAP | dict(phi="60,120,180"))
    run = fasticl.train(grid, copy_of(name), backend="cpu")
    assert "Training 2 cells; 4 are already trained" in capsys.readouterr().err
    evaluated_again = (
        "3fcacae" not in name
    )  # it did not store the options of `eval`, so its table is withheld until `eval` is run
    assert (len(run.table("eval")), (run.path / "eval.csv").exists()) == (12 if evaluated_again else 8, evaluated_again)


@pytest.mark.parametrize("name", [name for name in FOLDERS if name.endswith("further")])
def test_a_warm_start_from_the_same_cells_finds_those_that_are_trained(name):
    source, further = copy_of(name.replace("further", "cap")), copy_of(name)
    assert "All 4 cells are already trained" in cli("train-grid --steps 5 --from", source, "--out", further).output
