"""An ordinary PyTorch training loop to compare fasticl with. It takes only a cell's prompts from fasticl."""

import random
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import fasticl

# With a smaller epsilon, AdamW would turn the rounding error in a gradient that should be zero into a full step.
SETTINGS = dict(
    optimiser="adamw", lr=0.01, eps=1e-5, beta2=0.99, weight_decay=0.1, clip=0, warmup=0, schedule="constant",
    batch=8, steps=8, test_prompts=16,
)  # fmt: skip
TOLERANCE = 0.01  # of the distance that the weights have moved


class Sums(fasticl.Task):
    """Say the running sum of each token's first feature."""

    scale: float = 1.0
    test_on = "all"

    def sample(self, rng):
        x = rng.normal(6, 3)
        return fasticl.Prompts(x, self.scale * x[..., 0].cumsum(1))


class Successor(fasticl.Task):
    """Say each token plus one, modulo 7. Class 7 is never an answer."""

    lowest: int = 0
    test_on = "all"

    def sample(self, rng):
        tokens = self.lowest + rng.integers(8, 6)
        return fasticl.Prompts(tokens, (tokens + 1) % 7, vocabulary=self.lowest + 8, classes=8)


def grid_of(model, task=Sums, **settings):
    return fasticl.Grid(task, model=model, preset="laptop", **SETTINGS | settings)


def loss_of(module, prompts):
    outputs = module(prompts.inputs.clone())[:, prompts.read]
    if prompts.targets.is_floating_point():
        return functional.mse_loss(outputs.float(), prompts.targets.view_as(outputs))
    return functional.cross_entropy(outputs.mT, prompts.targets)


class Trained(NamedTuple):
    module: nn.Module
    start: dict
    losses: list


def plain_loop(cell):
    seed, layout, cls = cell["seed"], cell.layout, cell.pairing.model.cls
    known = dict(features=layout.features, vocabulary=layout.features, outputs=layout.outputs, tokens=layout.tokens)
    arguments = cls.__init__.__code__.co_varnames[1 : cls.__init__.__code__.co_argcount]
    batches = [cell.task.draw(fasticl.Random(seed, 2, range(t, t + 1), cell["batch"])) for t in range(cell["steps"])]
    torch.manual_seed(seed), np.random.seed(seed), random.seed(seed)
    module = cls(**{name: (cell.settings | known)[name] for name in arguments})
    if any(map(nn.parameter.is_lazy, module.parameters())):
        module.eval()(batches[0].inputs)
    start, losses = {name: value.detach().clone() for name, value in module.named_parameters()}, []
    groups = [
        {"params": [value], "weight_decay": cell["weight_decay"] * (not hasattr(value, "_no_weight_decay"))}
        for value in module.parameters()
    ]
    optimiser = torch.optim.AdamW(groups, cell["lr"], (cell["beta1"], cell["beta2"]), cell["eps"])
    for prompts in batches:
        optimiser.zero_grad()
        loss = loss_of(module.train(), prompts)
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return Trained(module.eval(), start, losses)


def assert_as_in_a_plain_loop(run, cell, **where):
    """Asserts that the cell's weights, buffers and test loss, stored and recomputed, match those of `plain_loop`."""
    (theirs, start, _), ours = plain_loop(cell), run.model(**where)
    pairs = {name: (ours.get_parameter(name).detach(), value.detach()) for name, value in theirs.named_parameters()}
    error = sum((a - b).abs().square().sum() for a, b in pairs.values()).sqrt()
    moved = sum((b - start[name]).abs().square().sum() for name, (_, b) in pairs.items()).sqrt()
    assert error <= TOLERANCE * moved
    for name, (a, b) in pairs.items():
        assert torch.equal(a, b) or not torch.equal(b, start[name]), f"{name} should not have moved"
    torch.testing.assert_close(dict(ours.named_buffers()), dict(theirs.named_buffers()), rtol=1e-2, atol=1e-3)

    prompts, results = run.prompts(cell["test_prompts"], **where), run.results()
    (result,) = results.loc[(results[list(where)] == list(where.values())).all(axis=1), "loss"]
    with torch.no_grad():
        torch.testing.assert_close(loss_of(theirs, prompts).item(), result, rtol=TOLERANCE, atol=0)
        torch.testing.assert_close(loss_of(ours, prompts).item(), result, rtol=1e-4, atol=0)
