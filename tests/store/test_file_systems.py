"""Run folders and the kernel cache under faults: no flock, stale file handles, a full disk and killed processes."""

import errno
import io
import os
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from fasticl.errors import RunFolderError
from fasticl.store.cellfile import DamagedFileError, Record, read_cell, write_cell
from fasticl.store.files import atomic_write, delete, read_with_retry
from fasticl.store.folder import Folder
from fasticl_kernels.cpu import build
from tests.helpers import wait_for


def python(code, *words, **how):
    return subprocess.Popen([sys.executable, "-c", code, *map(str, words)], **how)


def source():
    """Returns a unique C++ source, which no process has built or loaded yet."""
    return f"#include <system.h>\nEXPORT long seven() {{ return 7; }} // {uuid.uuid4()}"


def fake_compiler(script, tmp_path, monkeypatch):
    """Sets CXX to a fake compiler, which lists the real compiler's macros but runs `script` instead of building."""
    path = tmp_path / "compiler"
    path.write_text(f'#!/bin/sh\ncase "$*" in *-dM*) exec {build.toolchain()[0][0]} "$@";; esac\n{script}\n')
    path.chmod(0o755)
    monkeypatch.setenv("CXX", str(path))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTICL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(params=["ENOSYS", "ENOLCK", "EOPNOTSUPP"])
def no_flock(request, monkeypatch):
    def flock(*arguments):
        raise OSError(getattr(errno, request.param), "no flock")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)
    return request.param


KILLED_HOLDER = """
import errno, fcntl, os, sys
from fasticl.store.folder import Folder
def flock(*arguments):
    raise OSError(getattr(errno, sys.argv[2]), "no flock")
fcntl.flock = flock
with Folder(sys.argv[1]).writing():
    os._exit(9)
"""


def test_without_flock_a_folder_has_one_writer_and_a_killed_writers_lock_is_released(no_flock, tmp_path):
    (tmp_path / ".lock").touch()  # as in a folder that was copied here
    assert python(KILLED_HOLDER, tmp_path, no_flock).wait() == 9
    with Folder(tmp_path).writing():
        assert Folder(tmp_path).locked()
        with pytest.raises(RunFolderError, match=r"no flock.*delete"), Folder(tmp_path).writing():
            pass
    assert not Folder(tmp_path).locked()


def test_without_flock_kernels_are_built(no_flock, cache):
    assert build.load(source()).seven() == 7


@pytest.fixture
def cell(tmp_path):
    """A cell file that is large enough for `read_cell` to skip its arrays when only its record is needed."""
    path = tmp_path / "cell.safetensors"
    write_cell(path, Record("id", [], [], step=3), {"params": np.arange(300_000, dtype=np.float32)})
    return path


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_cell_file_is_never_memory_mapped(cell):
    mapped = []
    sys.setprofile(lambda *event: mapped.append(str(cell) in Path("/proc/self/maps").read_text()))
    try:
        _, arrays = read_cell(cell, "id")
    finally:
        sys.setprofile(None)
    assert not any(mapped)
    assert arrays["params"][-1] == 299_999
    assert arrays["params"].flags.writeable  # resumed training updates the arrays in place


@pytest.mark.parametrize("keep", [0, 5, 40, -1])
def test_a_truncated_large_cell_file_is_detected_without_reading_its_arrays(keep, cell):
    assert read_cell(cell, "id", whole=False)[1] == {}
    cell.write_bytes(cell.read_bytes()[:keep])
    with pytest.raises(DamagedFileError):
        read_cell(cell, "id", whole=False)


def go_stale(times, monkeypatch):
    failures, real = [], Path.open

    class Stale(io.FileIO):
        def read(self, *arguments):
            failures.append(self.name)
            raise OSError(errno.ESTALE, "Stale file handle")

    monkeypatch.setattr(Path, "open", lambda path, mode: Stale(path) if len(failures) < times else real(path, mode))
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    return failures


def test_a_read_is_retried_after_a_stale_file_handle(cell, monkeypatch):
    with monkeypatch.context() as patch:
        failures = go_stale(2, patch)
        record, _ = read_cell(cell, "id")
    assert (record.step, len(failures)) == (3, 2)


def test_a_file_handle_that_stays_stale_is_reported_as_a_mount_fault_not_as_damage(cell, monkeypatch):
    with pytest.raises(RunFolderError, match="Check the mount"), monkeypatch.context() as patch:
        go_stale(1000, patch)
        read_cell(cell, "id")


def refuse_as_windows_does(method, times, monkeypatch):
    real, refusals = getattr(Path, method), []

    def refusing(path, *arguments, **keywords):
        if len(refusals) < times:
            refusals.append(path)
            raise PermissionError(errno.EACCES, "Access is denied")
        return real(path, *arguments, **keywords)

    monkeypatch.setattr(Path, method, refusing)
    monkeypatch.setattr("fasticl.store.files.sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(time, "sleep", lambda seconds: None)


def test_on_windows_an_operation_on_a_briefly_open_file_is_retried(tmp_path, monkeypatch):
    path = tmp_path / "results.csv"
    refuse_as_windows_does("replace", 2, monkeypatch)
    atomic_write(path, "new")
    refuse_as_windows_does("open", 2, monkeypatch)
    assert read_with_retry(path) == b"new"
    refuse_as_windows_does("unlink", 2, monkeypatch)
    delete(path)
    assert not path.exists()


def test_on_windows_a_file_that_stays_open_is_named_and_kept(tmp_path, monkeypatch):
    atomic_write(tmp_path / "results.csv", "old")
    refuse_as_windows_does("replace", 1000, monkeypatch)
    with pytest.raises(RunFolderError, match=r"results\.csv is open in another program\. Close it"):
        atomic_write(tmp_path / "results.csv", "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


KILLED_WRITER = """
import os, pathlib, sys
from fasticl.store.files import atomic_write
os.fsync = lambda file: os._exit(9)
atomic_write(pathlib.Path(sys.argv[1]), "half")
"""


def test_temporary_files_of_a_killed_command_are_removed_and_those_of_a_running_command_are_kept(tmp_path, monkeypatch):
    for name in ("results.csv", "figures/loss.png"):
        assert python(KILLED_WRITER, tmp_path / name).wait() == 9
    assert len(list(tmp_path.rglob("*.partial"))) == 2
    old, elsewhere = tmp_path / ".run.json.0123abcd.partial", tmp_path / ".eval.csv.00000000-999999999-0123abcd.partial"
    user_file = tmp_path / ".notes.partial"
    for path in (old, elsewhere, user_file):
        path.touch()
    for path in (old, user_file):
        os.utime(path, (0, 0))

    def train_meanwhile(file):
        with Folder(tmp_path).writing():
            pass

    monkeypatch.setattr(os, "fsync", train_meanwhile)
    atomic_write(tmp_path / "eval.csv", "whole")

    assert (tmp_path / "eval.csv").read_text() == "whole"
    assert set(tmp_path.rglob("*.partial")) == {elsewhere, user_file}


@pytest.mark.posix
def test_files_of_a_killed_build_are_removed_and_those_of_a_running_build_are_kept(cache, tmp_path, monkeypatch):
    def build_folders():
        return [path for path in cache.iterdir() if path.is_dir()]

    with monkeypatch.context() as patch:
        fake_compiler(f"touch '{tmp_path}/began'; sleep 60", tmp_path, patch)
        builder = python("from fasticl_kernels.cpu import build; build.load('')", start_new_session=True)
    try:
        wait_for((tmp_path / "began").exists, 30)
        build.load(source())
        assert len(build_folders()) == 1
    finally:
        os.killpg(builder.pid, signal.SIGKILL)
        builder.wait()
    build.load(source())
    assert not build_folders()


@pytest.mark.posix
@pytest.mark.parametrize("cause", ["No space left on device", "Disk quota exceeded"])
def test_a_full_disk_in_a_build_is_named_and_the_compiler_is_not_blamed(cause, cache, tmp_path, monkeypatch):
    stderr = f"/usr/bin/ld: final link failed: {cause}\ncollect2: error: ld returned 1 exit status"
    fake_compiler(f"echo '{stderr}' >&2; exit 1", tmp_path, monkeypatch)
    with pytest.raises(build.BuildError, match="free some space, or set FASTICL_CACHE") as raised:
        build.load(source())
    assert "CXX" not in str(raised.value)


def test_any_other_build_failure_suggests_another_compiler(cache):
    with pytest.raises(build.BuildError, match="Set CXX to another compiler"):
        build.load("not C++")
