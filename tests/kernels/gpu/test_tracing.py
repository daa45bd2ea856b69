"""The ops as PyTorch sees them: fake tensors, tracing, compiling, CUDA graphs, and recorded launches."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from fasticl_kernels.adamw import adamw
from fasticl_kernels.attention import attention
from fasticl_kernels.checks import results
from fasticl_kernels.examples import OPS, Shape, example
from fasticl_kernels.layers import dropout, linear_residual, norm_linear, norm_mlp
from fasticl_kernels.philox import Dropout

pytest.importorskip("triton")
from fasticl_kernels.gpu.launch import record

TINY = Shape(batch=1, length=3, width=8, hidden=16, channels=4, parameters=10)
SIZES = [(8,), (8,), (24, 8), (8, 8), (16, 8), (8, 16)]


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        if op.namespace == "fasticl":
            self.calls.append((op, arguments))
        return op(*arguments, **(keywords or {}))


def train_step(params, exp_avg, exp_avg_sq, x, seeds, step, hyper, lr):
    """One transformer block on views of a flat buffer, its gradients, and AdamW."""
    flat = params.detach().requires_grad_()
    views = flat.split([torch.Size(size).numel() for size in SIZES], dim=1)
    gain, shift, *matrices = (view.unflatten(1, size) for view, size in zip(views, SIZES))
    qkv, out, up, down = (matrix.half() for matrix in matrices)
    drop = [Dropout(0.1, seeds, step, site) for site in range(4)]
    x = dropout(x, drop[0])
    x = linear_residual(attention(norm_linear(x, gain, shift, qkv, None), 2, drop[1]), out, shift, x, drop[2])
    loss = norm_mlp(x, gain, shift, up, None, down, None, drop[3]).square().mean((1, 2, 3))
    adamw(params, torch.autograd.grad(loss.sum(), flat)[0], exp_avg, exp_avg_sq, hyper, lr, step)
    step += 1
    return loss.detach()


def step_arguments(device):
    params, _, exp_avg, exp_avg_sq, hyper, lr, step = example("adamw", Shape(parameters=528), torch.float32, device)
    x, drop = example("dropout", TINY, torch.float32, device)
    return params / 4, exp_avg, exp_avg_sq + 1, x, drop.seeds, step, hyper, lr


@pytest.mark.slow
@pytest.mark.parametrize("name", OPS)
def test_every_registered_op_passes_pytorchs_own_checks(device, name):
    with Calls() as seen:
        results(name, OPS[name][0], example(name, TINY, torch.float16, device))
    assert seen.calls
    for op, arguments in seen.calls:
        detached = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, arguments)
        torch.library.opcheck(op, detached, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_training_step_traces_and_compiles_as_one_graph(device, backend):
    eager, compiled = step_arguments(device), step_arguments(device)
    graph = make_fx(train_step, tracing_mode="fake")(*compiled)  # a host sync cannot run on fake tensors
    step = torch.compile(graph, fullgraph=True, backend=backend)
    for _ in range(2):
        # Inductor leaves out the gradients' round trip through fp16, which is worth 5e-4 of a gradient.
        torch.testing.assert_close(step(*compiled), train_step(*eager), rtol=1e-3, atol=0)
    torch.testing.assert_close(compiled[0], eager[0], rtol=0, atol=1e-4)
    assert not torch.equal(compiled[0], step_arguments(device)[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", OPS)
def test_torch_compile_of_an_op_has_no_graph_break(device, name):
    torch.compiler.reset()
    op, arguments = OPS[name][0], example(name, TINY, torch.float32, device)
    compiled = results(name, torch.compile(op, fullgraph=True, backend="aot_eager"), arguments)
    assert all(torch.equal(a, b) for a, b in zip(compiled, results(name, op, arguments), strict=True))


@pytest.mark.gpu
def test_a_cuda_graph_replays_the_training_step_and_advances_the_step_count():
    eager, captured = step_arguments("cuda"), step_arguments("cuda")
    train_step(*step_arguments("cuda"))  # compiles the kernels
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = train_step(*captured)
    for _ in range(3):
        graph.replay()
        assert torch.equal(loss, train_step(*eager))
    assert torch.equal(captured[0], eager[0])


@pytest.mark.parametrize("name", OPS)
def test_meta_tensors_record_the_launches_that_real_ones_make(device, name):
    def launches(where):
        with record() as found:
            results(name, OPS[name][0], example(name, TINY, torch.float16, where))
        return found

    assert launches("meta") == launches(device) != []


def test_a_recorded_launch_counts_each_tensors_bytes():
    M, B, T, D = 400, 200, 99, 128
    arguments = example("norm_linear", Shape(M, B, T, D), torch.bfloat16, "meta")
    with record() as launches:
        norm_linear(*arguments)
    norm_linear(*arguments)  # after the block: not recorded

    (launch,) = launches
    assert launch.name == "norm_linear_forward"
    assert len(launch.grid) == 1 and launch.grid[0] > 65_535
    assert launch.bytes_read == M * (4 * B * T * D + 4 * 2 * D + 2 * 3 * D * D + 4 * 3 * D)
    assert launch.bytes_written == M * B * T * 2 * (3 * D + D)  # qkv, and the normed rows for the backward pass


@pytest.mark.slow
@pytest.mark.parametrize("name", ["attention", "norm_mlp", "selective_scan"])
def test_a_compiled_op_takes_a_second_length(device, name):
    torch.compiler.reset()
    op = OPS[name][0]
    compiled = torch.compile(op, fullgraph=True, backend="aot_eager")
    for length in (3, 5):  # the second is traced with a symbolic length
        arguments = example(name, TINY._replace(length=length), torch.float32, device)
        found, wanted = results(name, compiled, arguments), results(name, op, arguments)
        assert all(torch.equal(a, b) for a, b in zip(found, wanted, strict=True))
