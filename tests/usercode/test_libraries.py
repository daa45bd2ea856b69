"""Models from other libraries compile and train without being changed."""

import pytest
import torch

from bench import library_models
from tests.helpers import train
from tests.plain_loop import assert_as_in_a_plain_loop, grid_of

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def without_the_triton_interpreter(monkeypatch):
    """Turns off the interpreter, as on a user's CPU. With it, x-transformers would run its own GPU kernels."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


@pytest.mark.parametrize("model", ["Llama", "Mamba", "XTransformer"])
def test_library_models_compile_and_train_as_in_a_plain_loop(model, tmp_path):
    grid = grid_of(getattr(library_models, model), seed=1, lr=1e-3)
    run = train(grid, tmp_path)
    assert run.table("cells")["backend"].item() == "cpu"
    assert_as_in_a_plain_loop(run, grid.cells[0])
    assert len(run.trace(run.prompts(2).inputs).hidden) > 2


@pytest.mark.parametrize("model", ["Gpt2", "Encoder"])
def test_library_models_with_dropout_compile_and_train_as_on_the_plain_backend(model, tmp_path):
    grid = grid_of(getattr(library_models, model), seed=1, lr=1e-3, optimiser="muon")
    compiled, plain = (train(grid, tmp_path / backend, backend) for backend in ("cpu", "plain"))
    assert compiled.table("cells")["backend"].item() == "cpu"
    torch.testing.assert_close(compiled.model().state_dict(), plain.model().state_dict(), rtol=0, atol=1e-4)
    trace = compiled.trace(compiled.prompts(2).inputs)
    assert len(trace.attention) == 2 < len(trace.hidden)
