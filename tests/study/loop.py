"""A researcher's own training loop, which takes only a cell's batches and initial weights from fasticl."""

import torch
from torch.nn import functional

import fasticl
from fasticl.tasks.prompts import map_tensors
from fasticl.tasks.training_set import TrainingSet
from tests.helpers import stored
from tests.plain_loop import SETTINGS

GRU = dict(model="gru", layers=1, width=6)


def grid_of(task, **settings):
    model = {} if "model" in settings else GRU
    defaults = {name: value for name, value in SETTINGS.items() if name not in ("eps", "beta2", "weight_decay", "lr")}
    return fasticl.Grid(task, preset="laptop", **(defaults if "optimiser" in settings else SETTINGS) | model | settings)


def batch_of(cell, step):
    if cell.train_prompts:
        training_set = TrainingSet(cell.task, cell.layout, cell["seed"], cell.train_prompts)
        return training_set.batches(range(step, step + 1), cell["batch"])
    return map_tensors(
        torch.clone, cell.task.draw(fasticl.Random(cell["seed"], 2, range(step, step + 1), cell["batch"]))
    )


def usual_loss(outputs, prompts):
    if prompts.targets.is_floating_point():
        return (outputs - prompts.targets.view_as(outputs)).square().mean(-1)
    return functional.cross_entropy(outputs.mT, prompts.targets, reduction="none")


def total_loss(module, prompts, loss=usual_loss):
    returned = module(prompts.inputs)
    outputs, penalty = returned if isinstance(returned, tuple) else (returned, None)
    if isinstance(prompts.read, slice):
        losses = loss(outputs[:, prompts.read], prompts)
    else:
        losses = loss(outputs[torch.arange(len(outputs))[:, None], prompts.read], prompts)
    weights = torch.ones_like(losses) if prompts.mask is None else prompts.mask
    return (losses * weights).sum() / weights.sum() + (0 if penalty is None else penalty.mean())


def own_loop(cell, loss=usual_loss, make_optimiser=None, lr_factor=None, needs_closure=False):
    """Returns the trained module, its initial weights and the training losses."""
    module = cell.model.module(cell["seed"])
    module.load_state_dict(cell.model.views(cell.model.initial(cell["seed"])), strict=False)
    start = {name: value.detach().clone() for name, value in module.named_parameters()}
    if make_optimiser:
        optimiser = make_optimiser(module)
    else:
        betas = cell["beta1"], cell["beta2"]
        optimiser = torch.optim.AdamW(module.parameters(), cell["lr"], betas, cell["eps"], cell["weight_decay"])
    scheduler, losses = lr_factor and torch.optim.lr_scheduler.LambdaLR(optimiser, lr_factor), []
    for step in range(cell["steps"]):

        def closure(prompts=batch_of(cell, step)):  # noqa: B008
            module.zero_grad()
            value = total_loss(module.train(), prompts, loss)
            value.backward()
            torch.nn.utils.clip_grad_norm_(module.parameters(), cell["clip"] or torch.inf)
            return value

        losses.append(closure().item())
        optimiser.step(*[closure] * needs_closure)
        if scheduler:
            scheduler.step()
    return module.eval(), start, losses


def assert_trained_as_in_own_loop(run, cell, where=None, **how):
    """Asserts that the cell's training losses and weights match those of `own_loop`, and returns that loop's module."""
    module, start, losses = own_loop(cell, **how)
    torch.testing.assert_close(stored(run)[cell.id][1]["losses"].tolist(), losses, rtol=1e-3, atol=1e-5)
    ours = dict(run.model(**where or {}).named_parameters())
    error = sum((ours[name] - value).square().sum() for name, value in module.named_parameters()).sqrt()
    moved = sum((start[name] - value).square().sum() for name, value in module.named_parameters()).sqrt()
    assert moved > 0 and error <= 0.01 * moved
    return module


def backend_of(run):
    (backend,) = set(run.table("cells")["backend"])
    return backend
