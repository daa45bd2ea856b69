"""A received run folder runs no code until it is trusted, and it contains all the code that it needs."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fasticl
from fasticl.errors import RunFolderError
from tests.helpers import DATA_FOLDER_VARIABLE, cli, edit, ramp, train

NOTE = "import os\nopen(os.environ['RAN'], 'a').write(__file__ + '\\n')\n"


@pytest.fixture
def ran(tmp_path, monkeypatch):
    """A function that returns the files that have been executed since its previous call."""
    log = tmp_path / "ran.txt"
    monkeypatch.setenv("RAN", str(log))

    def since():
        files = log.read_text().splitlines() if log.exists() else []
        log.unlink(missing_ok=True)
        return [Path(file) for file in files]

    return since


@pytest.fixture
def sent(project, ran):
    for name in ("ramp.py", "net.py"):
        Path(name).write_text(NOTE + Path(name).read_text())
    train(ramp("net.py:Net", snapshots="5"), "run").evaluate()
    ran()
    return project / "run"


@pytest.fixture
def received(sent, tmp_path, monkeypatch):
    """A copy of the run folder, opened by a user who has not trusted its code."""
    monkeypatch.setenv(DATA_FOLDER_VARIABLE, str(tmp_path / "another-user"))
    return shutil.copytree(sent, tmp_path / "received")


@pytest.mark.parametrize(
    "words", ["eval", "attention", "train-grid --out on --from", "train-grid --out on --dry-run --from"]
)
def test_no_command_runs_a_received_folders_code_and_the_refusal_names_the_file(words, received, ran):
    result = cli(words, received)
    assert result.exit_code == 1
    assert f"Read {next(received.glob('code/*/ramp.py'))}, levels.py" in result.output
    assert not ran()


def test_no_method_of_run_executes_a_received_folders_code(received, ran):
    run = fasticl.Run(received)
    for method in (run.model, run.prompts, run.evaluate, run.continued, run.attention):
        with pytest.raises(RunFolderError, match="--trust"):
            method()
    assert not ran()


@pytest.mark.filterwarnings("ignore:eval.csv")
def test_commands_that_run_no_user_code_need_no_trust(received, ran, tmp_path):
    other = shutil.copytree(received, tmp_path / "other")
    for words in ("status", "plot", "report", "purge"):
        assert cli(words, received).exit_code == 0
    assert cli("merge", other, received).exit_code == 0
    assert cli("export", received, "weights.safetensors").exit_code == 0
    assert len(fasticl.Run(received).table("eval")) == 2
    assert not ran()


def test_training_in_a_received_folder_does_not_run_its_model_to_evaluate_it_again(received, ran):
    edit("levels.py", "STEEP = 2.0", "STEEP = 3.0")
    with pytest.raises(RunFolderError, match="would run Net"):
        train(ramp(snapshots="5"), received)
    assert [file.name for file in ran()] == ["ramp.py"]


def test_trust_is_remembered_until_the_code_changes(received, ran):
    assert cli("eval --trust", received).exit_code == cli("eval", received).exit_code == 0
    assert all(file.is_relative_to(received) for file in ran())
    edit(next(received.glob("code/*/levels.py")), "GAIN", "print('changed')\nGAIN")
    assert "--trust" in cli("eval", received).output
    assert not ran()


def test_adding_a_file_beside_trusted_ones_ends_the_trust(sent, ran, tmp_path):
    copy = shutil.copytree(sent, tmp_path / "copy")
    next(copy.glob("code/*/ramp.py")).with_name("numbers_helper.py").write_text(NOTE)
    assert "numbers_helper.py" in cli("eval", copy).output
    assert not ran()


@pytest.mark.parametrize("entry", ["../../../other.py", "{}/other.py", "other.py"])
def test_an_edited_manifest_cannot_name_another_file(entry, sent, project, ran):
    manifest = json.loads((sent / "run.json").read_text())
    for folder in (project, sent / "code" / manifest["task_code"]["copy"]):
        (folder / "other.py").write_text(NOTE)
    manifest["task_code"]["entry"] = entry.format(project)
    (sent / "run.json").write_text(json.dumps(manifest))
    assert cli("eval", sent).exit_code == 1
    assert not ran()


def test_passing_local_task_and_model_files_needs_no_trust(received, ran, project):
    assert cli("eval --task ramp.py:Ramp --model net.py:Net", received).exit_code == 0
    assert fasticl.Run(received, model="net.py:Net").model()
    assert {file.parent for file in ran()} == {project}


@pytest.mark.parametrize("transfer", [shutil.copytree, shutil.move])
def test_a_copied_or_moved_project_runs_its_own_copy(transfer, sent, project, ran, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = fasticl.Run(Path(transfer(project, tmp_path / "elsewhere")) / "run")
    assert run.evaluate()["loss"].tolist() == pytest.approx(run.results()["loss"].tolist())
    assert {file.relative_to(run.path).parts[0] for file in ran()} == {"code"}


def test_the_reports_command_works_inside_the_folder_and_has_no_absolute_path(received, project, monkeypatch):
    page = fasticl.Run(received).report().read_text()
    (command,) = json.loads(page.split('type="application/json">')[1].split("</script>")[0])["commands"]
    assert not any(str(project) in text for text in (page, (received / "run.json").read_text()))
    monkeypatch.chdir(received)
    assert "already trained" in cli(shlex.join(shlex.split(command)[1:])).output


def test_data_beside_the_users_own_file_is_still_found(project):
    (project / "gain.txt").write_text("2")
    edit(
        "levels.py",
        "GAIN = 1.0",
        "import pathlib\nGAIN = float(pathlib.Path(__file__).with_name('gain.txt').read_text())",
    )
    train(ramp(), "run")
    assert len(fasticl.Run("run").evaluate()) == 2


SCRIPT = """
import torch, fasticl
from tests.helpers import tiny, train

PASSWORD = "not for colleagues"
HIDDEN = 4

class Mine(torch.nn.Module):
    def __init__(self, features, outputs):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(features, HIDDEN), torch.nn.Linear(HIDDEN, outputs))

    def forward(self, x):
        return self.layers(x)

train(tiny(model=Mine, steps=2), "run", "reference")
"""


def test_only_the_parts_of_a_script_that_the_class_uses_are_copied(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", type(sys)("__main__"))
    Path("script.py").write_text(SCRIPT)
    vars(sys.modules["__main__"])["__file__"] = "script.py"
    exec(SCRIPT, vars(sys.modules["__main__"]))

    (copy,) = project.glob("run/code/*/*")
    assert "HIDDEN = 4" in copy.read_text()
    assert not any(word in copy.read_text() for word in ("PASSWORD", "train("))
    with pytest.raises(RunFolderError, match=r"Run\(path, model=Mine\)"):
        fasticl.Run("run").model()
    assert fasticl.Run("run", trust=True).model().layers[0].out_features == 4


def test_a_package_beside_the_file_is_copied_and_reaches_a_worker(project):
    Path("shared/deep").mkdir(parents=True)
    Path("shared/__init__.py").write_text("from .deep.values import GAIN, STEEP\n")
    shutil.move("levels.py", "shared/deep/values.py")
    edit("ramp.py", "import levels", "import shared as levels")
    grid = ramp()
    train(grid, "run")
    assert len([path for path in project.glob("run/code/**/*") if path.is_file()]) == 3

    import pickle

    message = pickle.dumps(grid.task.code)
    shutil.rmtree("shared")
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer).cls().tests()['steep'].slope)"
    assert subprocess.run([sys.executable, "-c", code], input=message, capture_output=True).stdout.strip() == b"2.0"
