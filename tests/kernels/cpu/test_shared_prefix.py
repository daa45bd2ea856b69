"""Queries that share one prefix give the loss and the gradients of the separate prompts."""

import pytest
import torch

import fasticl
from fasticl.backends.choose import fresh_stack
from fasticl.backends.cpu.cpu_stack import shape_of
from fasticl.backends.cpu.shared_prefix import joined, sharing_of
from fasticl.backends.memory import model_bytes
from fasticl.backends.stack import Engine
from fasticl.errors import UserCodeError
from fasticl.tasks.prompts import mean_loss, position_losses
from fasticl_kernels.cpu.model import Kernel
from fasticl_kernels.philox import Stream
from tests.helpers import tiny, train


class Lookup(fasticl.Task):
    """A shared table of vectors, followed by unshared vectors. Every second token is read, with a random weight."""

    table: int = 11
    tail: int = 10
    queries: int = 3
    unshared: str = ""

    def sample(self, rng):
        table = rng.normal(self.table, 2)
        table = table if self.unshared == "tokens" else rng.per_prefix(table, self.queries)
        x = torch.cat([table, rng.normal(self.tail, 2)], dim=1)
        targets = (x.roll(-1, 1) if self.unshared == "targets" else x).cumsum(1)[:, ::2, 0]
        mask = rng.uniform(targets.shape[1])
        return fasticl.Prompts(x, targets, slice(0, None, 2), mask, prefix=self.table, queries=self.queries)


MODELS = {
    "transformer": dict(layers=3, width=9, heads=3, local_layers=2),
    "mamba": dict(conv=5, state=8),
    "lstm": {},
    "gru": {},
}


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    ("task", "settings"),
    [
        ("hcg", dict(prefix_weight=0.3)),
        pytest.param(Lookup, dict(table=101, tail=54), marks=pytest.mark.slow),  # both longer than a chunk of keys
        pytest.param(Lookup, dict(table=1, tail=2), marks=pytest.mark.slow),  # both shorter than the convolution
    ],
)
def test_the_loss_and_gradients_are_those_of_the_separate_prompts(model, task, settings):
    (cell,) = tiny(task, model, queries=3, batch=57, **MODELS[model], **settings).cells
    prompts = cell.task.draw(fasticl.Random(0, Stream.TRAIN, range(1), 57))
    params = cell.model.initial(0) + 0.2 * torch.randn(cell.model.size, generator=torch.Generator().manual_seed(0))
    sharing = sharing_of(prompts, 57)
    kernel, shared = Kernel(shape_of(cell, sharing)), joined(prompts, cell.layout, sharing)
    assert shared.inputs.shape[:2] == (19, prompts.prefix + 3 * (cell.layout.tokens - prompts.prefix))
    kernel.gradients(2 * params, *shared[:2], shared.mask)  # whatever this leaves behind must not matter
    loss, grads = kernel.gradients(params, *shared[:2], shared.mask)

    module = cell.model.module().double()
    module.load_state_dict(cell.model.views(params))
    inputs = prompts.inputs if cell.layout.symbols else prompts.inputs.double()
    expected = mean_loss(position_losses(module(inputs)[:, prompts.read], prompts.targets), prompts.mask)
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    for name, ours in cell.model.views(grads).items():
        theirs = module.get_parameter(name).grad
        assert (ours - theirs).norm() <= 5e-5 * theirs.norm() + 1e-7 * grads.norm(), name


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        (dict(model="gru", batch=6), True),
        (dict(model="gru", batch=7), False),
        pytest.param(dict(batch=6, dropout=0.2), False, marks=pytest.mark.slow),
    ],
)
def test_training_matches_the_plain_backend_whether_or_not_the_prefix_can_be_shared(settings, shares):
    (cell,) = tiny("hcg", queries=3, **settings).cells
    fast, plain = (fresh_stack(Engine(backend), [cell]) for backend in ("cpu", "plain"))
    torch.testing.assert_close(fast.advance(0, 8), plain.advance(0, 8), rtol=1e-4, atol=0)
    assert (fast._kernel.shape.tokens > cell.layout.tokens) == shares


def test_the_memory_estimate_allows_for_all_the_queries_of_a_prefix():
    one, many = (tiny(Lookup, "gru", width=64, tail=200, queries=queries, batch=16).cells[0] for queries in (1, 16))
    assert model_bytes(Engine("cpu"), many) > 8 * model_bytes(Engine("cpu"), one)


def test_training_prompts_share_prefixes_and_test_prompts_do_not():
    one, three = (tiny("hcg", queries=queries).cells[0].task for queries in (1, 3))
    separate, shared = (task.draw(fasticl.Random(0, Stream.TRAIN, range(2), 7)) for task in (one, three))
    firsts = [0, 0, 0, 3, 3, 3, 6, 7, 7, 7, 10, 10, 10, 13]
    assert torch.equal(shared.targets[:, : shared.prefix], separate.targets[firsts, : shared.prefix])
    assert torch.equal(shared.inputs[:, -9::3], separate.inputs[:, -9::3])  # each has its own examples
    assert torch.equal(*(task.draw(fasticl.Random(0, Stream.TEST, range(1), 7)).inputs for task in (one, three)))


def test_a_model_trained_with_shared_prefixes_takes_ordinary_prompts(tmp_path):
    run = train(tiny("hcg", "gru", queries=3, batch=6, steps=3), tmp_path)
    inputs = run.prompts(2).inputs
    assert run.model()(inputs).shape == (2, 49, 12)


@pytest.mark.parametrize("part", ["tokens", "targets"])
def test_a_prefix_that_is_not_shared_is_refused(part):
    with pytest.raises(UserCodeError, match=f"different {part} there. Pass all"):
        tiny(Lookup, "gru", unshared=part)


def test_the_local_bias_falls_with_distance_and_applies_only_to_the_first_layers():
    (cell,) = tiny(heads=4, local_layers=1).cells
    module = cell.model.module()
    for block in module.blocks:
        torch.nn.init.zeros_(block.qkv.weight), torch.nn.init.zeros_(block.qkv.bias)
    first, second = (maps[0, :, -1].log() for maps in module.trace(torch.ones(1, 7, 3)).attention)
    torch.testing.assert_close(first.diff(), torch.tensor([1, 1 / 4, 1 / 16, 0])[:, None].expand(4, 6))
    torch.testing.assert_close(second.diff(), torch.zeros(4, 6))
