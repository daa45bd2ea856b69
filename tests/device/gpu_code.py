"""A task and modules that choose their device at the top of the file. FAKE_GPU takes the place of "cuda"."""

import os

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fasticl

device = os.environ.get("FAKE_GPU", "cpu")
TABLE = torch.tensor([0.5, 1.0, -1.0, 2.0]).to(device)


class OnTheDevice(fasticl.Task):
    scale: float = 1.0
    learns_in_context = True

    def __post_init__(self):
        self.signs = torch.tensor([1.0, -1.0], device=device)

    def sample(self, rng):
        x = rng.normal(4, 2).to(device) * self.signs + torch.arange(4, device=device)[:, None] / 4
        mask = TABLE.abs().expand(rng.count, -1)
        return fasticl.Prompts(x, self.scale * x[..., 0] * TABLE, mask=mask.cuda() if device != "cpu" else mask)

    def tests(self):
        return {"train": self, "larger": self.replace(scale=float(TABLE @ torch.ones(4)))}

    def test_metrics(self, prompts, outputs):
        return {"weighted": (outputs[..., 0] - prompts.targets.to(device)) * TABLE}

    def test_baselines(self, prompts):
        return {"table": (prompts.inputs[..., 0] * TABLE)[..., None]}

    def scores(self, losses):
        return {"sum": torch.tensor([losses["train"], losses["larger"]]) @ TABLE[:2]}

    def early_and_late(self, probe):
        prompts = self.sample(probe.random())
        errors = (probe.predict(prompts.packed)[..., 0] - prompts.targets).square() * TABLE
        return errors[:, 0], errors[:, -1]

    def probe_sizes(self, prompts, trace):
        return {"size": trace.output[..., 0] @ TABLE}


class Readout(nn.Linear):
    def forward(self, x):
        return super().forward(x + torch.ones(4, device=device))


class MovesItself(nn.Module):
    def __init__(self, features, outputs):
        super().__init__()
        self.first, self.last = nn.Linear(features, 4, device=device), Readout(4, outputs)
        with torch.device(device):
            self.gain = nn.Parameter(torch.randn(4))
        self.shift, self.table = torch.randn(4, device=device), TABLE
        self.to(device)

    def change(self, x):
        return (x * TABLE + torch.arange(x.shape[1], device=device)[:, None]).sin()

    def forward(self, x):
        x = self.change(self.first(x.to(device)) * self.gain + self.shift + self.table)
        return self.last(x.cumsum(1))


class Recomputes(MovesItself):
    def change(self, x):
        return checkpoint(super().change, x, use_reentrant=False)
