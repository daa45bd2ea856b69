"""`--precision bf16` on the `cpu` backend. tests/kernels/cpu/test_gradients.py checks its gradients."""

import platform

import pytest
import torch

import fasticl
from fasticl.backends.choose import choose
from fasticl.training.progress import Progress
from fasticl_kernels.cpu.model import why_no_bf16
from tests.helpers import assert_same_cells, stop_after, tiny, train


@pytest.mark.skipif(bool(why_no_bf16()), reason="needs a processor with fast bf16")
def test_a_bf16_cell_resumes_exactly_and_is_stored_beside_the_fp32_cell(tmp_path, monkeypatch):
    grid = tiny(width=16, examples=5, batch=16, steps=12, evals=3)
    whole = train(grid, tmp_path / "whole", precision="bf16")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stop_after(patch, Progress, "reached", 1)
        train(grid, tmp_path / "resumed", precision="bf16")
    assert_same_cells(train(grid, tmp_path / "resumed", precision="bf16"), whole)

    for precision in ("fp32", "bf16"):
        run = train(grid, tmp_path / "whole", precision=precision)
    assert run.table("cells")["precision"].tolist() == ["bf16", "fp32"]
    rounded, exact = (run.model(precision=precision).embed.weight for precision in ("bf16", "fp32"))
    assert not torch.equal(rounded, exact)


def test_fp32_is_the_default_on_a_cpu():
    assert choose("cpu", None, tiny().cells[0]).precision == "fp32"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86 instruction sets")
@pytest.mark.parametrize("flags", ["-mavx2 -mfma", "-mavx512f -mavx512bf16"], ids=["no bf16", "Intel's bf16"])
def test_bf16_is_refused_on_a_processor_where_it_is_not_faster(flags, monkeypatch):
    monkeypatch.setenv("FASTICL_CXXFLAGS", flags)
    monkeypatch.setattr("fasticl_kernels.cpu.build.check", lambda: None)  # this processor may lack the instructions
    with pytest.raises(fasticl.SettingsError, match="Zen 4 and later"):
        choose("cpu", "bf16", tiny().cells[0])


def test_bf16_is_refused_for_a_model_without_hand_written_kernels(tmp_path, monkeypatch):
    monkeypatch.setattr("fasticl.backends.cpu.cpu_stack.why_no_bf16", lambda: None)  # as if the processor had it
    with pytest.raises(fasticl.SettingsError, match="only the hand-written kernels have bf16"):
        train(tiny(positions="rope"), tmp_path / "run", "cpu", precision="bf16")
    assert not (tmp_path / "run").exists()
