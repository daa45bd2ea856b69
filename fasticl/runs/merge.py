"""Copies the cells of one run folder into another, with their user-defined code and their evaluation results.

Throughout, "ours" is the destination and "theirs" is the source.
"""

import dataclasses
import warnings
from collections.abc import Hashable

from fasticl.errors import RunFolderError
from fasticl.grid.fingerprint import Fingerprint, fingerprints_match
from fasticl.runs.register import CellRegistry
from fasticl.settings import catalog
from fasticl.store.cellfile import write_cell
from fasticl.store.code import copy_source
from fasticl.store.evaluations import StoredEvaluation
from fasticl.store.folder import Folder
from fasticl.store.manifest import Manifest, StoredCode, built_in_setting
from fasticl.usercode.source import read_copy

# A model's fingerprint depends on none of these.
_TRAINING_SETTINGS = {setting.name for setting in catalog.TRAINING} | {"steps"}


def _same_code(ours: StoredCode | None, theirs: StoredCode | None) -> bool:
    """Returns whether two folders have the same code for a class. None stands for a built-in one."""
    if ours is None or theirs is None:
        return ours is theirs
    if ours.migrated or theirs.migrated:
        return ours.migrated | {"source": ""} == theirs.migrated | {"source": ""}
    return ours.copy == theirs.copy or (ours.training, ours.testing) == (theirs.training, theirs.testing)


def _fingerprints(manifest: Manifest) -> dict[Hashable, Fingerprint]:
    """Returns the cells' fingerprints, keyed by the part of the code and by the settings that its numbers depend on."""
    task_settings = {"steps", *manifest.task_code.settings} if manifest.task_code else set()
    fingerprints: dict[Hashable, Fingerprint] = {}
    for cell_id, cell in manifest.cells.items():
        for part, fingerprint in cell.fingerprint.items():
            settings = manifest.effective(cell_id)
            of_task = settings.keys() & {*task_settings, *(["seed"] if "data" in cell.fingerprint else [])}
            of_model = settings.keys() - _TRAINING_SETTINGS | of_task - {"steps"}
            names = {"model": of_model, "optimiser": settings.keys()}.get(part, of_task)
            fingerprints[part, frozenset((name, settings[name]) for name in names)] = fingerprint
    return fingerprints


def _find_conflict(ours: Manifest, theirs: Manifest) -> str | None:
    """Returns a phrase for the first difference that prevents a merge, or None if the folders can be merged."""
    our_fingerprints, their_fingerprints = _fingerprints(ours), _fingerprints(theirs)
    agreements = {
        "their tasks": ours.task == theirs.task,
        "their presets": ours.preset == theirs.preset,
        f"the code of {ours.task}": _same_code(ours.task_code, theirs.task_code),
        **{
            f"the code of {model}": _same_code(ours.model_code.get(model), theirs.model_code.get(model))
            for model in ours.defaults.keys() & theirs.defaults.keys()
        },
        **{
            f"the code of {name}": _same_code(ours.optimiser_code[name], theirs.optimiser_code[name])
            for name in ours.optimiser_code.keys() & theirs.optimiser_code.keys()
        },
        "the numbers that their user-defined code computes": all(
            fingerprints_match(our_fingerprints[key], their_fingerprints[key])
            for key in our_fingerprints.keys() & their_fingerprints.keys()
        ),
    }
    return next((what for what, agree in agreements.items() if not agree), None)


def _merge_models(folder: Folder, ours: Manifest, source: Folder, theirs: Manifest) -> None:
    """Adds the source's models to our manifest with their defaults, and copies the user-defined code that we lack.

    If a built-in setting is newer than one of the folders, that folder's manifest gets the catalog's default for it.
    """
    for model, defaults in theirs.defaults.items():
        names = defaults.keys() ^ ours.defaults.setdefault(model, defaults).keys()
        newer = {name: setting.default for name in names if (setting := built_in_setting(name))}
        ours.defaults[model], theirs.defaults[model] = newer | ours.defaults[model], newer | defaults
    for our_code, their_code in ((ours.model_code, theirs.model_code), (ours.optimiser_code, theirs.optimiser_code)):
        for name, code in their_code.items():
            if our_code.setdefault(name, code) is code and code.copy:
                copy_source(folder, read_copy(source.path / "code" / code.copy, code.entry), code.copy)


def copy_cell(
    folder: Folder, cell_id: str, source: Folder, their_id: str, snapshots: list[int], versions: dict[str, str]
) -> bool:
    """Copies a cell and its snapshots if its training has gone further in `source`, and returns whether it did.

    `versions` maps the source's current `tests_version` to this folder's. Evaluation results of any other version are
    marked as out of date.
    """
    (_, _, new, arrays, damage), old = source.read(their_id), folder.read(cell_id).record
    if damage:
        warnings.warn(f"{damage}, so its cell is not copied.", stacklevel=2)
    if new is None or (old and old.progress >= new.progress):
        return False
    if new.untouched:
        folder.store_frozen_tensors(source.read_frozen_tensors(new))
    for step in snapshots:
        snapshot, weights = source.read_weights(their_id, step)
        if snapshot.untouched not in ("", new.untouched):
            folder.store_frozen_tensors(source.read_frozen_tensors(snapshot))
        write_cell(folder.snapshot(cell_id, step), dataclasses.replace(snapshot, id=cell_id), weights)
    evaluations = [one | {"version": versions.get(one.get("version", ""), "other")} for one in new.tests]
    write_cell(folder.cell(cell_id), dataclasses.replace(new, id=cell_id, tests=evaluations), arrays)
    return True


def _copy_evaluations(folder: Folder, source: Folder, copied: dict[str, str], versions: dict[str, str]) -> None:
    """Copies the stored `fasticl eval` results of the copied cells. `copied` maps their ids in `source` to ours.

    An evaluation is skipped if this folder has one of the same name with other options, or if the versions differ. The
    rows of a user-defined probe are never copied, so that the probe is run again.
    """
    with folder.outputs():
        stored = folder.evaluations()
        for name, theirs in source.evaluations().items():
            version = versions.get(theirs.tests_version)
            ours = stored.get(name, StoredEvaluation(theirs.options, version or "", theirs.keys, recipe=theirs.recipe))
            if (ours.options, ours.tests_version) == (theirs.options, version) and (ours.options or name not in stored):
                rows = {} if theirs.has_user_defined_probe else theirs.by_cell
                ours.by_cell |= {copied[cell_id]: columns for cell_id, columns in rows.items() if cell_id in copied}
                folder.write_evaluation(name, ours)


def merge(folder: Folder, source: Folder) -> int:
    """Copies the cells of `source` into `folder`, and returns how many were copied.

    If both folders have a cell, the copy whose training has gone further is kept.
    """
    ours, theirs = folder.manifest(), source.manifest()
    if conflict := _find_conflict(ours, theirs):
        raise RunFolderError(f"{folder.path} and {source.path} differ in {conflict}, so they cannot be merged.")
    _merge_models(folder, ours, source, theirs)
    our_registry, their_registry, new_ids = CellRegistry(folder, ours), CellRegistry(source, theirs), {}
    for their_id in theirs.cell_ids:
        cell = theirs.cells[their_id]
        entry = ours.entry(theirs.settings(their_id), cell.inactive, cell.origin)
        entry.precision, entry.fingerprint = their_registry.precision_of(their_id), cell.fingerprint
        new_ids[their_id] = our_registry.add(entry, their_id)
    ours.follows, ours.variants = theirs.follows | ours.follows, theirs.variants | ours.variants
    ours.add_commands(theirs.commands)
    unfinished = [cell.id for cell in folder.survey(new_ids.values()) if cell.needs_training]
    folder.change(ours, forgetting=unfinished)

    versions, snapshots = {theirs.tests_version: ours.tests_version}, source.snapshot_steps()
    copied = {old: new for old, new in new_ids.items() if copy_cell(folder, new, source, old, snapshots[old], versions)}
    _copy_evaluations(folder, source, copied, versions)
    return len(copied)
