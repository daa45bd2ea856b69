"""Checks that the benchmarks run, and that their baselines do the same work as fasticl. Nothing here is timed."""

import importlib.util
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from bench import baselines, comparisons, gpu, main_job, speed, tokens
from fasticl.tasks.prompts import position_losses
from tests.helpers import ROOT
from tests.tasks.test_hcg import as_sets, parse


@pytest.mark.parametrize("workload", speed.WORKLOADS)
@pytest.mark.parametrize("stacked", [False, True])
def test_a_baseline_has_as_many_parameters_as_our_model(workload, stacked):
    cell = speed.cell_of(workload)
    network = baselines.Network(cell, stacked)
    assert sum(parameter.numel() for parameter in network.parameters()) == cell.model.size


@pytest.mark.parametrize("workload", ["cap-laptop", "mamba-laptop", "lstm-laptop"])
def test_both_baselines_take_steps(workload, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    cell, optimisers, adamw = speed.cell_of(workload), [], torch.optim.AdamW
    monkeypatch.setattr(torch.optim, "AdamW", lambda *a, **k: optimisers.append(adamw(*a, **k)) or optimisers[-1])
    for step, optimiser in zip(
        [baselines.plain_loop(cell, "cpu"), baselines.compiled_vmap(cell, "cpu", 3)], optimisers
    ):
        weights = optimiser.param_groups[0]["params"]
        before = torch.cat([weight.detach().flatten() for weight in weights])
        assert step() * cell.model.size == len(before)
        moved = (torch.cat([weight.detach().flatten() for weight in weights]) - before).abs()
        assert (
            moved > 5e-5
        ).float().mean() > 0.8  # AdamW's first step is the learning rate, 1e-4, for any gradient but 0


@pytest.mark.slow
def test_the_jax_baseline_is_the_same_model_and_takes_steps():
    """Runs in a separate process, since JAX's threads do not survive the forks of other tests."""
    workloads = ["hcg-paper", "cap-laptop", "mamba-laptop", "lstm-laptop"]
    code = f"from tests.test_bench import compare_with_jax; list(map(compare_with_jax, {workloads}))"
    ran = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr


def compare_with_jax(workload):
    import jax

    from bench import jax_baseline

    cell = speed.cell_of(workload, layers=1, width=8, batch=2)
    network, prompts = baselines.Network(cell, stacked=True), baselines.batch_of(cell, "cpu")
    weights, batch = jax_baseline.weights_of(network), [tensor.numpy() for tensor in prompts[:2]]
    ours = jax.jit(partial(jax_baseline.loss, cell))(weights, *batch, jax.random.key(0))
    assert ours == pytest.approx(position_losses(network(prompts.inputs), prompts.targets).mean().item(), rel=1e-5)
    if workload == "lstm-laptop":
        assert jax_baseline.scanned_vmap(cell, 2, 3)() == 6


@pytest.mark.parametrize("workload", ["cap-laptop", "hcg-laptop", "lstm-laptop"])
def test_the_flop_count_does_not_exceed_pytorchs(workload):
    cell = speed.cell_of(workload)
    with FlopCounterMode(display=False) as counter:
        baselines.Network(cell, stacked=True)(baselines.batch_of(cell, "cpu").inputs).sum().backward()
    assert 0.7 < speed.flops(cell) / counter.get_total_flops() < 1.01  # an LSTM's first state needs no gradient


def test_the_python_loader_makes_the_same_kind_of_prompt():
    task = speed.cell_of("hcg-paper").task
    prompt = parse(next(iter(tokens.PythonPrompts(task))).tolist(), task.inputs)
    assert prompt.members in as_sets(task.training_classes(0))
    assert prompt.answer in prompt.consistent


def test_both_baselines_take_steps_in_bf16_as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(baselines, "_in_bf16", lambda _: True)
    cell = speed.cell_of("cap-paper", layers=1, width=8, batch=2, examples=3)
    assert [baselines.plain_loop(cell, "cpu")(), baselines.compiled_vmap(cell, "cpu", 3)()] == [1, 3]


@pytest.mark.slow
def test_the_gpu_commands_benchmarks_run_at_a_toy_size(monkeypatch, capsys):
    """The kernel benchmark is tested in tests/kernels/gpu/test_bench.py."""
    words = {word for jobs in gpu.PARTS.values() for command in jobs.values() for word in command.split()}
    assert all(importlib.util.find_spec(word) for word in words if word.startswith("bench."))
    assert all((ROOT / word).exists() for word in words if word.startswith("tests/"))
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(speed, "cell_of", partial(speed.cell_of, layers=1, width=8, batch=2, examples=3))
    monkeypatch.setattr(speed, "_workers", lambda _: nullcontext([ThreadPoolExecutor(1)]))
    monkeypatch.setattr(speed, "keep_freed_memory", lambda: None)
    monkeypatch.setitem(sys.modules, "jax", None)  # the JAX baseline is left out, as it is on a GPU
    assert speed.table(list(speed.measure(["cap-paper", "cap-laptop"], 1, 0))).count("| cap-") == 2
    main_job.main(cached=True, against_cpu=True, phi="60,120", n=4, steps=5, layers=1)
    output = capsys.readouterr().out
    assert "s in all" in output and "2 of 2 cells have the phase" in output


@pytest.mark.slow
def test_the_comparisons_are_timed(capsys):
    comparisons.main(phi="60,120", n=4, steps=5, layers=1)
    assert capsys.readouterr().out.count("training") == 2
