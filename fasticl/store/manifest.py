"""The manifest, run.json, which lists a run folder's cells and the code that made them.

The fields of these structs are keys in that file, so their stored names must not change.
"""

from collections.abc import Hashable, Iterable
from typing import Annotated, Any

import msgspec

from fasticl.errors import SettingsError
from fasticl.grid.cell import Origin, Settings
from fasticl.grid.fingerprint import Fingerprint
from fasticl.settings import catalog
from fasticl.settings.schema import Schema
from fasticl.settings.setting import Setting, Value

FORMAT = 2
# These strings become parts of paths, and a folder may come from anyone, so they must not lead out of it.
CellId = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{16}\Z")]
_Digest = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]*\Z")]
_RelativePath = Annotated[str, msgspec.Meta(pattern=r"^(?![/\\])(?!.*\.\.[/\\])[^:\x00]*\Z")]


class StoredCode(msgspec.Struct, omit_defaults=True):
    """The manifest's entry for a user-defined task, model or optimiser."""

    settings: list[str]  # the names of the class's settings
    copy: _Digest = ""  # the name of the folder under code/ that holds its source
    entry: _RelativePath = ""  # the file in that folder that defines the class
    training: str = ""  # `UserCode.training`: a digest of the source that training uses
    testing: str = ""  # `UserCode.testing`: a digest of the source that training and evaluation use
    migrated: dict[str, Any] = {}  # format 1's entry, which replaces the four fields above until a copy is stored
    has_loss: bool = False  # whether a task's method `loss` trained the cells

    @property
    def path(self) -> str:
        """The path of the file that defines the class, relative to the run folder."""
        return f"code/{self.copy}/{self.entry}"


class StoredCell(msgspec.Struct, omit_defaults=True):
    """The manifest's entry for one cell."""

    model: str
    changes: dict[str, Value] = {}  # the settings that differ from the model's defaults, or have none there
    # The settings that have no effect on this cell. They are stored under the key "idle".
    inactive: list[str] = msgspec.field(default_factory=list, name="idle")
    precision: str = ""  # the requested precision, if any. The cell's file has the precision that was used
    origin: Origin | None = None  # the cell that it was warm-started from
    # Fingerprints of the user-defined code, stored under the key "probe". See `grid.fingerprint.fingerprint`.
    fingerprint: dict[str, Fingerprint] = msgspec.field(default_factory=dict, name="probe")
    removed: int = 0  # the number of the `remove` command that removed it, from 1. Its files stay until `purge`


class StoredRecipe(msgspec.Struct):
    """The last recipe that was run in a folder."""

    name: str
    variants: list[str]  # the name of each of the recipe's grids; empty if it has no variants
    figures: list[dict[str, Any]]
    evals: list[dict[str, Any]]  # the options of each evaluation
    cells: list[str] = []  # the IDs of the recipe's cells. Its figures show no others


class Manifest(msgspec.Struct, kw_only=True):
    """The contents of run.json. docs/reference/run-folder.md describes each key."""

    format: int = FORMAT
    task: str
    preset: str
    schema: Schema
    task_code: StoredCode | None = None
    model_code: dict[str, StoredCode] = {}
    optimiser_code: dict[str, StoredCode] = {}
    tests_version: str = ""  # the version of a user-defined task's evaluation code. Tables omit other versions
    defaults: dict[str, dict[str, Value]] = {}  # by model: every setting, as the preset gave it
    fits_short_runs: bool = False  # whether the preset's warm-up and curriculum shrink with --steps
    cells: dict[CellId, StoredCell] = {}
    follows: dict[str, str] = {}  # the settings that are computed from another, as in `--heads width/16`
    variants: dict[str, dict[str, Value | None]] = {}  # the settings that each variant of `recipe` fixes
    figures: list[dict[str, Any]] = []  # a recipe's figures as version 0.2.0 stored them. They show all cells
    recipe: StoredRecipe | None = None
    restoring: int = 0  # the number of cells of a `restore` that has not yet written its tables
    commands: list[list[str]] = []  # the options of each train-grid that added to the folder
    environment: dict[str, Any] = {}

    @property
    def cell_ids(self) -> list[str]:
        """The IDs of the cells that have not been removed."""
        return [cell_id for cell_id, cell in self.cells.items() if not cell.removed]

    def settings(self, cell_id: str) -> Settings:
        """Returns all of a cell's settings."""
        cell = self.cells[cell_id]
        return {"model": cell.model} | self.defaults[cell.model] | cell.changes

    def effective(self, cell_id: str) -> Settings:
        """Returns a cell's settings without the inactive ones."""
        settings = self.settings(cell_id)
        for name in self.cells[cell_id].inactive:
            settings.pop(name, None)
        return settings

    def code_of(self, role: str, name: str) -> StoredCode | None:
        """Returns the entry of a user-defined task, model or optimiser, or None for a built-in one."""
        return (
            self.task_code
            if role == "task"
            else (self.model_code if role == "model" else self.optimiser_code).get(name)
        )

    def is_user_optimiser(self, name: Value) -> bool:
        """Returns whether a value of the setting `optimiser` names a class."""
        return name in self.optimiser_code or str(name).startswith(catalog.PYTORCH_OPTIMISER)

    def users_names(self) -> set[str]:
        """Returns the names of the settings of all user-defined classes."""
        return {name for code in (self.task_code, *self.model_code.values()) if code for name in code.settings}

    def entry(self, settings: Settings, inactive: list[str], origin: Origin | None) -> StoredCell:
        """Returns the entry that this folder would store for a cell with these settings, without adding it."""
        defaults = self.defaults[settings["model"]]
        changes = {name: value for name, value in settings.items() if name != "model" and value != defaults.get(name)}
        return StoredCell(settings["model"], changes, inactive, origin=origin)

    def index(self) -> dict[Hashable, list[str]]:
        """Groups the cell IDs by `key_of`. The cells of one group differ only in their precision."""
        index: dict[Hashable, list[str]] = {}
        for cell_id in self.cell_ids:
            index.setdefault(key_of(self.cells[cell_id]), []).append(cell_id)
        return index

    def free_id(self, wanted: str) -> str:
        """Returns `wanted`, or the next ID after it that no cell has."""
        while wanted in self.cells:
            wanted = f"{(int(wanted, 16) + 1) % 16**16:016x}"
        return wanted

    def add_commands(self, commands: Iterable[list[str]]) -> None:
        self.commands += [command for command in commands if command not in self.commands]

    def check(self) -> None:
        """Raises ValueError unless there are cells, and every cell has a known model and valid, complete settings."""
        values = {model: set(defaults.items()) for model, defaults in self.defaults.items()}
        for cell in self.cells.values():
            if cell.model not in values:
                raise ValueError(f"it has no settings for the model {cell.model}")
            changes = cell.changes.items()
            if self.is_user_optimiser(cell.changes.get("optimiser", "")):  # its own settings have no defaults here
                changes = {
                    name: cell.changes[name]
                    for name in cell.changes.keys() & self.defaults[cell.model].keys() - {"optimiser"}
                }.items()
            values[cell.model].update(changes)
        for model, pairs in values.items():
            needed = {setting.name for setting in catalog.TRAINING} | {name for name, _ in pairs}
            if missing := (needed | set(self.schema.axes)) - self.defaults[model].keys() - {"model"}:
                raise ValueError(f"{model} has no value for {min(missing)}")
            codes = filter(None, (self.task_code, self.model_code.get(model)))
            _check_values(pairs, {name for code in codes for name in code.settings})
        if not self.cells:
            raise ValueError("it lists no cells")


def built_in_setting(name: str) -> Setting | None:
    """Returns the catalog's setting of this name, which may start with "task_" or "model_", or else None."""
    spellings = (name, name.removeprefix("task_"), name.removeprefix("model_"))
    return next((catalog.SETTINGS[spelling] for spelling in spellings if spelling in catalog.SETTINGS), None)


def _check_values(pairs: Iterable[tuple[str, Value]], users_names: set[str]) -> None:
    for name, value in pairs:
        if (setting := built_in_setting(name)) and name not in users_names:
            try:
                valid = isinstance(value, str) if setting.kind == "text" else setting.one(value) == value
            except SettingsError:
                valid = False
            if not valid:
                raise ValueError(f"{name} cannot be {value!r}")


def key_of(cell: StoredCell) -> Hashable:
    """Returns a key that is equal for two cells of one folder if they are the same apart from their precision."""
    changes = frozenset((name, value) for name, value in cell.changes.items() if name not in cell.inactive)
    return cell.model, changes, cell.origin.key if cell.origin else None
