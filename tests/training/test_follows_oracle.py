"""Training matches an independent PyTorch implementation, and dropout and schedules behave as defined."""

import math
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from fasticl.backends.choose import choose, fresh_stack
from fasticl.optimisers.schedule import learning_rates
from fasticl.tasks.random import Random
from fasticl_kernels.philox import Stream
from tests.helpers import TRITON, stored, tiny, train
from tests.oracle import oracle_loss, oracle_with

STEPS = 60


def train_oracle(cell, muon=False):
    """Train the oracle with torch.optim from the cell's data and initial weights. Return its losses and weights."""
    parameters = cell.model.parameters
    oracle = oracle_with(cell.settings, cell.layout, cell.model.views(cell.model.initial(cell["seed"])))
    hidden = [oracle.named(p.name) for p in parameters if p.hidden and muon]
    others = [oracle.named(p.name) for p in parameters if not (p.hidden and muon)]
    optimisers = [
        torch.optim.AdamW(others, cell["lr"], (cell["beta1"], cell["beta2"]), cell["eps"], cell["weight_decay"])
    ]
    if muon:
        optimisers.append(
            torch.optim.Muon(hidden, cell["lr"], cell["weight_decay"], cell["beta1"], adjust_lr_fn="match_rms_adamw")
        )
    losses = []
    for step in range(STEPS):
        loss = oracle_loss(
            oracle, cell.task.draw(Random(cell["seed"], Stream.TRAIN, range(step, step + 1), cell["batch"]))
        )
        oracle.zero_grad()
        loss.backward()
        if cell["clip"]:
            torch.nn.utils.clip_grad_norm_(hidden + others, cell["clip"])
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = cell["lr"] * min((step + 1) / 5, 1, (STEPS - step) / (STEPS / 2))
            optimiser.step()
        losses.append(loss.item())
    return np.array(losses), {p.name: oracle.named(p.name).detach() for p in parameters}


def assert_matches_oracle(grid, tmp_path, muon, loss_tolerance, weight_tolerance):
    runs = [stored(train(grid, tmp_path / backend, backend)) for backend in ("cpu", "reference")]
    for cell in grid.cells:
        losses, weights = train_oracle(cell, muon)
        start = cell.model.views(cell.model.initial(cell["seed"]))
        for run in runs:
            arrays = run[cell.id][1]
            np.testing.assert_allclose(arrays["losses"], losses, rtol=loss_tolerance)
            for name, ours in cell.model.views(torch.from_numpy(arrays["params"])).items():
                assert (ours - weights[name]).norm() <= weight_tolerance * (weights[name] - start[name]).norm(), name


@pytest.mark.parametrize(
    ("task", "model", "sweep"),
    [
        ("cap", "transformer", dict(phi="30,150", n="3,inf", noise_var=0.1)),
        ("cap", "transformer", dict(lr="1e-3,4e-3", clip="0,0.3", weight_decay=0.2, seed=7)),
        pytest.param("hcg", "transformer", dict(loss_on="all,labels"), marks=pytest.mark.slow),
        pytest.param("hcg", "mamba", dict(seeds=2), marks=pytest.mark.slow),
        pytest.param("hcg", "lstm", dict(direct_input=True, read_out="torch"), marks=pytest.mark.slow),
        ("cap", "mamba", dict(block="bare", seeds=2)),
        ("cap-classify", "lstm", dict(seeds=2)),
        ("garg", "gru", dict(curriculum="0,10")),
    ],
)
@pytest.mark.slow
def test_every_model_of_a_stack_matches_an_ordinary_module_under_adamw(task, model, sweep, tmp_path):
    # The keys' bias has no true gradient. With the usual eps, AdamW would turn its rounding error into whole steps.
    # The tolerances cover 60 steps of fp32 rounding against fp64. A weight's is relative to how far it moved.
    assert_matches_oracle(tiny(task, model, steps=STEPS, eps=1e-5, **sweep), tmp_path, False, 2e-4, 2e-3)


class FullPrecisionTorch:
    def __getattr__(self, name):
        return getattr(torch, "float64" if name == "bfloat16" else name)


def test_muon_matches_pytorchs_muon(tmp_path, monkeypatch):
    # Run PyTorch's Newton-Schulz steps in full precision, whichever way this version of torch casts to bf16.
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    monkeypatch.setattr(sys.modules["torch.optim._muon"], "torch", FullPrecisionTorch())
    assert_matches_oracle(tiny(steps=STEPS, eps=1e-5, optimiser="muon", seeds=2), tmp_path, True, 1e-3, 1e-2)


@pytest.mark.parametrize("backend", ["cpu", TRITON])
def test_attention_dropout_can_stay_on_in_evaluation_with_the_same_masks_on_every_backend(backend):
    def predictions(backend, **settings):
        (cell,) = tiny(dropout=0.3, layers=1, readout_std=1, **settings).cells
        stack = fresh_stack(replace(choose(backend, "fp32", cell), compiled=False), [cell])
        inputs = cell.task.draw(Random(0, Stream.TEST, range(1), 1)).inputs.repeat(7, 1, 1)  # more than a batch of 5
        return stack.predict(0, inputs.to(stack.engine.device)).cpu()

    dropped, plain = predictions("reference", test_dropout=True), predictions("reference")
    assert len(dropped.unique(dim=0)) == 7
    torch.testing.assert_close(plain, plain[:1].expand_as(plain))
    torch.testing.assert_close(predictions(backend, test_dropout=True), dropped, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(predictions(backend), plain, rtol=1e-4, atol=1e-4)


def test_dropout_draws_the_same_masks_on_the_cpu_and_reference_backends(tmp_path):
    def losses(backend, dropout):
        run = train(tiny(dropout=dropout, batch=19), tmp_path / f"{backend}{dropout}", backend)
        return next(iter(stored(run).values()))[1]["losses"]

    np.testing.assert_allclose(losses("cpu", 0.3), losses("reference", 0.3), rtol=1e-4)
    assert abs(losses("cpu", 0.3) / losses("cpu", 0) - 1).max() > 1e-2


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [0.1, 1, 1, 1]),
        ("linear", [0.1, 1, 0.5, 0.02]),
        ("cosine", [0.1, 1, 0.5, math.sin(0.01 * math.pi) ** 2]),
        ("inverse-sqrt", [0.1, 1, math.sqrt(10 / 76), math.sqrt(0.1)]),
    ],
)
def test_each_schedule_gives_the_expected_learning_rates(schedule, expected):
    (cell,) = tiny(steps=100, warmup=10, lr=1, schedule=schedule).cells
    assert learning_rates(cell.settings, range(100))[[0, 9, 75, 99]].tolist() == pytest.approx(expected)
