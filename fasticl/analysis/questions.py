"""The questions that only regression tasks have, and their baselines on the very same prompts."""

import itertools
import math
from collections.abc import Container, Iterator
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from fasticl.errors import SettingsError
from fasticl.grid.cell import Cell
from fasticl.settings import catalog
from fasticl.settings.setting import MOST_CELLS, flag, suggest
from fasticl.tasks.base import Probe
from fasticl.tasks.cap import CapRegression, OnCap
from fasticl.tasks.regression import Problem, Question, Regression
from fasticl.tasks.scoring import mean_and_error

_QUESTIONS = {setting.name: setting for setting in catalog.QUESTIONS}
_SOURCES = ("delta", "tasks", "arc")


def read_questions(given: dict[str, Any], cells: list[Cell]) -> dict[str, tuple[Any, ...]]:
    """Each asked field's values, checked against every cell. The source of the tasks comes first."""
    task = cells[0].task
    if not isinstance(task, Regression):
        for name in given:
            raise SettingsError(
                f"{flag(name)} is a question for the built-in regression tasks. For {cells[0].task_component.name}, "
                "test under other values of its own settings, with --set KEY=VALUES."
            )
        return {}
    given = {name.replace("-", "_"): value for name, value in given.items()}
    given = {catalog.QUESTION_ALIASES.get(name, name): value for name, value in given.items()}
    for name in given.keys() - _QUESTIONS.keys():
        raise SettingsError(f"eval has no question '{name}'. {suggest(name, _QUESTIONS)}")
    asked = {name: setting.values(given[name]) for name, setting in _QUESTIONS.items() if name in given}
    sources = [name for name in _SOURCES if name in asked]
    if len(sources) > 1:
        raise SettingsError(f"{' and '.join(map(flag, sources))} each say where the tasks come from. Give one.")
    if not sources:
        asked = {
            task.table_form.key: tuple(getattr(question, task.table_form.key) for question in task.questions())
        } | asked
    if "delta" in asked and not isinstance(task, OnCap):
        raise SettingsError("--delta needs a task that lives on a cap. Use --tasks fresh,pool.")
    if "band_width" in asked and "delta" not in asked:
        raise SettingsError("--band-width needs --delta.")
    if "arc" in asked and not (isinstance(task, OnCap) and task.linear and all(1 < c["n"] < math.inf for c in cells)):
        raise SettingsError("--arc needs linear cap tasks, and every cell to have a finite pool of 2 or more (--n).")
    seen: Any = max(asked.get("context", (0,)))
    for cell in {cell.model: cell for cell in cells if seen >= cell["examples"]}.values():
        if not cell.model.takes(cell.task.replace(examples=seen + 1).layout()):
            raise SettingsError(
                f"{cell['model']} has positions for {cell['examples']} examples, so --context goes up to "
                f"{cell['examples'] - 1}. Models without learned positions take longer prompts."
            )
    if math.prod(map(len, asked.values())) * len(cells) > 10 * MOST_CELLS:
        raise SettingsError(f"That is over {10 * MOST_CELLS:,} rows. Ask fewer questions at once.")
    return asked


def _baseline_columns(
    task: Regression,
    problem: Problem,
    seen: int,
    seed: int,
    guess: Tensor,
    memo: dict[Any, Tensor],
    wanted: Container[str],
) -> dict[str, Any]:
    """`memo` holds this question's predictions for other cells that differ only in their pool or model."""
    columns: dict[str, Any] = {}
    distances = {}
    for name, estimate in task.baselines(problem, seen, seed).items():
        if name not in wanted:
            continue
        key = name, seen, task if name == "dmmse" else None
        if key not in memo:
            memo[key] = (estimate() * problem.x[:, seen]).sum(-1)
        runs = memo[key].reshape(-1, len(guess))
        columns[f"mse_{name}"] = (runs.mean(0) - problem.clean[:, seen]).square().mean().item()
        if len(runs) > 1:  # the typical standard error of one prediction
            columns[f"{name}_mc_error"] = (runs.var(0).mean() / len(runs)).sqrt().item()
        distances[f"distance_{name}"] = (runs.mean(0) - guess).square().mean().item()
    return columns | distances


def with_nearest(frame: pd.DataFrame) -> pd.DataFrame:
    """Of baselines that lie equally near, to a part in ten thousand, the simplest is named."""
    distances = frame.filter(like="distance_")
    if distances.empty:
        return frame
    nearest = distances.le(distances.min(axis=1) * (1 + 1e-4), axis=0).idxmax(axis=1)
    return frame.assign(nearest=nearest.str.removeprefix("distance_"))


class Examiner:
    """Asks cells in turn. Neighbours that differ only in their pool or their model share prompts and baselines."""

    def __init__(self, asked: dict[str, tuple[Any, ...]], baselines: Container[str]) -> None:
        self._asked, self._baselines = dict(asked), baselines
        self._contexts = self._asked.pop("context", None)
        self._shared: dict[Question, tuple[Problem, dict[Any, Tensor]]] = {}
        self._sharing: Any = None

    def _problems(
        self, task: Regression, probe: Probe, question: Question
    ) -> Iterator[tuple[Problem, dict[Any, Tensor]]]:
        poolless = self._asked.get("tasks") == ("fresh",) or "delta" in self._asked
        if self._sharing != (now := (task.replace(n=math.inf) if poolless else task, probe[1:])):
            self._sharing, self._shared = now, {}
        if probe.prompts > task.layout().test_chunk:
            yield from ((task.problem(rng, question), {}) for rng in probe.chunks(task.layout()))
            return
        if question not in self._shared:
            self._shared[question] = task.problem(probe.random(), question), {}
        yield self._shared[question]

    def rows(self, task: Regression, probe: Probe) -> Iterator[dict[str, Any]]:
        for values in itertools.product(*self._asked.values()):
            asked, contexts = dict(zip(self._asked, values)), self._contexts or (task.examples - 1,)
            metrics: dict[int, list[dict[str, Tensor]]] = {seen: [] for seen in contexts}
            columns: dict[int, dict[str, float]] = {seen: {} for seen in contexts}
            for problem, memo in self._problems(task, probe, Question(**asked)):
                outputs = probe.predict(task.tokens(problem))
                guesses, each = task.guesses(outputs), task.metrics(outputs, problem.clean)
                for seen in contexts:
                    metrics[seen].append({name: own[:, seen].clone() for name, own in each.items()})
                    found = _baseline_columns(task, problem, seen, probe.seed, guesses[:, seen], memo, self._baselines)
                    for name, value in found.items():
                        columns[seen][name] = columns[seen].get(name, 0) + value * (len(guesses) / probe.prompts)
            for seen in contexts:
                means = {name: mean_and_error(torch.cat([own[name] for own in metrics[seen]])) for name in each}
                row = asked | {"context": seen} | dict(zip(("mse", "mse_se"), means.pop("mse")))
                row |= {name: mean for name, (mean, _) in means.items()} | columns[seen]
                if "arc" in asked and "mse_dmmse" in row and isinstance(task, CapRegression):
                    row["excess_over_dmmse"] = (row["mse"] - row["mse_dmmse"]) / task.widest
                yield row
