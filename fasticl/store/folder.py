"""Where things are in a run folder, how they are read, and who may write to it."""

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

_OWN_NAMES = ("view.json", "progress.json", "jobs.json", LEDGER, "answers", "results.csv", "phases.csv")
_OUTPUTS_WAIT_SECONDS = 600
_REBUILD = "Move it away and run the same train-grid again: trained cells are kept."


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()

    def absolute(self) -> "Folder":
        return Folder(self.path.absolute())

    def cell(self, cell_id: str) -> Path:
        return self.path / "cells" / f"{cell_id}.safetensors"

    def snapshot(self, cell_id: str, step: int) -> Path:
        return self.path / "snapshots" / f"{cell_id}-{step}.safetensors"

    def snapshot_steps(self) -> dict[str, list[int]]:
        """The steps of the snapshots that are there, by the cell's id."""
        steps: dict[str, list[int]] = defaultdict(list)
        for path in (self.path / "snapshots").glob("*.safetensors"):
            cell_id, _, step = path.stem.partition("-")
            steps[cell_id] += [int(step)] if step.isdecimal() else []
        return steps

    def read_weights(self, cell_id: str, step: int | None) -> tuple[Record, Arrays]:
        """The snapshot of a step, or with None the file of a cell that is done."""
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

    def _untouched(self, digest: str) -> Path:
        return self.path / "untouched" / f"{Path(digest).name}.safetensors"

    def store_frozen_tensors(self, arrays: Arrays) -> str:
        """Stores tensors once for all the cells that have them, and returns the name by which those find them."""
        digest = hashlib.sha256()
        for name, array in sorted(arrays.items()):
            digest.update(f"{name} {array.dtype} {array.shape}".encode())
            digest.update(np.ascontiguousarray(array).data)
        name = digest.hexdigest()[:16]
        with suppress(DamagedFileError):
            if read_cell(self._untouched(name), name):
                return name
        write_cell(self._untouched(name), Record(name, [], []), arrays)
        return name

    def read_frozen_tensors(self, record: Record) -> Arrays:
        if not record.untouched:
            return {}
        with suppress(DamagedFileError):
            if stored := read_cell(self._untouched(record.untouched), record.untouched):
                return stored[1]
        path = self._untouched(record.untouched)
        raise RunFolderError(f"{path} is missing or damaged. Delete it, and run train-grid again.")

    def delete_cells(self, cell_ids: Collection[str]) -> None:
        """With their snapshots, and the untouched tensors that no other cell has."""
        paths = [path for part in ("cells", "snapshots") for path in (self.path / part).glob("*.safetensors")]
        doomed = {path for path in paths if path.stem.split("-")[0] in cell_ids}
        unshared = self._untouched_of(doomed) if (self.path / "untouched").is_dir() else set()
        unshared -= self._untouched_of(set(paths) - doomed) if unshared else set()
        for path in [*doomed, *map(self._untouched, unshared)]:
            delete(path)

    @staticmethod
    def _untouched_of(paths: Iterable[Path]) -> set[str]:
        names = set()
        for path in paths:
            with suppress(DamagedFileError):
                if stored := read_cell(path, path.stem.split("-")[0], whole=False):
                    names.add(stored[0].untouched)
        return names - {""}

    def is_run(self) -> bool:
        return os.path.exists(self.path / "run.json")

    def _stored_manifest(self) -> Any:
        path = self.path / "run.json"
        foreign = "It is not fasticl's, so choose another folder."
        stored = read_json(path, Any, _REBUILD if (self.path / "cells").is_dir() else foreign)
        if stored is None:
            raise RunFolderError(
                f"{self.path} is not a run folder: it has no run.json. Give train-grid's --out folder."
            )
        if not (isinstance(stored, dict) and isinstance(stored.get("format"), int) and "preset" in stored):
            raise RunFolderError(f"{path} does not describe a run. {foreign}")
        if stored["format"] > FORMAT:
            raise RunFolderError(f"{path} has format {stored['format']}, newer than {FORMAT}. Upgrade fasticl.")
        return stored

    def manifest(self) -> Manifest:
        """That of an older folder is migrated as it is read, so reading never writes."""
        stored = self._stored_manifest()
        try:
            manifest = (
                msgspec.convert(stored, Manifest) if stored["format"] == FORMAT else migrate.manifest(self.path, stored)
            )
            manifest.check()
        except (ValueError, LookupError, TypeError, AttributeError, msgspec.ValidationError) as error:
            raise RunFolderError(f"{self.path / 'run.json'} is damaged ({error}). {_REBUILD}") from None
        return manifest

    def change(
        self, manifest: Manifest, forgetting: Collection[str] = (), stale: bool = True, view: View | None = None,
        restoring: int = 0,
    ) -> None:  # fmt: skip
        """Stores a manifest. First it takes away the outputs if they will be `stale`, and the answers of some cells."""
        with self.outputs() as outputs:
            if stale:
                outputs.withdraw()
            for name, answers in self.evaluations().items() if forgetting and self.is_run() else ():
                if any([answers.by_cell.pop(cell_id, None) is not None for cell_id in forgetting]):
                    self.write_evaluation(name, answers)
            write_json(self.path / "run.json", msgspec.structs.replace(manifest, restoring=restoring))
            self.write_view(view or self.view())

    def view(self) -> View:
        return read_json(self.path / "view.json", View, "Delete it: it holds no results.") or View()

    def write_view(self, view: View) -> None:
        if view != self.view():
            write_json(self.path / "view.json", view)

    def evaluations(self) -> dict[str, StoredEvaluation]:
        """By the name of their table."""
        answers = {}
        if any(self.path.glob("eval*.csv")) and (stored := self._stored_manifest())["format"] < FORMAT:
            answers = migrate.evaluations(self.path, stored)
        for path in sorted((self.path / "answers").glob("*.json")):
            if TABLE_NAME.fullmatch(path.stem):
                answers[path.stem] = read_json(path, StoredEvaluation, "Delete it, and run its `fasticl eval` again.")
        return answers

    def write_evaluation(self, name: str, answers: StoredEvaluation) -> None:
        write_json(self.path / "answers" / f"{name}.json", answers)

    def delete_evaluation(self, name: str) -> None:
        delete(self.path / "answers" / f"{name}.json")

    def record(self, cell_id: str) -> Record | None:
        return self.read(cell_id, whole=False).record

    def survey(
        self, cell_ids: Iterable[str], tests_version: str | None = None, whole: bool = False
    ) -> Iterator[CellFiles]:
        return (self.read(cell_id, tests_version, whole) for cell_id in cell_ids)

    def read(self, cell_id: str, tests_version: str | None = None, whole: bool = True) -> CellFiles:
        """Decides a cell's state. With no `tests_version`, evaluations of any version count."""
        try:
            record, arrays = read_cell(self.cell(cell_id), cell_id, whole) or (None, {})
        except DamagedFileError as error:
            return CellFiles(cell_id, CellState.DAMAGED, damage=str(error))
        if record is None:
            return CellFiles(cell_id, CellState.WAITING)
        if lost := self._lost_file(record):
            return CellFiles(cell_id, CellState.DAMAGED, damage=f"{lost} is missing or damaged")
        tests = record.tests if tests_version is None else record.tests_of(tests_version)
        is_outdated = record.state == "done" and all(test["step"] != record.step for test in tests)
        return CellFiles(cell_id, CellState.UNTESTED if is_outdated else CellState(record.state), record, arrays)

    def _lost_file(self, record: Record) -> Path | None:
        """The first of a cell's other files that is gone, or too short to hold its weights."""
        least_bytes = {self.snapshot(record.id, step): 4 * record.buffer_size for step in record.snapshots}
        least_bytes |= {self._untouched(record.untouched): 0} if record.untouched else {}
        lost = (path for path, least in least_bytes.items() if not path.is_file() or path.stat().st_size <= least)
        return next(lost, None)

    @contextmanager
    def outputs(self) -> Iterator[Outputs]:
        """Holds the tables, the figures, the view and the answers. That can be done while another command trains."""
        with lock.holding(self.path, ".outputs.lock", _OUTPUTS_WAIT_SECONDS):
            if self.is_run() and self._stored_manifest()["format"] < FORMAT:
                self._migrate()
            yield Outputs(self.path)

    def _migrate(self) -> None:
        """It only adds files until run.json is replaced, so after a kill it simply starts again."""
        manifest, answers = self.manifest(), self.evaluations()
        for name, table in answers.items():
            self.write_evaluation(name, table)
        outputs = migrate.outputs(self.path, answers)
        write_json(self.path / LEDGER, {name: [] for name in outputs})
        self.write_view(msgspec.structs.replace(self.view(), report="report.html" in outputs))
        write_json(self.path / "run.json", manifest)

    def _refuse_a_users_folder(self) -> None:
        if self.path.is_file():
            raise RunFolderError(f"{self.path} is a file. Give a folder as --out.")
        has_cells = any(self.path.glob(f"cells/{'[0-9a-f]' * 16}.safetensors"))  # Windows keeps no lock file
        was_run = has_cells or ((self.path / "cells").is_dir() and any(self.path.glob(".lock*")))
        taken = [name for name in _OWN_NAMES if os.path.lexists(self.path / name)]
        if taken and not (self.is_run() or was_run):
            raise RunFolderError(
                f"{self.path} is not a run folder, and its {taken[0]} would be overwritten. Choose another --out."
            )

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Makes the folder, and holds its cells against other writers. Live Slurm jobs count as writers."""
        try:
            self._refuse_a_users_folder()
            (self.path / "cells").mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise cannot_write(self.path, error) from None
        with lock.holding(self.path, ".lock", seconds=0.5):  # `status` holds it for an instant
            if jobs := Jobs.read(self.path):
                if alive := jobs.alive():
                    raise jobs.busy(alive)
                jobs.forget()
            # Only trainers write to these folders, and there is none on any machine.
            for folder in ("cells", "snapshots", "untouched"):
                for leftover in (self.path / folder).glob(f".*.safetensors{scratch.PATTERN}"):
                    leftover.unlink(missing_ok=True)
            everything = (Path(parent, name) for parent, _, names in os.walk(self.path) for name in names)
            scratch.remove_abandoned(everything)  # commands that take no lock may be writing
            yield

    def locked(self) -> bool:
        """Whether a command is training here."""
        try:
            with lock.holding(self.path, ".lock", seconds=0):
                return False
        except RunFolderError as error:  # or else the folder is read-only
            return isinstance(error, lock.LockedError)
