"""The user's files for the stateful test of commands, in two forms that have the same names and settings."""

import inspect
import tempfile
from pathlib import Path

from tests.helpers import copy_project, edit
from tests.study.parts import Momentum

SHARED_SEED = 30  # with this seed, each batch of five sampled prompts shares a prefix
_PROBE = """
    def probe_gain(self, prompts, trace, model):
        return {"gain": sum(p.norm() for p in model.parameters()).expand(len(prompts.inputs))}
"""
_WITH_DATASETS = """
    generate = True

    def datasets(self):
        def sample(length):
            tokens = [random.randrange(3) for _ in range(length + 1)]
            return {"inputs": tokens[:-1], "targets": [-100, *tokens[2:]], "weight": self.slope, "first": tokens[0]}

        return {"train": [sample(3 + row % 2) for row in range(12)], "longer": [sample(6) for _ in range(5)]}

    def loss(self, outputs, prompts):
        return levels.GAIN * prompts.extras["weight"][:, None] * super().loss(outputs, prompts)

    def test_metrics(self, prompts, outputs, model):
        return self.probe_gain(prompts, None, model)

    def tests(self):
        return super().tests() | {"steep": self.replace(slope=levels.STEEP * self.slope)}
"""
_PENALISED = """

class Penalised(nn.Module):
    def __init__(self, features, outputs, width: int = 4):
        super().__init__()
        self.first, self.last = nn.Linear(features, width), nn.Linear(width, outputs)

    def forward(self, x):
        hidden = self.first(x).tanh()
        return self.last(hidden), hidden.square().mean((1, 2))
"""


def new_project(parent, has_datasets):
    """Returns a new copy of the project. With `has_datasets`, its task has every optional member."""
    home = copy_project(Path(tempfile.mkdtemp(dir=parent)) / "project")
    task, models = home / "ramp.py", (home / "normed.py").read_text() + _PENALISED
    if has_datasets:
        header = task.read_text().partition("\n    def sample")[0].replace("import os", "import random")
        task.write_text(header + _WITH_DATASETS)
        models = models.replace("self.first(x)", "self.first(nn.functional.one_hot(x, 3).float())")
    else:
        queries = f"queries = 5 if rng.seed == {SHARED_SEED} else 1"
        shared = f"x = rng.normal(4, 2)\n        {queries}\n        x[:, :3] = rng.per_prefix(x[:, :3], queries)"
        fields = "x[..., 0], prefix=3, queries=queries, extras={'first': x[:, 0]})"
        edit(task, "x = rng.normal(4, 2)", shared, "x[..., 0])", fields)
    task.write_text(task.read_text() + _PROBE)
    (home / "normed.py").write_text(models)
    (home / "momentum.py").write_text(f"import torch\n\n\n{inspect.getsource(Momentum)}")
    return home
