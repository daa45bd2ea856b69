"""Compiles the kernels for groups of shapes, and prints the resources that each uses. It needs no GPU.

    python -m tests.kernels.gpu.compile_report [--json] [--gpus 80 89 90] [GROUP ...]

It is a separate program because nothing compiles once Triton has been imported under TRITON_INTERPRET=1.
"""

import argparse
import json
import re

import torch

from fasticl_kernels import blocks
from fasticl_kernels.checks import results
from fasticl_kernels.examples import OPS, Shape, example

TRANSFORMER = ("dropout", "norm_linear", "attention", "linear_residual", "norm_mlp")
MAMBA = ("causal_conv", "selective_scan")
CAP = Shape(batch=128, length=99, width=128, heads=8, hidden=512, dim=10, examples=50, parameters=1_990_000)
HCG = CAP._replace(batch=16, length=307, heads=2, channels=256, states=16, inputs=5, rows=16, examples=5)
GARG = Shape(batch=64, length=201, width=256, heads=8, hidden=1024)


def transformer(*shapes):
    """Returns the transformer's ops at each shape, with and without dropout.

    The compiled kernels do not depend on a bias, or on the numbers of models, sequences and tokens.
    """
    return [(name, s._replace(dropout=rate)) for s in shapes for name in TRANSFORMER for rate in (0.1, 0)]


GROUPS = {
    "smoke": [(name, Shape()) for name in OPS],
    "paper": [
        *transformer(CAP, HCG, HCG._replace(batch=256, length=31)),
        ("norm_mlp", HCG._replace(activation="gelu", dropout=0)),
        *(("flat_blocks", CAP._replace(dropout=rate)) for rate in (0.1, 0)),
        *((name, HCG) for name in (*MAMBA, "hcg_batch")),
        *((name, CAP) for name in ("cap_batch", "random_words", "adamw")),
    ],
    "garg": transformer(GARG._replace(activation="gelu")),
    "laptop": [
        *transformer(*(Shape(batch=16, width=D, heads=H, hidden=2 * D) for D in (16, 32) for H in (2, 4))),
        *((name, Shape(channels=E, states=N)) for name in MAMBA for E in (32, 64) for N in (4, 8, 16)),
        ("adamw", Shape(parameters=9001)),
        *(("flat_blocks", Shape(length=T, width=D, hidden=2 * D, dropout=0)) for T, D in ((23, 16), (99, 32))),
        *(("muon", Shape(width=D, hidden=3 * D)) for D in (16, 32, 48)),
    ],
    "samplers": [
        *(("cap_batch", Shape(dim=dim)) for dim in range(2, 21)),
        *(("hcg_batch", Shape(inputs=12, rows=min(K, 64), examples=K)) for K in (16, 32, 64, 128)),
    ],
    "limits": [
        *((name, Shape(width=512, heads=2, hidden=2048)) for name in TRANSFORMER),
        *((name, Shape(width=100, heads=1, hidden=300)) for name in TRANSFORMER),
        *((name, Shape(width=64, heads=2, hidden=256)) for name in TRANSFORMER),
        *((name, Shape(width=3, heads=1, hidden=1, channels=1, states=1, taps=1)) for name in TRANSFORMER + MAMBA),
        *((name, Shape(channels=33, states=256, taps=8)) for name in MAMBA),
        ("flat_blocks", Shape(length=128, width=128, heads=4, hidden=512, activation="gelu")),
        ("flat_blocks", Shape(length=64, width=32, heads=1)),
        ("flat_blocks", Shape(length=1, width=5, heads=1, hidden=1)),
        *((name, Shape(width=64, hidden=4096)) for name in ("orthogonalise", "muon")),
    ],
    "largest-samplers": [("cap_batch", Shape(dim=2048)), ("hcg_batch", Shape(inputs=32, rows=512, examples=512))],
}


def launches(group, dtype):
    """Returns the group's launches, one for each variant that Triton would compile."""
    from fasticl_kernels.gpu.launch import record

    with record() as found:
        for name, shape in GROUPS[group]:
            if name == "flat_blocks" and not blocks.takes(shape.length, shape.width, shape.heads, dtype):
                continue
            results(name, OPS[name][0], example(name, shape, dtype, "meta"))
    return list({launch.variant: launch for launch in found}.values())


def main():
    from fasticl_kernels.gpu.ahead import compile_launch

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("groups", nargs="*", default=["paper"], help=", ".join(GROUPS))
    parser.add_argument("--gpus", nargs="+", type=int, default=[80, 89, 90], help="compute capabilities")
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float32"])
    parser.add_argument("--json", action="store_true", help="one JSON object a line")
    options = parser.parse_args()
    for group in options.groups:
        for dtype in options.dtypes:
            for launch in launches(group, getattr(torch, dtype)):
                for gpu in options.gpus:
                    compiled = compile_launch(launch, gpu)
                    sizes = {key: size for key, size in launch.constants.items() if key in ("D", "HEAD", "E", "N")}
                    row = {
                        "kernel": launch.name, "dtype": dtype, "gpu": gpu, **sizes, "registers": compiled.registers,
                        "spilled_bytes": compiled.spilled_bytes, "shared_bytes": compiled.shared_bytes,
                        "tensor_cores": bool(re.search(r"\s(mma\.sync|wgmma\.)", compiled.ptx)),
                        "atomics": bool(re.search(r"\s(atom|red)\.", compiled.ptx)),
                    }  # fmt: skip
                    text = " ".join(f"{key}={value}" for key, value in row.items())
                    print(json.dumps(row) if options.json else text, flush=True)


if __name__ == "__main__":
    main()
