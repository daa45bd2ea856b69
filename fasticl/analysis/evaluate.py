"""New questions to stored regression models, beside baselines on the very same prompts."""

import dataclasses
import itertools
import math
import re
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from torch import Tensor

from fasticl import catalog
from fasticl.analysis.stored import component_of
from fasticl.analysis.tables import in_order
from fasticl.cell import Cell
from fasticl.errors import FolderError, SettingsError
from fasticl.figures import save
from fasticl.figures.charts import Chart, draw_chart
from fasticl.settings import MOST_CELLS, flag, suggest
from fasticl.store.cellfile import Record
from fasticl.tasks.base import Probe, mean_and_error
from fasticl.tasks.cap import OnCap
from fasticl.tasks.regression import Problem, Question, Regression
from fasticl.training import engines
from fasticl.training.engines import Engine
from fasticl.training.stack import Stack, State, make_stack
from fasticl.training.train import check_choices

if TYPE_CHECKING:
    from fasticl.run import Run

_QUESTIONS = {setting.name: setting for setting in catalog.QUESTIONS}
_SOURCES = ("delta", "tasks", "arc")


def read_questions(given: dict[str, Any], cells: list[Cell]) -> dict[str, tuple[Any, ...]]:
    """Each asked field's values, checked against every cell. The source of the tasks comes first."""
    task = cells[0].task
    if not isinstance(task, Regression):
        raise SettingsError(
            f"eval asks about regression tasks, and {cells[0].task_component.name} is not one. See results.csv."
        )
    aliases = {"noise_var": "test_noise_var", "pole_only": "test_pole_only"}
    given = {aliases.get(name.replace("-", "_"), name.replace("-", "_")): value for name, value in given.items()}
    for name in given.keys() - _QUESTIONS.keys():
        raise SettingsError(f"eval has no question '{name}'. {suggest(name, _QUESTIONS)}")
    asked = {name: setting.values(given[name]) for name, setting in _QUESTIONS.items() if name in given}
    sources = [name for name in _SOURCES if name in asked]
    if len(sources) > 1:
        raise SettingsError(f"{' and '.join(map(flag, sources))} each say where the tasks come from. Give one.")
    if not sources:
        asked = {task._keys[0]: tuple(getattr(question, task._keys[0]) for question in task.questions())} | asked
    if "delta" in asked and not isinstance(task, OnCap):
        raise SettingsError("--delta needs a task that lives on a cap. Use --tasks fresh,pool.")
    if "band_width" in asked and "delta" not in asked:
        raise SettingsError("--band-width needs --delta.")
    if "arc" in asked and not (isinstance(task, OnCap) and task.linear and all(1 < c["n"] < math.inf for c in cells)):
        raise SettingsError("--arc needs linear cap tasks, and every cell to have a finite pool of 2 or more (--n).")
    examples = min(cell["examples"] for cell in cells)
    if max(asked.get("context", (0,))) >= examples:  # type: ignore[operator]
        raise SettingsError(
            f"These models have positions for {examples} examples, so --context goes up to {examples - 1}."
        )
    if math.prod(map(len, asked.values())) * len(cells) > 10 * MOST_CELLS:
        raise SettingsError(f"That is over {10 * MOST_CELLS:,} rows. Ask fewer questions at once.")
    return asked


def _models(run: "Run", cells: dict[str, Cell], backend: str) -> Iterator[tuple[str, Cell, Stack]]:
    """Each finished cell, loaded. Those that share prompts and baselines come one after another."""
    key, stack = None, None
    ordered = sorted(cells, key=lambda cell_id: (cells[cell_id]["seed"], cells[cell_id].settings.get("phi", 0)))
    for cell_id, record, arrays in run._folder.survey(ordered, whole=True):
        if isinstance(record, str):
            raise FolderError(f"{record}. Run train-grid again to retrain it.")
        if isinstance(record, Record) and record.state == "done":
            cell = cells[cell_id]
            if stack is None or key != cell.stack_key():
                chosen = engines.choose(backend, "fp32", cell.model)
                key, stack = cell.stack_key(), make_stack(Engine(chosen.backend, chosen.device), cell, 1)
            stack.load([cell], [State(*[torch.from_numpy(arrays["params"])] * 3)])
            yield cell_id, cell, stack


def _baseline_columns(
    task: Regression, problem: Problem, seen: int, seed: int, guess: Tensor, memo: dict[Any, Tensor]
) -> dict[str, Any]:
    """`memo` holds this question's predictions for other cells that differ only in their pool or model."""
    columns: dict[str, Any] = {}
    distances = {}
    for name, estimate in task.baselines(problem, seen, seed).items():
        key = name, seen, task if name == "dmmse" else None
        if key not in memo:
            memo[key] = (estimate() * problem.x[:, seen]).sum(-1)
        runs = memo[key].reshape(-1, len(guess))
        columns[f"mse_{name}"] = (runs.mean(0) - problem.clean[:, seen]).square().mean().item()
        if len(runs) > 1:  # the typical standard error of one prediction
            columns[f"{name}_mc_error"] = (runs.var(0).mean() / len(runs)).sqrt().item()
        distances[f"distance_{name}"] = (runs.mean(0) - guess).square().mean().item()
    return columns | distances


def _with_nearest(frame: pd.DataFrame) -> pd.DataFrame:
    """Of baselines that lie equally near, to a part in ten thousand, the simplest is named."""
    distances = frame.filter(like="distance_")
    if distances.empty:
        return frame
    nearest = distances.le(distances.min(axis=1) * (1 + 1e-4), axis=0).idxmax(axis=1)
    return frame.assign(nearest=nearest.str.removeprefix("distance_"))


def table_names(name: str) -> tuple[str, str]:
    """For `--name`: the table of answers, and that of each cell's nearest baseline."""
    answers = name if name == "eval" or name.startswith("eval-") else f"eval-{name}"
    return answers, answers.replace("eval", "nearest", 1)


def evaluate(
    run: "Run", name: str, prompts: int | None, baselines: bool, backend: str, given: dict[str, Any]
) -> pd.DataFrame:
    check_choices(backend, None)
    if not re.fullmatch(r"[\w-]{1,100}", name):
        raise SettingsError(f"--name {name}: use letters, digits, - and _ only.")
    name, nearest_name = table_names(name)
    prompts = (
        None if prompts is None else dataclasses.replace(catalog.SETTINGS["test_prompts"], name="prompts").one(prompts)
    )
    manifest = run._manifest
    task = component_of(run, "task", manifest.task["name"])
    models = {model: component_of(run, "model", model) for model in manifest.models}
    cells = {i: Cell(task, models[manifest.cells[i]["model"]], manifest.settings(i)) for i in in_order(manifest)}
    asked = read_questions(given, list(cells.values()))
    contexts = asked.pop("context", None)

    rows: dict[str, list[dict[str, Any]]] = {cell_id: [] for cell_id in cells}
    shared: dict[Any, tuple[Problem, dict[Any, Tensor]]] = {}
    sharing = None
    for cell_id, cell, stack in _models(run, cells, backend):
        regression: Any = cell.task
        engine, count = stack.engine, prompts or cell["test_prompts"]
        probe = Probe(partial(stack.predict, 0), cell["seed"], count, engine.backend, torch.device(engine.device))
        poolless = asked.get("tasks") == ("fresh",) or "delta" in asked
        if sharing != (now := (regression.replace(n=math.inf) if poolless else regression, probe[1:])):
            sharing, shared = now, {}
        for values in itertools.product(*asked.values()):
            question = Question(**dict(zip(asked, values)))
            if question not in shared:
                shared[question] = regression.problem(probe.random(), question), {}
            problem, memo = shared[question]
            guesses = regression.guesses(probe.predict(problem.tokens()))
            for seen in contexts or (cell["examples"] - 1,):
                mse, mse_se = mean_and_error((guesses[:, seen] - problem.clean[:, seen]).square())
                row = {
                    **manifest.place(cell_id),
                    **dict(zip(asked, values)),
                    "context": seen,
                    "mse": mse,
                    "mse_se": mse_se,
                }
                beside = (
                    _baseline_columns(regression, problem, seen, cell["seed"], guesses[:, seen], memo)
                    if baselines
                    else {}
                )
                rows[cell_id].append(row | beside)
    table = pd.DataFrame([row for own in rows.values() for row in own])
    if table.empty:
        raise run._nothing_finished()
    table = _with_nearest(table[[*run.axes, *(column for column in table if column not in run.axes)]])
    run._write_table(name, table)
    if "nearest" in table:
        distances = table.groupby(run.axes, dropna=False, sort=False)[list(table.filter(like="distance_"))].mean()
        run._write_table(nearest_name, _with_nearest(distances.reset_index()))
    save(draw_chart(run, _chart(name, table, [*asked, "context"])), run.path / name)
    return table


def _chart(name: str, table: pd.DataFrame, fields: list[str]) -> Chart:
    """Against the question with the most values, with a line for each cap."""
    x = max(fields, key=lambda field: table[field].nunique())
    swept = [axis for axis in ("phi", "n") if axis in table and table[axis].nunique() > 1]
    x = swept.pop(0) if swept and table[x].nunique() <= 2 else x
    dashed = [column for column in table if column.startswith("mse_") and column != "mse_se"]
    return Chart(name, x, ["mse"], name, dashed, swept[:1])
