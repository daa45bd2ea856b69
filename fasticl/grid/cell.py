"""Defines `Cell`: one point of a grid, which is one model to train."""

import dataclasses
import hashlib
import math
import pkgutil
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import msgspec

from fasticl.errors import SettingsError
from fasticl.grid.components import Component
from fasticl.settings import catalog
from fasticl.settings.setting import Setting, Value, format_settings, normalise_name, spaced_steps
from fasticl.usercode.gpu_names import NAMES_A_GPU, cpu_for_gpu
from fasticl.usercode.tracebacks import explain_user_errors

if TYPE_CHECKING:
    from fasticl.optimisers.base import Optimiser
    from fasticl.stacking.model_spec import ModelSpec
    from fasticl.tasks.base import Task
    from fasticl.tasks.prompts import Layout

Settings = dict[str, Any]


@lru_cache(maxsize=4096)
def _task_and_layout(component: Component, values: tuple[Value, ...]) -> "tuple[Task, Layout]":
    with explain_user_errors(component.cls, "sample"), cpu_for_gpu(component.cls in NAMES_A_GPU):
        task = component.cls(**component.arguments(values))
        return task, task.layout()


@lru_cache(maxsize=4096)
def _check_sampler(component: Component, values: tuple[Value, ...], steps: int) -> None:
    from fasticl.tasks.sampler_check import check_sampler

    check_sampler(_task_and_layout(component, values)[0], steps)


@lru_cache(maxsize=256)
def factory_of(component: Component, values: tuple[Value, ...], layout: "Layout") -> Any:
    """Returns the object that builds a model's modules.

    It is a `ModelSpec` for a built-in model, and a `ModuleFactory` for a user-defined one.
    """
    from fasticl.inspection.module_factory import ModuleFactory
    from fasticl.stacking.model_spec import ModelSpec

    return (ModuleFactory if component.code else ModelSpec)(
        component.cls, tuple(component.arguments(values).items()), layout
    )


def snapshot_steps(spec: str, steps: int) -> list[int]:
    """Parses the value of `--snapshots` into a sorted list of steps, for a run of `steps` steps."""
    if normalise_name(spec).startswith("log:"):
        return spaced_steps(Setting("snapshots", "times", 0, high=10_000).one(spec), steps)
    if not spec:
        return []
    chosen = sorted(int(step) for step in Setting("snapshots", "count", 0, low=0).values(spec))
    if chosen[-1] > steps:
        raise SettingsError(
            f"--snapshots asks for step {chosen[-1]}, but training ends at {steps}. Lower it, or raise --steps."
        )
    return chosen


class Origin(msgspec.Struct, frozen=True):
    """The stored cell that a cell warm-starts from."""

    id: str
    steps: int  # the steps that it has trained for, including those of its own origins
    optimiser_steps: int  # the step count of the inherited optimiser state; 0 for a new optimiser
    folder: str
    history: list[dict[str, Value]] = []  # the settings of each earlier stage of training, where they are known

    @property
    def stages(self) -> list[dict[str, Value]]:
        """The settings of each earlier stage of training, or only the steps and the folder if no more is known."""
        return self.history or [{"steps": self.steps, "folder": self.folder}]

    @property
    def key(self) -> str:
        """A string that is equal for origins that give the same starting state.

        Settings that have their catalog default are left out, so that adding a setting to fasticl changes no key.
        """
        stages = "; ".join(
            format_settings(dict(sorted(catalog.without_defaults(stage).items()))) for stage in self.history
        )
        return f"{stages or self.id} {self.optimiser_steps}"


class Pairing:
    """A task and a model, with the definitions of all the settings that their cells have."""

    def __init__(self, task: Component, model: Component) -> None:
        self.task, self.model = task, model
        # These two map each constructor argument to the name of its setting in a cell.
        self.task_names = task.names_beside(model.settings if model.code and not task.code else ())
        self.model_names = model.names_beside(task.settings if task.code else ())
        self.settings: dict[str, Setting] = {}
        self.built_in_names: dict[str, str] = {}  # maps a setting's name in the catalog to its name in a cell
        for component, names in ((task, self.task_names), (model, self.model_names)):
            for argument, name in names.items():
                if name in self.settings or (component is task and name != argument and argument in task.cls.axes):
                    raise SettingsError(f"Task {task.name} and model {model.name} both have '{argument}'. Rename one.")
                self.settings[name] = dataclasses.replace(component.settings[argument], name=name)
            self.built_in_names |= {} if component.code else names
        training = list(catalog.TRAINING)
        if catalog.TRAIN_PROMPTS.name not in self.settings:  # a user-defined setting of that name takes precedence
            training.append(catalog.TRAIN_PROMPTS)
        self.settings |= {setting.name: setting for setting in training}
        self.built_in_names |= {setting.name: setting.name for setting in training}


@dataclass(frozen=True, eq=False, slots=True)
class Cell:
    """One model to train. `settings` has a value for every setting, and the model's name under `model`."""

    pairing: Pairing
    settings: Settings
    origin: Origin | None = None
    # The name of the cell's file. Unless a run folder supplies it, it is a digest of all that determines the model.
    id: str = ""

    def __post_init__(self) -> None:
        if not self.id:
            parts = [part.code.training if part.code else part.name for part in (self.pairing.task, self.pairing.model)]
            parts += [format_settings(self.effective, sorted(self.settings)), self.origin.key if self.origin else ""]
            object.__setattr__(self, "id", hashlib.sha256(ascii(parts).encode()).hexdigest()[:16])

    def __getitem__(self, name: str) -> Any:
        return self.settings[name]

    def replace(self, **settings: Any) -> "Cell":
        """Returns a cell with these settings changed, and with an id computed from the new settings."""
        return Cell(self.pairing, self.settings | settings, self.origin)

    @property
    def built_in(self) -> Settings:
        """The cell's built-in settings, under their names in the catalog."""
        return {argument: self.settings[name] for argument, name in self.pairing.built_in_names.items()}

    @property
    def inactive(self) -> list[str]:
        """The names of the settings that have no effect on this cell.

        They are not part of the cell's id, and are blank in tables.
        """
        names = self.pairing.built_in_names
        return [names[argument] for argument in catalog.inactive_settings(self.built_in, self.layout.symbols)]

    @property
    def effective(self) -> Settings:
        """The cell's settings, without the inactive ones."""
        inactive = self.inactive
        return {name: value for name, value in self.settings.items() if name not in inactive}

    @property
    def steps_before(self) -> int:
        """The number of steps that the weights were trained for before a warm start, or 0 without one."""
        return self.origin.steps if self.origin else 0

    @property
    def first_step(self) -> int:
        """The optimiser's step count at the start. It is 0 unless a warm start keeps the optimiser's state."""
        return self.origin.optimiser_steps if self.origin else 0

    @property
    def train_prompts(self) -> int | None:
        """The size of the cell's fixed training set, or None if every step draws new prompts."""
        size = self["train_prompts"] if "train_prompts" in self.pairing.built_in_names else math.inf
        return None if size == math.inf else int(size)

    @property
    def task_arguments(self) -> Settings:
        return {argument: self.settings[name] for argument, name in self.pairing.task_names.items()}

    @property
    def task(self) -> "Task":
        return _task_and_layout(self.pairing.task, tuple(self.task_arguments.values()))[0]

    @property
    def layout(self) -> "Layout":
        return _task_and_layout(self.pairing.task, tuple(self.task_arguments.values()))[1]

    @property
    def factory(self) -> Any:
        values = tuple(self.settings[name] for name in self.pairing.model_names.values())
        return factory_of(self.pairing.model, values, self.layout)

    @property
    def model(self) -> "ModelSpec":
        if not self.pairing.model.code:
            return self.factory
        from fasticl.inspection.user_model import ModuleFamily

        return ModuleFamily.of(self.factory, self.task).model(self["seed"])

    @property
    def optimiser(self) -> "type[Optimiser]":
        return pkgutil.resolve_name(catalog.OPTIMISERS[self["optimiser"]])

    def check(self) -> None:
        """Raises an error if the settings cannot be used together, or if a user-defined class fails its checks."""
        if self.pairing.task.code:
            _check_sampler(self.pairing.task, tuple(self.task_arguments.values()), self.steps_before + self["steps"])
        self.model.check(self.task)
        self.snapshot_steps()
        if self.train_prompts:
            from fasticl.tasks.training_set import check_size

            check_size(self.layout, self.train_prompts)
        self.task.check_seed(self["seed"])

    def evaluation_steps(self) -> set[int]:
        return set(spaced_steps(self["evals"], self["steps"]))

    def snapshot_steps(self) -> list[int]:
        """Returns the steps at which the weights are kept.

        For a user-defined task, they include the step of every intermediate evaluation. The task's evaluation code may
        change, and those weights are then evaluated again.
        """
        evaluated = self.evaluation_steps() - {self["steps"]} if self.pairing.task.code else set()
        return sorted(evaluated.union(snapshot_steps(self["snapshots"], self["steps"])))
