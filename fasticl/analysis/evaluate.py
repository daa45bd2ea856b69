"""New questions to stored regression models, beside baselines on the very same prompts."""

import dataclasses
import itertools
import math
import re
from collections.abc import Container, Iterator
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from fasticl.analysis.run_data import RunData
from fasticl.analysis.stored import component_of
from fasticl.analysis.tables import in_order
from fasticl.backends.choose import choose, make_stack, stack_key
from fasticl.backends.stack import Engine, Stack
from fasticl.errors import FolderError, SettingsError
from fasticl.grid.cell import Cell
from fasticl.optimisers.base import State
from fasticl.settings import catalog
from fasticl.settings.setting import MOST_CELLS, flag, suggest
from fasticl.store.cellfile import Record
from fasticl.tasks.base import mean_and_error
from fasticl.tasks.cap import CapRegression, OnCap
from fasticl.tasks.regression import Problem, Question, Regression

_QUESTIONS = {setting.name: setting for setting in catalog.QUESTIONS}
_SOURCES = ("delta", "tasks", "arc")


def read_questions(given: dict[str, Any], cells: list[Cell]) -> dict[str, tuple[Any, ...]]:
    """Each asked field's values, checked against every cell. The source of the tasks comes first."""
    task = cells[0].task
    if not isinstance(task, Regression):
        raise SettingsError(
            f"eval asks about regression tasks, and {cells[0].task_component.name} is not one. See results.csv."
        )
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
    examples = min(cell["examples"] for cell in cells)
    if max(asked.get("context", (0,))) >= examples:  # type: ignore[operator]
        raise SettingsError(
            f"These models have positions for {examples} examples, so --context goes up to {examples - 1}."
        )
    if math.prod(map(len, asked.values())) * len(cells) > 10 * MOST_CELLS:
        raise SettingsError(f"That is over {10 * MOST_CELLS:,} rows. Ask fewer questions at once.")
    return asked


def _models(run: RunData, cells: dict[str, Cell], backend: str) -> Iterator[tuple[str, Cell, Stack]]:
    """Each finished cell, loaded. Those that share prompts and baselines come one after another."""
    key, stack = None, None
    ordered = sorted(cells, key=lambda cell_id: (cells[cell_id]["seed"], cells[cell_id].settings.get("phi", 0)))
    for cell_id, record, arrays in run.folder.survey(ordered, whole=True):
        if isinstance(record, str):
            raise FolderError(f"{record}. Run train-grid again to retrain it.")
        if isinstance(record, Record) and record.state == "done":
            cell = cells[cell_id]
            if stack is None or key != stack_key(cell):
                chosen = choose(backend, "fp32", cell)
                key, stack = stack_key(cell), make_stack(Engine(chosen.backend, chosen.device), cell, 1)
            stack.load([cell], [State(*[torch.from_numpy(arrays["params"])] * 3)])
            yield cell_id, cell, stack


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


def _with_nearest(frame: pd.DataFrame) -> pd.DataFrame:
    """Of baselines that lie equally near, to a part in ten thousand, the simplest is named."""
    distances = frame.filter(like="distance_")
    if distances.empty:
        return frame
    nearest = distances.le(distances.min(axis=1) * (1 + 1e-4), axis=0).idxmax(axis=1)
    return frame.assign(nearest=nearest.str.removeprefix("distance_"))


def table_names(name: str) -> tuple[str, str]:
    """For `--name`: the table of answers, and that of each cell's nearest baseline."""
    if not re.fullmatch(r"[\w-]{1,100}", name):
        raise SettingsError(f"--name {name}: use letters, digits, - and _ only.")
    answers = name if name == "eval" or name.startswith("eval-") else f"eval-{name}"
    return answers, answers.replace("eval", "nearest", 1)


def evaluate(
    run: RunData, name: str, prompts: int | None, baselines: tuple[str, ...], backend: str, given: dict[str, Any]
) -> tuple[pd.DataFrame, list[str]]:
    """Writes the table of answers, and returns it with its columns of questions."""
    name, nearest_name = table_names(name)
    prompts = (
        None if prompts is None else dataclasses.replace(catalog.SETTINGS["test_prompts"], name="prompts").one(prompts)
    )
    manifest = run.manifest
    task = component_of(run, "task", manifest.task.name)
    models = {model: component_of(run, "model", model) for model in manifest.models}
    cells = {}
    for cell_id in in_order(manifest):
        settings = manifest.settings(cell_id)
        model = models[settings["model"]]
        added = catalog.as_released([*task.settings, *model.settings, *(own.name for own in catalog.TRAINING)])
        cells[cell_id] = Cell(task, model, added | settings)
    asked = read_questions(given, list(cells.values()))
    contexts = asked.pop("context", None)

    rows: dict[str, list[dict[str, Any]]] = {cell_id: [] for cell_id in cells}
    shared: dict[Any, tuple[Problem, dict[Any, Tensor]]] = {}
    sharing = None
    for cell_id, cell, stack in _models(run, cells, backend):
        regression: Any = cell.task
        probe = stack.probe(0, prompts or cell["test_prompts"])
        poolless = asked.get("tasks") == ("fresh",) or "delta" in asked
        if sharing != (now := (regression.replace(n=math.inf) if poolless else regression, probe[1:])):
            sharing, shared = now, {}
        for values in itertools.product(*asked.values()):
            question = Question(**dict(zip(asked, values)))
            if question not in shared:
                shared[question] = regression.problem(probe.random(), question), {}
            problem, memo = shared[question]
            guesses = regression.guesses(probe.predict(regression.tokens(problem)))
            for seen in contexts or (cell["examples"] - 1,):
                mse, mse_se = mean_and_error((guesses[:, seen] - problem.clean[:, seen]).square())
                row = manifest.place(cell_id) | dict(zip(asked, values)) | dict(context=seen, mse=mse, mse_se=mse_se)
                if baselines:
                    row |= _baseline_columns(regression, problem, seen, cell["seed"], guesses[:, seen], memo, baselines)
                if "arc" in asked and "mse_dmmse" in row and isinstance(regression, CapRegression):
                    row["excess_over_dmmse"] = (mse - row["mse_dmmse"]) / regression.widest
                rows[cell_id].append(row)
    table = pd.DataFrame([row for own in rows.values() for row in own])
    if table.empty:
        raise run.nothing_finished()
    table = _with_nearest(table[[*run.axes, *(column for column in table if column not in run.axes)]])
    run.write_table(name, table)
    if "nearest" in table:
        distances = table.groupby(run.axes, dropna=False, sort=False)[list(table.filter(like="distance_"))].mean()
        run.write_table(nearest_name, _with_nearest(distances.reset_index()))
    return table, [*asked, "context"]
