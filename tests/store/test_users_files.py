"""fasticl never overwrites or deletes a file that it did not write, and reports faults in the files that it wrote."""

import errno
import json
import shutil
from pathlib import Path

import pytest

import fasticl
from fasticl.errors import RunFolderError
from tests.helpers import cli, options, tiny, train
from tests.made_up import made_up

CELL = ["--phi", "30", "--n", "4", "--seed", "0"]


@pytest.fixture
def folder(small_run, tmp_path):
    return shutil.copytree(small_run.path, tmp_path / "copy")


def test_a_users_files_with_the_names_of_outputs_are_left_unchanged(tmp_path):
    names = ["training.csv", "loss-vs-delta.png", "positions.csv", "eval.csv", "cells/notes.txt"]
    (tmp_path / "cells").mkdir()
    for name in names:
        (tmp_path / name).write_text("mine")
    assert "writes positions-fasticl.csv" in cli("train-grid", *options(phi="60,90", out=tmp_path)).output
    for words in ("eval --no-baselines", "plot", "remove --phi=60", "purge"):
        command, *more = words.split()
        assert cli(command, tmp_path, *more).exit_code == 0
    assert [(tmp_path / name).read_text() for name in names] == ["mine"] * len(names)
    assert (tmp_path / "eval-fasticl.csv").read_text().count("\n") == 14


def test_an_edited_table_is_moved_to_a_backup_and_written_again(folder, no_figures):
    (folder / "results.csv").write_text("my notes")
    assert "were moved to" in cli("remove", folder, "--phi", 30).output
    assert (folder / "replaced/1/results.csv").read_text() == "my notes"
    assert (folder / "results.csv").read_text().startswith("phi,n,seed")


def test_an_empty_out_option_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "--out is empty" in cli("train-grid", *options(out="")).output
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "text"), [("run.json", '{"format": 1}'), ("run.json", "steps: 3"), ("view.json", "{}")]
)
def test_another_programs_file_is_neither_reported_as_damaged_nor_changed(name, text, tmp_path):
    (tmp_path / name).write_text(text)
    output = cli("train-grid", *options(out=tmp_path)).output
    assert "hoose another" in output and "Delete" not in output
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: text}


def test_a_cell_without_read_permission_is_not_trained_again(tmp_path, monkeypatch):
    train(tiny(), tmp_path)
    (file,), real_open = tmp_path.glob("cells/*"), Path.open
    before = file.stat()

    def guarded(path, *arguments, **named):
        if path == file:
            raise PermissionError(errno.EACCES, "Permission denied")
        return real_open(path, *arguments, **named)

    monkeypatch.setattr(Path, "open", guarded)
    with pytest.raises(RunFolderError, match="Fix its permissions"):
        train(tiny(), tmp_path)
    assert file.stat().st_ino == before.st_ino


@pytest.mark.parametrize(
    "name", ["run.json", "results.csv", "cells/new.safetensors", "cells/../jobs.json", "../mine.txt"]
)
def test_export_overwrites_nothing_but_an_export(name, folder):
    (folder.parent / "mine.txt").write_text("mine")
    before = {path: path.read_bytes() for path in folder.parent.rglob("*") if path.is_file()}
    assert "Export to another" in cli("export", folder, folder / name, *CELL).output
    assert {path: path.read_bytes() for path in folder.parent.rglob("*") if path.is_file()} == before
    assert [cli("export", folder, folder / "model.safetensors", *CELL).exit_code for _ in range(2)] == [0, 0]


def test_plot_options_that_are_set_during_training_are_kept_afterwards(tmp_path, monkeypatch, no_figures):
    from fasticl.runs import train as training

    train(tiny(lr="1e-3,2e-3"), tmp_path)
    original = training.train_unfinished
    monkeypatch.setattr(
        training, "train_unfinished", lambda *arguments: (cli("plot --best-of lr", tmp_path), original(*arguments))
    )
    assert len(train(tiny(lr="1e-3,2e-3", seeds=2), tmp_path).phases()) == 1
    assert (tmp_path / "phases.csv").read_text().count("\n") == 2


def test_an_existing_report_is_updated_with_the_other_outputs(tmp_path, no_figures):
    made_up(tmp_path, tiny(phi=60)).report()
    made_up(tmp_path, tiny(phi=90))
    train(tiny(phi="60,90"), tmp_path)
    assert "2 models" in (tmp_path / "report.html").read_text()
    for command in ("plot --threshold 100", "report"):
        cli(command, tmp_path)
        assert (tmp_path / "report.html").read_text().count('"phase":"out-of-distribution"') == 2


def test_the_report_names_the_backend_that_trained_the_cells(tmp_path, no_figures):
    train(tiny(steps=2), tmp_path, "reference")
    assert '["backend","reference"]' in train(tiny(steps=2), tmp_path, "cpu").report().read_text()


@pytest.mark.parametrize("depth", [17, 5000])
@pytest.mark.parametrize("name", ["run.json", "view.json", "written.json", "answers/eval.json"])
def test_a_file_that_is_nested_too_deep_is_refused(name, depth, folder):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text('{"a":' * depth + "1" + "}" * depth)
    assert f"{folder / name} is nested more than 16 deep" in cli("plot", folder).output


@pytest.mark.parametrize(
    "change",
    [
        lambda manifest: manifest.update(defaults={}),
        lambda manifest: manifest.update(cells={}),
        lambda manifest: manifest["cells"].update({"0" * 16: {}}),
        lambda manifest: manifest["cells"].update({"../../notes": {"model": "transformer"}}),
        lambda manifest: manifest["defaults"]["transformer"].update(width="8>; int x"),
        lambda manifest: manifest["defaults"]["transformer"].pop("steps"),
    ],
)
@pytest.mark.parametrize("command", ["status", "plot"])
def test_an_invalid_manifest_is_reported_as_damaged(command, change, tmp_path):
    path = made_up(tmp_path, tiny()).path / "run.json"
    manifest = json.loads(path.read_text())
    change(manifest)
    path.write_text(json.dumps(manifest))
    assert "run.json is damaged" in cli(command, tmp_path).output


def test_sorting_the_manifests_keys_changes_no_phase(tmp_path):
    boundary, path = (
        made_up(tmp_path, tiny(phi="30,90"), lambda cell: 2 / cell["phi"]).boundary(),
        tmp_path / "run.json",
    )
    path.write_text(json.dumps(json.loads(path.read_text()), sort_keys=True))
    assert set(fasticl.Run(tmp_path).phases(100)["phase"]) == {"out-of-distribution"}
    assert fasticl.Run(tmp_path).boundary().equals(boundary)


def test_a_folder_from_a_later_release_asks_for_an_upgrade(folder):
    (folder / "run.json").write_text(json.dumps(json.loads((folder / "run.json").read_text()) | {"format": 99}))
    assert "Upgrade fasticl" in cli("status", folder).output
