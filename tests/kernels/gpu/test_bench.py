"""Runs the kernel benchmark on tiny shapes, so that its faults are found without a GPU."""

from functools import partial

import pytest
import torch

from bench import kernels as bench
from fasticl_kernels.checks import results
from fasticl_kernels.examples import OPS, Shape, example
from tests.mamba_oracle import load_mamba

TINY = Shape(models=1, batch=1, length=3, width=8, hidden=16, channels=4, parameters=10, examples=2)
NAMES = sorted({name for name, _ in bench.CASES})
COMPILER = partial(torch.compile, fullgraph=True, backend="aot_eager")


@pytest.mark.slow
@pytest.mark.parametrize("name", [pytest.param(n, marks=pytest.mark.slow) if n == "hcg_batch" else n for n in NAMES])
def test_every_case_gives_rows_for_the_table(device, name):
    rows = bench.compare(name, TINY, torch.float16, device, COMPILER)
    assert rows and all(row["ms"] > 0 and row["peer_ms"] > 0 for row in rows)
    assert bench.table(rows).count(f"| {name} |") == len(rows)


@pytest.mark.parametrize("name", NAMES)
def test_every_peer_computes_what_the_op_does(monkeypatch, name):
    if name in ("causal_conv", "selective_scan"):
        oracle = load_mamba()
        monkeypatch.setattr(bench, "_installed", lambda _, function: getattr(oracle, function.replace("_fn", "_ref")))
    shape = Shape(length=5, dropout=0)
    arguments = example(name, shape, torch.float32, "cpu")
    wanted = results(name, OPS[name][1], arguments)
    for _, peer in bench.peers(name, shape, compiler=lambda function: function):
        found = results(name, peer, arguments)
        assert [tensor.shape for tensor in found] == [tensor.shape for tensor in wanted]
        if name != "cap_batch":  # its peers draw other random numbers
            torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5)


def test_without_a_gpu_the_benchmark_says_so_and_times_nothing(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    bench.main()
    assert capsys.readouterr().out == "No CUDA GPU here, so no kernel was timed.\n"
    assert bench.rows() == []
