"""run.json: the cells that a run folder holds, and the code that made them."""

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
# These become paths, and the folder may be anyone's.
CellId = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{16}\Z")]
_Digest = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]*\Z")]
_RelativePath = Annotated[str, msgspec.Meta(pattern=r"^(?![/\\])(?!.*\.\.[/\\])[^:\x00]*\Z")]


class StoredCode(msgspec.Struct, omit_defaults=True):
    """A user's class."""

    settings: list[str]  # the names that the user chose
    copy: _Digest = ""  # its folder under code/
    entry: _RelativePath = ""
    training: str = ""  # the digests of `UserCode`
    testing: str = ""
    migrated: dict[str, Any] = {}  # in place of the four above, until a migrated folder has been given its code

    @property
    def path(self) -> str:
        """Of the file that defines the class, from the run folder."""
        return f"code/{self.copy}/{self.entry}"


class StoredCell(msgspec.Struct, omit_defaults=True):
    model: str
    changes: dict[str, Value] = {}  # from the model's defaults
    inactive: list[str] = msgspec.field(default_factory=list, name="idle")
    precision: str = ""  # if one was asked for. The cell's file says what was used
    origin: Origin | None = None
    fingerprint: dict[str, Fingerprint] = msgspec.field(default_factory=dict, name="probe")
    removed: int = 0  # by which `remove`, counted from 1. Its files stay until a `purge`


class StoredRecipe(msgspec.Struct):
    """The last recipe that was run in a folder."""

    name: str
    variants: list[str]  # one for each of its grids, or none
    figures: list[dict[str, Any]]
    evals: list[dict[str, Any]]  # the options of each
    cells: list[str] = []  # the only ones that its figures read


class Manifest(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    task: str
    preset: str
    schema: Schema
    task_code: StoredCode | None = None
    model_code: dict[str, StoredCode] = {}
    tests_version: str = ""  # changes with a user's tests. Results of another version are in no table
    defaults: dict[str, dict[str, Value]] = {}  # by model: every setting, as the preset gave it
    fits_short_runs: bool = False  # whether the preset's warm-up and curriculum shrink with --steps
    cells: dict[CellId, StoredCell] = {}
    follows: dict[str, str] = {}
    variants: dict[str, dict[str, Value | None]] = {}  # the last recipe's, each with the settings that its cells share
    figures: list[dict[str, Any]] = []  # of a recipe that a release before `recipe` ran. They read all cells
    recipe: StoredRecipe | None = None
    restoring: int = 0  # the cells of a `restore` that has not yet written its tables
    commands: list[list[str]] = []  # the options of each train-grid that added to the folder
    environment: dict[str, Any] = {}

    @property
    def cell_ids(self) -> list[str]:
        """Of those that are not removed."""
        return [cell_id for cell_id, cell in self.cells.items() if not cell.removed]

    def settings(self, cell_id: str) -> Settings:
        cell = self.cells[cell_id]
        return {"model": cell.model} | self.defaults[cell.model] | cell.changes

    def effective(self, cell_id: str) -> Settings:
        settings = self.settings(cell_id)
        for name in self.cells[cell_id].inactive:
            settings.pop(name, None)
        return settings

    def code_of(self, role: str, name: str) -> StoredCode | None:
        """None for a built-in task or model."""
        return self.task_code if role == "task" else self.model_code.get(name)

    def users_names(self) -> set[str]:
        """The settings of a user's classes."""
        return {name for code in (self.task_code, *self.model_code.values()) if code for name in code.settings}

    def entry(self, settings: Settings, idle: list[str], origin: Origin | None) -> StoredCell:
        """A cell with these settings, as this folder would store it."""
        defaults = self.defaults[settings["model"]]
        changes = {name: value for name, value in settings.items() if name != "model" and value != defaults[name]}
        return StoredCell(settings["model"], changes, idle, origin=origin)

    def index(self) -> dict[Hashable, list[str]]:
        """The cells' ids by `key_of`. Those under one key differ in their precision."""
        index: dict[Hashable, list[str]] = {}
        for cell_id in self.cell_ids:
            index.setdefault(key_of(self.cells[cell_id]), []).append(cell_id)
        return index

    def free_id(self, wanted: str) -> str:
        """That id, or the next that no cell has."""
        while wanted in self.cells:
            wanted = f"{(int(wanted, 16) + 1) % 16**16:016x}"
        return wanted

    def add_commands(self, commands: Iterable[list[str]]) -> None:
        self.commands += [command for command in commands if command not in self.commands]

    def check(self) -> None:
        """Raises ValueError unless every cell has a model, and settings that its model could have been given."""
        values = {model: set(defaults.items()) for model, defaults in self.defaults.items()}
        for cell in self.cells.values():
            if cell.model not in values:
                raise ValueError(f"it has no settings for the model {cell.model}")
            values[cell.model].update(cell.changes.items())
        for model, pairs in values.items():
            needed = {setting.name for setting in catalog.TRAINING} | {name for name, _ in pairs}
            if missing := (needed | set(self.schema.axes)) - self.defaults[model].keys() - {"model"}:
                raise ValueError(f"{model} has no value for {min(missing)}")
            codes = filter(None, (self.task_code, self.model_code.get(model)))
            _check_values(pairs, {name for code in codes for name in code.settings})
        if not self.cells:
            raise ValueError("it lists no cells")


def built_in_setting(name: str) -> Setting | None:
    """By its name in a cell, which may start with its role."""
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
    """Within one folder, it is equal for cells that are the same model but for their precision."""
    changes = frozenset((name, value) for name, value in cell.changes.items() if name not in cell.inactive)
    return cell.model, changes, cell.origin.key if cell.origin else None
