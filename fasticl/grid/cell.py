"""A cell: one point of a grid, and so one model."""

import hashlib
import json
import pkgutil
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from fasticl.errors import SettingsError
from fasticl.grid.components import Component
from fasticl.settings import catalog
from fasticl.settings.setting import Setting, Value
from fasticl.usercode import blaming

if TYPE_CHECKING:
    from fasticl.models.base import Model
    from fasticl.optimisers.base import Optimiser
    from fasticl.tasks.base import Task
    from fasticl.tasks.prompts import Layout


@lru_cache(maxsize=4096)
def _task_and_layout(component: Component, values: tuple[Value, ...]) -> "tuple[Task, Layout]":
    with blaming(component.cls, "sample"):
        task = component.cls(**dict(zip(component.settings, values)))
        return task, task.layout()


@lru_cache(maxsize=256)
def build_model(component: Component, values: tuple[Value, ...], layout: "Layout") -> "Model":
    from fasticl.models.base import Model
    from fasticl.models.own import OwnModel

    settings = tuple(zip(component.settings, values))
    return (
        OwnModel(component.cls, settings, layout, component)
        if component.fingerprint
        else Model(component.cls, settings, layout)
    )


def snapshot_steps(spec: str, steps: int) -> list[int]:
    """The steps that `--snapshots` names."""
    if spec.startswith("log:"):
        count = Setting("snapshots", "count", 0, low=2, high=10_000).one(spec[4:])
        return sorted({round(steps ** (i / (count - 1))) for i in range(count)})
    if not spec:
        return []
    chosen = sorted(int(step) for step in Setting("snapshots", "count", 0, low=0).values(spec))
    if chosen[-1] > steps:
        raise SettingsError(f"--snapshots asks for step {chosen[-1]}, but training ends at {steps}. Lower it.")
    return chosen


class Origin(NamedTuple):
    """The stored cell that another goes on from."""

    id: str
    steps: int  # that it has trained for, with those of its own origins
    optimiser_steps: int  # that the optimiser's state stands for; 0 if it starts again
    folder: str


class Cell:
    """All the resolved settings of one model. Its `id` depends on those, and on where it starts from."""

    __slots__ = ("id", "model_component", "origin", "settings", "task_component")

    def __init__(
        self, task: Component, model: Component, settings: dict[str, Any], origin: Origin | None = None
    ) -> None:
        self.task_component, self.model_component, self.origin = task, model, origin
        self.settings: dict[str, Any] = {"model": model.name, **settings}
        own = {name for part in (task, model) if part.fingerprint for name in part.settings}
        named = {
            name: value
            for name, value in self.settings.items()
            if name in own or name not in catalog.SETTINGS or value != catalog.SETTINGS[name].default
        }
        identity = json.dumps(
            [task.name, task.fingerprint, model.fingerprint, named, *(origin[:3] if origin else ())], sort_keys=True
        )
        self.id = hashlib.sha256(identity.encode()).hexdigest()[:16]

    def __getitem__(self, name: str) -> Any:
        return self.settings[name]

    def replace(self, **settings: Any) -> "Cell":
        return Cell(self.task_component, self.model_component, self.settings | settings, self.origin)

    @property
    def steps_before(self) -> int:
        return self.origin.steps if self.origin else 0

    @property
    def first_step(self) -> int:
        """As its optimiser counts."""
        return self.origin.optimiser_steps if self.origin else 0

    def _built(self) -> "tuple[Task, Layout]":
        return _task_and_layout(
            self.task_component, self.task_component.values(self.settings, self.model_component.settings)
        )

    @property
    def task(self) -> "Task":
        return self._built()[0]

    @property
    def layout(self) -> "Layout":
        return self._built()[1]

    @property
    def model(self) -> "Model":
        return build_model(
            self.model_component, self.model_component.values(self.settings, self.task_component.settings), self.layout
        )

    @property
    def optimiser(self) -> "type[Optimiser]":
        return pkgutil.resolve_name(catalog.OPTIMISERS[self["optimiser"]])

    def check(self) -> None:
        """Raises if the settings do not fit together."""
        self.model.check()
        self.snapshot_steps()
        self.task.check_seed(self["seed"])

    def test_steps(self) -> set[int]:
        return {-(-self["steps"] * (i + 1) // self["evals"]) for i in range(self["evals"])}

    def snapshot_steps(self) -> list[int]:
        return snapshot_steps(self["snapshots"], self["steps"])
