"""`Task.datasets` takes data in the forms that researchers have it, and trains on it as a plain loop would."""

import itertools
import pickle
import random
import shutil
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn import functional
from torch.utils.data import TensorDataset

import fasticl
from fasticl.backends.choose import choose
from fasticl.grid.fingerprint import fingerprints_match
from fasticl.store.code import check_datasets
from fasticl.tasks import datasets
from fasticl.training.cell_progress import CellProgress
from tests.helpers import ROOT, assert_same_cells, checkpoints, cli, edit, stop_after, train
from tests.study.loop import assert_trained_as_in_own_loop, backend_of, batch_of, grid_of
from tests.study.parts import Parity, Table

pytestmark = pytest.mark.usefixtures("no_figures")
FROM_A_FILE = """
from pathlib import Path

import numpy as np

import fasticl


def read(name):
    x = np.load(Path(__file__).parent / f"{name}.npy")
    return x, x[..., 0].cumsum(1)


class Stored(fasticl.Task):
    def datasets(self):
        return {"train": read("train"), "test": read("test")}
"""


def task_with(**sets):
    class Given(fasticl.Task):
        def datasets(self):
            return sets

    return Given()


def whole(task, name="train"):
    return datasets.datasets_of(task).prompts(name)


def as_written(task, seed):
    random.seed(seed)
    return task.datasets()


def unpadded(prompts):
    """Returns each prompt's tokens up to its label, with that label."""
    positions = torch.arange(prompts.inputs.shape[1])[prompts.read]
    assert (prompts.mask.sum(1) == 1).all()
    return [
        (inputs[: positions[mask.argmax()] + 1].tolist(), int(targets[mask.argmax()]))
        for inputs, targets, mask in zip(prompts.inputs, prompts.targets, prompts.mask)
    ]


@pytest.fixture
def stored_task(tmp_path):
    for name, seed in (("train", 0), ("test", 1)):
        np.save(tmp_path / f"{name}.npy", np.random.default_rng(seed).normal(size=(30, 6, 3)))
    (tmp_path / "stored.py").write_text(FROM_A_FILE)
    return f"{tmp_path}/stored.py:Stored"


def test_each_pass_has_every_sample_once_in_a_new_order():
    for cell in grid_of(Parity, seeds=2, batch=5).cells:
        passes = [
            [sample for step in range(first, first + 4) for sample in unpadded(batch_of(cell, step))]
            for first in (0, 4)
        ]
        assert sorted(passes[0]) == sorted(passes[1]) == sorted(as_written(Parity(), cell["seed"])["train"])
        assert passes[0] != passes[1]


@pytest.mark.parametrize("backend", ["cpu", "reference", "plain"])
def test_padded_samples_train_and_are_evaluated_as_unpadded_ones_in_a_plain_loop(backend, tmp_path):
    grid = grid_of(Parity, seeds=3, test_prompts=20)
    run = train(grid, tmp_path, backend)
    assert backend_of(run) == backend
    for cell in grid.cells:
        module = assert_trained_as_in_own_loop(run, cell, {"seed": cell["seed"]})
        for name, samples in as_written(Parity(), cell["seed"]).items():  # 'longer' has more than --test-prompts
            with torch.no_grad():
                logits = torch.stack([module(torch.tensor([bits]))[0, -1] for bits, _ in samples])
            expected = functional.cross_entropy(logits, torch.tensor([label for _, label in samples])).item()
            found = run.results().query("test == @name and seed == @cell['seed']")["loss"].item()
            assert found == pytest.approx(expected, rel=1e-3)
            assert sorted(unpadded(run.prompts(99, test=name, seed=cell["seed"]))) == sorted(samples)


def test_a_dataset_trains_on_the_hand_written_kernels():
    assert not choose("cpu", None, grid_of(Parity).cells[0]).fallback


def test_every_form_of_a_set_gives_the_same_prompts():
    x, y = np.arange(24).reshape(6, 4) % 5, np.arange(24).reshape(6, 4) % 3
    forms = [
        (torch.tensor(x), torch.tensor(y).int()),
        TensorDataset(torch.tensor(x), torch.tensor(y)),
        torch.utils.data.Subset(TensorDataset(torch.tensor(x), torch.tensor(y)), range(6)),
        list(zip(x, y)),
        [[a, b, [1] * 4] for a, b in zip(x.tolist(), y.tolist())],
        (x.tolist(), y.astype(np.uint8)),
        {"inputs": x, "targets": y},
        [{"inputs": a, "targets": b} for a, b in zip(x, y)],
        (pd.DataFrame(x), pd.DataFrame(y, columns=list("abcd"))),
        pd.DataFrame({"inputs": list(x), "targets": y.tolist()}, index=range(6, 0, -1)),
        pd.Series(list(zip(x, y)), index=range(5, -1, -1)),
    ]
    expected = whole(task_with(train=(x, y)))
    assert (expected.vocabulary, expected.classes, expected.inputs.tolist()) == (5, 3, x.tolist())
    for form in forms:
        torch.testing.assert_close(whole(task_with(train=form))[:2], expected[:2])


def test_only_the_positions_with_a_target_are_read():
    prompts = whole(task_with(train=[([1, 2, 3, 4, 5], [-100, 1, -100, 0, -100]), ([1, 2], [-100, 1], [1, 0.5])][:1]))
    assert (prompts.read, prompts.targets.tolist()) == (slice(1, 4, 2), [[1, 0]])
    x = np.ones((2, 3), np.float64)
    prompts = whole(task_with(train=(x, np.array([[np.nan, 1, 2], [3, 4, 5]]), np.array([[0, 1, 2], [1, 1, 1]]))))
    assert prompts.inputs.shape == (2, 3, 1) and prompts.mask[0].tolist() == [0, 1, 2]
    assert prompts.targets[0, 1:].tolist() == [1, 2] and prompts.targets.isfinite().all()


def test_a_single_label_goes_to_the_last_token_that_an_attention_mask_counts():
    samples = [([4, 5, 0, 0], 1, [1, 1, 0, 0]), ([4, 5, 6, 7], 2, [1, 1, 1, 1]), ([0, 0, 6, 7], 3, [0, 0, 1, 1])]
    assert unpadded(whole(task_with(train=samples))) == [([4, 5], 1), ([4, 5, 6, 7], 2), ([0, 0, 6, 7], 3)]


class Positive(fasticl.Task):
    def datasets(self):
        return {"train": [(torch.randn(2 + row % 3), 1 + torch.rand(())) for row in range(20)]}

    def loss(self, outputs, prompts):
        return (outputs[..., 0] - prompts.targets.log()).square()


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_padding_does_not_upset_a_loss_that_is_infinite_at_zero(backend, tmp_path):
    grid = grid_of(Positive)
    assert_trained_as_in_own_loop(train(grid, tmp_path, backend), grid.cells[0], loss=Positive().loss)


WITH_IGNORED = {
    "datasets": "def datasets(self): return {'train': [([1, 2, 3], [1, -100, 2]), ([1, 2, 3], [-100, 1, -100])]}",
    "sample": "def sample(self, rng): y = (x := rng.integers(3, 4)).where(x > 0, -100); "
    "return fasticl.Prompts(x, y, mask=y >= 0, vocabulary=3)",
}
PER_LABEL = {
    "loss": "def loss(self, outputs, prompts): return super().loss(outputs, prompts) / ({}).sum(1, True).clamp(min=1)",
    "test_metrics": "def test_metrics(self, prompts, outputs): return dict(labels=({}).sum(1))",
}


@pytest.mark.parametrize("source", WITH_IGNORED)
@pytest.mark.parametrize("method", PER_LABEL)
def test_code_that_looks_for_ignored_targets_is_sent_to_the_mask(source, method, tmp_path):
    def grid_counting(name, labels):
        members = f"    {WITH_IGNORED[source]}\n    {PER_LABEL[method].format(labels)}\n"
        (tmp_path / f"{name}.py").write_text(f"import fasticl\nclass Own(fasticl.Task):\n{members}")
        return train(grid_of(f"{tmp_path}/{name}.py:Own", steps=4), tmp_path / name, "reference")

    with pytest.raises(fasticl.UserCodeError, match=rf"Own\.{method}.*prompts\.mask"):
        grid_counting("wrong", "prompts.targets != -100")
    assert np.isfinite(grid_counting("right", "prompts.mask > 0").results()["loss"]).all()


def test_a_large_feature_does_not_hide_a_change_of_another():
    x = np.random.default_rng(0).normal(size=(2, 30, 4, 2)) + np.array([1e6, 0])
    x[1, ..., 0] = x[0, ..., 0]
    digests = [datasets.datasets_of(task_with(train=(each, np.ones(30)))).summaries["train"].digest for each in x]
    assert not fingerprints_match(*digests)


def test_a_dataset_that_draws_as_it_is_read_is_seeded_and_keeps_its_extras():
    class Drawn(fasticl.Task):
        def datasets(self):
            return {"train": Table()}

    with warnings.catch_warnings(action="ignore"):
        first, again, other = (whole(grid_of(Drawn, seed=seed).cells[0].task) for seed in (0, 0, 1))
    assert torch.equal(first.inputs, again.inputs) and not torch.equal(first.inputs, other.inputs)
    assert first.extras["index"].tolist() == list(range(30))


def test_datasets_is_called_once_for_each_seed_and_setting_and_once_more_to_check_it(tmp_path, capsys):
    source = "import fasticl\nclass Loud(fasticl.Task):\n    size: int = 4\n    def datasets(self):\n"
    source += "        print('called')\n        return {'train': [([i % 2] * 9, i % 2) for i in range(self.size)]}\n"
    (tmp_path / "loud.py").write_text(source)
    train(
        grid_of(f"{tmp_path}/loud.py:Loud", size=[4, 6], seeds=2, lr=[0.01, 0.02], evals=2), tmp_path / "run", "plain"
    )
    assert capsys.readouterr().out.count("called") == 4 + 1


def test_sets_that_are_dropped_from_memory_are_made_again(tmp_path, monkeypatch):
    kept = train(grid_of(Parity, seeds=2), tmp_path / "kept")
    monkeypatch.setattr(datasets, "_KEPT_BYTES", 0)
    assert_same_cells(train(grid_of(Parity, seeds=2), tmp_path / "dropped"), kept)
    assert len(datasets.Datasets._kept) == 1


def test_an_interrupted_run_resumes_exactly(tmp_path):
    grid = grid_of(Parity, steps=20, evals=4)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stop_after(patch, CellProgress, "record_losses", 2)
        train(grid, tmp_path / "resumed")
    assert 0 < checkpoints(tmp_path / "resumed")[0] < 20
    assert_same_cells(train(grid_of(Parity, steps=20, evals=4), tmp_path / "resumed"), train(grid, tmp_path / "whole"))


def test_train_prompts_takes_a_random_part_of_the_training_set():
    small, large = grid_of(Parity, train_prompts=[5, 10], batch=10).cells
    samples = [{repr(sample) for sample in unpadded(batch_of(cell, 0))} for cell in (small, large)]
    assert len(samples[0]) == 5 and samples[0] < samples[1]
    with pytest.raises(fasticl.SettingsError, match="has only 20"):
        grid_of(Parity, train_prompts=21)


@pytest.mark.parametrize("change", [1e-3, "swap"])
def test_a_changed_training_file_is_refused_and_rounding_is_not(change, stored_task, tmp_path):
    train(grid_of(stored_task), tmp_path / "run")
    x = np.load(tmp_path / "train.npy")
    np.save(tmp_path / "train.npy", x * (1 + 1e-7 * np.sin(x * 1e4)))
    train(grid_of(stored_task), tmp_path / "run")
    if change == "swap":
        x[[28, 29]] = x[[29, 28]]
    else:
        x[29, 5, 2] += change
    np.save(tmp_path / "train.npy", x)
    with pytest.raises(fasticl.RunFolderError, match=r"other data than Stored\.datasets"):
        train(grid_of(stored_task), tmp_path / "run")


def test_a_changed_or_new_test_set_is_evaluated_without_training(stored_task, tmp_path):
    before = train(grid_of(stored_task, evals=2), tmp_path / "run").results()
    x = np.load(tmp_path / "test.npy")
    x[29] *= 3
    np.save(tmp_path / "test.npy", x)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CellProgress, "record_losses", None)
        after = train(grid_of(stored_task, evals=2), tmp_path / "run").results()
        assert after["loss"][0] == before["loss"][0] and after["loss"][1] != before["loss"][1]
        edit(tmp_path / "stored.py", '"test": read("test")', '"test": read("test"), "again": read("test")')
        training = train(grid_of(stored_task, evals=2), tmp_path / "run").table("training")
    assert training["test"].tolist() == ["train", "test", "again"] * 2


def test_folders_with_other_data_do_not_merge_and_other_seeds_do(stored_task, tmp_path):
    first = train(grid_of(Parity), tmp_path / "first")
    assert first.merge(train(grid_of(Parity, seed=1), tmp_path / "second").path) == 1
    run = train(grid_of(stored_task), tmp_path / "run")
    shutil.copy(tmp_path / "train.npy", tmp_path / "old.npy")
    np.save(tmp_path / "train.npy", 2 * np.load(tmp_path / "old.npy"))
    with pytest.raises(fasticl.RunFolderError, match="cannot be merged"):
        run.merge(train(grid_of(stored_task, lr=0.02), tmp_path / "other").path)


def test_a_worker_that_reads_other_data_stops(stored_task, tmp_path):
    grid = grid_of(stored_task)
    folder = train(grid, tmp_path / "run").data.folder
    check_datasets(folder, pickle.loads(pickle.dumps(grid.cells)))
    np.save(tmp_path / "test.npy", 2 * np.load(tmp_path / "test.npy"))
    with pytest.raises(fasticl.UserCodeError, match="gives other data on"):
        check_datasets(folder, pickle.loads(pickle.dumps(grid.cells)))


def test_eval_makes_the_sets_again_with_other_settings(tmp_path):
    run = train(grid_of(Parity), tmp_path)
    table = run.evaluate(set={"longest": [9, 14]})
    assert table.query("set_longest == 9")["loss"].tolist() == pytest.approx(run.results()["loss"].tolist())
    assert table.query("test == 'train'")["loss"].nunique() == 2


def test_test_prompts_that_are_in_the_training_set_are_reported():
    class Leaky(fasticl.Task):
        def datasets(self):
            train = [([0, 1], 1), ([0, 1, 0], 1), ([1, 1, 1, 1], 0)]
            return {"train": train, "test": [([0, 1], 1), ([0, 1, 0, 0], 1), ([0], 0)], "clean": [([1, 0], 1)]}

    with pytest.warns(UserWarning) as caught:
        grid_of(Leaky)
    (message,) = [str(warning.message) for warning in caught]
    assert message.startswith("1 of the 3 prompts of 'test' are also in the training set")


class Endless(torch.utils.data.Dataset):
    def __len__(self):
        return 10**9

    def __getitem__(self, index):
        assert index == 0, "it must be refused at once"
        return [1, 2], [1, 0]


GOOD = ([1, 2], [1, 0])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "is empty"),
        ([GOOD, ([], [])], "empty inputs in sample 1"),
        ([GOOD, ([1, 2, 3], [2, 3])], "3 tokens in sample 1, but targets of length 2"),
        ([([[1.0, 2.0], [3.0]], 1.0)], "rows have different lengths"),
        ([(np.ones((2, 3)), 1.0), (np.ones((2, 4)), 1.0)], r"shape \[2, 4\] in sample 1"),
        ((np.ones((3, 2)), np.ones(4)), "inputs 3, targets 4"),
        ([([1.0, 2.0], 1.0), ([1.0, np.nan], 1.0)], "NaN or infinite in sample 1"),
        ([([1e300], 1.0)], "NaN or infinite in sample 0"),
        ([([1.0, 2.0], np.inf)], "target that is NaN or infinite"),
        ([([1, -2], 1)], "negative token"),
        ([([1, 2], [1, -1])], "use -100"),
        ([([1, 2], [-100, -100])], "no target"),
        ([(*GOOD, [1, -1])], "negative or non-finite weight"),
        ([("abc", 1)], "Convert text"),
        ([(np.ones((2, 3), int), 1)], "Each must be integers"),
        ([{"input_ids": [1], "labels": [1]}], "the keys 'input_ids', 'labels'"),
        ([GOOD, (*GOOD, [1, 1])], "mask in sample 1"),
        ([{"inputs": [1], "targets": 1, "w": [1] * size} for size in (1, 2)], "shapes of the extra 'w'"),
        ([([1, 1 << 40], 1)], "the limit is 1,048,575"),
        (itertools.repeat(GOOD), "islice"),
        (Endless(), "1,000,000,000 samples"),
        ([([1] * 20_000, 1), *[([1], 1)] * 20_000], "after padding"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_data_is_refused_with_its_cause(data, message):
    with pytest.raises(fasticl.UserCodeError, match=rf"Given\.datasets.*{message}"):
        task_with(train=data).layout()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return [([1], 1)]", "has 'train'"),
        ("return {'train': [([1], 1)], 'test': [([1.0], 1)]}", "in 'test', but of torch.int64"),
        ("return {'train': [(np.random.default_rng().normal(size=3), 1)]}", "different data for the same seed"),
        ("return {'train': np.load('absent.npy')}", "bad.py:5, in datasets: FileNotFoundError"),
        ("return {'train': [([1], 1), ([1, 1], 1)]}\n    may_look_ahead = True", "could see the padding"),
        (
            "return {}\n    def sample(self, rng): return fasticl.Prompts(x := rng.normal(2, 1), x)",
            "ignored beside sample",
        ),
    ],
)
def test_a_faulty_method_is_refused_before_training(body, message, tmp_path):
    source = f"import numpy as np\nimport fasticl\nclass Bad(fasticl.Task):\n    def datasets(self):\n        {body}\n"
    (tmp_path / "bad.py").write_text(source)
    result = cli("train-grid --task", f"{tmp_path}/bad.py:Bad", "--out", tmp_path / "run")
    assert result.exit_code and message in " ".join(result.output.split()) and not (tmp_path / "run").exists()


def test_sample_prints_a_datasets_first_batch(stored_task):
    assert cli("sample --count 1 --task", stored_task).output.count("->") == 6


@pytest.mark.slow
@pytest.mark.posix
@pytest.mark.parametrize("executor", ["ray", "slurm"])
def test_a_clusters_workers_use_the_same_data_and_optimiser_and_report_back(executor, stored_task, tmp_path):
    pytest.importorskip({"ray": "ray", "slurm": "submitit"}[executor])
    grid = grid_of(stored_task, optimiser=f"{ROOT}/docs/examples/lion.py:Lion", seeds=2, evals=2)
    how, seen = dict(slurm={"cluster": "local"}) if executor == "slurm" else {}, []
    run = train(grid, tmp_path / executor, executor=executor, workers=1, callback=seen.append, **how)
    assert_same_cells(run, train(grid, tmp_path / "here"))
    assert sorted((each.name, each.step) for each in seen) == [(f"seed={i}", step) for i in (0, 1) for step in (4, 8)]
