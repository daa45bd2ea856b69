"""The error messages for invalid arguments of an op, and the modules that importing the ops needs."""

import os
import subprocess
import sys

import pytest
import torch

from fasticl_kernels.checks import check_kernels, unsupported
from fasticl_kernels.examples import OPS, Shape, example


def run_python(code, **environment):
    environment = {**os.environ, **environment}
    return subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("name", "position", "change", "message"),
    [
        ("attention", 0, lambda qkv: qkv[0], r"qkv must have shape \[M, B, T, 3D\], not \[2, 37, 72\]"),
        ("attention", 0, lambda qkv: qkv.double(), "qkv must be torch.float32 or .*, not torch.float64"),
        ("attention", 0, lambda qkv: qkv[:, :, :0], "qkv is empty"),
        ("attention", 1, lambda heads: 5, "72, does not split into 3 x 5 heads"),
        ("attention", 1, lambda heads: 0, "heads must be an integer from 1"),
        ("attention", 2, lambda drop: drop._replace(rate=1.0), "rate must be at least 0 and below 1, not 1.0"),
        ("attention", 2, lambda drop: drop._replace(seeds=drop.seeds[:1]), r"seeds must have shape \[M=2\]"),
        ("attention", 2, lambda drop: drop._replace(step=3), "step must be a tensor"),
        ("attention", 2, lambda drop: drop.rate, "dropout must be a Dropout or None, not float"),
        ("norm_linear", 0, lambda x: x.half(), "x must be torch.float32, not torch.float16"),
        ("norm_linear", 3, lambda weight: weight.mT, r"weight must have shape \[M=2, N, D=24\], not \[2, 24, 72\]"),
        ("norm_linear", 4, lambda bias: bias.to("meta"), "bias is on meta, but the tensors before it are on cpu"),
        ("linear_residual", 3, lambda residual: residual[:, :1], "residual must have shape"),
        ("norm_mlp", 5, lambda down: down.half(), "down must be torch.float32, not torch.float16"),
        ("flat_blocks", 0, lambda x: x.repeat(1, 1, 2, 1), "tokens must be an integer from 1 to 64, not 74"),
        ("flat_blocks", 1, lambda heads: 5, "width 24 does not split into 5 heads"),
        ("flat_blocks", 3, lambda activation: "silu", "activation must be 'relu' or 'gelu', not 'silu'"),
        ("flat_blocks", 4, lambda dtype: torch.float64, "dtype must be torch.float32 or .*, not torch.float64"),
        ("flat_blocks", 7, lambda flat: flat[:, 3:], "P must be an integer from 4483 to .*, not 4482"),
        ("muon", 7, lambda side: 65, "short_side must be an integer from 1 to 64"),
        ("orthogonalise", 0, lambda x: x.repeat(1, 1, 2, 3), "shorter side must be an integer from 1 to 64"),
        ("adamw", 4, lambda hyper: hyper[:, :4], r"hyper must have shape \[M=2, 5\], not \[2, 4\]"),
        ("causal_conv", 1, lambda weight: weight.repeat(1, 1, 3), "taps, must be an integer from 1 to 8, not 12"),
        ("selective_scan", 3, lambda B: B.mT, r"B must have shape \[M=2, B=2, T=37, N=5\]"),
        ("cap_batch", 2, lambda tables: tables[:, :100], r"tables must have shape \[M=2, 2049\]"),
        ("cap_batch", 7, lambda dim: 1, "dim must be an integer from 2"),
        (
            "hcg_batch",
            2,
            lambda tables: tables._replace(counts=tables.counts.int()),
            "tables.counts must be torch.int64",
        ),
        ("random_words", 0, lambda seed: 2**31, "seed must be an integer from 0 to 2147483647"),
    ],
)
def test_a_wrong_argument_is_named(name, position, change, message):
    arguments = list(example(name, Shape(), torch.float32, "cpu"))
    arguments[position] = change(arguments[position])
    with pytest.raises(ValueError, match=f"{name}: .*{message}"):
        OPS[name][0](*arguments)


@pytest.mark.parametrize(
    ("width", "heads", "refused_by"), [(513, 3, "norm_mlp"), (20, 8, "attention"), (257, 1, "attention")]
)
def test_unsupported_gives_a_reason_for_each_shape_that_an_op_refuses(width, heads, refused_by):
    assert str(width) in unsupported(width, heads)
    with pytest.raises(ValueError, match=refused_by):
        OPS[refused_by][0](*example(refused_by, Shape(width=width, heads=heads), torch.float32, "meta"))


def test_unsupported_accepts_shapes_at_the_limits():
    assert [unsupported(*shape) for shape in [(1, 1), (100, 5), (256, 1), (512, 2)]] == [None] * 4


def test_an_unknown_op_is_refused_with_the_known_ones():
    with pytest.raises(ValueError, match=r"no op called 'mlp'.*norm_mlp"):
        check_kernels("cpu", torch.float32, ["mlp"])


def test_the_interpreter_refuses_bfloat16_rather_than_compute_nonsense(device):
    if device != "cpu":
        pytest.skip("a GPU has bfloat16")
    with pytest.raises(ValueError, match="interpreter has no bfloat16"):
        check_kernels("cpu", torch.bfloat16, ["attention"])


def test_cpu_tensors_without_the_interpreter_are_refused(device):
    code = "import torch; from fasticl_kernels.attention import attention; attention(torch.ones(1, 1, 1, 3), 1)"
    assert "ValueError: Triton kernels take CUDA tensors" in run_python(code, TRITON_INTERPRET="0").stderr


def test_without_triton_the_definitions_run_and_the_ops_say_what_to_install():
    ran = run_python("""
import sys
sys.modules["triton"] = None
import torch
import fasticl_kernels.checks
from fasticl_kernels.attention import attention, attention_reference
print("torch._dynamo" in sys.modules, attention_reference(torch.ones(1, 1, 1, 3), 1).item())
attention(torch.ones(1, 1, 1, 3), 1)
""")
    assert ran.stdout == "False 1.0\n"
    assert "This op needs Triton: install fasticl[gpu]" in ran.stderr
