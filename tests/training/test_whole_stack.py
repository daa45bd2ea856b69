"""A stack's models are evaluated together, and their files are written while the next stack trains."""

import dataclasses
import threading

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

import fasticl
from fasticl.backends import memory
from fasticl.backends.choose import by_shape, fresh_stack
from fasticl.backends.plain import PlainStack
from fasticl.backends.reference import ReferenceStack
from fasticl.backends.stack import Engine
from fasticl.errors import RunFolderError, UserCodeError
from fasticl.tasks.prompts import Layout
from fasticl.tasks.training_set import TRAINED_ON, draw_against_constant
from fasticl.training import cell_progress
from fasticl.training.convergence import PromptLosses
from fasticl.training.evaluation import evaluate_stack
from tests.helpers import ROOT, stored, tiny, train

MY_CAP = f"{ROOT}/docs/examples/my_cap.py:MyCap"
USER_MODEL = f"{ROOT}/docs/examples/my_models.py:Transformer"
LOSSES = np.ones(30, np.float32)


class OpCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, arguments=(), named=None):
        self.count += 1
        return op(*arguments, **(named or {}))


def final_evaluations(stack):
    outcomes = dict(evaluate_stack(stack, dict.fromkeys(range(len(stack.cells)), LOSSES), 30, ""))
    return [outcomes[index].test for index in range(len(stack.cells))]


@pytest.mark.parametrize(
    ("backend", "task", "settings", "few", "many"),
    [
        ("triton", "cap", {}, dict(phi="30,60"), dict(phi="30,60,90", n="2,inf", seeds=3)),
        ("reference", "cap", dict(noise_var=0.1), dict(phi="30,60"), dict(phi="30,60,90", n="2,inf", seeds=3)),
        ("triton", "hcg", dict(model="mamba"), dict(seeds=2), dict(seeds=3, disparity="1,2,3", lr="0.1,0.2")),
        ("reference", "markov", dict(length=6), dict(seeds=3), dict(seeds=6, lr="0.1,0.2")),
        ("reference", "garg", {}, dict(seeds=3), dict(seeds=9)),
        ("reference", MY_CAP, dict(model=USER_MODEL, examples=4), dict(seeds=3), dict(seeds=9)),
    ],
)
@pytest.mark.triton
def test_the_op_count_of_an_evaluation_does_not_grow_with_the_stack(backend, task, settings, few, many):
    from fasticl_kernels.gpu.launch import record

    def ops(sweep):
        stack = fresh_stack(Engine(backend), tiny(task, layers=1, **settings, **sweep).cells)
        with record(dry=True), np.errstate(all="ignore"):
            final_evaluations(stack)  # a task makes its tables once
            with OpCounter() as seen:
                final_evaluations(stack)
        return seen.count

    assert 0 < ops(many) <= ops(few)


class Looping(fasticl.Task):
    """A task whose `sample` cannot run under vmap."""

    def sample(self, rng):
        x = rng.normal(3, 2) + rng.seed % 7
        return fasticl.Prompts(x, x[..., 0] + int(rng.seed), mask=x[..., 1] > 0)


class Sorting(fasticl.Task):
    """A task whose metric cannot run under vmap."""

    def sample(self, rng):
        x = rng.normal(3, 2)
        return fasticl.Prompts(x, x[..., 0])

    def test_metrics(self, prompts, outputs):
        return {"high": outputs[..., 0] > float(outputs.median())}


@pytest.mark.parametrize(
    ("backend", "task", "settings"),
    [
        ("reference", "cap", dict(phi="30,120", n="3,inf", noise_var="0,0.3", band_step=90)),
        pytest.param("reference", "cap", dict(pole_only=True, dropout=0.2, test_dropout=True), marks=pytest.mark.slow),
        ("reference", "hcg", dict(loss_on="all,unindexed", sampling="iid,opt-t", train_classes="2,5")),
        ("reference", "cap-classify", dict(phi="30,120")),
        ("reference", "mqar", dict(vocab=16, pairs=2, length=10)),
        ("reference", "markov", dict(length=6, n=3)),
        ("reference", "bursty", dict(n=5)),
        ("reference", Looping, {}),
        ("reference", Sorting, {}),
        pytest.param("triton", "cap", dict(n=3, noise_var=0.3, band_step=90), marks=pytest.mark.slow),
        pytest.param("triton", "hcg", dict(rows=2), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_each_model_gets_the_results_that_it_gets_alone_in_a_plain_loop(backend, task, settings, monkeypatch):
    monkeypatch.setattr(Layout, "test_chunk", 4)  # so that an evaluation has a second chunk
    # A dropout mask depends on a prompt's index in its batch, and a plain loop does not batch conditions together.
    has_dropout = "dropout" in settings
    for cells in by_shape(tiny(task, layers=1, seeds=3, test_prompts=6, batch=1, **settings).cells):
        stack = fresh_stack(Engine(backend), cells)
        for index, found in list(enumerate(final_evaluations(stack)))[:: 1 + len(cells) // 8]:
            cell = cells[index]
            alone = fresh_stack(Engine("reference"), [cell]) if has_dropout else PlainStack.from_stack(stack, index)
            tables, scores = cell.task.evaluate(alone.predictor(0, 6), cell.layout)
            early, late = cell.task.early_and_late(alone.predictor(0, 16))
            (ours, our_form), (theirs, their_form) = map(
                tree_flatten, ([found["tables"], found["scores"]], [tables, scores])
            )
            assert our_form == their_form
            assert ours == [x if isinstance(x, str) else pytest.approx(x, 1e-3, 1e-6, nan_ok=True) for x in theirs]
            batch = cell.task.draw_convergence_batch(alone.predictor(0, 16).whole())
            if cell.train_prompts:
                batch = draw_against_constant(
                    cell.task, TRAINED_ON, alone.predictor(0, min(16, cell.train_prompts)).whole()
                )
            elif cell.pairing.task.code:
                chunk = dataclasses.replace(alone.predictor(0, 16).whole(), first=1)
                batch = draw_against_constant(cell.task, cell["steps"] - 1, chunk)
            measured = batch.measure(alone.predict(0, batch.inputs))
            prompt_losses = PromptLosses(*(measured[name].numpy() for name in PromptLosses._fields))
            early, late = (part.numpy()[: 16 * cell.task.learns_in_context] for part in (early, late))
            assert found["marks"] == prompt_losses.convergence_flags(LOSSES, early, late)


class WrongForOneSeed(fasticl.Task):
    def sample(self, rng):
        x = rng.normal(3, 2)
        return fasticl.Prompts(x, x[..., 0] / (rng.training | (rng.seed != 2)))


def test_invalid_prompts_of_one_seed_are_reported_when_a_stack_is_sampled_together():
    with pytest.raises(UserCodeError, match="targets that hold NaN or infinity"):
        final_evaluations(fresh_stack(Engine("reference"), tiny(WrongForOneSeed, seeds=4).cells))


def test_non_finite_outputs_of_one_model_do_not_affect_the_evaluation_of_the_others():
    stack = fresh_stack(Engine("reference"), tiny(model=USER_MODEL, layers=1, seeds=3).cells)
    healthy = final_evaluations(stack)
    stack.buffers.state.params[1] = torch.nan
    outcomes = dict(evaluate_stack(stack, dict.fromkeys(range(3), LOSSES), 30, ""))
    assert [outcomes[index].all_finite for index in range(3)] == [True, False, True]
    assert [outcomes[index].test for index in (0, 2)] == healthy[::2]
    assert [bool(outcomes[index].sample()[1].isnan().all()) for index in range(3)] == [False, True, False]


def test_a_stacks_files_are_written_while_the_next_one_trains(monkeypatch, tmp_path):
    grid, second_stack = tiny(seeds=4, layers=1, steps=6), threading.Event()
    write, advance = cell_progress.write_cell, ReferenceStack.advance
    monkeypatch.setattr(memory, "stack_size", lambda *_: 2)
    expected = stored(train(grid, tmp_path / "expected", "reference"))

    def late_write(*arguments):
        assert second_stack.wait(20)
        write(*arguments)

    def noting_advance(self, start, stop):
        if self.cells[0]["seed"] == 2 and start > 0:
            second_stack.set()
        return advance(self, start, stop)

    monkeypatch.setattr(cell_progress, "write_cell", late_write)
    monkeypatch.setattr(ReferenceStack, "advance", noting_advance)
    for cell_id, (record, arrays) in stored(train(grid, tmp_path / "late", "reference")).items():
        assert record == expected[cell_id][0]
        np.testing.assert_array_equal(arrays["params"], expected[cell_id][1]["params"])


def test_a_write_that_fails_in_the_background_ends_the_run_with_its_message(monkeypatch, tmp_path):
    def full(*_):
        raise RunFolderError("No space is left.")

    monkeypatch.setattr(cell_progress, "write_cell", full)
    with pytest.raises(RunFolderError, match="No space"):
        train(tiny(seeds=2, layers=1, steps=2), tmp_path, "reference")
