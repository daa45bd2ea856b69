"""Loads a run folder's task, models and optimisers, and stores copies of the user-defined ones.

A user-defined class runs only if it is trusted, and must reproduce the fingerprint that the folder stores.
"""

import itertools
import platform
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from fasticl.errors import RunFolderError, UserCodeError
from fasticl.grid import components
from fasticl.grid.cell import Cell, Pairing
from fasticl.grid.components import Component
from fasticl.grid.fingerprint import EVALUATION_PARTS, TRAINING_PARTS, Fingerprint, fingerprint, fingerprints_match
from fasticl.process import in_float32
from fasticl.store import migrate
from fasticl.store.files import atomic_write
from fasticl.store.folder import Folder
from fasticl.store.manifest import Manifest, StoredCode
from fasticl.usercode import trust
from fasticl.usercode.code import from_source
from fasticl.usercode.load import IN_TRIAL
from fasticl.usercode.source import Source, read_copy, read_source


class FolderCode:
    """Finds the classes of a folder's cells, and checks them against what the folder was trained with.

    `named` has a (role, value) pair for each class that the user has supplied, where the role is "task", "model" or
    "optimiser", and the value is a class, a "file.py:Name" or a `Component`. `trusted` is the option --trust.
    """

    def __init__(self, folder: Folder, named: Sequence[tuple[str, Any]] = (), trusted: bool = False) -> None:
        # Only a grid supplies `Component`s, so this detects a file that starts training while it is being imported.
        if IN_TRIAL.get() and any(isinstance(given, Component) for _, given in named):
            raise UserCodeError("it trains when it is imported. Put that under `if __name__ == '__main__':`.")
        self.folder, self._named, self._trusted = folder, named, trusted

    @cached_property
    def _components(self) -> dict[tuple[str, str], Component]:
        found = [given if isinstance(given, Component) else components.find(role, given) for role, given in self._named]
        return {(component.role, component.name): component for component in found}

    def component(self, manifest: Manifest, role: str, name: str) -> Component:
        """Returns one of the classes, and raises if its training code differs from the code that trained the folder."""
        stored = manifest.code_of(role, name)
        if (role, name) not in self._components:
            self._components[role, name] = (
                self._load(stored, role, name) if stored else components.find_built_in(role, name)
            )
        component = self._components[role, name]
        if stored and _has_loss(component) and not stored.has_loss:
            raise RunFolderError(
                f"{self.folder.path} was trained with the built-in loss, which {name}.loss would now replace. If that "
                "method is only a helper, rename it to _loss. Otherwise, train in another --out folder."
            )
        if stored and not compare_text(stored, component)[0]:
            raise self.changed(f"was trained with other code for {name}", stored)
        return component

    def changed(self, cause: str, stored: StoredCode | None) -> RunFolderError:
        """Returns the error for code that has changed. `cause` continues a sentence that starts with the folder."""
        copy = f" (it was as in {self.folder.path / stored.path})" if stored and stored.copy else ""
        return RunFolderError(f"{self.folder.path} {cause}. Undo the change{copy}, or train in another --out folder.")

    def _load(self, stored: StoredCode, role: str, name: str) -> Component:
        """Runs the stored code of a user-defined class, provided that the user trusts it."""
        source = self._source(stored, role, name)
        is_known = trust.is_approved(source) and (stored.copy or trust.home_of(self.folder.path, name) == source.root)
        if not (is_known or self._trusted):
            own = f", or name your own: --{role} FILE:{name}, or Run(path, {role}={name})"
            others = "".join(f", {file}" for file in source.files if file != source.entry)
            raise RunFolderError(
                f"This would run {name}, whose code you have not trained with or approved. Read {source.path}{others}. "
                f"Then pass --trust (trust=True){'' if role == 'optimiser' else own}."
            )
        trust.approve(source)
        if not stored.copy:
            trust.remember_home(self.folder.path, name, source)
        component = components.user_component(role, from_source(source, name))
        if role == "task" and not stored.has_loss:
            from fasticl.tasks.hooks import LOSS_IS_A_HELPER

            LOSS_IS_A_HELPER.add(component.cls)
        return component

    def _source(self, stored: StoredCode, role: str, name: str) -> Source:
        """Returns the source of a user-defined class, without running it.

        The user's original location is preferred while its files match the folder's copy, because the code may read
        data files that lie beside it. Otherwise the source is the copy.
        """
        if not stored.copy:
            path = migrate.source_path(stored.migrated)
            if path is None or not path.is_file():
                raise RunFolderError(
                    f"{self.folder.path} has no copy of {name} yet. Name it: --{role} FILE:{name}, or "
                    f"Run(path, {role}={name}). The next train-grid keeps a copy."
                )
            return read_source(path.parent, path.name)
        copy = read_copy(self.folder.path / "code" / stored.copy, stored.entry)
        with suppress(UserCodeError):
            if home := trust.home_of(self.folder.path, name):
                if (original := read_source(home, stored.entry)).files.items() <= copy.files.items():
                    return Source(home, stored.entry, copy.files)
                warnings.warn(
                    f"{original.path} has changed since the last train-grid, so {copy.path} is used.", stacklevel=2
                )
        return copy

    def cells(self, manifest: Manifest, cell_ids: Iterable[str]) -> list[Cell]:
        """Rebuilds stored cells with their task and model, and checks each cell's fingerprint."""
        task, pairings, cells = self.component(manifest, "task", manifest.task), {}, []
        for cell_id in cell_ids:
            stored = manifest.cells[cell_id]
            if stored.model not in pairings:
                pairings[stored.model] = Pairing(task, self.component(manifest, "model", stored.model))
            optimiser = manifest.settings(cell_id)["optimiser"]
            is_users = manifest.is_user_optimiser(optimiser)
            pairing = pairings[stored.model].with_optimiser(
                self.component(manifest, "optimiser", optimiser) if is_users else None
            )
            defaults = {name: setting.default for name, setting in pairing.settings.items()}
            cells.append(Cell(pairing, defaults | manifest.settings(cell_id), stored.origin, cell_id))
            self.check_fingerprint(manifest, cell_id, fingerprint(cells[-1]))
        return cells

    def check_fingerprint(self, manifest: Manifest, cell_id: str, current: dict[str, Fingerprint]) -> None:
        """Raises if a `current` fingerprint of what trains a cell differs from the stored one."""
        stored = manifest.cells[cell_id]
        for part, role in TRAINING_PARTS.items():
            if not fingerprints_match(current.get(part, []), stored.fingerprint.get(part, [])):
                name = ({"task": manifest.task} | manifest.settings(cell_id))[role]
                if part == "data":
                    cause = "the training set has changed, or another set has changed the number of tokens or classes"
                    raise self.changed(f"was trained on other data than {name}.datasets now gives: {cause}", None)
                cause = f"was trained when {name} gave other numbers: something that its code reads has changed"
                raise self.changed(cause, None)

    def evaluation_changed(self, manifest: Manifest, cells: Iterable[Cell]) -> bool:
        """Whether the source or the fingerprint of a user-defined task's evaluation code has changed."""
        if manifest.task_code is None:
            return False
        same_text = compare_text(manifest.task_code, self.component(manifest, "task", manifest.task))[1]
        return not same_text or not all(
            fingerprints_match(fingerprint(cell).get(part, []), manifest.cells[cell.id].fingerprint.get(part, []))
            for cell in cells
            for part in EVALUATION_PARTS
        )


@in_float32()
def check_datasets(folder: Folder, cells: Sequence[Cell]) -> None:
    """Raises unless a worker in another process gets the data that the cells were registered with."""
    if cells and cells[0].data_seed is not None:
        stored = folder.manifest().cells
        for cell, part in itertools.product(cells, ("data", "test data")):
            if not fingerprints_match(fingerprint(cell)[part], stored[cell.id].fingerprint[part]):
                raise UserCodeError(
                    f"{cell.pairing.task.name}.datasets gives other data on {platform.node()} than where the run was "
                    "started. Make every node read the same files, with the same versions of its packages."
                )


def _has_loss(component: Component) -> bool:
    from fasticl.tasks.hooks import has_user_loss

    return component.role == "task" and has_user_loss(component.cls)


def compare_text(stored: StoredCode, component: Component) -> tuple[bool, bool]:
    """Returns whether a class's training code is the same as the stored code, and whether its evaluation code is."""
    if component.code is None:
        return False, False
    if stored.migrated:
        return migrate.compare_code(stored.migrated, component.code)
    # The digests come from `ast.unparse`, whose output depends on the Python version, so equal bytes also count.
    same_bytes = stored.copy == component.code.source.digest
    return (
        same_bytes or stored.training in (component.code.training, *component.code.notebook_digests[:1]),
        same_bytes or stored.testing in (component.code.testing, *component.code.notebook_digests[1:]),
    )


def stored_code(component: Component) -> StoredCode | None:
    """Returns the manifest's entry for a user-defined class, or None for a built-in one."""
    if component.code is None:
        return None
    code = component.code.stored
    digests = code.source.digest, code.source.entry, code.training, code.testing
    return StoredCode(list(component.settings), *digests, has_loss=_has_loss(component))


def copy_source(folder: Folder, source: Source, digest: str) -> None:
    """Copies the source's files to code/DIGEST/. An existing file is kept, because the user may have edited it."""
    for name, data in source.files.items():
        if not (path := folder.path / "code" / digest / name).exists():
            atomic_write(path, data)


def store_code(folder: Folder, component: Component) -> None:
    """Copies a user-defined class's source into the folder, and records that the user trusts that source."""
    if component.code is not None:
        code = component.code.stored
        copy_source(folder, code.source, code.source.digest)
        if not code.is_excerpt:
            trust.approve(code.source)
            trust.remember_home(folder.path, component.name, code.source)
