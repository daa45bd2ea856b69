"""Every launch configuration compiles for the A100 (sm_80), the RTX 4090 and L40 (sm_89) and the H100 (sm_90)."""

import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from torch.torch_version import TorchVersion

from fasticl_kernels.checks import results
from fasticl_kernels.examples import OPS, example
from tests.kernels.gpu.compile_report import CAP

pytest.importorskip("triton")
from fasticl_kernels.gpu.ahead import SHARED_BYTES
from fasticl_kernels.gpu.launch import record

PRODUCTS = ("attention_forward", "attention_backward", "norm_", "linear_", "block_attention", "block_mlp")
# The tiles were chosen with Triton 3.8. The assembler of 3.6 spills a few words in some kernels.
MOST_SPILLED_BYTES = 0 if TorchVersion(version("triton")) >= "3.8" else 64


def compiled(group, gpu, *dtypes):
    """Returns the compile report for a group, after checking its use of shared memory, atomics and tensor cores."""
    command = [sys.executable, "-m", "tests.kernels.gpu.compile_report", group, "--json", "--gpus", str(gpu)]
    ran = subprocess.run(
        [*command, "--dtypes", *dtypes], cwd=Path(__file__).parents[3], env={**os.environ, "TRITON_INTERPRET": "0"},
        capture_output=True, text=True, check=False,
    )  # fmt: skip
    assert ran.returncode == 0, ran.stderr
    rows = [json.loads(line) for line in ran.stdout.splitlines()]
    assert rows
    assert [row for row in rows if row["shared_bytes"] > SHARED_BYTES[gpu] or row["atomics"]] == []
    # In fp32 a tensor core would mean TF32.
    wanted = [row["dtype"] != "float32" and row["kernel"].startswith(PRODUCTS) for row in rows]
    assert [row for row, tensor_cores in zip(rows, wanted) if row["tensor_cores"] != tensor_cores] == []
    return rows


@pytest.mark.slow
def test_every_kernel_compiles_for_the_h100():
    assert len({row["kernel"] for row in compiled("smoke", 90, "bfloat16")}) == 31


@pytest.mark.slow
@pytest.mark.parametrize("gpu", SHARED_BYTES)
def test_the_paper_shapes_compile_and_spill_no_register(gpu):
    rows = compiled("paper", gpu, "bfloat16", "float32")
    assert [row for row in rows if row["spilled_bytes"] > MOST_SPILLED_BYTES] == []


@pytest.mark.slow
@pytest.mark.parametrize(("group", "gpu"), [("garg", 89), ("laptop", 90), ("samplers", 80)])
def test_every_other_shape_of_the_presets_compiles(group, gpu):
    assert {row["dtype"] for row in compiled(group, gpu, "bfloat16", "float32")} == {"bfloat16", "float32"}


@pytest.mark.slow
def test_the_largest_and_oddest_shapes_fit_the_gpu_with_the_least_shared_memory():
    assert {3, 100, 512} < {row.get("D") for row in compiled("limits", 89, "bfloat16", "float32")}
    assert len(compiled("largest-samplers", 89, "float32")) == 2  # these are the same in bf16


@pytest.mark.parametrize("name", [name for name in OPS if name != "random_words"])
def test_a_huge_stack_runs_the_same_kernels_on_a_longer_flat_grid(name):
    def launches(models):
        with record() as found:
            results(name, OPS[name][0], example(name, CAP._replace(models=models), torch.bfloat16, "meta"))
        return found

    for one, many in zip(launches(1), launches(2000), strict=True):  # 3.2 billion elements, 256,000 sequences
        assert (many.arguments, many.constants) == (one.arguments, one.constants)
        assert many.grid == (2000 * one.grid[0],) and many.grid[0] < 2**31
