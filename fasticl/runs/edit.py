"""Changes what a run folder contains, without training, and then brings its tables and figures up to date."""

from collections.abc import Callable

from fasticl.results.results import Results
from fasticl.runs.publish import publish
from fasticl.settings.setting import reject_unknown
from fasticl.store.code import FolderCode
from fasticl.store.evaluations import table_name
from fasticl.store.folder import Folder


def edit_cells(folder: Folder, code: FolderCode, edit: Callable[[Folder], int]) -> tuple[Results, int]:
    """Calls `edit` with the folder locked, evaluates any cells whose results are missing, and rewrites the outputs.

    `edit` removes, restores, purges or merges cells, and returns their number. This function returns the folder's new
    results and that number.
    """
    with folder.writing():
        count = edit(folder)
        if folder.evaluations() or folder.manifest().task_code:
            from fasticl.evaluation.stored_models import bring_up_to_date  # imports torch

            bring_up_to_date(folder, code)
        results, _ = publish(folder)
        if results.manifest.restoring:  # the tables are written, so the `restore` is complete
            folder.change(results.manifest, stale=False)
    return results, count


def remove_evaluation(folder: Folder, name: str) -> Results:
    """Deletes a stored evaluation, given its name or that of its table, and returns the folder's new results."""
    table = name if name in folder.evaluations() else table_name(name)
    with folder.outputs() as outputs:
        if not folder.partial_evaluation(table).exists():
            reject_unknown([table], folder.evaluations(), f"{folder.path} has no evaluation")
        outputs.withdraw()
        folder.delete_evaluation(table)
    results, _ = publish(folder)
    return results
