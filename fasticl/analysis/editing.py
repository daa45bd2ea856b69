"""Takes cells out of a run folder, and brings in those of another."""

from pathlib import Path
from typing import Any

from fasticl.analysis.run_data import RunData
from fasticl.analysis.stored import matching
from fasticl.errors import FolderError, SettingsError
from fasticl.settings import catalog
from fasticl.store.behaviour import alike
from fasticl.store.cellfile import Record
from fasticl.store.files import write_whole
from fasticl.store.folder import Folder
from fasticl.store.manifest import Manifest
from fasticl.store.view import View


def _snapshots(folder: Folder, cell_id: str) -> list[Path]:
    return sorted((folder.path / "snapshots").glob(f"{cell_id}-*"))


def remove_cells(folder: Folder, where: dict[str, Any]) -> int:
    with folder.writing():
        run = RunData(folder, {}, View())
        manifest, gone = run.manifest, matching(run, where)
        if len(gone) == len(manifest.cells):
            raise SettingsError(f"That is all {len(gone)} cells. Pick some, as in --lr 0.1, or delete the folder.")
        for listing in (manifest.cells, manifest.origins, manifest.sketches):
            for cell_id in gone:
                listing.pop(cell_id, None)
        left = {own["model"] for own in manifest.cells.values()}
        manifest.models = {name: model for name, model in manifest.models.items() if name in left}
        manifest.write(folder.path)
        for path in (path for cell_id in gone for path in (folder.cell(cell_id), *_snapshots(folder, cell_id))):
            path.unlink(missing_ok=True)
    return len(gone)


def _conflict(ours: Manifest, theirs: Manifest) -> str | None:
    differences = {
        "their tasks": (ours.task.name, theirs.task.name),
        "their presets": (ours.preset, theirs.preset),
        "the task's code": ((ours.task.fingerprint, ours.task.tested), (theirs.task.fingerprint, theirs.task.tested)),
        "the settings that follow others": (ours.follows, theirs.follows),
        "where their cells started": (bool(ours.origins), bool(theirs.origins)),
    }
    for name in ours.models.keys() & theirs.models.keys():
        differences[f"the code of {name}"] = ours.models[name].fingerprint, theirs.models[name].fingerprint
    places = {frozenset(ours.settings(cell_id).items()): cell_id for cell_id in ours.cells}
    if any(places.get(frozenset(theirs.settings(i).items()), i) != i for i in theirs.cells):
        return "where their cells started"
    for cell_id in ours.sketches.keys() & theirs.sketches.keys():
        if not all(alike(ours.sketches[cell_id][part], own) for part, own in theirs.sketches[cell_id].items()):
            return "what their code does"
    return next((what for what, (one, other) in differences.items() if one != other), None)


def merge_into(folder: Folder, source: Folder) -> int:
    """A cell that both have comes from the one where it is further on. Returns how many were copied."""
    theirs, copied = Manifest.read(source.path), 0
    with folder.writing():
        ours = Manifest.read(folder.path)
        if conflict := _conflict(ours, theirs):
            raise FolderError(f"{folder.path} and {source.path} differ in {conflict}, so they cannot be merged.")
        for name, model in theirs.models.items():
            own = ours.models.setdefault(name, model)
            own.base = catalog.as_released(model.base) | own.base
        for cell_id in theirs.cells:
            ours.put(cell_id, theirs.settings(cell_id), theirs.origins.get(cell_id))
        ours.find_axes(theirs.axes)
        ours.commands = list(dict.fromkeys([*ours.commands, *theirs.commands]))
        ours.sketches = theirs.sketches | ours.sketches
        ours.write(folder.path)
        for (cell_id, new, _), (_, old, _) in zip(*(own.survey(theirs.cells, whole=True) for own in (source, folder))):
            if isinstance(new, Record) and (not isinstance(old, Record) or _progress(new) > _progress(old)):
                for path in (*_snapshots(source, cell_id), source.cell(cell_id)):
                    write_whole(folder.path / path.parent.name / path.name, path.read_bytes())
                copied += 1
    return copied


def _progress(record: Record) -> tuple[bool, int]:
    return record.state != "training", record.step
