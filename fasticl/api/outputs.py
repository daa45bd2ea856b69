"""Writes a folder's derived files together, so that none of them disagrees with another."""

import warnings
from pathlib import Path
from typing import Any

import pandas as pd

from fasticl.analysis.run_data import RunData
from fasticl.errors import FasticlError
from fasticl.store.view import Asked


def answer(run: RunData, options: dict[str, Any], backend: str = "auto") -> pd.DataFrame:
    """One `eval`: its table and its figure, and a note of it in the view."""
    from fasticl.analysis.evaluate import evaluate, table_names
    from fasticl.figures import answers_chart, draw_chart, save

    (table, asked), (name, _) = evaluate(run, options, backend), table_names(options["name"])
    save(draw_chart(run, answers_chart(name, table, asked, run.axes)), run.path / name)
    run.view.evals[name] = Asked(options, run.digest)
    run.view.write(run.path)
    return table


def _stale(run: RunData) -> list[str]:
    return [
        name
        for name, asked in run.view.evals.items()
        if asked.cells != run.digest and (run.path / f"{name}.csv").exists()
    ]


def _unrecorded_and_stale(run: RunData) -> list[str]:
    """Of an answer whose questions are not in the view, only the number of its cells can be checked."""
    names = {path.stem for pattern in ("eval.csv", "eval-*.csv") for path in run.path.glob(pattern)}
    finished = len(run.gathered.scores) - len(run.gathered.diverged)
    tables = {name: run.table(name) for name in sorted(names - run.view.evals.keys())}
    return [
        name for name, table in tables.items() if len(table.filter(run.manifest.axes).drop_duplicates()) != finished
    ]


def answer_again(run: RunData, backend: str, say: Any) -> None:
    """The questions whose answers are about other cells than the folder now has."""
    for name in _stale(run) if not run.table("results").empty else ():
        say(f"Asking the questions of {name}.csv again.")
        try:
            answer(run, run.view.evals[name].options, backend)
        except FasticlError as error:
            warnings.warn(f"{name}.csv cannot be brought up to date: {error}", stacklevel=2)


def write_outputs(run: RunData, draw: bool = True) -> list[Path]:
    """The tables, the figures and any report, at the view's threshold. It runs none of a user's code."""
    written = run.write_tables(run.view.threshold)
    run.view.write(run.path)
    if draw:
        from fasticl.figures import save_all

        written += save_all(run, run.view.threshold)
    if (run.path / "report.html").exists() and not run.gathered.scores.empty:
        from fasticl.figures.report import write_report

        written.append(write_report(run))
    for name in [*_stale(run), *_unrecorded_and_stale(run)]:
        warnings.warn(f"{name}.csv is about other cells than these. Run fasticl eval again.", stacklevel=2)
    return written
