"""Writes a run folder's tables, figures and report together, so that they always agree with each other."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from fasticl.errors import SettingsError
from fasticl.results.csv_text import to_csv
from fasticl.results.results import Results
from fasticl.results.table import Table
from fasticl.store.evaluations import StoredEvaluation, name_for_recipe, nearest_name
from fasticl.store.folder import Folder
from fasticl.store.view import View
from fasticl.training.heartbeat import doing


def _tables(results: Results) -> Iterator[Table]:
    """Yields the tables that are written as CSV files, one at a time because those of a large grid are large."""
    names = ["cells", *results.gathered.tables]
    names += ["phases"] if results.schema.phases else []
    names += ["boundary"] if results.criteria and results.along else []
    names += ["onsets"] if results.criteria and "step" in results.along else []
    names += ["tried"] if results.best_of else []
    for table in map(results.table, names):
        if results.view.along and table.name == "boundary" and table.frame.empty:
            need = "--evals of 2 or more" if results.along == ["step"] else "two or more finished values"
            warnings.warn(f"boundary.csv has no rows: a boundary along {results.along[0]} needs {need}.", stacklevel=2)
        yield table
    yield from (table for table in map(results.table, ("diverged", "unsettled")) if len(table.frame))
    for name, evaluation in results.evaluations.items():
        if count := len(results.unevaluated(evaluation)):
            fix = "The next train-grid evaluates them." if evaluation.options else "Run its `fasticl eval` again."
            warnings.warn(f"{name}.csv is not written, since it lacks {count} cells. {fix}", stacklevel=2)
        else:
            yield from (make() for make in results.evaluation_table_makers(name, evaluation).values())


def _table_files(tables: Iterable[Table]) -> dict[str, bytes]:
    return {f"{table.name}.csv": to_csv(table.frame) for table in tables}


def _figure_files(results: Results, draw: bool, table_names: list[str] | None = None) -> dict[str, bytes]:
    """Returns the contents of the figures' files by name, and of report.html if the folder has a report.

    Without `draw`, it returns only the report. With `table_names`, only the charts of those tables are drawn.
    """
    from fasticl.figures import report, standard, style

    files = style.files_of(standard.draw_all(results, table_names)) if draw else {}
    if results.view.report and not results.convergence_flags.empty:
        files["report.html"] = report.report_page(results, standard.draw_all(results))
    return files


@doing("Writing the tables and figures")
def publish(
    folder: Folder, change: Callable[[Results], View] | None = None, draw: bool = True
) -> tuple[Results, list[Path]]:
    """Writes the folder's outputs, and returns the results that they were made from and the paths of the files.

    `change` computes a new view from the current results. That view is stored only if the tables and figures can be
    made with it. Without `draw`, the existing figures are kept as long as the tables are unchanged.
    """
    with folder.outputs() as outputs:
        results = Results(folder)
        if change is not None:
            results = results.with_view(change(results))
            results.require_cells()
        figures = _figure_files(results, draw) if draw or results.view.report else {}  # first, as they need most memory
        tables = _table_files(_tables(results))
        if draw or not outputs.holds(tables):
            outputs.withdraw()
        folder.write_view(results.view)
        return results, outputs.write(tables | figures)


def publish_partial(folder: Folder, draw: bool) -> bool:
    """Writes the outputs of the cells that are finished so far, and returns False if there are none.

    Each file is replaced in place, so that a viewer that shows it never finds it missing. It raises `LockedError`
    instead of waiting for another command.
    """
    with folder.outputs(wait=False) as outputs:
        with warnings.catch_warnings(action="ignore"):  # missing cells are expected, and the final outputs warn
            results = Results(folder)
            if not len(results.finished):
                return False
            files = _figure_files(results, draw) | _table_files(_tables(results))
        outputs.withdraw(keeping=files)
        outputs.write(files)
        return True


@doing("Writing the tables and figures")
def publish_evaluation(folder: Folder, name: str, evaluation: StoredEvaluation) -> tuple[Results, list[Path]]:
    """Stores the results of a `fasticl eval`, writes its tables and figures, and returns the same as `publish`.

    If a recipe's evaluation has the same name, that evaluation is renamed.
    """
    with folder.outputs() as outputs:
        existing, stored = folder.evaluations(), {name: evaluation}
        if clashes := [other for other in existing if other != name and other.lower() == name.lower()]:
            raise SettingsError(
                f"{name} differs from {clashes[0]} only in case, which some file systems ignore. Choose another --name."
            )
        if name in existing and existing[name].recipe:
            stored = {name_for_recipe(name, existing[name].recipe, existing): existing[name], name: evaluation}
        for table, one in stored.items():
            folder.write_evaluation(table, one)
        results, table_names = Results(folder), [*stored, *map(nearest_name, stored)]
        charts = [chart.get("name") for _, chart in results.stored_charts() if chart.get("table") in table_names]
        outputs.withdraw(stems=[*table_names, *charts])
        complete = {table: one for table, one in stored.items() if not results.unevaluated(one)}
        tables = [
            make() for table, one in complete.items() for make in results.evaluation_table_makers(table, one).values()
        ]
        return results, outputs.write(_table_files(tables) | _figure_files(results, True, table_names))
