"""Code that names the machine's GPU gives the numbers that it gives on a laptop."""

import copy
import importlib
import runpy

import pytest
import torch

from fasticl.backends import choose, traced_sampler
from fasticl.backends.stack import Engine
from fasticl.errors import UserCodeError
from fasticl.training.cell_progress import CellProgress
from fasticl.usercode import gpu_names
from fasticl.usercode.cpu_for_gpu import CpuForGpu
from fasticl.usercode.excerpt import Excerpt
from tests.device.fake import NAME
from tests.device.worker import ENGINES, as_the_gpu, assert_same_runs, assert_same_tables, in_worker, path_of
from tests.helpers import ROOT, checkpoints, stop_after, tiny, train
from tests.plain_loop import Sums

FILE = ROOT / "tests/device/gpu_code.py"
slow = pytest.mark.slow


def short(task=f"{FILE}:OnTheDevice", model=f"{FILE}:MovesItself"):
    return tiny(task, model, steps=4, evals=2, warmup=1, batch=2, test_prompts=4, eps=1e-4)


def imported(folder, patch):
    """Imports a copy of the file as the user's program does, so that its table is really on the device."""
    (folder / f"{folder.name}.py").write_bytes(FILE.read_bytes())
    patch.syspath_prepend(folder)
    code = importlib.import_module(folder.name)
    assert code.TABLE.device.type == NAME
    return code


@pytest.mark.parametrize("given_as", ["file", pytest.param("classes", marks=slow)])
@in_worker
def test_training_resuming_evaluating_and_the_trained_module_are_as_on_a_laptop(given_as, tmp_path):
    requests = dict(probe="sizes"), dict(set={"scale": [3]})
    theirs = train(short(), tmp_path / "laptop", "plain")
    expected, inputs = [theirs.evaluate(backend="plain", **options) for options in requests], theirs.prompts(2).inputs
    outputs = theirs.model()(inputs)
    with as_the_gpu() as patch:
        code = imported(tmp_path, patch) if given_as == "classes" else None
        grid = short(code.OnTheDevice, code.MovesItself) if code else short()
        with patch.context() as interruption, pytest.raises(KeyboardInterrupt):
            stop_after(interruption, CellProgress, "record_losses", 1)
            train(grid, tmp_path / "gpu", "auto")
        assert checkpoints(tmp_path / "gpu") == [2]
        ours = train(grid, tmp_path / "gpu", "auto")
        assert path_of(ours) == ("reference", "")
        assert code or traced_sampler.traced_sampler(grid.cells, NAME)
        for options, table in zip(requests, expected):
            assert_same_tables(ours.evaluate(**options), table)
        module = ours.model()
        assert module.last(torch.ones(4)).is_cpu
        moved = copy.deepcopy(module).to(NAME)
        torch.testing.assert_close(moved(inputs.to(NAME)).cpu(), outputs, rtol=1e-3, atol=1e-4)
        torch.testing.assert_close(module(inputs), outputs, rtol=1e-3, atol=1e-4)
    assert_same_runs(ours, theirs)


@slow
@in_worker
def test_a_checkpointed_block_may_name_the_gpu(tmp_path):
    theirs = train(short(Sums, f"{FILE}:Recomputes"), tmp_path / "laptop", "plain")
    with as_the_gpu() as patch:
        ours = train(short(Sums, imported(tmp_path, patch).Recomputes), tmp_path / "gpu", "plain")
    assert path_of(ours) == ("plain", "")
    assert_same_runs(ours, theirs)


@slow
@in_worker
def test_the_cpu_backends_train_such_code_on_a_machine_with_a_gpu(tmp_path):
    theirs = train(short(), tmp_path / "laptop", "plain")
    with as_the_gpu(is_used=False) as patch:
        patch.setitem(ENGINES, "cpu", Engine("cpu"))
        ours = train(short(), tmp_path / "gpu", "cpu")
    assert path_of(ours)[0] == "cpu"
    assert_same_runs(ours, theirs)


@slow
@in_worker
def test_a_script_may_keep_a_table_on_the_gpu_without_its_class_naming_one(tmp_path):
    (script := tmp_path / "script.py").write_text(
        f"import torch, fasticl\nTABLE = torch.arange(4.0).to('{NAME}')\n"
        "class Scaled(fasticl.Task):\n"
        "    def sample(self, rng):\n"
        "        x = rng.normal(4, 1)\n"
        "        return fasticl.Prompts(x, x[..., 0] * TABLE)\n"
        "grid = fasticl.Grid(Scaled, preset='laptop', steps=1, warmup=0, batch=2, test_prompts=2, width=8, layers=1)\n"
        "run = fasticl.train(grid, __file__ + '.run', backend='plain', draw=False, quiet=True)\n"
    )
    with as_the_gpu():
        prompts = runpy.run_path(str(script), run_name="__main__")["run"].prompts(2)
    assert prompts.targets.equal(prompts.inputs[..., 0] * torch.arange(4))


@in_worker
def test_no_mode_is_entered_on_a_laptop_or_for_code_that_names_no_gpu():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CpuForGpu, "__enter__", lambda _: pytest.fail("the mode was entered"))
        assert choose.choose("plain", None, short().cells[0]).device == "cpu"
        with as_the_gpu():
            careless = (f"{FILE.with_name('laptop_code.py')}:{name}" for name in ("Careless", "Small"))
            assert choose.choose("plain", None, short(*careless).cells[0]).device == NAME


@in_worker
def test_every_way_of_naming_a_gpu_gives_the_cpu_and_a_write_reaches_its_tensor():
    x, table = torch.ones(2), torch.zeros(2, device=NAME)
    with CpuForGpu():
        made = x.cuda(), x.to(0), x.to("cuda:1", torch.half), x.to(device=torch.device("cuda")), x.to(table), table + 1
        table += x
        assert all(tensor.is_cpu for tensor in made) and torch.ones(1, device="meta").is_meta
        assert torch.empty((0,), device=NAME).device.type == NAME  # as `torch.load` needs
    assert (table.device.type, table.tolist()) == (NAME, [1, 1])


@in_worker
def test_a_module_that_runs_only_on_a_gpu_is_refused_before_training(tmp_path):
    text = FILE.read_text().replace(
        "        x = self.change(", "        assert not x.is_cpu, 'needs a GPU'\n        x = ("
    )
    (file := tmp_path / "only.py").write_text(text)
    with as_the_gpu(is_used=False), pytest.raises(UserCodeError, match="in forward: AssertionError: needs a GPU"):
        train(short(Sums, f"{file}:MovesItself"), tmp_path / "run", "auto")


def test_the_stored_copy_of_a_scripts_device_is_the_cpu_on_a_laptop(monkeypatch):
    monkeypatch.setattr(gpu_names, "has_gpu", lambda: True)
    (excerpt := Excerpt("")).bind("devices", {"cuda": "cuda", "second": torch.device("cuda:1")})
    for is_available, first, second in ((True, "cuda", "cuda:1"), (False, "cpu", "cpu")):
        monkeypatch.setattr(torch.cuda, "is_available", lambda found=is_available: found)
        exec(excerpt.text(), scope := {})
        assert scope["devices"] == {"cuda": first, "second": torch.device(second)}
