"""Reruns the CPU kernels' tests with other compilers and instruction sets, and tests the build cache."""

import os
import platform
import shlex
import shutil
import subprocess
import sys

import pytest

from fasticl.backends.cpu.cpu_stack import shape_of
from fasticl_kernels.cpu import build
from tests.helpers import ROOT, spawn, tiny
from tests.kernels.cpu import emulated_arm

EDGES = (
    "functions_keep_their_precision_and_their_edges",
    "integers_and_divisions_are_exact",
    "a_bad_index_or_an_inexact_integer_makes_every_output_nan[index]",
)


def rerun(*options, leave_out="kolmogorov", **environment):
    compiled = [
        f"tests/compiler/test_modules.py::test_{name}" for name in ("every_kind_of_op_matches_eager[0]", *EDGES)
    ]
    tests = ["tests/kernels/cpu/test_gradients.py", "tests/kernels/cpu/test_samplers.py", *compiled]
    tests.append("tests/compiler/test_sharing.py::test_every_built_in_architecture_shares_its_whole_prefix[rope-True]")
    tests += [*options, "-k", f"not ({leave_out})"]
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-s", "-p", "no:cacheprovider", *tests]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86 instruction sets")
@pytest.mark.parametrize("flags", ["-mavx2 -mfma", "-march=x86-64"], ids=["avx2", "sse2"])
def test_the_kernel_tests_pass_with_other_instruction_sets(flags):
    macros = build.toolchain()[1]
    if "avx2" in flags and "__AVX2__" in macros and "__AVX512F__" not in macros:
        pytest.skip("AVX2 is this machine's native instruction set, which all the other tests use")
    rerun(FASTICL_CXXFLAGS=flags)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("clang++"), reason="needs clang++")
def test_the_kernel_tests_pass_with_clang():
    rerun(CXX="clang++")


@pytest.mark.slow
def test_zig_is_used_when_there_is_no_other_compiler(tmp_path):
    bare = dict(PATH=str(tmp_path), CXX="")
    assert "ziglang/zig" in spawn("doctor", env=bare).communicate()[0]
    rerun(**bare)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("qemu-aarch64") and "CI" not in os.environ, reason="needs qemu-user")
def test_the_kernel_tests_pass_on_emulated_arm():
    arm = dict(CXX=emulated_arm.COMPILER, FASTICL_CXXFLAGS="-march=armv8-a")
    rerun("-p", emulated_arm.__name__, leave_out="kolmogorov or threads or later_token", **arm)


@pytest.mark.slow
def test_the_kernels_build_against_the_headers_and_the_system_library_of_macos(tmp_path):
    """zig includes both, so a function that macOS lacks causes a link error."""
    command = (*build._usual_compilers()[-1], *build._FLAGS, "-target", "aarch64-macos", "-mcpu=apple_m1")
    for source in ("#include <samplers.cpp>", shape_of(tiny().cells[0]).source()):
        build._build(source, command, tmp_path / "library.so")
        assert (tmp_path / "library.so").read_bytes().startswith(bytes.fromhex("cffaedfe0c000001"))  # Mach-O, arm64


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="preloads GCC's runtime")
def test_the_kernel_tests_pass_under_the_address_and_undefined_behaviour_sanitizers():
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    flags = "-march=native -O1 -fsanitize=address,undefined -fno-sanitize-recover=all"
    shared = "tests/kernels/cpu/test_shared_prefix.py::test_the_loss_and_gradients_are_those_of_the_separate_prompts"
    environment = dict(CXX="g++", FASTICL_CXXFLAGS=flags, LD_PRELOAD=" ".join(runtimes), ASAN_OPTIONS="detect_leaks=0")
    rerun(shared, leave_out="kolmogorov or Lookup-settings1", **environment)


def test_concurrent_processes_share_one_build_and_a_truncated_library_is_rebuilt(tmp_path):
    source = "#include <vec.h>\nEXPORT int f() { return 7; }"
    code = f"from fasticl_kernels.cpu import build; print(build.load({source!r}).f())"

    def start():
        environment = os.environ | {"FASTICL_CACHE": str(tmp_path)}
        return subprocess.Popen([sys.executable, "-c", code], env=environment, stdout=subprocess.PIPE, text=True)

    assert [process.communicate()[0] for process in [start() for _ in range(4)]] == ["7\n"] * 4
    (library,) = tmp_path.glob("*.so")
    library.write_bytes(library.read_bytes()[:1000])
    assert start().communicate()[0] == "7\n"


@pytest.mark.posix
def test_a_compilers_path_may_have_spaces(tmp_path, monkeypatch):
    compiler = tmp_path / "Program Files" / "c++"
    compiler.parent.mkdir()
    compiler.write_text(f'#!/bin/sh\nexec {shlex.join(build.toolchain()[0])} "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    assert build.toolchain()[0][0] == str(compiler)


def test_the_cache_key_depends_on_the_cpu_features(monkeypatch):
    before = build.toolchain()[1]
    monkeypatch.setenv("FASTICL_CXXFLAGS", "-DANOTHER_FEATURE")
    assert build.toolchain()[1] != before


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_files_in_the_working_directory_do_not_shadow_the_kernel_sources(tmp_path):
    for source in build.SOURCES.iterdir():
        if source.suffix in (".h", ".cpp"):
            (tmp_path / source.name).write_text("#error this file is the user's own\n")
    words = ["--task", "cap", "--model", "transformer,mlp", "--steps", "2", "--backend", "cpu", "--out", "run"]
    environment = {"FASTICL_CACHE": str(tmp_path / "cache"), "CXX": "g++"}  # g++ looks there first for quoted names
    process = spawn("train-grid", *words, env=environment, cwd=tmp_path)
    output = process.communicate()[0]
    assert process.returncode == 0, output
    assert "reference" not in output
