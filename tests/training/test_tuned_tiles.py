"""A tuned tile that gives wrong numbers. The GPU and the timer are fake; the kernels and their check are real."""

import dataclasses

import numpy as np
import pytest
import torch

import fasticl
from fasticl.backends.choose import verify_engine
from fasticl.backends.gpu import fused_models, self_check
from fasticl.backends.gpu.triton_stack import TritonStack
from fasticl.backends.stack import Engine
from fasticl_kernels import checks
from tests.helpers import Listener, cli, stored, tiny, train

pytest.importorskip("triton")
from fasticl_kernels.gpu import autotune, blocks, tuning
from fasticl_kernels.gpu.launch import record

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="it needs Triton's interpreter")
GRID = dict(layers=1, steps=2, batch=2, test_prompts=2, warmup=0)


def is_favourite(name, constants):
    return name == "block_mlp_forward" and constants["BLOCK_ROWS"] == 16


def timer(work):
    with record(dry=True) as launches:
        work()
    return 0.5 if any(is_favourite(launch.name, launch.constants) for launch in launches) else 1.0


def miscompile_the_favourite(monkeypatch):
    launch = blocks.launch

    def faulty(kernel, programs, reads, writes, *scalars, **constants):
        launch(kernel, programs, reads, writes, *scalars, **constants)
        if is_favourite(kernel.__name__, constants):
            writes[0].mul_(1.5)

    monkeypatch.setattr(blocks, "launch", faulty)


def restart():
    for known in (tuning.tuned, autotune._proposals, self_check._passed):
        known.clear()


def stored_rows():
    """Returns the stored BLOCK_ROWS of `block_mlp_forward`, whose default is 32."""
    (file,) = [file for file, _ in autotune._proposals.values() if "'block_mlp'" in file.choice]
    return file.read()["BLOCK_ROWS"]


@pytest.fixture
def verify(monkeypatch, tmp_path):
    """Returns a `verify_engine` that treats the interpreter as a GPU."""
    check, calls, one_layer_step = checks.check, TritonStack.calls, fused_models.one_layer_step
    monkeypatch.setattr(self_check, "cache_folder", lambda: tmp_path)
    monkeypatch.delenv("FASTICL_AUTOTUNE", raising=False)
    monkeypatch.setattr(tuning, "tuned", {})
    monkeypatch.setattr(autotune, "_proposals", {})
    monkeypatch.setattr(autotune, "gpu_name", lambda: "GPU A")
    monkeypatch.setattr(autotune, "milliseconds", timer)
    monkeypatch.setattr(self_check, "_passed", set())
    monkeypatch.setattr(self_check, "_SEQUENCES", {})
    monkeypatch.setattr(fused_models, "_MIN_TUNED_WIDTH", 1)
    monkeypatch.setattr(fused_models, "one_layer_step", lambda cell, _: one_layer_step(cell, Engine("triton"), 1))
    monkeypatch.setattr(checks, "check", lambda case, _: check(case, "cpu"))
    monkeypatch.setattr(TritonStack, "calls", lambda _, *rest: calls(Engine("triton"), *rest))

    def as_on_a_gpu(engine, *rest):
        verified = verify_engine(dataclasses.replace(engine, device="cuda"), *rest)
        return dataclasses.replace(verified, device="cpu")

    return as_on_a_gpu


@pytest.mark.slow
def test_a_wrong_tuned_tile_is_not_kept_and_the_run_stays_on_triton(verify, monkeypatch, tmp_path, capsys):
    expected = train(tiny(**GRID), tmp_path / "reference", "reference")
    miscompile_the_favourite(monkeypatch)
    monkeypatch.setattr("fasticl.training.local.verify_engine", verify)
    run = fasticl.train(tiny(**GRID), tmp_path / "triton", backend="triton", draw=False)

    output = capsys.readouterr().err
    assert output.count("Discarding the tuned tiles") == 1 and "flat_blocks kernel is wrong" in output
    assert [record.backend for record, _ in stored(run).values()] == ["triton fp32"]
    np.testing.assert_allclose(run.table("loss")["loss"], expected.table("loss")["loss"], rtol=1e-4)
    np.testing.assert_allclose(run.results()["mse"], expected.results()["mse"], rtol=1e-4)
    assert stored_rows() == 32


def test_a_stored_tile_that_turns_wrong_fails_doctor_until_a_run_has_forgotten_it(verify, monkeypatch):
    cells, logger = tiny(**GRID).cells, Listener()
    monkeypatch.setenv("CXX", "no-such-compiler")  # these two leave doctor with only the stored tiles to check
    monkeypatch.setattr("fasticl.api.doctor.cases_at", lambda _: [])
    assert (verify(Engine("triton"), cells, logger).backend, logger.said, stored_rows()) == ("triton", [], 16)

    restart()
    miscompile_the_favourite(monkeypatch)
    monkeypatch.setattr(autotune, "milliseconds", lambda _: pytest.fail("stored tiles are not timed again"))
    result = cli("doctor")
    assert result.exit_code == 1 and "WRONG flat_blocks, float32, width 8" in result.output
    assert tuning.tuned == {}

    assert verify(Engine("triton"), cells, logger).backend == "triton"
    assert len(logger.said) == 1 and stored_rows() == 32
    result = cli("doctor")
    assert result.exit_code == 0 and "ok    flat_blocks, float32, width 8" in result.output


def test_every_slow_part_of_verifying_reports_its_progress(verify, monkeypatch):
    logger, labels = Listener(), set()
    logger.track = lambda items, total, what: (labels.add(what) or item for item in items)
    monkeypatch.setattr(checks, "check", lambda case, _: checks.Check(case.name, 0, 0, True))
    monkeypatch.setattr("fasticl_kernels.gpu.build.build", lambda launches, threads, progress: list(progress([0], 1)))
    verify(Engine("triton"), tiny(**GRID).cells, logger)
    assert labels == {"Building kernels to tune", "Timing tiles", "Building kernels", "Checking kernels"}
