"""Checks that the benchmarks run. Nothing here is timed."""

import importlib.util
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from math import inf, nan

import pandas as pd
import pytest
import torch
from click.testing import CliRunner

from bench import (
    architectures,
    comparisons,
    gpu,
    half_vector,
    main_job,
    own_study,
    precision,
    readme_chart,
    shared_prefix,
    speed,
    tokens,
    workloads,
)
from fasticl_kernels.cpu import build
from tests.helpers import ROOT
from tests.tasks.test_hcg import as_sets, parse


def test_the_readmes_chart_shows_every_workload_of_the_avx2_table():
    def table(speed_of_fasticl):  # made up
        rates = dict.fromkeys(["plain", "vmap", "jax", "product"], (1.0,)) | {"fasticl": [speed_of_fasticl]}
        results = [{"workload": name, "flops": 0.1, "rates": dict(rates)} for name in workloads.WITH_BASELINES]
        del results[0]["rates"]["vmap"]
        return speed.table(results)

    read = readme_chart.read_table(f"### AVX-512\n\n{table(5)}\n\n### AVX2\n\n{table(3)}")
    assert read.keys() == readme_chart.WORKLOADS.keys()
    assert [bar.get_width() for bar in readme_chart.draw(read).axes[0].patches] == [3] * (3 * len(read) - 1)


def test_the_python_loader_makes_the_same_kind_of_prompt():
    task = speed.cell_of("hcg-paper").task
    prompt = parse(next(iter(tokens.PythonPrompts(task))).tolist(), task.inputs)
    assert prompt.members in as_sets(task.training_classes(0))
    assert prompt.answer in prompt.consistent


@pytest.mark.slow
def test_the_gpu_commands_benchmarks_run_at_a_toy_size(monkeypatch, capsys):
    """The kernel benchmark is tested in tests/kernels/gpu/test_bench.py."""
    words = {word for jobs in gpu.PARTS.values() for command in jobs.values() for word in command.split()}
    assert all(importlib.util.find_spec(word) for word in words if word.startswith("bench."))
    assert all((ROOT / word).exists() for word in words if word.startswith("tests/"))
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(speed, "cell_of", partial(speed.cell_of, layers=1, width=8, batch=2, examples=3))
    monkeypatch.setattr(speed, "worker_processes", lambda _: nullcontext([ThreadPoolExecutor(1)]))
    monkeypatch.setitem(sys.modules, "jax", None)  # the JAX baseline is left out, as it is on a GPU
    assert speed.table(list(speed.measure(["cap-paper", "cap-laptop"], 1, 0))).count("| cap-") == 2
    main_job.main(cached=True, against_cpu=True, phi="60,120", n=4, steps=5, layers=1)
    output = capsys.readouterr().out
    assert "s in all" in output and "2 of 2 cells have the phase" in output


@pytest.mark.slow
def test_the_comparisons_are_timed(capsys):
    comparisons.main(phi="60,120", n=4, steps=5, layers=1)
    assert capsys.readouterr().out.count("training") == 2


def test_a_boundarys_move_is_compared_with_the_width_of_fp32s_interval():
    def table(*crossings):  # made up
        rows = [(n, "score", *crossing) for n, crossing in enumerate(crossings)]
        return pd.DataFrame(rows, columns=["n", "criterion", "critical", "low", "high", "met"])

    crossing, nowhere, unbounded = (100, 95, 105, "above"), (inf, nan, nan, "nowhere"), (100, 95, inf, "above")
    fp32 = table(crossing, crossing, crossing, nowhere, unbounded, crossing)
    bf16 = table((108, 90, 120, "above"), (88, 60, 120, "above"), nowhere, nowhere, crossing)
    rows = precision.boundary_report(fp32, bf16).splitlines()[2:]
    assert rows[0] == "| 0 | score | 100 (95 to 105) | 108 (90 to 120) | +8 | yes |"
    verdicts = [row.split("|")[-2].strip() for row in rows[1:]]
    assert verdicts == ["no", "no", "no boundary in either", "no finite interval", "no"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("benchmark", "row"), [(shared_prefix, "copy"), (half_vector, "gru"), (architectures, "small-gru")]
)
def test_the_guidance_benchmarks_run(benchmark, row, monkeypatch):
    monkeypatch.setenv("FASTICL_CACHE", str(build.cache_folder()))  # one of them changes it
    result = CliRunner().invoke(benchmark.main, [row, "--rounds", "1", "--seconds", "0"], catch_exceptions=False)
    cells = result.stdout.splitlines()[-1].strip("| ").split(" | ")
    assert cells[0] == row and float(cells[-1]) >= 0


@pytest.mark.slow
def test_the_precision_benchmark_runs_at_a_toy_size(monkeypatch):
    """Both of its columns are fp32 here, since not every processor has bf16."""
    monkeypatch.setattr(precision, "PRECISIONS", ("fp32", "fp32"))
    monkeypatch.setattr(precision, "README_GRID", precision.README_GRID | dict(phi="60,120", n="4,8", steps=5))
    timed, trained = (
        CliRunner().invoke(precision.main, words, catch_exceptions=False).stdout
        for words in (["cap-laptop", "--rounds", "1", "--seconds", "0"], ["--boundary"])
    )
    assert timed.splitlines()[-1].startswith("| cap-laptop |")
    assert "Moved by" in trained and "| no |" not in trained


@pytest.mark.slow
def test_the_benchmark_of_user_defined_parts_runs(monkeypatch):
    monkeypatch.setattr(speed, "worker_processes", lambda _: nullcontext([ThreadPoolExecutor(1)]))
    monkeypatch.setattr(own_study, "SAMPLES", 100)
    output = CliRunner().invoke(own_study.main, ["--rounds", "1", "--seconds", "0"], catch_exceptions=False).stdout
    assert [float(row.split("|")[-2].strip("x ")) > 0 for row in output.splitlines()[-3:]] == [True] * 3
