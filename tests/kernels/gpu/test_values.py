"""Every op against its definition in fp64, per model and per tensor. `checks.tolerance` explains the bounds."""

import math

import pytest
import torch

from fasticl_kernels import checks
from fasticl_kernels.adamw import adamw, adamw_reference
from fasticl_kernels.checks import check_kernels, errors, results, tolerance
from fasticl_kernels.examples import DIFFERENTIABLE, OPS, Shape, example
from fasticl_kernels.philox import Dropout, Stream

ONE = {"models": 1, "batch": 1}
LAYERS = [
    {"batch": 1, "length": 1, "width": 5, "hidden": 3, "dropout": 0, "bias": False},
    {"models": 1, "batch": 3, "length": 91, "width": 16, "hidden": 32},  # two spans; tiles that cross sequences
    {**ONE, "length": 33, "width": 100, "hidden": 72, "dropout": 0},
    {**ONE, "length": 9, "width": 200, "hidden": 40},
]
CASES = [
    *((name, sizes) for name in ("norm_linear", "linear_residual", "norm_mlp") for sizes in LAYERS),
    *(("norm_mlp", sizes | {"activation": "gelu"}) for sizes in LAYERS[:3]),
    ("linear_residual", {**ONE, "length": 3, "width": 300}),
    ("norm_mlp", {**ONE, "length": 17, "width": 512, "hidden": 17}),
    ("dropout", {"width": 300}),
    ("dropout", {"width": 5, "length": 100}),
    ("attention", {"length": 1, "width": 8}),
    ("attention", {**ONE, "length": 32, "width": 12, "heads": 3, "dropout": 0}),
    ("attention", {**ONE, "length": 33, "width": 21, "heads": 3}),
    ("attention", {**ONE, "length": 99, "width": 32}),
    ("attention", {**ONE, "length": 65, "width": 64, "heads": 1}),
    ("attention", {**ONE, "length": 31, "width": 200, "dropout": 0}),
    ("attention", {**ONE, "length": 35, "width": 128, "heads": 1}),
    ("attention", {**ONE, "length": 18, "width": 256, "heads": 1}),
    ("causal_conv", {"length": 1, "channels": 3}),
    ("causal_conv", {"length": 32, "channels": 33, "taps": 2}),
    ("causal_conv", {**ONE, "length": 65, "taps": 1}),
    ("causal_conv", {**ONE, "length": 34, "taps": 8}),
    ("selective_scan", {"length": 1, "channels": 3, "states": 1}),
    ("selective_scan", {"batch": 1, "length": 8, "channels": 20, "states": 16}),
    ("selective_scan", {**ONE, "length": 6, "channels": 5, "states": 40}),
    ("selective_scan", {**ONE, "length": 70, "channels": 16, "states": 4}),
]
PAPER = Shape(models=2, batch=16, length=99, width=128, heads=8, hidden=512, dropout=0.1, channels=256, states=16)


def label(value):
    return "-".join(f"{key}={size}" for key, size in value.items()) if isinstance(value, dict) else None


def assert_matches(name, arguments, dtype):
    found = errors(name, arguments)
    assert max(found) <= tolerance(name, dtype), f"relative errors of the outputs and then the gradients: {found}"


@pytest.mark.slow
def test_the_self_check_passes_for_every_op(device, dtype):
    found = check_kernels(device, dtype)
    assert [check.name for check in found] == list(OPS)
    assert [check for check in found if not check.ok] == []


@pytest.mark.parametrize("fault", [1.001, math.nan])
def test_the_self_check_notices_one_models_wrong_gradient(device, monkeypatch, fault):
    op, reference = OPS["norm_linear"]

    def faulty(x, gain, *rest):
        gain.register_hook(lambda grad: grad * grad.new_tensor([[1], [fault]]))
        return op(x, gain, *rest)

    monkeypatch.setitem(checks.OPS, "norm_linear", (faulty, reference))
    (check,) = check_kernels(device, torch.float32, ["norm_linear"])
    assert not check.ok


def test_the_self_check_notices_a_result_that_changes_from_run_to_run(device, monkeypatch):
    op, reference = OPS["dropout"]
    factors = iter([1, 1 + 2e-7])
    monkeypatch.setitem(checks.OPS, "dropout", (lambda *arguments: op(*arguments) * next(factors), reference))
    (check,) = check_kernels(device, torch.float32, ["dropout"])
    assert (check.ok, check.error) == (False, math.inf)


@pytest.mark.parametrize(("name", "sizes"), CASES, ids=label)
def test_values_and_gradients_match_on_ragged_shapes(device, dtype, name, sizes):
    if device == "cuda" and dtype == torch.float16:
        pytest.skip("bfloat16 runs the same tiles, and each dtype takes minutes to compile")
    assert_matches(name, example(name, Shape(**sizes), dtype, device), dtype)


@pytest.mark.parametrize("name", ["norm_linear", "linear_residual", "norm_mlp"])
def test_the_papers_tiles_match_with_one_row_left_over(device, name):
    shape = Shape(**ONE, length=129, width=128, hidden=80, bias=False)
    assert_matches(name, example(name, shape, torch.float16, device), torch.float16)


@pytest.mark.slow
def test_attention_matches_past_512_tokens(device):
    shape = Shape(**ONE, length=515, width=4, heads=1)
    assert_matches("attention", example("attention", shape, torch.float16, device), torch.float16)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    "sizes", [{}, {"heads": 2, "length": 307, "dropout": 0}, {"width": 256, "hidden": 1024, "dropout": 0}], ids=label
)
def test_values_and_gradients_match_at_the_papers_shapes(dtype, sizes):
    assert [
        check for check in check_kernels("cuda", dtype, DIFFERENTIABLE, PAPER._replace(**sizes)) if not check.ok
    ] == []


def test_the_mlp_matches_on_unrounded_random_arguments(device):
    x, gain, shift, up, bias = example("norm_linear", Shape(), torch.float32, device)
    assert_matches("norm_mlp", (x, gain, shift, up, bias, up.mT.flip(1), None, None), torch.float32)


def test_linear_residual_takes_an_input_wider_than_the_residual_stream(device, dtype):
    x, _, _, _, _, down, bias, dropout, _ = example("norm_mlp", Shape(hidden=150), dtype, device)
    hidden = example("dropout", Shape(width=150), dtype, device)[0]
    assert_matches("linear_residual", (hidden, down, bias, x, dropout), dtype)


def test_attention_survives_scores_whose_exponential_overflows(device):
    qkv, heads, _ = example("attention", Shape(**ONE), torch.float32, device)
    op, reference = OPS["attention"]
    # Scores reach 1000, where fp32's spacing is 6e-5; a weight's relative error is the same size.
    torch.testing.assert_close(op(16 * qkv, heads).double(), reference(16 * qkv.double(), heads), atol=1e-2, rtol=0)


@pytest.mark.parametrize("dt_bias", [-20.0, -7.0, 100.0])
def test_the_scan_keeps_its_precision_at_tiny_and_huge_steps(device, dt_bias):
    u, dt, A, B, C, D, z, bias = example("selective_scan", Shape(**ONE, length=5), torch.float32, device)
    arguments = u, dt, A / 100, B, C, 0 * D, z, torch.full_like(bias, dt_bias)
    assert_matches("selective_scan", arguments, torch.float32)


def test_dropout_drops_exactly_the_references_elements_at_each_step_and_site(device):
    op, reference = OPS["dropout"]
    x, (rate, seeds, step, _) = example("dropout", Shape(), torch.float32, device)
    uses = [Dropout(rate, seeds, step + later, site) for later, site in [(0, 0), (0, 16), (2**31, 0)]]
    masks = [op(x, use) != 0 for use in uses]
    assert all(torch.equal(mask, reference(x, use) != 0) for mask, use in zip(masks, uses))
    assert not torch.equal(masks[0], masks[1]) and not torch.equal(masks[0], masks[2])
    assert op(x, None) is x


@pytest.mark.parametrize("name", [*DIFFERENTIABLE, "adamw"])
def test_views_of_a_flat_buffer_give_the_same_bits(device, name):
    def as_view(value):
        if not (isinstance(value, torch.Tensor) and value.is_floating_point()):
            return value
        return torch.nn.functional.pad(value.reshape(len(value), -1), (1, 2), value=math.nan)[:, 1:-2].view(value.shape)

    for models in (1, 2):  # with one model a view is contiguous, and only misaligned
        arguments = example(name, Shape(models=models, batch=1, length=3), torch.float32, device)
        plain, viewed = (results(name, OPS[name][0], given) for given in (arguments, list(map(as_view, arguments))))
        assert all(torch.equal(a, b) for a, b in zip(plain, viewed, strict=True))


@pytest.mark.parametrize("function", [adamw, adamw_reference])
def test_adamw_follows_torch_for_each_model(device, function):
    params, grads, _, _, hyper, lr, _ = example("adamw", Shape(models=3, parameters=4101), torch.float32, device)
    params = torch.nn.functional.pad(params, (1, 0))[:, 1:]  # updated in place, though not contiguous
    exp_avg, exp_avg_sq = torch.zeros_like(grads), torch.zeros_like(grads)
    twins = [row.double().requires_grad_() for row in params]
    optimisers = [
        torch.optim.AdamW([twin], rate, (1 - rate1, 1 - rate2), eps, decay)
        for twin, rate, (rate1, rate2, eps, decay, _) in zip(twins, lr.tolist(), hyper.tolist())
    ]
    for step in range(5):
        grads = grads.roll(1, dims=1) * 1.5
        norms = function(params, grads, exp_avg, exp_avg_sq, hyper, lr, torch.tensor(step, device=device))
        for model, (twin, optimiser) in enumerate(zip(twins, optimisers)):
            twin.grad = grads[model].double()
            norm = torch.nn.utils.clip_grad_norm_(twin, hyper[model, 4].item() or math.inf)
            optimiser.step()
            assert norms[model].item() == pytest.approx(norm.item(), rel=1e-6)
    # Parameters are below 4, so each of the five steps rounds them twice by at most 1.2e-7.
    torch.testing.assert_close(params.double(), torch.stack(twins).detach(), atol=2e-6, rtol=0)


@pytest.mark.parametrize("size", [1, 4096, 257 * 4096 if torch.cuda.is_available() else 9000])
def test_adamw_matches_at_any_size(device, size):
    assert_matches("adamw", example("adamw", Shape(models=3, parameters=size), torch.float32, device), torch.float32)


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (16, 33), (70, 64)])
def test_orthogonalise_matches_on_wide_and_tall_matrices(device, rows, columns):
    arguments = example("orthogonalise", Shape(models=1, hidden=rows, width=columns), torch.float32, device)
    assert_matches("orthogonalise", arguments, torch.float32)


@pytest.mark.parametrize(("long", "short"), [(1, 1), (33, 16), (70, 64)])
def test_muon_moves_wide_and_tall_matrices_and_nothing_between_them(device, long, short):
    arguments = example("muon", Shape(hidden=long, width=short), torch.float32, device)
    assert_matches("muon", arguments, torch.float32)
    (moved,) = results("muon", OPS["muon"][0], arguments)
    assert (moved != 0).sum(1).tolist() == [2 * long * short + 2] * 2


def test_adamw_only_decays_the_weights_that_it_is_told_to(device):
    assert_matches("adamw", example("adamw", Shape(only_decay=True), torch.float32, device), torch.float32)


@pytest.mark.parametrize("name", ["cap_batch", "hcg_batch"])
def test_a_sampler_can_start_in_the_middle_of_a_batch(device, name):
    whole, part = (example(name, Shape(batch=batch), torch.float32, device) for batch in (5, 2))
    for function in OPS[name]:
        torch.testing.assert_close(function(*part, first=3), tuple(out[:, 3:] for out in function(*whole)))


def test_orthogonalise_leaves_a_zero_gradient_zero(device):
    assert not OPS["orthogonalise"][0](torch.zeros(1, 1, 3, 5, device=device)).any()


@pytest.mark.parametrize(("dim", "examples"), [(2, 1), (3, 70), (10, 50), (20, 41), (300, 2)])
def test_cap_batches_match_for_fresh_tasks_and_pools(device, dim, examples):
    arguments = example("cap_batch", Shape(models=3, dim=dim, examples=examples), torch.float32, device)
    assert_matches("cap_batch", (*arguments, Stream.TEST), torch.float32)


@pytest.mark.parametrize(
    ("inputs", "rows", "examples", "prefix"),
    [(1, 1, 1, True), (4, 8, 5, True), (5, 17, 3, False), (12, 64, 128, True), (32, 3, 40, True)],
)
def test_hcg_batches_are_equal_token_for_token(device, inputs, rows, examples, prefix):
    shape = Shape(models=8, batch=1 if rows == 64 else 2, inputs=inputs, rows=rows, examples=examples, prefix=prefix)
    arguments = example("hcg_batch", shape, torch.float32, device)
    tables = arguments[2]
    assert len(set(zip(tables.optimal.tolist(), tables.loss_mask.tolist()))) == 8  # every kind with every mask
    for found, wanted in zip(*(function(*arguments, Stream.TEST) for function in OPS["hcg_batch"]), strict=True):
        assert found.dtype == wanted.dtype and torch.equal(found, wanted)


@pytest.mark.parametrize("count", [1, 4, 515])
def test_random_words_are_equal_bit_for_bit(device, count):
    arguments = example("random_words", Shape(length=count), torch.float32, device)
    assert torch.equal(*(function(*arguments) for function in OPS["random_words"]))
