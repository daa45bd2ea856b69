"""The CPU kernels against autograd in fp64, on shapes that leave a tail in every tile."""

import pytest
import torch

import fasticl
from fasticl.backends.choose import fresh_stack
from fasticl.backends.cpu.cpu_stack import shape_of
from fasticl.backends.stack import Engine, initial_state
from fasticl.tasks.prompts import Layout, Prompts
from fasticl_kernels.cpu.model import Kernel, why_no_bf16
from tests.helpers import tiny
from tests.oracle import oracle_loss, oracle_with

# (model settings, tokens, reads, features, symbols, outputs, classes), then the batch
CASES = {
    "smallest": (dict(layers=1, width=3, heads=3, mlp_ratio=1), 1, range(1), 1, False, 1, False, 1),
    "odd": (dict(layers=3, width=15, heads=3, mlp_ratio=3, qkv_bias=False),
            13, range(1, 13, 3), 5, False, 2, False, 19),
    "wide": (dict(layers=1, width=66, heads=2, mlp_ratio=2), 53, range(53), 7, True, 9, True, 3),
    "gelu": (dict(layers=2, width=10, heads=2, mlp_ratio=3, activation="gelu", read_in="torch"),
             7, range(0, 7, 2), 5, True, 4, True, 11),
    "long": (dict(layers=2, width=10, heads=2, mlp_ratio=1), 131, range(2, 131, 16), 3, False, 1, False, 5),
    "last-only": (dict(layers=2, width=4, heads=1, mlp_ratio=1), 10, range(9, 10), 2, False, 3, True, 33),
    "in-parts": (dict(layers=1, width=4, heads=1, mlp_ratio=1), 30, range(30), 2, False, 1, False, 71),
    "mamba": (dict(model="mamba", layers=2, width=17, state=5, conv=4, expand=1),
              19, range(0, 19, 2), 3, False, 1, False, 17),
    "large-mamba": (dict(model="mamba", layers=1, width=17, state=16),  # too large to keep its decays
                    67, range(67), 2, False, 1, False, 3),
    "bare-mamba": (dict(model="mamba", layers=2, width=3, state=1, conv=5, block="bare"),
                   3, range(3), 4, True, 4, True, 2),
    "symbols-mamba": (dict(model="mamba", layers=2, width=19, state=2, expand=1),  # a vocabulary within the width
                      18, range(18), 19, True, 3, True, 67),
    "lstm": (dict(model="lstm", layers=2, width=7), 9, range(2, 9, 2), 3, False, 2, False, 18),
    "gru": (dict(model="gru", layers=3, width=3), 5, range(5), 6, True, 5, True, 7),
    # A batch of two fills at most half of any vector, so these keep two features in each.
    "paired": (dict(layers=2, width=12, heads=2, mlp_ratio=3, activation="gelu"),
               53, range(1, 53, 3), 5, False, 3, False, 2),
    "paired-symbols": (dict(layers=1, width=8, heads=4, mlp_ratio=1), 7, range(7), 7, True, 5, True, 1),
    # The step size has rank 1, 3 and 2, so B and C start in either half of a vector.
    "paired-mamba": (dict(model="mamba", layers=2, width=6, state=3, conv=4, expand=3),
                     19, range(0, 19, 2), 3, False, 1, False, 2),
    "paired-large-mamba": (dict(model="mamba", layers=1, width=34, state=19, conv=16),  # three groups of states
                           67, range(67), 2, False, 1, False, 2),
    "paired-bare-mamba": (dict(model="mamba", layers=2, width=18, state=1, conv=1, expand=1, block="bare"),
                          8, range(8), 4, True, 4, True, 1),
    "paired-symbols-mamba": (dict(model="mamba", layers=1, width=12, state=2, read_in="torch"),
                             9, range(9), 11, True, 3, True, 2),
    "paired-lstm": (dict(model="lstm", layers=2, width=10), 9, range(2, 9, 2), 1, False, 1, False, 2),
    "paired-gru": (dict(model="gru", layers=2, width=6), 5, range(5), 6, True, 6, True, 2),
}  # fmt: skip
# The transformers use GELU, because rounding flips some of ReLU's units, which would need a loose tolerance.
BF16_CASES = {
    "bf16": (dict(layers=2, width=18, heads=3, mlp_ratio=5, activation="gelu"),
             27, range(1, 27, 3), 5, False, 2, False, 19),
    "bf16-long": (dict(layers=2, width=18, heads=1, mlp_ratio=1, activation="gelu"),
                  109, range(3, 5), 16, True, 18, True, 3),
    "bf16-wide": (dict(layers=1, width=162, heads=2, mlp_ratio=3, activation="gelu"),  # odd heads stay in fp32
                  9, range(9), 3, False, 1, False, 16),
    "bf16-mamba": (dict(model="mamba", layers=1, width=18, state=8), 11, range(11), 3, False, 1, False, 17),
    "bf16-lstm": (dict(model="lstm", layers=1, width=18), 9, range(9), 3, False, 2, False, 18),
}  # fmt: skip
needs_bf16 = pytest.mark.skipif(bool(why_no_bf16()), reason="needs a processor with fast bf16")


class Shaped(fasticl.Task):
    """A task with the layout of one entry of `CASES`."""

    case: str = ""

    def layout(self):
        return Layout(*(CASES | BF16_CASES)[self.case][1:-1])

    def sample(self, rng):
        """The tests make their own prompts."""
        return Prompts(rng.normal(2, 1), rng.normal(2))


def example(name, noise=0.2):
    settings, *_, batch = (CASES | BF16_CASES)[name]
    (cell,) = fasticl.Grid(Shaped, case=name, preset="laptop", batch=batch, **settings).cells
    layout = cell.layout
    torch.manual_seed(0)
    params = cell.model.initial(0) + noise * torch.randn(cell.model.size)  # no bias is zero
    reads = batch, len(layout.reads)
    inputs = (
        torch.randint(layout.features, (batch, layout.tokens))
        if layout.symbols
        else torch.randn(batch, layout.tokens, layout.features)
    )
    targets = torch.randint(layout.outputs, reads) if layout.classes else torch.randn(*reads, layout.outputs)
    return cell, layout, params, Prompts(inputs, targets, layout.read, torch.rand(reads) if batch % 2 else None)


@pytest.mark.parametrize("name", CASES)
def test_loss_gradients_and_predictions_match_autograd(name):
    cell, layout, params, prompts = example(name)
    kernel = Kernel(shape_of(cell))
    assert kernel.shape.half_filled or not name.startswith("paired")
    kernel.gradients(2 * params, *prompts[:2], prompts.mask)  # whatever this leaves behind must not matter
    loss, grads = kernel.gradients(params, *prompts[:2], prompts.mask)

    oracle = oracle_with(cell.settings, layout, cell.model.views(params))
    expected = oracle_loss(oracle, prompts)
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    # fp32 sums of up to a few thousand terms. The floor is for tensors whose true gradient is zero.
    for tensor, ours in cell.model.views(grads).items():
        theirs = oracle.named(tensor).grad
        assert (ours - theirs).norm() <= 5e-5 * theirs.norm() + 1e-7 * grads.norm(), tensor
    outputs = oracle(prompts.inputs if layout.symbols else prompts.inputs.double())[:, layout.read]
    torch.testing.assert_close(kernel.predict(params, prompts.inputs).double(), outputs, rtol=1e-4, atol=1e-4)


@needs_bf16
@pytest.mark.parametrize("name", BF16_CASES)
def test_bf16_gradients_differ_from_autograd_only_by_rounding(name):
    cell, layout, params, prompts = example(name, noise=0.05)
    kernel = Kernel(shape_of(cell, bf16=True))
    kernel.gradients(2 * params, *prompts[:2], prompts.mask)  # whatever this leaves behind must not matter
    loss, grads = kernel.gradients(params, *prompts[:2], prompts.mask)

    oracle = oracle_with(cell.settings, layout, cell.model.views(params))
    expected = oracle_loss(oracle, prompts)
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=3e-3)
    epsilon, errors = torch.finfo(torch.bfloat16).eps, []
    for tensor, ours in cell.model.views(grads).items():
        theirs = oracle.named(tensor).grad
        errors.append((ours - theirs).norm() / theirs.norm())
        assert errors[-1] <= 2 * epsilon, tensor
    assert max(errors) > epsilon / 10  # the products really are rounded


@needs_bf16
def test_bf16_training_has_the_dropout_and_local_bias_of_fp32_and_is_evaluated_in_fp32():
    settings = dict(layers=2, width=32, heads=4, local_layers=1, dropout=0.25, examples=9, batch=64, lr=0.05)
    (cell,) = fasticl.Grid(preset="laptop", optimiser="sgd", steps=3, warmup=0, **settings).cells
    rounded, exact, plain = (
        fresh_stack(engine, [cell]) for engine in (Engine("cpu", precision="bf16"), Engine("cpu"), Engine("reference"))
    )
    torch.testing.assert_close(rounded.advance(0, 3), plain.advance(0, 3), rtol=1e-3, atol=0)
    start = initial_state(cell.model, 0).params
    ours, theirs = (cell.model.views(stack.state(0).params - start) for stack in (rounded, plain))
    for name in ours:  # the tolerance allows for ReLU's units that rounding flips
        assert (ours[name] - theirs[name]).norm() < 0.08 * theirs[name].norm(), name
    exact.load([cell], [rounded.state(0)])
    inputs = rounded.draw(cell, range(1)).inputs
    assert torch.equal(rounded._predict(0, inputs, None), exact._predict(0, inputs, None))


@pytest.mark.parametrize("name", ["odd", "long", "mamba", "lstm", "gru"])
def test_no_prediction_depends_on_a_later_token(name):
    cell, layout, params, prompts = example(name)
    kernel, weights = Kernel(shape_of(cell)), cell.model.views(params[None])

    def reference(inputs):
        return cell.model.stacked("cpu")(weights, inputs[None], None).outputs[0]

    for predict in (lambda inputs: kernel.predict(params, inputs), reference):
        before = predict(prompts.inputs)
        for read, token in enumerate(layout.reads):
            changed = prompts.inputs.clone()
            changed[:, token:] = (changed[:, token:] + 1) % layout.features
            after = predict(changed)
            assert torch.equal(after[:, :read], before[:, :read])
            assert not torch.equal(after[:, read], before[:, read])


@pytest.mark.parametrize("queries", [1, 2])
def test_two_heads_in_one_vector_keep_their_own_local_bias(queries):
    settings = dict(layers=2, width=8, heads=4, local_layers=2, queries=queries, batch=2 * queries, lr=0.02)
    (cell,) = tiny("hcg", **settings).cells
    fast, plain = (fresh_stack(Engine(backend), [cell]) for backend in ("cpu", "plain"))
    torch.testing.assert_close(fast.advance(0, 8), plain.advance(0, 8), rtol=1e-4, atol=0)
    assert fast._kernel.shape.half_filled


def test_dropout_and_muon_match_their_definitions_on_a_ragged_shape():
    settings = dict(
        layers=2, width=18, heads=2, mlp_ratio=1, examples=6, batch=17, dropout=0.25, optimiser="muon", eps=1e-5
    )
    (cell,) = fasticl.Grid(preset="laptop", steps=3, warmup=0, **settings).cells
    start, moves = initial_state(cell.model, 0), []
    for backend in ("cpu", "reference"):
        stack = fresh_stack(Engine(backend), [cell])
        stack.advance(0, 3)
        moves.append(stack.state(0).params - start.params)
    assert (moves[0] - moves[1]).norm() < 1e-3 * moves[1].norm()  # Newton-Schulz magnifies rounding 500-fold


def test_muon_matches_its_definition_on_tall_and_wide_matrices_of_several_blocks():
    (cell,) = tiny("hcg", "mamba", layers=1, width=37, state=3, optimiser="muon", eps=1e-5, warmup=0).cells
    start, moves = initial_state(cell.model, 0), []
    for backend in ("cpu", "reference"):
        stack = fresh_stack(Engine(backend), [cell])
        stack.advance(0, 2)
        moves.append(stack.state(0).params - start.params)
    assert [(matrix.rows, matrix.columns) for matrix in cell.model.hidden_matrices] == [(148, 37), (9, 74), (37, 74)]
    for matrix in cell.model.hidden_matrices:
        ours, theirs = (move[matrix.span] for move in moves)
        assert (ours - theirs).norm() < 1e-3 * theirs.norm()


def test_a_buffer_of_the_wrong_size_never_reaches_the_kernel():
    cell, _, params, prompts = example("smallest")
    with pytest.raises(ValueError, match="params must be"):
        Kernel(shape_of(cell)).predict(params[1:], prompts.inputs)


def test_results_are_bitwise_equal_for_any_number_of_threads():
    settings = dict(layers=1, width=4, heads=1, examples=15, batch=71, dropout=0.25, steps=20)
    (cell,) = fasticl.Grid(preset="laptop", **settings).cells
    found = []
    for threads in (1, 2, 3, 64):
        stack = fresh_stack(Engine("cpu"), [cell])
        stack.threads = lambda threads=threads: threads
        found.append(torch.cat([stack.advance(0, 20)[0], *stack.state(0)]))
        assert len(stack._kernel._helpers_work) == min(threads, 4) - 1
    assert all(torch.equal(found[0], other) for other in found)
    expected = fresh_stack(Engine("reference"), [cell]).advance(0, 5)[0]
    torch.testing.assert_close(found[0][:5], expected, rtol=1e-4, atol=0)
