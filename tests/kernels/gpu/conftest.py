"""The devices and dtypes on which the Triton kernels are tested."""

import pytest
import torch


@pytest.fixture
def device():
    """The GPU if there is one, and otherwise the CPU under Triton's interpreter."""
    triton = pytest.importorskip("triton")
    return "cpu" if triton.knobs.runtime.interpret else "cuda"


@pytest.fixture(params=["float32", "float16", pytest.param("bfloat16", marks=pytest.mark.gpu)])
def dtype(request, device):
    if request.param == "bfloat16" and device == "cpu":
        pytest.skip("the interpreter has no bfloat16")
    return getattr(torch, request.param)
