"""run.json: what a run folder holds, and the rule for what may be added to it."""

import json
import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from fasticl.errors import FolderError
from fasticl.grid.cell import Cell
from fasticl.grid.grid import Grid, adopt_defaults
from fasticl.settings import catalog
from fasticl.settings.setting import flag, show
from fasticl.store.files import write_whole

FORMAT = 1
Settings = dict[str, Any]


def _pools(tree: Any, old: Any, new: Any) -> Any:
    """JSON has no infinity, so an endless pool is stored as "inf"."""
    if not isinstance(tree, dict):
        return tree
    pools = {name for name, setting in catalog.SETTINGS.items() if setting.kind == "pool"} & tree.keys()
    return {
        name: _pools(value, old, new) if isinstance(value, dict) else new if name in pools and value == old else value
        for name, value in tree.items()
    }


@dataclass
class StoredTask:
    """A task's code, its tables' columns, and its rule for phases."""

    name: str
    source: str
    fingerprint: str
    axes: list[str]
    keys: list[str]
    value: str
    by_step: bool
    phases: dict[str, str]
    otherwise: str
    threshold: float
    criteria: dict[str, tuple[str, float]]  # of boundaries: a score and its level
    taken: list[str] | None = None  # those of catalog.ADDED that are settings of a user's task


@dataclass
class StoredModel:
    fingerprint: str
    defaults: Settings  # the preset's values, as they were
    base: Settings  # of its first cell
    source: str = ""


@dataclass
class Manifest:
    preset: str
    task: StoredTask
    models: dict[str, StoredModel] = field(default_factory=dict)
    axes: list[str] = field(default_factory=list)
    cells: dict[str, Settings] = field(default_factory=dict)  # by id: the model, and what differs from its base
    commands: list[str] = field(default_factory=list)
    figures: list[dict[str, Any]] = field(default_factory=list)  # a recipe's
    variants: dict[str, Settings] = field(
        default_factory=dict
    )  # a recipe's: by name, the settings that tell them apart
    environment: dict[str, Any] = field(default_factory=dict)
    format: int = FORMAT

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / "run.json"
        try:
            stored = json.loads(path.read_bytes())
            if stored["format"] > FORMAT:
                raise FolderError(
                    f"{path} has format {stored['format']}, newer than this fasticl's {FORMAT}. Upgrade fasticl."
                )
            manifest = msgspec.convert(_pools(stored, "inf", math.inf), cls)
            if manifest.task.taken is None:  # the first release had no such settings of its own
                built_in = [model for model in manifest.models.values() if not model.fingerprint]
                manifest.task.taken = sorted(catalog.ADDED & {name for model in built_in for name in model.defaults})
            return manifest
        except (FileNotFoundError, NotADirectoryError):
            raise FolderError(
                f"{folder} is not a run folder: it has no run.json. Give train-grid's --out folder."
            ) from None
        except OSError as error:
            raise FolderError(f"Cannot read {path}: {error.strerror}.") from None
        except (ValueError, KeyError, TypeError) as error:
            raise FolderError(
                f"{path} is damaged ({error}). Delete it and run the same train-grid again: trained cells are kept."
            ) from None

    @classmethod
    def start(cls, grid: Grid) -> "Manifest":
        part, task, form = grid.task, grid.task.cls, grid.task.cls.table_form
        criteria = {"threshold": (next(iter(task.phases.values())), task.threshold)} if task.phases else {}
        criteria |= {score: (score, level) for score, level in form.criteria}
        columns = list(task.axes), [form.key], form.value, form.by_step
        taken = sorted(catalog.ADDED & part.settings.keys()) if part.fingerprint else []
        rule = task.phases, task.otherwise, task.threshold, criteria
        return cls(grid.preset, StoredTask(part.name, part.source, part.fingerprint, *columns, *rule, taken))

    def write(self, folder: Path) -> None:
        write_whole(folder / "run.json", json.dumps(_pools(asdict(self), math.inf, "inf"), indent=1) + "\n")

    @property
    def row_names(self) -> list[str]:
        """The columns that name a row of the results."""
        return [*self.axes, "step", *self.task.keys] if self.task.by_step else [*self.axes, *self.task.keys]

    def settings(self, cell_id: str) -> Settings:
        """All of a cell's settings."""
        own = self.cells[cell_id]
        return self.models[own["model"]].base | own

    def place(self, cell_id: str) -> Settings:
        """A cell's value on each axis that its model has."""
        settings = self.settings(cell_id)
        return {axis: settings[axis] for axis in self.axes if axis in settings}

    def admit(self, grid: Grid, folder: Path) -> None:
        """Refuses a grid that conflicts with the folder, and gives it the preset's values as the folder knows them."""

        def refuse(cause: str, fix: str = "") -> FolderError:
            return FolderError(f"{folder} {cause}. Choose another --out folder{fix}.")

        if self.task.name != grid.task.name:
            raise refuse(f"holds task {self.task.name}, not {grid.task.name}")
        if self.preset != grid.preset:
            raise refuse(f"holds the {self.preset} preset, not {grid.preset}", f", or pass --preset {self.preset}")
        codes = [(self.task, grid.task), *((self.models.get(name), code) for name, code in grid.models.items())]
        for stored, code in codes:
            if stored and stored.fingerprint != code.fingerprint:
                raise refuse(f"was trained with other code for {code.source or code.name}", ", or undo the change")
        adopt_defaults(grid, {name: model.defaults for name, model in self.models.items()})

        # A new axis must pass through the old cells. Otherwise a forgotten option would quietly train a second grid.
        pairs: list[tuple[str, set[Any], set[Any]]] = (
            [("model", set(self.models), set(grid.models))] if self.models else []
        )
        for model in self.models.keys() & grid.models.keys():
            base = catalog.as_released(grid.defaults[model]) | self.models[model].base
            cells = [cell for cell in grid.cells if cell["model"] == model]
            pairs += [
                (name, {base[name]}, {cell[name] for cell in cells}) for name in cells[0].settings if name in base
            ]
        for name, old, new in pairs:
            if name not in (*self.axes, *grid.varied) and not old & new:
                was, asked = (
                    ",".join(show(value) or "''" for value in sorted(values, key=str)) for values in (old, new)
                )
                both = "" if name == "snapshots" else f", or sweep both with {flag(name)} {was},{asked}"
                raise refuse(f"was trained with {flag(name)} {was}, not {asked}", f", pass {flag(name)} {was}{both}")

    def add(self, grid: Grid, cells: Iterable[Cell]) -> None:
        self.task.source = grid.task.source or self.task.source
        for cell in cells:
            component, defaults = cell.model_component, grid.defaults[cell["model"]]
            model = self.models.setdefault(component.name, StoredModel(component.fingerprint, defaults, cell.settings))
            model.source = component.source or model.source
            base = model.base = model.defaults | defaults | model.base
            own = {name: value for name, value in cell.settings.items() if value != base[name]}
            self.cells[cell.id] = {"model": component.name, **own}
        leading = [*self.task.axes, "seed"]
        others = {*self.axes, *grid.axes, *(name for own in self.cells.values() for name in own if name != "model")}
        order = ["model", *catalog.SETTINGS]
        others = (others | ({"model"} if len(self.models) > 1 else set())) - set(leading)
        self.axes = leading + sorted(others, key=lambda name: (order.index(name) if name in order else -1, name))
