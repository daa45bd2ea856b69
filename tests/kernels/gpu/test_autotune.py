"""Autotuning of tile sizes, with a fake GPU and a fake timer that reads the recorded launches."""

import json
from functools import partial

import pytest
import torch
from torch._subclasses import FakeTensorMode

from fasticl_kernels.checks import errors, results, tolerance
from fasticl_kernels.examples import OPS, Shape, example

triton = pytest.importorskip("triton")
from fasticl_kernels.gpu import autotune, tuning  # noqa: E402
from fasticl_kernels.gpu.launch import record  # noqa: E402

SHAPE = Shape(length=99, width=128, heads=8, hidden=512)
REAL_GPU_NAME = autotune.gpu_name


@pytest.fixture(autouse=True)
def fake_gpu(monkeypatch):
    monkeypatch.setattr(tuning, "tuned", {})
    monkeypatch.setattr(autotune, "_proposals", {})
    monkeypatch.setattr(autotune, "gpu_name", lambda: "GPU A")
    monkeypatch.delenv("FASTICL_AUTOTUNE", raising=False)


def work(shape=SHAPE, name="norm_linear", dtype=torch.bfloat16):
    return partial(results, name, OPS[name][0], example(name, shape, dtype, "meta"))


def tune(make_work, folder, build, timer, first_fault=lambda: None):
    """Tunes, and adopts the result after a check that passes by default."""
    autotune.tune(make_work, folder, build, timer)
    return autotune.adopt({"a case": make_work()}, first_fault, lambda _: None)


def restart():
    """Forgets what a new process would not know."""
    tuning.tuned.clear()
    autotune._proposals.clear()


def constants(call):
    with record() as launches:
        call()
    return {launch.name: launch.constants for launch in launches}


def likes_small_tiles(call):
    return sum(each.get("BLOCK_ROWS", 0) + each.get("BLOCK_N", 0) for each in constants(call).values())


def never(*_):
    raise AssertionError("nothing should be run")


def test_the_faster_tiles_are_used_and_a_tie_keeps_the_default(tmp_path):
    default = constants(work())["norm_linear_forward"]
    tune(work, tmp_path, list, likes_small_tiles)
    assert constants(work())["norm_linear_forward"] == default | {"BLOCK_ROWS": 32, "BLOCK_N": 32}


def test_every_timed_variant_is_compiled_beforehand_in_one_of_two_batches(tmp_path):
    batches, timed = [], set()

    def timer(call):
        with record() as launches:
            call()
        timed.update(launch.variant for launch in launches)
        assert timed <= {launch.variant for batch in batches for launch in batch}
        return likes_small_tiles(call)

    tune(work, tmp_path, batches.append, timer)
    assert len(batches) == 2 and len(timed) > 20


def test_another_process_with_another_stack_reads_the_same_tiles_and_times_nothing(tmp_path):
    tune(work, tmp_path, list, likes_small_tiles)
    first = constants(work())
    restart()
    assert constants(work()) != first

    larger = partial(work, SHAPE._replace(models=50))
    tune(larger, tmp_path, list, never)
    assert constants(larger()) == first


@pytest.mark.parametrize("change", ["gpu", "triton", "dtype", "width", "damaged", "impossible", "unchecked"])
def test_tuning_runs_again_when_the_cached_result_does_not_apply(tmp_path, monkeypatch, change):
    tune(work, tmp_path, list, likes_small_tiles)
    restart()
    if change == "gpu":
        monkeypatch.setattr(autotune, "gpu_name", lambda: "GPU B")
    if change == "triton":
        monkeypatch.setattr(triton, "__version__", "99.0")
    for path in list(tmp_path.iterdir()):
        stored = json.loads(path.read_text())
        impossible = stored | {"tiles": stored["tiles"] | {"BLOCK_ROWS": 0}}
        texts = {"damaged": "{", "impossible": json.dumps(impossible), "unchecked": json.dumps(stored["tiles"])}
        path.write_text(texts.get(change, json.dumps(stored)))
    other = {"dtype": partial(work, dtype=torch.float16), "width": partial(work, SHAPE._replace(width=120))}
    make = other.get(change, work)
    default = constants(make())

    tune(make, tmp_path, list, lambda _: 1.0)
    assert constants(make()) == default
    restart()
    tune(make, tmp_path, list, never)


def test_tiles_that_do_not_fit_the_gpu_are_skipped(tmp_path):
    def likes_large_tiles(call):
        if constants(call)["norm_linear_forward"]["BLOCK_ROWS"] > 64:
            raise triton.OutOfResources(200_000, 100_000, "shared memory")
        return 1 / likes_small_tiles(call)

    tune(work, tmp_path, list, likes_large_tiles)
    found = constants(work())["norm_linear_forward"]
    assert (found["BLOCK_ROWS"], found["BLOCK_N"]) == (64, 128)


@pytest.mark.parametrize("first_is_right", [True, False])
def test_two_processes_that_tune_concurrently_both_use_the_first_result_if_it_passes(tmp_path, first_is_right):
    default = constants(work())
    autotune.tune(work, tmp_path, list, lambda _: 1.0)
    second = dict(autotune._proposals)
    restart()
    tune(work, tmp_path, list, likes_small_tiles)
    first = constants(work())
    restart()
    autotune._proposals.update(second)

    tune(work, tmp_path, list, never, lambda: None if first_is_right or constants(work()) == default else "wrong")
    assert first != default and constants(work()) == (first if first_is_right else default)
    assert any(tmp_path.iterdir()) == first_is_right


def test_tiles_are_neither_used_nor_stored_until_their_check_has_passed(tmp_path):
    default, checked = constants(work()), []

    def interrupted():
        checked.append(constants(work()))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tune(work, tmp_path, list, likes_small_tiles, interrupted)
    assert checked[0] != default and constants(work()) == default and not any(tmp_path.iterdir())

    assert tune(work, tmp_path, list, never, lambda: checked.append(constants(work())) or "wrong") == "wrong"
    assert checked[1:] == [checked[0], default] and tuning.tuned == {} and not any(tmp_path.iterdir())


@pytest.mark.parametrize("obstacle", ["interpreter", "capture", "fake", "off"])
def test_nothing_is_tuned_where_nothing_can_be_timed(tmp_path, monkeypatch, obstacle):
    monkeypatch.setattr(autotune, "gpu_name", REAL_GPU_NAME)
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    with FakeTensorMode() if obstacle == "fake" else torch.no_grad():
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "GPU A")
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: obstacle == "capture")
        monkeypatch.setenv("TRITON_INTERPRET", str(int(obstacle == "interpreter")))
        monkeypatch.setenv("FASTICL_AUTOTUNE", str(int(obstacle != "off")))
        autotune.tune(never, tmp_path, list, never)
        assert (autotune.gpu_name() == "GPU A") == (obstacle == "off")
    assert tuning.tuned == {}


@pytest.mark.slow
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("name", ["flat_blocks", "norm_linear", "linear_residual", "norm_mlp"])
def test_the_smallest_and_largest_candidate_tiles_give_the_right_values(device, tmp_path, name, sign):
    shape = Shape(models=1, batch=1, length=70, width=40, hidden=72)
    make = partial(work, shape, name, torch.float16)
    default = constants(make())
    tune(make, tmp_path, list, lambda call: likes_small_tiles(call) ** sign)
    assert constants(make()) != default
    assert max(errors(name, example(name, shape, torch.float16, device))) <= tolerance(name, torch.float16)
