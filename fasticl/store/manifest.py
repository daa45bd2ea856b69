"""run.json: what a run folder holds, and the rule for what may be added to it."""

import json
import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fasticl import catalog
from fasticl.errors import FolderError
from fasticl.settings import flag, show
from fasticl.store.files import write_whole

if TYPE_CHECKING:
    from fasticl.cell import Cell
    from fasticl.grid import Grid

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
class Manifest:
    preset: str
    task: dict[str, Any]  # its name and code, its tables' columns, and its rule for phases
    models: dict[str, dict[str, Any]] = field(default_factory=dict)  # by name: code, preset values, base settings
    axes: list[str] = field(default_factory=list)
    cells: dict[str, Settings] = field(default_factory=dict)  # by id: the model, and what differs from its base
    commands: list[str] = field(default_factory=list)
    figures: list[dict[str, Any]] = field(default_factory=list)  # a recipe's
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
            return cls(**_pools(stored, "inf", math.inf))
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
    def start(cls, grid: "Grid") -> "Manifest":
        task: Any = grid._task.cls
        first_phase = {"threshold": (next(iter(task.phases.values())), task.threshold)} if task.phases else {}
        described = {
            "name": grid._task.name, "source": grid._task.source, "fingerprint": grid._task.fingerprint,
            "axes": task.axes, "keys": task._keys, "value": task._value, "by_step": task._by_step,
            "phases": task.phases, "otherwise": task.otherwise, "threshold": task.threshold,
            "criteria": first_phase | task._criteria,
        }  # fmt: skip
        return cls(grid.preset, json.loads(json.dumps(described)))

    def write(self, folder: Path) -> None:
        write_whole(folder / "run.json", json.dumps(_pools(asdict(self), math.inf, "inf"), indent=1) + "\n")

    def settings(self, cell_id: str) -> Settings:
        """All of a cell's settings."""
        own = self.cells[cell_id]
        return self.models[own["model"]]["base"] | own

    def place(self, cell_id: str) -> Settings:
        """A cell's value on each axis that its model has."""
        settings = self.settings(cell_id)
        return {axis: settings[axis] for axis in self.axes if axis in settings}

    def admit(self, grid: "Grid", folder: Path) -> None:
        """Refuses a grid that conflicts with the folder, and gives it the preset's values as the folder knows them."""

        def refuse(cause: str, fix: str = "") -> FolderError:
            return FolderError(f"{folder} {cause}. Choose another --out folder{fix}.")

        if self.task["name"] != grid._task.name:
            raise refuse(f"holds task {self.task['name']}, not {grid._task.name}")
        if self.preset != grid.preset:
            raise refuse(f"holds the {self.preset} preset, not {grid.preset}", f", or pass --preset {self.preset}")
        for stored, code in [
            (self.task, grid._task),
            *((self.models.get(name), m) for name, m in grid._models.items()),
        ]:
            if stored and stored["fingerprint"] != code.fingerprint:
                raise refuse(f"was trained with other code for {code.source or code.name}", ", or undo the change")
        grid._adopt({name: model["defaults"] for name, model in self.models.items()})

        # A new axis must pass through the old cells. Otherwise a forgotten option would quietly train a second grid.
        pairs = [("model", set(self.models), set(grid._models))] if self.models else []
        for model in self.models.keys() & grid._models.keys():
            base, cells = self.models[model]["base"], [cell for cell in grid._cells if cell["model"] == model]
            pairs += [
                (name, {base[name]}, {cell[name] for cell in cells}) for name in cells[0].settings if name in base
            ]
        for name, old, new in pairs:
            if name not in self.axes and not old & new:
                was, asked = (
                    ",".join(show(value) or "''" for value in sorted(values, key=str)) for values in (old, new)
                )
                both = f", or sweep both with {flag(name)} {was},{asked}" * (name != "snapshots")
                raise refuse(f"was trained with {flag(name)} {was}, not {asked}", f", pass {flag(name)} {was}{both}")

    def add(self, grid: "Grid", cells: "Iterable[Cell]") -> None:
        self.task["source"] = grid._task.source or self.task["source"]
        for cell in cells:
            component = cell.model_component
            model = self.models.setdefault(
                component.name,
                {
                    "fingerprint": component.fingerprint,
                    "defaults": grid._defaults[component.name],
                    "base": cell.settings,
                },
            )
            model["source"] = component.source or model.get("source", "")
            base = model["base"] = model["defaults"] | grid._defaults[component.name] | model["base"]
            own = {name: value for name, value in cell.settings.items() if value != base[name]}
            self.cells[cell.id] = {"model": component.name, **own}
        leading = [*self.task["axes"], "seed"]
        others = {*self.axes, *grid.axes, *(name for own in self.cells.values() for name in own if name != "model")}
        order = ["model", *catalog.SETTINGS]
        others = (others | ({"model"} if len(self.models) > 1 else set())) - set(leading)
        self.axes = leading + sorted(others, key=lambda name: (order.index(name) if name in order else -1, name))
