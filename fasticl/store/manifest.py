"""run.json: what a run folder holds, and the rule for what may be added to it."""

import json
import math
import struct
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from fasticl.errors import FolderError
from fasticl.grid.cell import Cell, Origin
from fasticl.grid.components import Component
from fasticl.grid.grid import Grid, Sweeps, adopt
from fasticl.settings import catalog
from fasticl.settings.setting import flag, show
from fasticl.store.behaviour import alike, behaviour, digest_of
from fasticl.store.files import write_whole

FORMAT = 1
Settings = dict[str, Any]
_MOST_SKETCHES = 12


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
    order: list[str] = field(default_factory=list)  # of the phases: JSON's keys have none
    digest: str = ""  # of the code that training depends on
    tested: str = ""  # the fingerprint of the code that last tested the cells, if it is not the first


def _put_in_order(task: StoredTask) -> None:
    """A tool may have sorted the keys. The first release wrote no order, but the threshold's score names the first."""
    first = task.criteria.get("threshold", ("",))[0]
    task.order = task.order or sorted(task.phases, key=lambda phase: task.phases[phase] != first)
    task.phases = {phase: task.phases[phase] for phase in task.order}
    task.criteria = dict(sorted(task.criteria.items(), key=lambda item: item[0] != "threshold"))


@dataclass
class StoredModel:
    fingerprint: str
    defaults: Settings  # the preset's values, as they were
    base: Settings  # of its first cell
    source: str = ""
    digest: str = ""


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
    follows: dict[str, str] = field(default_factory=dict)  # settings that are worked out from another
    origins: dict[str, Origin] = field(default_factory=dict)  # by id, of the cells that went on from others
    sketches: dict[str, dict[str, list[list[float]]]] = field(default_factory=dict)  # by id: what a user's code did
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
            _put_in_order(manifest.task)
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
        return cls(
            grid.preset,
            StoredTask(part.name, part.source, part.fingerprint, *columns, *rule, taken, list(task.phases)),
            follows=grid.follows,
        )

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

    def axis_values(self) -> dict[str, set[Any]]:
        places = list(map(self.place, self.cells))
        return {axis: {place[axis] for place in places if axis in place} for axis in self.axes}

    def cell(self, cell_id: str, task: Component, model: Component) -> Cell:
        """A stored cell, with this code. Its `id` is its name in the folder only if `recognise` gave the code."""
        added = catalog.as_released([*task.settings, *model.settings, *(own.name for own in catalog.TRAINING)])
        return Cell(task, model, added | self.settings(cell_id), self.origins.get(cell_id))

    def recognise(self, found: Component, is_task: bool) -> Component | None:
        """The code under the fingerprint that names the folder's cells, if its text would train them as they were."""
        stored = self.task if is_task else self.models.get(found.name)
        if stored is None or stored.fingerprint == found.fingerprint:
            return found
        known = found.fingerprint and stored.digest == digest_of(found)
        return replace(found, fingerprint=stored.fingerprint, text=found.fingerprint) if known else None

    def changed_behaviour(self, task: Component, models: dict[str, Component]) -> set[str]:
        """Which of 'task', 'tests' and the models' names now give other numbers than they did."""
        changed = set()
        for cell_id, before in self.sketches.items():
            if model := models.get(self.cells[cell_id]["model"]):
                now = behaviour(self.cell(cell_id, task, model))
                changed |= {
                    model.name if part == "model" else part for part in before if not alike(now[part], before[part])
                }
        return changed

    def needs_testing(self, grid: Grid) -> bool:
        """Whether an admitted grid's tests may not be those that the stored results came from."""
        edited = (grid.task.text or grid.task.fingerprint) != (self.task.tested or self.task.fingerprint)
        return edited or "tests" in self.changed_behaviour(grid.task, grid.models)

    def tested_with(self, task: Component, models: dict[str, Component]) -> None:
        self.task.tested = task.text
        for cell_id in self.sketches:
            self.sketches[cell_id] = behaviour(self.cell(cell_id, task, models[self.cells[cell_id]["model"]]))

    def _spelled(self, sweeps: Sweeps) -> Sweeps:
        """The first release kept the rounding error in a value like 0.1 + 0.2, and so in the names of its cells."""

        def stored_as(name: str, value: Any, stored: set[Any]) -> Any:
            if not isinstance(value, float) or value in stored or abs(value) > 1e38:
                return value
            single = struct.unpack("f", struct.pack("f", value))[0]
            return next((own for own in stored if own == single or show(own) == show(value)), value)

        every = [*self.cells.values(), *(model.base for model in self.models.values())]
        stored = {name: {own[name] for own in every if isinstance(own.get(name), float)} for name in sweeps}
        return {
            name: tuple(stored_as(name, value, stored[name]) for value in values) for name, values in sweeps.items()
        }

    def admit(self, grid: Grid, folder: Path) -> None:
        """Refuses a grid that conflicts with the folder, and gives it the preset's values as the folder knows them."""

        def refuse(cause: str, fix: str = "") -> FolderError:
            return FolderError(f"{folder} {cause}. Choose another --out folder{fix}.")

        if self.task.name != grid.task.name:
            raise refuse(f"holds task {self.task.name}, not {grid.task.name}")
        if self.preset != grid.preset:
            raise refuse(f"holds the {self.preset} preset, not {grid.preset}", f", or pass --preset {self.preset}")
        if self.follows != grid.follows:
            rules = " ".join(f"{flag(name)} {rule}" for name, rule in self.follows.items())
            raise refuse(f"was trained with {rules or 'no setting that follows another'}", ", or give the same")

        def known(code: Component) -> Component:
            if found := self.recognise(code, code is grid.task):
                return found
            raise refuse(f"was trained with other code for {code.source or code.name}", ", or undo the change")

        task, models = known(grid.task), {name: known(code) for name, code in grid.models.items()}
        for part in sorted(self.changed_behaviour(task, models) - {"tests"}):
            cause = f"was trained when {task.name if part == 'task' else part} gave other numbers"
            raise refuse(f"{cause}: something that its code reads has changed", ", or undo the change")
        adopt(
            grid,
            task,
            models,
            {name: model.defaults for name, model in self.models.items()},
            self._spelled(grid.sweeps),
        )
        if self.origins or grid.listed:
            places = {frozenset(self.settings(cell_id).items()): cell_id for cell_id in self.cells}
            mixed = self.cells and bool(self.origins) != bool(grid.listed)
            if mixed or any(places.get(frozenset(cell.settings.items()), cell.id) != cell.id for cell in grid.cells):
                raise refuse("holds cells that started from other weights")
        rule = Manifest.start(grid).task
        for name in ("phases", "order", "otherwise", "threshold", "criteria"):
            setattr(self.task, name, getattr(rule, name))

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
            if name not in (*self.axes, *grid.varied, *self.follows) and not old & new:
                was, asked = (
                    ",".join(show(value) or "''" for value in sorted(values, key=str)) for values in (old, new)
                )
                both = "" if name == "snapshots" else f", or sweep both with {flag(name)} {was},{asked}"
                raise refuse(f"was trained with {flag(name)} {was}, not {asked}", f", pass {flag(name)} {was}{both}")

    def add(self, grid: Grid, cells: Sequence[Cell]) -> None:
        self.task.source = grid.task.source or self.task.source
        if grid.task.fingerprint:
            self.task.digest = digest_of(grid.task)
        for name, component in grid.models.items():
            own, defaults = [cell for cell in cells if cell["model"] == name], grid.defaults[name]
            if not own:
                continue
            model = self.models.setdefault(name, StoredModel(component.fingerprint, defaults, own[0].settings))
            model.source, model.base = component.source or model.source, model.defaults | defaults | model.base
            model.digest = digest_of(component) if component.fingerprint else ""
            for cell in own:
                self.put(cell.id, cell.settings, cell.origin)
            for cell in (own[0], own[len(own) // 2], own[-1]) if grid.task.fingerprint or component.fingerprint else ():
                if cell.id not in self.sketches and (len(self.sketches) < _MOST_SKETCHES or cell is own[0]):
                    self.sketches[cell.id] = behaviour(cell)
        self.find_axes(grid.axes)

    def put(self, cell_id: str, settings: Settings, origin: Origin | None) -> None:
        base = self.models[settings["model"]].base
        self.cells[cell_id] = {"model": settings["model"]} | {n: v for n, v in settings.items() if v != base[n]}
        if origin:
            self.origins[cell_id] = origin

    def find_axes(self, more: Iterable[str]) -> None:
        leading = [*self.task.axes, "seed"]
        others = {*self.axes, *more, *(name for own in self.cells.values() for name in own if name != "model")}
        order = ["model", *(name for name in catalog.SETTINGS if name not in (self.task.taken or ()))]
        others = (others | ({"model"} if len(self.models) > 1 else set())) - {*leading, *self.follows}
        self.axes = leading + sorted(others, key=lambda name: (order.index(name) if name in order else -1, name))
