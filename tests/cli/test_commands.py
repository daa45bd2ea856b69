"""The command line's output, help and exit codes, and its errors for bad input."""

import os
import shlex
import subprocess
import sys

import pandas as pd
import pytest

import fasticl
from fasticl.errors import SettingsError
from fasticl.settings import catalog
from tests.helpers import ROOT, cli, options, spawn, tiny, train
from tests.made_up import made_up


@pytest.mark.renders
def test_train_grid_writes_the_tables_and_figures_and_shows_the_diagram(tmp_path):
    result = cli("train-grid --num-tasks 4:8", *options(phi="30:90:30", lr="1e-3,2e-3", out=tmp_path))
    assert result.exit_code == 0
    for text in ("Preset laptop", "W in-weights", "boundary.csv has no intervals, because they need six seeds"):
        assert text in result.output
    results = pd.read_csv(tmp_path / "results.csv")
    assert list(results) == ["phi", "n", "seed", "lr", "delta", "mse", "mse_se"]
    assert len(results) == 12 * 13
    assert list(pd.read_csv(tmp_path / "phases.csv"))[:6] == ["phi", "n", "lr", "phase", "loss_id", "loss_ood"]
    for name in ("phase-diagram", "loss-vs-delta"):
        assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        assert (tmp_path / f"{name}.pdf").read_bytes().startswith(b"%PDF")

    (words,) = fasticl.Run(tmp_path).data.manifest.commands
    assert fasticl.estimate(tiny(phi="30:90:30", n="4:8", lr="1e-3,2e-3"), tmp_path).cells == 0
    assert "0 still to train" in cli("train-grid --dry-run", *words, "--out", tmp_path).output


def test_hcg_results_have_task_specific_columns_and_no_phase_rule(tmp_path):
    words = (
        "--task hcg --model lstm,gru --width 5 --layers 2 --inputs 3 --class-size 2 --rows 3 --id-pool 5 --ood-pool 3"
    )
    assert (
        cli(
            f"train-grid {words} --steps 4 --evals 2 --test-prompts 8 --preset laptop --backend reference --out",
            tmp_path,
        ).exit_code
        == 0
    )
    results = pd.read_csv(tmp_path / "results.csv")
    assert list(results) == ["model", "seed", "parameters", "step", "test", "accuracy", "bayes"]
    assert set(results["test"]) == {"id-class", "ood-class", "id-size", "ood-size"}
    assert "no rule for phases" in cli("plot --threshold 0.1", tmp_path).output


def test_plot_redraws_under_another_threshold_without_torch(tmp_path):
    folder = tmp_path / "run"
    before = made_up(folder, tiny(phi="30,90", n="4,inf")).phases()
    code = "import sys; sys.modules['torch'] = None; from fasticl_cli.main import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", code, "plot", folder, "--threshold", "5"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert set(pd.read_csv(folder / "phases.csv")["phase"]) == {"out-of-distribution"} != set(before["phase"])
    assert (folder / "phase-diagram.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "words", ["--help", "train-grid --help", "eval -h", "reproduce --list", "train-grid --phi 200"]
)
def test_help_and_simple_errors_do_not_import_torch(words):
    code = "import sys; sys.modules['torch'] = sys.modules['pandas'] = None; from fasticl_cli.main import main; main()"
    done = subprocess.run([sys.executable, "-c", code, *words.split()], capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    assert done.returncode == ("200" in words)


@pytest.mark.slow
def test_training_needs_neither_triton_nor_any_optional_package(tmp_path):
    blocked = ["triton", "mamba_ssm", "causal_conv1d", "ray", "submitit", "tensorboard"]
    code = f"import sys; sys.modules.update(dict.fromkeys({blocked})); from fasticl_cli.main import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", code, "train-grid", *options(out=tmp_path)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--phi 0", "--phi 0: it must be above 0 and at most 180"),
        ("--phi 200", "at most 180"),
        ("--phi 90:15:15", "runs backwards. Write 15:90:15"),
        ("--phi 15:180", "needs a step"),
        ("--phi 15:180:0", "step must be above 0"),
        ("--phi 1:180:1e-9", "more than 1,000,000 values"),
        ("--phi 30,,60", "a value is missing"),
        ("--phi 30 60", "with commas"),
        ("--phi 30 --phi 60", "write 30,60"),
        ("--phi nan", "finite"),
        ("--phi abc", "not a number"),
        ("--lr inf", "finite"),
        ("--lr 1e999", "finite"),
        ("--n 0", "at least 1"),
        ("--n 2.5", "give an integer"),
        ("--n 4:1e300", "at most"),
        ("--seeds 0", "at least 1"),
        ("--seeds 2 --seed 3", "Give one of the two"),
        ("--width 20 --heads 8", "Set heads to one of: 1, 2, 4, 5, 10, 20"),
        ("--phi 1:180:0.18 --n 1:1000:1 --seeds 1000", "995,000,000 cells"),
        ("--width 8192 --layers 256", "GB are free"),
        ("--task mqar --vocab 1048576 --pairs 1024 --length 8192", "the limit is 134,217,728"),
        ("--stpes 10", "Did you mean 'steps'?"),
        ("--task hgc", "Did you mean 'hcg'?"),
        ("--task missing.py:Mine", "Write the path and class as file.py:Name"),
        ("--model lstm --heads 2", "--heads is not a setting"),
        ("--schedule linera", "Did you mean 'linear'?"),
        ("--snapshots 10,99999999", "training ends at"),
        ("--precision bf16 --backend reference", "needs the cpu backend, or triton on a GPU"),
        ("--checkpoint-every 600", "at most 60"),
        ("--workers 0", "at least 1"),
        ("--refine", "coarse angles"),
        ("--budget 10", "needs --refine"),
        ("--config missing.toml", "Cannot read missing.toml"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(words, message, tmp_path):
    result = cli(f"train-grid --preset laptop {words} --out", tmp_path / "run")
    assert result.exit_code in (1, 2)
    assert message in result.output
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("out", "message"), [("file", "is a file"), ("file/run", "Cannot write"), (".", "would be overwritten")]
)
def test_an_unusable_folder_is_refused(out, message, tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "results.csv").write_text("mine")
    result = cli("train-grid", *options(out=tmp_path / out))
    assert result.exit_code == 1
    assert message in result.output
    assert (tmp_path / "results.csv").read_text() == "mine"


@pytest.mark.parametrize("command", ["plot", "status", "eval", "report"])
def test_a_folder_that_is_not_a_run_folder_is_refused(command, tmp_path):
    assert "is not a run folder" in cli(command, tmp_path).output


def test_without_a_compiler_auto_falls_back_to_reference_and_says_so_once(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    result = cli("train-grid", *options(backend="auto", out=tmp_path))
    assert result.exit_code == 0
    (line,) = [line for line in result.output.splitlines() if "C++" in line]
    assert "reference backend: no C++ compiler" in line
    assert "--backend cpu cannot run" in cli("train-grid", *options(out=tmp_path)).output


def test_a_dry_run_lists_the_cells_and_their_cost_and_writes_nothing(tmp_path):
    result = cli("train-grid --dry-run", *options(phi="30,60", out=tmp_path / "run"))
    for text in ("phi=60 n=inf seed=0", "width=8", "2 still to train: about", "GB of memory"):
        assert text in result.output
    assert not (tmp_path / "run").exists()
    train(tiny(phi=30), tmp_path / "run")
    assert fasticl.estimate(tiny(phi="30,60"), tmp_path / "run", backend="cpu").cells == 1


@pytest.mark.slow
def test_a_terminal_shows_a_progress_bar_with_the_time_left(tmp_path):
    termios = pytest.importorskip("termios")
    reader, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    command = [sys.executable, "-m", "fasticl_cli", "train-grid", *options(steps=100_000, out=tmp_path)]
    process = subprocess.Popen(command, stdout=terminal, stderr=terminal, env=os.environ | {"NO_COLOR": ""})
    os.close(terminal)
    shown = b""
    with pytest.raises(OSError):  # the other end has closed
        while True:
            shown += os.read(reader, 1 << 16)
    assert process.wait() == 0
    assert b"% |" in shown
    assert b" s left" in shown
    assert b"\x1b[48;5;" in shown


def test_a_run_in_which_every_model_diverges_fails(tmp_path):
    result = cli("train-grid", *options(lr=1e12, out=tmp_path))
    assert result.exit_code == 1
    assert "Every model diverged" in result.output


@pytest.mark.parametrize("task", catalog.TASKS)
def test_sample_prints_every_task(task):
    output = cli("sample --preset laptop --count 3 --task", task).output
    assert output.count("prompt") == 3
    assert ({"hcg": "P P P P x"} | dict.fromkeys(["mqar", "bursty", "markov"], " -> ")).get(task, " y = ") in output


def test_export_writes_a_cell_only_when_the_options_select_exactly_one(small_run, tmp_path):
    file = tmp_path / "cell.safetensors"
    assert "giving n and seed" in cli("export", small_run.path, file, "--phi", 90).output
    assert "Choose phi from: 30, 90, 180" in cli("export", small_run.path, file, "--phi", 91).output
    assert cli("export", small_run.path, file, *shlex.split("--phi 90 --n inf --seed 1")).exit_code == 0
    assert file.stat().st_size > 4000


@pytest.mark.slow
def test_doctor_checks_the_cpu_kernels():
    process = spawn("doctor", env={"TRITON_INTERPRET": "0"})
    output = process.communicate()[0]
    assert process.returncode == 0, output
    assert "auto picks" in output
    assert "ok    mamba" in output


def test_a_compiler_error_is_reported_with_its_fix(tmp_path, monkeypatch):
    from fasticl_kernels.cpu.model import Shape

    monkeypatch.setattr(Shape, "source", lambda self: "#error too old")
    for words in ("train-grid", "train-grid --dry-run"):
        result = cli(words, *options(out=tmp_path))
        assert result.exit_code == 1
        assert "too old). Set CXX" in result.output


@pytest.mark.parametrize("clip", [0, 1])
def test_a_divergence_suggests_clipping_only_if_clipping_is_off(clip, tmp_path):
    output = cli("train-grid", *options(lr=1e6, clip=clip, out=tmp_path)).output
    assert "diverged" in output
    assert ("--clip 1" in output) == (not clip)


def test_the_help_lists_the_main_options_first():
    first = cli("train-grid --help").output.split("Options:")[1].split("\n\n")[0]
    assert [word for word in first.split() if word.startswith("--")] == [
        "--config",
        "--out",
        "--dry-run",
        "--task",
        "--model",
        "--preset",
        "--seeds",
        "--help",
    ]


def test_a_dry_run_counts_evaluation_time_and_never_runs_a_huge_batch(monkeypatch):
    from fasticl.backends.cpu.cpu_stack import CpuStack

    batches, prepare = set(), CpuStack._prepare
    monkeypatch.setattr(CpuStack, "_prepare", lambda self, block: (batches.add(self.batch), prepare(self, block)))
    usual, many_prompts, large_batch = (
        fasticl.estimate(tiny(**more)) for more in ({}, dict(test_prompts=2**20), dict(batch=2**20))
    )
    assert max(batches) <= 256
    assert min(many_prompts.seconds, large_batch.seconds) > 100 * usual.seconds
    assert cli("train-grid --dry-run --workers 1", *options()).exit_code == 0


def test_train_refuses_a_list_of_grids_and_warns_of_an_option_with_no_effect(tmp_path):
    with pytest.raises(SettingsError, match=r"one fasticl.Grid, not a list"):
        fasticl.train([tiny(), tiny()], tmp_path)
    assert (
        "--resolution has no effect without --refine" in cli("train-grid", *options(resolution=2, out=tmp_path)).output
    )


def test_help_for_a_task_or_a_model_lists_only_their_settings():
    every, markov = cli("train-grid --help").output, cli("train-grid --help --task markov --model=gru").output
    for option, is_kept in {
        "states": True,
        "width": True,
        "lr": True,
        "vocab": False,
        "disparity": False,
        "state": False,
    }.items():
        assert f"  --{option} " in every and (f"  --{option} " in markov) == is_kept
    custom = cli("sample --task", f"{ROOT}/docs/examples/markov.py:Markov", "-h").output
    assert "--sharpness X  [default: 2]" in custom and "--pairs" not in custom
    assert "Did you mean 'markov'" in cli("train-grid --task markof --help").output
