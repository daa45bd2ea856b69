"""A user-defined module is compiled when that gives correct results, and otherwise falls back with a stated reason."""

import random
import re

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import fasticl
from fasticl.backends.choose import choose, fresh_stack
from fasticl.backends.compiler import scalars
from fasticl.backends.compiler.plan import plan
from fasticl.backends.compiler.statements import Loop
from fasticl.backends.compiler.trace import trace
from fasticl.backends.gpu.triton_stack import TritonStack
from fasticl.backends.stack import Engine
from fasticl.process import trace_without_values
from fasticl.training.cell_progress import CellProgress
from tests.helpers import assert_same_cells, stored, tiny, train


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.drop = nn.Linear(4, 12), nn.Dropout(0.2)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 2)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, None, 0.3 * self.training, is_causal=True)
        return x + self.drop(attended.transpose(1, 2).flatten(2))


class Plain(nn.Module):
    def __init__(self, features, outputs):
        super().__init__()
        self.embed, self.out = nn.Linear(features, 4), nn.Linear(4, outputs)
        self.blocks = nn.ModuleList([Block(), Block()])

    def run(self, block, x):
        return block(x)

    def forward(self, x):
        x = self.embed(x)
        for block in self.blocks:
            x = self.run(block, x)
        return self.out(x)


class Checkpointed(Plain):
    def run(self, block, x):
        return checkpoint(block, x, use_reentrant=False)


class Reentrant(Plain):
    def run(self, block, x):
        return checkpoint(block, x, use_reentrant=True)


class Nested(Plain):
    def run(self, block, x):
        return checkpoint(lambda x: checkpoint(block, x, use_reentrant=True), x, use_reentrant=True)


class Looped(Plain):
    def __init__(self, features, outputs):
        super().__init__(features, outputs)
        self.blocks = nn.ModuleList([Block()] * 2)


class Tied(Looped):
    def __init__(self, vocabulary, outputs):
        super().__init__(vocabulary, outputs)
        self.embed = nn.Embedding(vocabulary, 4)
        self.out.weight = self.embed.weight
        self.register_buffer("count", torch.tensor(3))
        self.frozen = nn.Parameter(torch.ones(2), requires_grad=False)


def losses(backend, model, **settings):
    cells = tiny(model=model, steps=4, warmup=0, lr=0.05, **settings).cells
    engine = choose(backend, "fp32", cells[0])
    assert engine.backend == backend, engine.why
    return fresh_stack(engine, cells).advance(0, 4)


@pytest.mark.parametrize(
    ("backend", "model"),
    [
        ("cpu", Checkpointed),
        ("reference", Checkpointed),
        ("plain", Checkpointed),
        ("plain", Reentrant),
        ("plain", Nested),
    ],
)
def test_checkpointing_a_block_with_dropout_changes_no_number(backend, model):
    assert torch.equal(losses(backend, model), losses(backend, Plain))


@pytest.mark.parametrize(("model", "task"), [(Plain, "cap"), (Tied, "hcg")])
@pytest.mark.slow
def test_every_backend_draws_the_same_dropout_masks_and_handles_shared_weights(model, task):
    for backend in ("cpu", "triton", "plain"):
        torch.testing.assert_close(
            losses(backend, model, task=task), losses("reference", model, task=task), rtol=1e-4, atol=0
        )


def test_an_export_has_the_whole_state_dict(tmp_path):
    run = train(tiny("hcg", Tied, snapshots="10"), tmp_path)
    for step in (None, 10):
        weights = safetensors.torch.load_file(run.export(tmp_path / f"{step}.safetensors", step))
        torch.testing.assert_close(weights, dict(run.model(step).state_dict()), rtol=0, atol=0)


def test_a_compiled_module_has_the_same_bits_alone_in_a_grid_and_across_a_resume(tmp_path, monkeypatch):
    settings = dict(model=Plain, batch=19, steps=40, evals=2)
    whole = train(tiny(phi="30,90", seeds=2, **settings), tmp_path / "grid")
    assert {record.backend for record, _ in stored(whole).values()} == {"cpu fp32"}
    alone = tiny(phi=90, seed=1, **settings)
    with monkeypatch.context() as patch:
        save = CellProgress.save
        patch.setattr(CellProgress, "save", lambda self, *rest: (save(self, *rest), self.record.step < 20 or 1 / 0))
        with pytest.raises(ZeroDivisionError):
            train(alone, tmp_path / "alone", checkpoint_every=0)
    assert [record.step for record, _ in stored(fasticl.Run(tmp_path / "alone")).values()] == [20]
    assert_same_cells(train(alone, tmp_path / "alone"), whole)


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient.clamp(-100, 100)


class Odd(nn.Module):
    def __init__(self, features, outputs, kind: str = ""):
        super().__init__()
        self.first, self.last, self.kind, self.calls = nn.Linear(features, 4), nn.Linear(4, outputs), kind, 0

    def forward(self, x):
        x = self.first(x)
        if self.kind == "sorts":
            x = x.sort(-1).values
        if self.kind == "mixes":
            x = x - x.mean(0)
        if self.kind == "branches":
            x = x if x.mean() > 0 else -x
        if self.kind == "lists":
            x = x * len(set(x[0, 0].tolist()))
        if self.kind == "noisy":
            x = x + torch.randn_like(x)
        if self.kind == "custom-gradient":
            x = Clipped.apply(x)
        if self.kind == "counts":
            self.calls += 1
        if self.kind == "skips":
            x = x * (random.random() < 2)
        if self.kind == "by-batch":
            x = x / len(x)
        return self.last(x)


@pytest.mark.parametrize(
    ("kind", "why", "code"),
    [
        ("sorts", "does not cover sort", "x.sort"),
        ("mixes", "depend on other sequences of the batch, through mean", "x.mean(0)"),
        ("branches", "depend on data", "x.mean() > 0"),
        ("lists", "depend on data", "tolist"),
        ("noisy", "random numbers other than dropout's", "randn_like"),
        ("custom-gradient", "a custom backward pass (ClippedBackward)", None),
        ("counts", "it changes self.calls", None),
        ("skips", "random numbers outside PyTorch", None),
        ("by-batch", "differs from PyTorch in the loss", None),
    ],
)
def test_a_module_that_cannot_be_compiled_falls_back_to_reference_and_the_op_and_line_are_named(
    kind, why, code, tmp_path, capsys
):
    run = fasticl.train(tiny(model=Odd, kind=kind, steps=2), tmp_path, draw=False, backend="cpu")
    (line,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Using the reference")]
    assert why in line
    if code:
        file, number = re.search(r", at (.*):(\d+)", line).groups()
        with open(file) as source:
            assert code in source.readlines()[int(number) - 1]
    assert [record.state for record, _ in stored(run).values()] == ["done"]


def test_a_fault_in_the_compiler_is_caught_before_training(monkeypatch):
    monkeypatch.setitem(
        scalars.SCALARS, "multiply", scalars.Scalar("{} * {}", lambda g, y, a, b: (g * b, 1.01 * g * a))
    )
    engine = choose("cpu", None, tiny(model=Odd).cells[0])
    assert engine.backend == "reference" and "the gradient of first.weight" in engine.why


class Aliased(nn.Module):
    """Keeps a second reference to a weight, which is not updated when the module's parameters are swapped."""

    def __init__(self, features, outputs):
        super().__init__()
        self.layer = nn.Linear(features, outputs)
        self.kept = [self.layer.weight]

    def forward(self, x):
        return self.layer(x) + (x * x) @ self.kept[0].T


def test_a_module_that_vmap_computes_wrongly_is_detected_and_trains_one_at_a_time():
    engine = choose("reference", None, tiny(model=Aliased).cells[0])
    assert engine.backend == "plain" and "under vmap, it differs from PyTorch" in engine.why
    torch.testing.assert_close(losses("plain", Aliased), losses("cpu", Aliased), rtol=1e-4, atol=0)


def test_a_checkpointed_module_trains_in_a_stack_even_if_pytorch_hides_its_hooks(monkeypatch):
    monkeypatch.setattr("fasticl.interception.calls._checkpoint_hooks", None)
    cell = tiny(model=Checkpointed, examples=2).cells[0]  # a shape whose trial no other test has cached
    assert choose("reference", None, cell).backend == "reference"


@pytest.mark.triton
def test_on_a_gpu_a_user_defined_module_is_one_graph_that_calls_the_attention_kernel():
    (cell,) = tiny(model=Checkpointed).cells
    stack = TritonStack(Engine("triton"), cell, 2)
    ops = [str(node.target) for node in trace_without_values(stack.step, stack.buffers).graph.nodes]
    assert sum(op == "fasticl.attention.default" for op in ops) == 2
    assert not any("softmax" in op for op in ops)

    (branching,) = tiny(model=Odd, kind="branches").cells
    assert [choose("reference", None, each).backend for each in (cell, branching)] == ["reference", "plain"]
    assert (cell.model.captures, branching.model.captures) == (True, False)


@pytest.mark.parametrize("model", ["lstm", "gru"])
def test_the_number_of_lane_reductions_in_a_recurrence_does_not_grow_with_the_tokens(model):
    def sums(examples):
        built = tiny(model=model, examples=examples).cells[0].model
        program = plan(trace(built, built.template(), training=True))
        return sum(isinstance(statement, Loop) and statement.sums_lanes for statement in program.backward)

    assert sums(12) == sums(5)
