"""The benchmarks' baselines compute fasticl's gradient and take its optimiser's step, and its arithmetic is counted."""

import os
import subprocess
import sys

import pytest
import torch
from torch.nn import functional

from bench import baselines, torch_models
from bench.workloads import WITH_BASELINES, WORKLOADS, cell_of, flops, prompts_of, shared_prefix
from fasticl.backends.stack import optimiser_settings
from fasticl.optimisers.base import TrainingState
from fasticl.tasks.prompts import mean_loss, position_losses
from tests.helpers import ROOT

CASES = {name: (name, {}) for name in WITH_BASELINES} | {"lstm-shared": ("lstm-laptop", {"queries": 2})}


def small_cell(case):
    """A preset at a small size, without dropout. Its large `eps` keeps AdamW from amplifying rounding errors."""
    workload, settings = CASES[case]
    task, model, preset = WORKLOADS[workload]
    sizes = dict(width=8, batch=4, examples=3, eps=1e-3, weight_decay=0.3, layers=2)
    if model == "transformer":
        sizes |= dict(heads=2, dropout=0)
    if task == "hcg":
        sizes |= dict(class_size=2)
    if task == "hcg" and preset == "small":
        sizes |= dict(queries=2) | (dict(local_layers=1) if model == "transformer" else {})
    return cell_of(workload, **sizes | settings)


def flat(cell, weights):
    return torch.cat([torch.as_tensor(weights[name]).detach().flatten() for name in cell.model.info.trained])


def perturbed(cell):
    """Returns weights in which no bias is 0 and no gain is 1."""
    return cell.model.initial(0) + 0.2 * torch.randn(cell.model.size, generator=torch.Generator().manual_seed(0))


def loss_and_gradient(cell, params):
    """Returns the loss and gradient of fasticl's own module, in fp64, on the separate prompts."""
    module, prompts = cell.model.module().double(), prompts_of(cell)
    module.load_state_dict(cell.model.views(params))
    inputs = prompts.inputs if cell.layout.symbols else prompts.inputs.double()
    loss = mean_loss(position_losses(module(inputs)[:, prompts.read], prompts.targets), prompts.mask)
    loss.backward()
    return loss.item(), flat(cell, {name: value.grad for name, value in module.named_parameters()}).float()


def assert_close_by_parameter(cell, ours, expected, tolerance):
    for (name, a), b in zip(cell.model.views(ours).items(), cell.model.views(expected).values()):
        assert (a - b).norm() <= tolerance * (b.norm() + 1e-3 * expected.norm()), name


def assert_same_gradient(cell, loss, grads):
    expected_loss, expected = loss_and_gradient(cell, perturbed(cell))
    assert float(loss) == pytest.approx(expected_loss, rel=1e-5)
    assert_close_by_parameter(cell, flat(cell, grads), expected, 1e-4)


def assert_two_steps_were_taken(cell, start, weights):
    state = TrainingState.of_weights(start[None].clone())
    optimiser = cell.optimiser(cell.model.hidden_matrices, 0, **optimiser_settings([cell]))
    for step in range(2):
        grads = loss_and_gradient(cell, state.params[0])[1]
        optimiser.update(state, grads[None], torch.tensor([[cell["lr"]]]), torch.tensor(step))
    assert_close_by_parameter(cell, flat(cell, weights) - start, state.params[0] - start, 3e-3)


@pytest.fixture
def short_scans(monkeypatch):
    """Makes a small Mamba scan a few tokens at a time, as a large one does."""
    monkeypatch.setattr(torch_models, "_CACHED_NUMBERS", 2000)


@pytest.mark.parametrize("case", CASES)
def test_the_loop_has_fasticls_gradient_and_step(case, short_scans):
    cell = small_cell(case)
    loop = baselines.PlainLoop(cell, "cpu")
    assert (len(loop.batch.inputs) == 2) == (case in ("hcg-small", "mamba-small", "lstm-shared"))
    for name, value in cell.model.views(perturbed(cell)).items():
        loop.weights[name].data.copy_(value)
    loss = loop.loss()
    loss.backward()
    assert_same_gradient(cell, loss.detach(), {name: weight.grad for name, weight in loop.weights.items()})
    assert loop.step() + loop.step() == 2
    assert_two_steps_were_taken(cell, perturbed(cell), loop.weights)


def check_vmap(cell):
    stack = baselines.CompiledVmap(cell, "cpu", 2)
    weights = cell.model.views(perturbed(cell))
    grads, loss = torch.func.grad_and_value(stack.loss)(weights, *baselines.batch_of(cell, "cpu"))
    assert_same_gradient(cell, loss, grads)
    for name, value in weights.items():
        stack.weights[name][1] = value
    assert stack.step() + stack.step() == 4
    assert_two_steps_were_taken(cell, perturbed(cell), {name: value[1] for name, value in stack.weights.items()})


@pytest.mark.parametrize("case", CASES)
def test_vmap_has_fasticls_gradient_and_step(case, short_scans, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    check_vmap(small_cell(case))


@pytest.mark.slow
def test_jax_has_fasticls_gradient_and_step():
    """Runs in a separate process, since JAX's threads do not survive the forks of other tests."""
    cases = ["cap-laptop", "hcg-small", "hcg-paper", "mamba-small", "mamba-paper", "lstm-shared"]
    code = f"from tests.test_bench_baselines import check_jax; list(map(check_jax, {cases}))"
    env = os.environ | {"XLA_FLAGS": "--xla_backend_optimization_level=0"}  # compiles sooner
    ran = subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=env, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr


def check_jax(case):
    import jax

    from bench.jax_baseline import JaxNetwork, ScannedVmap

    cell = small_cell(case)
    weights = {name: value.numpy() for name, value in cell.model.views(perturbed(cell)).items()}
    batch = [tensor.numpy() for tensor in baselines.batch_of(cell, "cpu")]
    loss, grads = jax.jit(jax.value_and_grad(JaxNetwork(cell).loss))(weights, *batch, jax.random.key(0))
    assert_same_gradient(cell, loss, {name: grad.tolist() for name, grad in grads.items()})
    stack = ScannedVmap(cell, 2, 2)
    stack.state[0].update({name: value.at[1].set(weights[name]) for name, value in stack.state[0].items()})
    assert stack.advance() == 4
    trained = {name: value[1].tolist() for name, value in stack.state[0].items()}
    assert_two_steps_were_taken(cell, perturbed(cell), trained)


@pytest.mark.parametrize("embed_dropout", [False, True])
def test_dropout_acts_where_it_does_in_fasticls_module(embed_dropout, monkeypatch):
    """Dropout is replaced by a fixed function, which shows in the outputs wherever it is applied."""

    def attention(q, k, v, mask, dropout_p, is_causal):
        later = torch.full((q.shape[2],) * 2, -torch.inf).triu(1)
        return functional.dropout((q @ k.mT / q.shape[3] ** 0.5 + later).softmax(-1), dropout_p) @ v

    monkeypatch.setattr(functional, "dropout", lambda x, p, *_: x + p * x.square())
    monkeypatch.setattr("fasticl.models.transformer.scaled_dot_product_attention", attention)
    cell = cell_of("cap-paper", layers=2, width=16, batch=2, examples=3, embed_dropout=embed_dropout)
    module, weights, inputs = cell.model.module(), cell.model.views(perturbed(cell)), prompts_of(cell).inputs
    module.load_state_dict(weights)
    outputs = torch_models.Network(cell, "cpu", stacked=True)(weights, inputs)
    torch.testing.assert_close(outputs, module(inputs)[:, cell.layout.read])


@pytest.mark.parametrize("workload", ["cap-paper", "hcg-small", "mamba-small", "mamba-paper"])
def test_both_baselines_take_steps_in_bf16_as_on_a_gpu(workload, short_scans, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(baselines, "_in_bf16", lambda _: True)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # its convolution with 16 taps can hang in bf16
    cell = small_cell(workload)
    assert [baselines.plain_loop(cell, "cpu")(), baselines.compiled_vmap(cell, "cpu", 3)()] == [1, 3]


@pytest.mark.parametrize(("workload", "stacked"), [("hcg-small", False), ("cap-laptop", True)])
def test_both_baselines_train_a_given_module_on_separate_prompts(workload, stacked, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    cell = small_cell(workload)

    def make():
        module = cell.model.module()
        module.load_state_dict(cell.model.views(perturbed(cell)))
        return module

    baseline = baselines.CompiledVmap(cell, "cpu", 1, make) if stacked else baselines.PlainLoop(cell, "cpu", make)
    assert baseline.step() + baseline.step() == 2
    assert_two_steps_were_taken(cell, perturbed(cell), baseline.weights)


@pytest.mark.parametrize("workload", WITH_BASELINES)
def test_the_flop_count_is_that_of_the_modules_weights_and_the_distinct_tokens(workload):
    """Each token uses every matrix once. A token is distinct unless an earlier prompt declares the same prefix."""
    cell = cell_of(workload)
    prompts, layout, last = prompts_of(cell), cell.layout, f"blocks.{cell['layers'] - 1}."
    tokens = {
        (prompt - prompt % prompts.queries if t < prompts.prefix else prompt, t)
        for prompt in range(cell["batch"])
        for t in range(layout.tokens)
    }
    read = {token for token in tokens if token[1] in layout.reads}
    products = 0  # multiply-adds: one forward, and one for each of the two gradients
    for name, shape in cell.model.shapes.items():
        size = torch.Size(shape).numel()
        if len(shape) == 1 or name == "position":
            continue
        if name == "embed.weight":  # the inputs need no gradient, and a symbol is looked up
            products += 0 if layout.symbols else 2 * size * len(tokens)
        elif name.endswith("qkv.weight"):
            asking = read if name.startswith(last) else tokens
            products += size * len(asking) + 2 * size * len(tokens)
            products += 3 * 2 * cell["width"] * sum(len(range(t + 1)) for _, t in asking)  # scores, and their values
        elif name.endswith("A_log"):  # the state is updated, and then read
            products += 3 * 2 * size * len(tokens)
        else:
            only_read = name == "readout.weight" or (name.startswith(last) and cell["model"] == "transformer")
            products += 3 * size * len(read if only_read else tokens)
    assert flops(cell) == 2 * products


def test_a_prefix_is_counted_for_every_prompt_if_dropout_keeps_it_from_being_shared():
    shared, dropping, separate = (cell_of("hcg-small", **each) for each in ({}, {"dropout": 0.1}, {"queries": 1}))
    assert shared_prefix(dropping) is None
    assert flops(dropping) / dropping["batch"] == flops(separate) / separate["batch"] > flops(shared) / shared["batch"]
