"""Markers and fixtures for all tests."""

import importlib.util
import os
import sys

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # before Triton is imported
if importlib.util.find_spec("triton"):
    from tests.interpreter import speed_up_interpreter

    speed_up_interpreter()
torch.set_num_threads(1)  # tests run in parallel processes


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("triton"):
        pytest.importorskip("triton")
    if item.get_closest_marker("posix") and sys.platform == "win32":
        pytest.skip("not for Windows")


@pytest.fixture(scope="session", autouse=True)
def data_folder(tmp_path_factory):
    """Uses a temporary data folder, so that no test adds to the real user's list of trusted code."""
    from tests.helpers import DATA_FOLDER_VARIABLE

    os.environ[DATA_FOLDER_VARIABLE] = str(tmp_path_factory.mktemp("data"))


@pytest.fixture(autouse=True)
def blank_pictures(request, monkeypatch):
    """Builds figures without rendering them, unless the test is marked `renders`. Rendering is most of a command."""
    if not request.node.get_closest_marker("renders"):
        monkeypatch.setattr("fasticl.figures.style.render", lambda figure, *_: figure.get_suptitle().encode())


@pytest.fixture(scope="session", autouse=True)
def no_fsync():
    """Disables fsync in this process. It guards only against a power cut, and takes up to a fifth of a test's time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda file: None)
        yield


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr("fasticl.figures.standard.draw_all", lambda *_: {})


@pytest.fixture
def project(tmp_path, monkeypatch, no_figures):
    """A working directory with a user-defined task in ramp.py and levels.py, and a user-defined model in net.py."""
    from tests.helpers import copy_project

    monkeypatch.chdir(copy_project(tmp_path / "project"))
    return tmp_path / "project"


@pytest.fixture(scope="session")
def small_run(tmp_path_factory):
    """A trained `cap` grid that all tests share. Copy its folder before changing anything in it."""
    from tests.helpers import tiny, train

    return train(tiny(phi="30,90,180", n="4,inf", seeds=2, steps=200), tmp_path_factory.mktemp("small") / "run")
