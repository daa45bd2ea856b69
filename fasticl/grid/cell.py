"""Defines `Cell`: one point of a grid, which is one model to train."""

import dataclasses
import hashlib
import inspect
import math
import pkgutil
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import msgspec

from fasticl.errors import SettingsError
from fasticl.grid.cell_task import CellTask, cell_task
from fasticl.grid.components import RESERVED, Component
from fasticl.settings import catalog
from fasticl.settings.setting import Setting, Value, format_settings, normalise_name, spaced_steps

if TYPE_CHECKING:
    from fasticl.inspection.user_loss import UserLoss
    from fasticl.optimisers.base import Optimiser
    from fasticl.stacking.model_spec import ModelSpec
    from fasticl.stacking.user_optimiser import OptimiserSpec
    from fasticl.tasks.base import Task
    from fasticl.tasks.prompts import Layout

Settings = dict[str, Any]
_CELL_COLUMNS = ("origin", "variant", "parameters", "status", "fallback")  # of the table of cells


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
    """A task, a model and any user's optimiser, with the definitions of all the settings that their cells have."""

    def __init__(self, task: Component, model: Component, optimiser: Component | None = None) -> None:
        self.task, self.model, self.optimiser = task, model, optimiser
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
        taken = {*self.settings, *catalog.SETTINGS, *catalog.ALIASES, *RESERVED, *_CELL_COLUMNS}
        self.optimiser_names = optimiser.names_beside(taken) if optimiser else {}
        for argument, name in self.optimiser_names.items() if optimiser else ():
            self.settings[name] = dataclasses.replace(optimiser.settings[argument], name=name)  # type: ignore[union-attr]

    def with_optimiser(self, optimiser: Component | None) -> "Pairing":
        """Returns the pairing of the same task and model with a user's optimiser, or with a built-in one for None."""
        return self if optimiser is self.optimiser else _pairing(self.task, self.model, optimiser)

    @property
    def optimiser_defaults(self) -> Settings:
        """The name of a user's optimiser, and the defaults of its constructor, which take the place of the preset's."""
        if self.optimiser is None:
            return {}
        shared = {name: default for name, default in self.optimiser.shared.items() if default is not None}
        own = {name: self.settings[name].default for name in self.optimiser_names.values()}
        return {"optimiser": self.optimiser.name} | shared | own


_pairing = lru_cache(maxsize=256)(Pairing)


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
            components = filter(None, (self.pairing.task, self.pairing.model, self.pairing.optimiser))
            parts = [part.code.training if part.code else part.name for part in components]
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
        names, optimiser = self.pairing.built_in_names, self.pairing.optimiser
        inactive = catalog.inactive_settings(self.built_in, self.layout.symbols)
        if optimiser:
            inactive = [name for name in inactive if name not in catalog.OPTIMISER_ARGUMENTS]
            inactive += [name for name in catalog.OPTIMISER_ARGUMENTS if name not in optimiser.shared]
        return [names[argument] for argument in inactive]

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
        if size == math.inf and self.data_seed is not None:
            from fasticl.tasks.conditions import distinct_prompts

            size = distinct_prompts(self.task)
        return None if size == math.inf else int(size)

    @property
    def data_seed(self) -> int | None:
        """The seed of the task's `datasets`, or None if the task has a sampler."""
        return self["seed"] if self.pairing.task.has_datasets else None

    @property
    def task_arguments(self) -> Settings:
        return {argument: self.settings[name] for argument, name in self.pairing.task_names.items()}

    @property
    def _cell_task(self) -> CellTask:
        return cell_task(self.pairing.task, tuple(self.task_arguments.values()), self.data_seed)

    @property
    def task(self) -> "Task":
        return self._cell_task.task

    @property
    def layout(self) -> "Layout":
        return self._cell_task.layout

    @property
    def loss(self) -> "UserLoss | None":
        """The task's own loss, or None if it has the built-in one."""
        return self._cell_task.loss if self.pairing.task.code else None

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
        """The update rule inside a stack's step. A user's optimiser runs after that step."""
        from fasticl.optimisers.base import KeepGradient

        return KeepGradient if self.pairing.optimiser else pkgutil.resolve_name(catalog.OPTIMISERS[self["optimiser"]])

    @property
    def user_optimiser(self) -> "OptimiserSpec | None":
        """The class that `--optimiser` names, with this cell's arguments, or None for one of fasticl's optimisers."""
        if (optimiser := self.pairing.optimiser) is None:
            return None
        from fasticl.stacking.user_optimiser import OptimiserSpec

        arguments = optimiser.arguments(self[name] for name in self.pairing.optimiser_names.values())
        arguments |= {name: self[name] for name in optimiser.shared}
        if "beta1" in optimiser.shared and "beta1" not in inspect.signature(optimiser.cls).parameters:
            arguments["betas"] = arguments.pop("beta1"), arguments.pop("beta2")
        return OptimiserSpec(optimiser.cls, tuple(arguments.items()))

    def check(self) -> None:
        """Raises an error if the settings cannot be used together, or if a user-defined class fails its checks."""
        from fasticl.inspection.optimiser_trial import try_optimiser
        from fasticl.tasks.training_set import check_size

        self._cell_task.check_training(self.steps_before + self["steps"])
        self.model.check(self.task)
        self._cell_task.check_metrics(self.model)
        if optimiser := self.user_optimiser:
            try_optimiser(optimiser, self.model)
        self.snapshot_steps()
        if self.train_prompts:
            check_size(self.task, self.layout, self.train_prompts)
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
