"""Brings the cells of another run folder into one, with their code and their answers."""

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

_UNPROBED = {setting.name for setting in catalog.TRAINING} - {"steps"}


def _same_code(ours: StoredCode | None, theirs: StoredCode | None) -> bool:
    if ours is None or theirs is None:
        return ours is theirs
    if ours.migrated or theirs.migrated:
        return ours.migrated | {"source": ""} == theirs.migrated | {"source": ""}
    return ours.copy == theirs.copy or (ours.training, ours.testing) == (theirs.training, theirs.testing)


def _probes(manifest: Manifest) -> dict[Hashable, Fingerprint]:
    """By the part of the code, and the settings that its numbers depend on."""
    of_task = {"steps", *manifest.task_code.settings} if manifest.task_code else set()
    probes: dict[Hashable, Fingerprint] = {}
    for cell_id, cell in manifest.cells.items():
        for part, sketch in cell.fingerprint.items():
            settings = manifest.effective(cell_id)
            names = settings.keys() - _UNPROBED - {"steps"} if part == "model" else settings.keys() & of_task
            probes[part, frozenset((name, settings[name]) for name in names)] = sketch
    return probes


def _conflict(ours: Manifest, theirs: Manifest) -> str | None:
    our_probes, their_probes = _probes(ours), _probes(theirs)
    agreements = {
        "their tasks": ours.task == theirs.task,
        "their presets": ours.preset == theirs.preset,
        f"the code of {ours.task}": _same_code(ours.task_code, theirs.task_code),
        **{
            f"the code of {model}": _same_code(ours.model_code.get(model), theirs.model_code.get(model))
            for model in ours.defaults.keys() & theirs.defaults.keys()
        },
        "what their code does": all(
            fingerprints_match(our_probes[key], their_probes[key]) for key in our_probes.keys() & their_probes.keys()
        ),
    }
    return next((what for what, agree in agreements.items() if not agree), None)


def _take_models(folder: Folder, ours: Manifest, source: Folder, theirs: Manifest) -> None:
    """A setting that is newer than one of the folders has its catalog default there."""
    for model, defaults in theirs.defaults.items():
        names = defaults.keys() ^ ours.defaults.setdefault(model, defaults).keys()
        newer = {name: setting.default for name in names if (setting := built_in_setting(name))}
        ours.defaults[model], theirs.defaults[model] = newer | ours.defaults[model], newer | defaults
    for model, code in theirs.model_code.items():
        if ours.model_code.setdefault(model, code) is code and code.copy:
            copy_source(folder, read_copy(source.path / "code" / code.copy, code.entry), code.copy)


def copy_cell(
    folder: Folder, cell_id: str, source: Folder, their_id: str, snapshots: list[int], versions: dict[str, str]
) -> bool:
    """Only if it is further on there. `versions` has this folder's name for the tests that are current there."""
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
    tests = [test | {"version": versions.get(test.get("version", ""), "other")} for test in new.tests]
    write_cell(folder.cell(cell_id), dataclasses.replace(new, id=cell_id, tests=tests), arrays)
    return True


def _copy_answers(folder: Folder, source: Folder, copied: dict[str, str], versions: dict[str, str]) -> None:
    """Those to the same questions, or to questions that this folder has not been asked."""
    with folder.outputs():
        every = folder.evaluations()
        for name, theirs in source.evaluations().items():
            version = versions.get(theirs.tests_version)
            ours = every.get(name, StoredEvaluation(theirs.options, version or "", theirs.keys, recipe=theirs.recipe))
            if (ours.options, ours.tests_version) == (theirs.options, version) and (ours.options or name not in every):
                rows = {} if theirs.has_users_probe else theirs.by_cell
                ours.by_cell |= {copied[cell_id]: own for cell_id, own in rows.items() if cell_id in copied}
                folder.write_evaluation(name, ours)


def merge(folder: Folder, source: Folder) -> int:
    """A cell that both have comes from the one where it is further on. Returns how many were copied."""
    ours, theirs = folder.manifest(), source.manifest()
    if conflict := _conflict(ours, theirs):
        raise RunFolderError(f"{folder.path} and {source.path} differ in {conflict}, so they cannot be merged.")
    _take_models(folder, ours, source, theirs)
    our_roll, their_roll, new_ids = CellRegistry(folder, ours), CellRegistry(source, theirs), {}
    for their_id in theirs.cell_ids:
        cell = theirs.cells[their_id]
        entry = ours.entry(theirs.settings(their_id), cell.inactive, cell.origin)
        entry.precision, entry.fingerprint = their_roll.precision_of(their_id), cell.fingerprint
        new_ids[their_id] = our_roll.add(entry, their_id)
    ours.follows, ours.variants = theirs.follows | ours.follows, theirs.variants | ours.variants
    ours.add_commands(theirs.commands)
    unfinished = [cell.id for cell in folder.survey(new_ids.values()) if cell.needs_training]
    folder.change(ours, forgetting=unfinished)

    versions, snapshots = {theirs.tests_version: ours.tests_version}, source.snapshot_steps()
    copied = {old: new for old, new in new_ids.items() if copy_cell(folder, new, source, old, snapshots[old], versions)}
    _copy_answers(folder, source, copied, versions)
    return len(copied)
