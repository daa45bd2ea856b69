"""The regression tasks with Gaussian weights, from Garg et al. 2022 and Raventós et al. 2023."""

import math
from typing import Any

import torch
from torch import Tensor

from fasticl.errors import SettingsError
from fasticl.settings.schema import TableForm
from fasticl.tasks.prompts import Layout, Prompts
from fasticl.tasks.random import Random
from fasticl.tasks.regression import Regression
from fasticl.tasks.regression_conditions import RegressionCondition


class Raventos(Regression):
    """Linear regression, y = w . x + noise, where w comes from a pool of standard normal vectors."""

    separate_y: bool

    axes = ("n",)
    table_form = TableForm("tasks", "mse", criteria=(("gap", 0.5),))

    def draw_task(self, rng: Random, condition: RegressionCondition) -> Tensor:
        return rng.normal(self.dim)

    def layout(self) -> Layout:
        return super().layout()._replace(features=self.dim + 1 if self.separate_y or self.joint_tokens else self.dim)

    def default_conditions(self) -> list[RegressionCondition]:
        return [RegressionCondition(tasks="pool"), RegressionCondition(tasks="fresh")]

    def scores(self, losses: dict[Any, float]) -> dict[str, float]:
        """Returns `gap`, which is 1 - (loss on the pool) / (loss on fresh tasks). Memorising makes it large."""
        return {"gap": 1 - losses["pool"] / losses["fresh"] if losses["fresh"] else 0.0}


class Garg(Raventos):
    """Gaussian linear, sparse linear, two-layer ReLU or decision-tree tasks, with a curriculum.

    The curriculum starts at a quarter of the dimensions and of the examples. Each stage adds one dimension, and
    examples in proportion. Unused dimensions are zero, and unused examples are left out of the loss.
    """

    function: str
    sparsity: int
    task_hidden: int
    tree_depth: int
    curriculum: int

    axes = ("function",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.function == "sparse" and self.sparsity > self.dim:
            raise SettingsError(
                f"A task of dimension {self.dim} cannot have {self.sparsity} weights. Lower --sparsity."
            )

    @property
    def linear(self) -> bool:  # type: ignore[override]
        return self.function in ("linear", "sparse")

    def _stage(self, rng: Random) -> tuple[Tensor, Tensor]:
        """Returns the numbers of dimensions and of examples that the curriculum uses for each prompt, as [count, 1]."""
        dims, examples = math.ceil(self.dim / 4), math.ceil(self.examples / 4)
        stages = self.dim - dims
        follows_curriculum = self.curriculum and rng.training
        stage = (
            (rng.step // self.curriculum).clamp(max=stages) if follows_curriculum else torch.full_like(rng.step, stages)
        )
        return dims + stage[:, None], examples + (self.examples - examples) * stage[:, None] // stages

    def draw_task(self, rng: Random, condition: RegressionCondition) -> Tensor:
        if self.function == "relu":
            first = rng.normal(self.task_hidden * self.dim)
            return torch.cat([first, rng.normal(self.task_hidden) * math.sqrt(2 / self.task_hidden)], dim=1)
        if self.function == "tree":
            # Each inner node has `dim` numbers, whose argmax is the coordinate that it splits on. The leaves follow.
            return rng.normal((2**self.tree_depth - 1) * self.dim + 2**self.tree_depth)
        w = rng.normal(self.dim)
        if self.function == "sparse":
            # The support lies in the dimensions in use. A pool's tasks cannot change, so theirs lies anywhere.
            unused = torch.arange(self.dim, device=rng.device) >= self._stage(rng)[0]
            keys = rng.uniform(self.dim) + (unused if self.n == math.inf else 0)
            w = w * (keys.argsort(dim=1, stable=True).argsort(dim=1) < self.sparsity)
        return w

    def draw_inputs(self, rng: Random, condition: RegressionCondition) -> Tensor:
        used = torch.arange(self.dim, device=rng.device) < self._stage(rng)[0]
        return rng.normal(self.examples, self.dim) * used[:, None]

    def label(self, task: Tensor, x: Tensor) -> Tensor:
        if self.function == "relu":
            first = task[:, : -self.task_hidden].unflatten(1, (self.task_hidden, self.dim))
            return ((x @ first.mT).relu() * task[:, None, -self.task_hidden :]).sum(-1)
        if self.function == "tree":
            inner = 2**self.tree_depth - 1
            coordinate = task[:, : inner * self.dim].unflatten(1, (inner, self.dim)).argmax(-1)
            node = torch.zeros(x.shape[:2], dtype=torch.int64, device=x.device)
            for _ in range(self.tree_depth):
                node = 2 * node + 1 + (x.gather(2, coordinate.gather(1, node)[..., None])[..., 0] > 0)
            return task[:, inner * self.dim :].gather(1, node - inner)
        return super().label(task, x)

    def sample(self, rng: Random) -> Prompts:
        if self.joint_tokens:  # the one query stays at the end, so the curriculum adds only dimensions
            return super().sample(rng)
        mask = torch.arange(self.examples, device=rng.device) < self._stage(rng)[1]
        return super().sample(rng)._replace(mask=mask)
