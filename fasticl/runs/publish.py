"""Writes a folder's tables, figures and report together, so that none of them disagrees with another."""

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


def _tables(results: Results) -> Iterator[Table]:
    """One at a time, since a large grid's are large."""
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
    for name, answers in results.evaluations.items():
        if count := len(results.unevaluated(answers)):
            fix = "The next train-grid asks them." if answers.options else "Run its `fasticl eval` again."
            warnings.warn(f"{name}.csv is not written, since it lacks {count} cells. {fix}", stacklevel=2)
        else:
            yield from (make() for make in results.evaluation_table_makers(name, answers).values())


def _table_files(tables: Iterable[Table]) -> dict[str, bytes]:
    return {f"{table.name}.csv": to_csv(table.frame) for table in tables}


def _figure_files(results: Results, draw: bool, about: list[str] | None = None) -> dict[str, bytes]:
    """With the report, if the folder has one."""
    from fasticl.figures import report, standard, style

    files = style.files_of(standard.draw_all(results, about)) if draw else {}
    if results.view.report and not results.convergence_flags.empty:
        files["report.html"] = report.report_page(results, standard.draw_all(results))
    return files


def publish(
    folder: Folder, change: Callable[[Results], View] | None = None, draw: bool = True
) -> tuple[Results, list[Path]]:
    """Returns the folder as it was read, and the files. `change` gives a new view, which is kept if it can be shown."""
    with folder.outputs() as outputs:
        results = Results(folder)
        if change is not None:
            results = results.with_view(change(results))
            results.need_cells()
        figures = _figure_files(results, draw) if draw or results.view.report else {}  # first: they take most memory
        tables = _table_files(_tables(results))
        if draw or not outputs.holds(tables):
            outputs.withdraw()
        folder.write_view(results.view)
        return results, outputs.write(tables | figures)


def publish_evaluation(folder: Folder, name: str, answers: StoredEvaluation) -> tuple[Results, list[Path]]:
    """Stores one `eval` of the user's, and writes what that changes. A recipe's of that name gets another."""
    with folder.outputs() as outputs:
        every, stored = folder.evaluations(), {name: answers}
        if twins := [other for other in every if other != name and other.lower() == name.lower()]:
            raise SettingsError(f"Some file systems cannot tell {name} from {twins[0]}. Choose another --name.")
        if name in every and every[name].recipe:
            stored = {name_for_recipe(name, every[name].recipe, every): every[name], name: answers}
        for table, own in stored.items():
            folder.write_evaluation(table, own)
        results, about = Results(folder), [*stored, *map(nearest_name, stored)]
        charts = [chart.get("name") for _, chart in results.stored_charts() if chart.get("table") in about]
        outputs.withdraw(stems=[*about, *charts])
        whole = {table: own for table, own in stored.items() if not results.unevaluated(own)}
        tables = [
            make() for table, own in whole.items() for make in results.evaluation_table_makers(table, own).values()
        ]
        return results, outputs.write(_table_files(tables) | _figure_files(results, True, about))
