"""Holds a faster way of running a model to plain PyTorch, on one batch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fasticl.models.base import Counters, Forward, Model
from fasticl.tasks.prompts import Prompts, position_losses

SEED, STEP = 11, 5  # of the dropout masks
TOLERANCE = 1e-3  # of a tensor's norm. Rounding in fp32 is near 1e-6, and a wrong term is seldom under 1e-2
_FLOOR = 1e-5  # of the whole gradient's norm, for a tensor whose true gradient is zero


class Outcome(NamedTuple):
    loss: Tensor
    grads: Tensor  # [P]
    outputs: Tensor  # as in a test


def outcome_of(model: Model, forward: Forward, params: Tensor, prompts: Prompts) -> Outcome:
    flat, counters = params[None].clone().requires_grad_(), Counters(torch.tensor([SEED]), torch.tensor(STEP))
    with torch.enable_grad():
        loss = position_losses(forward(model.views(flat), prompts.inputs[None], counters)[0], prompts.targets).mean()
        (grads,) = torch.autograd.grad(loss, flat)
    with torch.no_grad():
        outputs = forward(model.views(flat), prompts.inputs[None], counters._replace(training=False))[0]
    return Outcome(loss.detach(), grads[0], outputs)


def _difference(model: Model, ours: Outcome, plain: Outcome) -> str | None:
    pairs = {"the loss": (ours.loss, plain.loss, 0.0), "the outputs": (ours.outputs, plain.outputs, 0.0)}
    floor = _FLOOR * float(plain.grads.norm())
    for (name, grad), expected in zip(model.views(ours.grads).items(), model.views(plain.grads).values()):
        pairs[f"the gradient of {name}"] = grad, expected, floor
    wrong = (name for name, (a, b, slack) in pairs.items() if not (a - b).norm() <= TOLERANCE * b.norm() + slack)
    return next(wrong, None)


def disagreement(model: Model, run: Callable[[Tensor, Prompts], Outcome]) -> str | None:
    """What `run` gets wrong, if anything. A ReLU that rounds to its other side can spoil a batch, so there are two."""
    layout, generator, plain = model.layout, torch.Generator().manual_seed(0), model.one_by_one("cpu")
    for batch in (3, 5):
        shape = batch, len(layout.reads)
        classes = torch.randint(layout.outputs, shape, generator=generator)
        targets = classes if layout.classes else torch.randn(*shape, layout.outputs, generator=generator)
        prompts = Prompts(layout.random_inputs(batch, generator), targets)
        for shake in (0.02, 0):  # weights that start at zero would hide what is behind them
            params = model.initial(0) + shake * torch.randn(model.size, generator=generator)
            expected = outcome_of(model, plain, params, prompts)
            if expected.grads.isfinite().all():
                break
        if not (difference := _difference(model, run(params, prompts), expected)):
            return None
    return difference
