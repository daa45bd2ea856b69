import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # before Triton is imported
torch.set_num_threads(1)  # tests run side by side


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session")
def small_run(tmp_path_factory):
    """A really trained cap grid. Copy its folder before changing anything in it."""
    from tests.helpers import tiny, train

    return train(
        tiny(phi="30,90,180", n="4,inf", seeds=2, steps=200), tmp_path_factory.mktemp("small") / "run", draw=True
    )
