"""The tasks of Goddard et al., which train on a cap of the sphere and evaluate on bands at each angle from its pole."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from fasticl.errors import SettingsError
from fasticl.settings.schema import TableForm
from fasticl.tasks.baselines import nearest_in_cap
from fasticl.tasks.cap_posterior import cap_posterior_mean
from fasticl.tasks.prompts import Layout, Prompts
from fasticl.tasks.random import Random
from fasticl.tasks.regression import Problem, Regression
from fasticl.tasks.regression_conditions import RegressionCondition, RegressionEvalOptions
from fasticl.tasks.spectrum import variances


class OnCap(Regression):
    """The base class of the tasks that draw training vectors within the angle `phi` of the pole."""

    phi: float
    band_step: int

    axes = ("phi", "n")
    table_form = TableForm("delta", "mse", criteria=(("spread", 0.5),))

    def band(self, condition: RegressionCondition) -> tuple[float, float]:
        """Returns the angles in degrees that a condition draws between: its band, or else the training cap."""
        if condition.delta is None:
            return 0.0, self.phi
        return condition.delta, min(condition.delta + condition.band_width, 180.0)

    def draw_task(self, rng: Random, condition: RegressionCondition) -> Tensor:
        return rng.band(self.dim, *self.band(condition))

    def default_conditions(self) -> list[RegressionCondition]:
        return [RegressionCondition(delta=float(delta)) for delta in (*range(0, 175, self.band_step), 175)]

    def _check_eval_options(self, options: RegressionEvalOptions, tasks: Sequence[Any]) -> None:
        if "band_width" in options.values and options.sources not in ([], ["delta"]):
            raise SettingsError("--band-width needs --delta.")
        if "arc" in options.values and not (self.linear and all(1 < task.n < math.inf for task in tasks)):
            raise SettingsError(
                "--arc needs linear cap tasks, and every cell to have a finite pool of 2 or more (--n)."
            )

    def prior_var(self) -> float:
        return 1 / self.dim

    def for_baseline(self, name: str) -> Regression:
        task = super().for_baseline(name)
        return task.replace(phi=180.0) if name in ("least_squares", "ridge") else task

    def for_prompts(self, condition: RegressionCondition) -> Regression:
        if condition.delta is None:
            return super().for_prompts(condition)
        return self.replace(phi=180.0, n=math.inf, evaluated_on=())

    def scores(self, losses: dict[Any, float]) -> dict[str, float]:
        """Returns `spread`: the standard deviation of the loss over the bands, divided by its mean."""
        mean = statistics.fmean(losses.values())
        deviation = math.sqrt(statistics.fmean((loss - mean) ** 2 for loss in losses.values()))
        return {"spread": deviation / mean if mean else 0.0}


class CapRegression(OnCap):
    """Linear regression, y = w . x, where w is a unit vector of the cap."""

    pole_only: bool

    phases: ClassVar = {"out-of-distribution": "loss_ood", "in-distribution": "loss_id"}
    otherwise = "in-weights"

    @property
    def widest(self) -> float:
        """The largest squared distance between two tasks of the cap. The paper divides its losses by this."""
        return max(4 * math.sin(math.radians(min(self.phi, 90))) ** 2, 1e-300)

    @property
    def _label_variance(self) -> float:
        """The labels' variance in the two bands at the poles. It is 1 unless `spectrum` changes the inputs."""
        first, *others = variances(self.spectrum, self.dim)
        off_pole = math.sin(math.radians(RegressionCondition().band_width)) ** 2 * (self.dim - 1) / (self.dim + 1)
        return max(first + off_pole * (statistics.fmean(others) - first), 1e-300)

    def scores(self, losses: dict[Any, float]) -> dict[str, float]:
        """Adds the normalised losses in the band at the pole (`loss_id`) and the opposite band (`loss_ood`)."""
        near, far = (losses[delta] / self._label_variance for delta in (0.0, 175.0))
        return {"loss_id": near / self.widest, "loss_ood": far / 4, **super().scores(losses)}

    def baselines(self, problem: Problem, seen: int, seed: int) -> dict[str, Callable[[], Tensor]]:
        x, y = problem.x[:, :seen], problem.y[:, :seen]
        return super().baselines(problem, seen, seed) | {
            "bayes": lambda: cap_posterior_mean(x, y, self.phi, self.noise_var),
            "in_cap_bound": lambda: nearest_in_cap(problem.task, self.phi),
        }

    def result_row(self, condition: RegressionCondition, means: dict[str, float]) -> dict[str, Any]:
        row = super().result_row(condition, means)
        if condition.arc is not None and "mse_dmmse" in row:
            row["excess_over_dmmse"] = (row["mse"] - row["mse_dmmse"]) / self.trained.widest
        return row

    def as_in_training(self) -> RegressionCondition:
        return RegressionCondition(test_pole_only=self.pole_only)


class CapClassification(OnCap):
    """Binary classification, where y = 1 if w . x + noise is positive.

    It trains with cross-entropy, and its `mse` is that of the predicted probability.
    """

    linear = False

    def observe(self, clean: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        return (clean + noise > 0).float(), (clean > 0).float()

    def baselines(self, problem: Problem, seen: int, seed: int) -> dict[str, Callable[[], Tensor]]:
        return {}  # the linear baselines do not predict probabilities

    def guesses(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(-1)[..., 1]

    def metrics(self, outputs: Tensor, clean: Tensor) -> dict[str, Tensor]:
        return super().metrics(outputs, clean) | {"accuracy": (outputs.argmax(-1) == clean).float()}

    def layout(self) -> Layout:
        return super().layout()._replace(outputs=2, classes=True)

    def sample(self, rng: Random) -> Prompts:
        prompts = super().sample(rng)
        return prompts._replace(targets=prompts.targets.long(), classes=2)


class CapNetwork(OnCap):
    """Nonlinear regression, y = w2 . relu(W1 x). W1 and w2 lie together on one sphere, or each on its own."""

    spheres: int

    linear = False

    def draw_task(self, rng: Random, condition: RegressionCondition) -> Tensor:
        sizes = [self.dim**2 + self.dim] if self.spheres == 1 else [self.dim**2, self.dim]
        return torch.cat([rng.band(size, *self.band(condition)) for size in sizes], dim=1)

    def label(self, task: Tensor, x: Tensor) -> Tensor:
        first, second = task[:, : -self.dim].unflatten(1, (self.dim, self.dim)), task[:, None, -self.dim :]
        return ((x @ first.mT).relu() * second).sum(-1)


class CapInputs(OnCap):
    """Linear regression, y = w . x, where w is anywhere on the sphere and the inputs are on the cap."""

    def draw_task(self, rng: Random, condition: RegressionCondition) -> Tensor:
        return rng.band(self.dim, 0.0, 180.0)

    def draw_inputs(self, rng: Random, condition: RegressionCondition) -> Tensor:
        return rng.band(self.dim, *self.band(condition), self.examples)
