"""The `Folder` class, which locates, reads, writes and locks the files of a run folder."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from fasticl.errors import RunFolderError
from fasticl.store import lock, migrate
from fasticl.store.cellfile import Arrays, DamagedFileError, Record, read_cell, write_cell
from fasticl.store.evaluations import TABLE_NAME, StoredEvaluation
from fasticl.store.files import cannot_write, delete, read_json, write_json
from fasticl.store.jobs import Jobs
from fasticl.store.manifest import FORMAT, Manifest
from fasticl.store.outputs import LEDGER, Outputs
from fasticl.store.state import CellFiles, CellState
from fasticl.store.view import View
from fasticl_kernels import scratch

# fasticl does not start a run in a folder that already has one of these. "answers" holds evaluation results.
_RESERVED_NAMES = ("view.json", "progress.json", "jobs.json", LEDGER, "answers", "results.csv", "phases.csv")
_OUTPUTS_WAIT_SECONDS = 600
_REBUILD_ADVICE = "Move it away and run the same train-grid again: trained cells are kept."


class Folder:
    """A run folder on disk. Constructing one neither reads nor creates anything.

    The folder has two locks. `writing` guards the cells, and `outputs` guards the tables, figures and evaluations.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()

    def absolute(self) -> "Folder":
        return Folder(self.path.absolute())

    def cell(self, cell_id: str) -> Path:
        return self.path / "cells" / f"{cell_id}.safetensors"

    def snapshot(self, cell_id: str, step: int) -> Path:
        return self.path / "snapshots" / f"{cell_id}-{step}.safetensors"

    def snapshot_steps(self) -> dict[str, list[int]]:
        """Returns the steps of the snapshots on disk, by cell ID."""
        steps: dict[str, list[int]] = defaultdict(list)
        for path in (self.path / "snapshots").glob("*.safetensors"):
            cell_id, _, step = path.stem.partition("-")
            steps[cell_id] += [int(step)] if step.isdecimal() else []
        return steps

    def read_weights(self, cell_id: str, step: int | None) -> tuple[Record, Arrays]:
        """Reads a cell's snapshot at `step`, or its final weights if `step` is None. Raises if there are none."""
        path = self.cell(cell_id) if step is None else self.snapshot(cell_id, step)
        try:
            stored = read_cell(path, cell_id)
        except DamagedFileError as error:
            raise RunFolderError(f"{error}. Delete it, and run train-grid again.") from None
        if stored and (step is not None or stored[0].state == "done"):
            return stored
        if step is None:
            state = "has diverged" if stored and stored[0].state == "diverged" else "is not trained yet"
            raise RunFolderError(f"The cell in {path} {state}. Pick another, or run train-grid again.")
        kept = ", ".join(map(str, sorted(self.snapshot_steps()[cell_id])))
        fix = f"There are: {kept}." if kept else "Train with --snapshots to keep some."
        raise RunFolderError(f"That cell has no snapshot of step {step}. {fix}")

    def _frozen_path(self, digest: str) -> Path:
        """Returns the path of a file of frozen tensors. On disk, their folder is called "untouched"."""
        return self.path / "untouched" / f"{Path(digest).name}.safetensors"

    def store_frozen_tensors(self, arrays: Arrays) -> str:
        """Stores frozen tensors once for all cells that share them, and returns the name for `Record.untouched`."""
        digest = hashlib.sha256()
        for name, array in sorted(arrays.items()):
            digest.update(f"{name} {array.dtype} {array.shape}".encode())
            digest.update(np.ascontiguousarray(array).data)
        name = digest.hexdigest()[:16]
        with suppress(DamagedFileError):
            if read_cell(self._frozen_path(name), name):
                return name
        write_cell(self._frozen_path(name), Record(name, [], []), arrays)
        return name

    def read_frozen_tensors(self, record: Record) -> Arrays:
        """Reads the large frozen tensors that a cell's record refers to, if any."""
        if not record.untouched:
            return {}
        with suppress(DamagedFileError):
            if stored := read_cell(self._frozen_path(record.untouched), record.untouched):
                return stored[1]
        path = self._frozen_path(record.untouched)
        raise RunFolderError(f"{path} is missing or damaged. Delete it, and run train-grid again.")

    def delete_cells(self, cell_ids: Collection[str]) -> None:
        """Deletes the cells' files, their snapshots, and any frozen tensors that no other cell uses."""
        paths = [path for part in ("cells", "snapshots") for path in (self.path / part).glob("*.safetensors")]
        to_delete = {path for path in paths if path.stem.split("-")[0] in cell_ids}
        unshared = self._frozen_names(to_delete) if (self.path / "untouched").is_dir() else set()
        unshared -= self._frozen_names(set(paths) - to_delete) if unshared else set()
        for path in [*to_delete, *map(self._frozen_path, unshared)]:
            delete(path)

    @staticmethod
    def _frozen_names(paths: Iterable[Path]) -> set[str]:
        """Returns the names of the files of frozen tensors that these cells and snapshots refer to."""
        names = set()
        for path in paths:
            with suppress(DamagedFileError):
                if stored := read_cell(path, path.stem.split("-")[0], whole=False):
                    names.add(stored[0].untouched)
        return names - {""}

    def is_run(self) -> bool:
        return os.path.exists(self.path / "run.json")

    def _stored_manifest(self) -> Any:
        """Returns run.json as plain JSON, in the format in which it is stored."""
        path = self.path / "run.json"
        not_ours = "It is not fasticl's, so choose another folder."
        stored = read_json(path, Any, _REBUILD_ADVICE if (self.path / "cells").is_dir() else not_ours)
        if stored is None:
            raise RunFolderError(
                f"{self.path} is not a run folder: it has no run.json. Give train-grid's --out folder."
            )
        if not (isinstance(stored, dict) and isinstance(stored.get("format"), int) and "preset" in stored):
            raise RunFolderError(f"{path} does not describe a run. {not_ours}")
        if stored["format"] > FORMAT:
            raise RunFolderError(f"{path} has format {stored['format']}, newer than {FORMAT}. Upgrade fasticl.")
        return stored

    def manifest(self) -> Manifest:
        """Reads and validates run.json. An older format is migrated in memory, so reading never writes."""
        stored = self._stored_manifest()
        try:
            manifest = (
                msgspec.convert(stored, Manifest) if stored["format"] == FORMAT else migrate.manifest(self.path, stored)
            )
            manifest.check()
        except (ValueError, LookupError, TypeError, AttributeError, msgspec.ValidationError) as error:
            raise RunFolderError(f"{self.path / 'run.json'} is damaged ({error}). {_REBUILD_ADVICE}") from None
        return manifest

    def change(
        self, manifest: Manifest, forgetting: Collection[str] = (), stale: bool = True, view: View | None = None,
        restoring: int = 0,
    ) -> None:  # fmt: skip
        """Stores a new manifest, after deleting whatever it makes out of date.

        If `stale`, the tables and figures are deleted. The cells in `forgetting` lose their `fasticl eval` results.
        `view` replaces the stored view, and `restoring` becomes the manifest's field of that name.
        """
        with self.outputs() as outputs:
            if stale:
                outputs.withdraw()
            for name, evaluation in self.evaluations().items() if forgetting and self.is_run() else ():
                if any([evaluation.by_cell.pop(cell_id, None) is not None for cell_id in forgetting]):
                    self.write_evaluation(name, evaluation)
            write_json(self.path / "run.json", msgspec.structs.replace(manifest, restoring=restoring))
            self.write_view(view or self.view())

    def view(self) -> View:
        return read_json(self.path / "view.json", View, "Delete it: it holds no results.") or View()

    def write_view(self, view: View) -> None:
        if view != self.view():
            write_json(self.path / "view.json", view)

    def evaluations(self) -> dict[str, StoredEvaluation]:
        """Returns the stored results of each `fasticl eval`, by the name of its table."""
        evaluations = {}
        if any(self.path.glob("eval*.csv")) and (stored := self._stored_manifest())["format"] < FORMAT:
            evaluations = migrate.evaluations(self.path, stored)
        for path in sorted((self.path / "answers").glob("*.json")):
            if TABLE_NAME.fullmatch(path.stem):
                evaluations[path.stem] = read_json(
                    path, StoredEvaluation, "Delete it, and run its `fasticl eval` again."
                )
        return evaluations

    def write_evaluation(self, name: str, evaluation: StoredEvaluation) -> None:
        write_json(self.path / "answers" / f"{name}.json", evaluation)

    def delete_evaluation(self, name: str) -> None:
        delete(self.path / "answers" / f"{name}.json")
        delete(self.partial_evaluation(name))

    def partial_evaluation(self, name: str) -> Path:
        """Returns the path of the file in which an unfinished evaluation keeps its results."""
        return self.path / "answers" / f"{name}.partial"

    def record(self, cell_id: str) -> Record | None:
        """Returns a cell's metadata, or None if the cell is waiting or damaged."""
        return self.read(cell_id, whole=False).record

    def survey(
        self, cell_ids: Iterable[str], tests_version: str | None = None, whole: bool = False
    ) -> Iterator[CellFiles]:
        """Calls `read` for each cell. By default it skips the arrays of large files."""
        return (self.read(cell_id, tests_version, whole) for cell_id in cell_ids)

    def read(self, cell_id: str, tests_version: str | None = None, whole: bool = True) -> CellFiles:
        """Reads a cell's file and determines the cell's state.

        A trained cell is UNTESTED unless its last step was evaluated by `tests_version` of the task's evaluation code.
        If `tests_version` is None, any version counts. `whole` is as for `read_cell`.
        """
        try:
            record, arrays = read_cell(self.cell(cell_id), cell_id, whole) or (None, {})
        except DamagedFileError as error:
            return CellFiles(cell_id, CellState.DAMAGED, damage=str(error))
        if record is None:
            return CellFiles(cell_id, CellState.WAITING)
        if lost := self._lost_file(record):
            return CellFiles(cell_id, CellState.DAMAGED, damage=f"{lost} is missing or damaged")
        evaluations = record.tests if tests_version is None else record.evaluations_of(tests_version)
        is_outdated = record.state == "done" and all(evaluation["step"] != record.step for evaluation in evaluations)
        return CellFiles(cell_id, CellState.UNTESTED if is_outdated else CellState(record.state), record, arrays)

    def _lost_file(self, record: Record) -> Path | None:
        """Returns the first of a cell's snapshots and frozen tensors whose file is missing or too short, if any."""
        min_bytes = {self.snapshot(record.id, step): 4 * record.buffer_size for step in record.snapshots}
        min_bytes |= {self._frozen_path(record.untouched): 0} if record.untouched else {}
        lost = (path for path, minimum in min_bytes.items() if not path.is_file() or path.stat().st_size <= minimum)
        return next(lost, None)

    @contextmanager
    def outputs(self, wait: bool = True) -> Iterator[Outputs]:
        """Locks the tables, figures, view and evaluation results, and migrates an older folder on disk.

        This lock is separate from that of `writing`, so it can be taken while another command trains. Without
        `wait`, it raises `LockedError` at once if another command holds it.
        """
        with lock.holding(self.path, ".outputs.lock", _OUTPUTS_WAIT_SECONDS if wait else 0):
            if self.is_run() and self._stored_manifest()["format"] < FORMAT:
                self._migrate()
            yield Outputs(self.path)

    def is_read_only(self) -> bool:
        """Whether `outputs` would fail for another reason than that a command holds its lock."""
        try:
            with lock.holding(self.path, ".outputs.lock", seconds=0):
                return False
        except RunFolderError as error:
            return not isinstance(error, lock.LockedError)

    def _migrate(self) -> None:
        """Stores the migration from format 1.

        Replacing run.json comes last, so a migration that is killed starts again with the next command.
        """
        manifest, evaluations = self.manifest(), self.evaluations()
        for name, evaluation in evaluations.items():
            self.write_evaluation(name, evaluation)
        outputs = migrate.outputs(self.path, evaluations)
        write_json(self.path / LEDGER, {name: [] for name in outputs})
        self.write_view(msgspec.structs.replace(self.view(), report="report.html" in outputs))
        write_json(self.path / "run.json", manifest)

    def _check_safe_to_write(self) -> None:
        """Raises if the path is a file, or if it is not a run folder and has files that fasticl would overwrite."""
        if self.path.is_file():
            raise RunFolderError(f"{self.path} is a file. Give a folder as --out.")
        has_cells = any(self.path.glob(f"cells/{'[0-9a-f]' * 16}.safetensors"))  # Windows keeps no lock file
        was_run = has_cells or ((self.path / "cells").is_dir() and any(self.path.glob(".lock*")))
        taken = [name for name in _RESERVED_NAMES if os.path.lexists(self.path / name)]
        if taken and not (self.is_run() or was_run):
            raise RunFolderError(
                f"{self.path} is not a run folder, and its {taken[0]} would be overwritten. Choose another --out."
            )

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Creates the folder and locks its cells against other writers, including Slurm jobs that have not ended."""
        try:
            self._check_safe_to_write()
            (self.path / "cells").mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise cannot_write(self.path, error) from None
        with lock.holding(self.path, ".lock", seconds=0.5):  # `status` holds it for an instant
            if jobs := Jobs.read(self.path):
                if alive := jobs.alive():
                    raise jobs.busy(alive)
                jobs.forget()
            # Only training writes to these folders, and no machine is training, so their temporary files can go.
            for folder in ("cells", "snapshots", "untouched"):
                for leftover in (self.path / folder).glob(f".*.safetensors{scratch.PATTERN}"):
                    leftover.unlink(missing_ok=True)
            everything = (Path(parent, name) for parent, _, names in os.walk(self.path) for name in names)
            scratch.remove_abandoned(everything)  # only abandoned ones: a command with no lock may be writing
            yield

    def locked(self) -> bool:
        """Whether another command holds the lock on the cells, as it does while it trains."""
        try:
            with lock.holding(self.path, ".lock", seconds=0):
                return False
        except RunFolderError as error:  # any other error than LockedError means a read-only folder
            return isinstance(error, lock.LockedError)
