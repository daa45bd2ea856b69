"""Constructs and checks the task of a cell, once for all the cells that share it."""

from functools import cached_property, lru_cache
from typing import TYPE_CHECKING
from weakref import WeakSet

from fasticl.grid.components import Component
from fasticl.settings.setting import Value
from fasticl.usercode.gpu_names import NAMES_A_GPU, cpu_for_gpu
from fasticl.usercode.tracebacks import explain_user_errors

if TYPE_CHECKING:
    from fasticl.inspection.user_loss import UserLoss
    from fasticl.stacking.model_spec import ModelSpec

_USED: "WeakSet[Component]" = WeakSet()  # the components of which a task has been constructed


class CellTask:
    """A task with one combination of its settings. `data_seed` is the seed of its `datasets`, if it has those."""

    def __init__(self, component: Component, values: tuple[Value, ...], data_seed: int | None) -> None:
        from fasticl.tasks.datasets import datasets_of

        self._is_users, self._is_first = bool(component.code), component not in _USED  # slow checks are made once
        self._sampled_steps: set[int] = set()
        self._evaluated_models: set[ModelSpec] = set()
        self._has_sampler = data_seed is None
        with explain_user_errors(component.cls, "sample"), cpu_for_gpu(component.cls in NAMES_A_GPU):
            self.task = component.cls(**component.arguments(values))
            if data_seed is not None:
                datasets_of(self.task, data_seed)
            self.layout = self.task.layout()
        _USED.add(component)

    @cached_property
    def loss(self) -> "UserLoss | None":
        """The task's own loss, or None if it has the built-in one."""
        from fasticl.inspection.user_loss import inspect_loss
        from fasticl.tasks.hooks import has_user_loss

        return inspect_loss(self.task, self._is_first) if has_user_loss(type(self.task)) else None

    def check_training(self, steps: int) -> None:
        """Raises UserCodeError if a user-defined task would not train as written for this many steps."""
        from fasticl.tasks.datasets import datasets_of
        from fasticl.tasks.hook_check import check_hooks
        from fasticl.tasks.mask_check import check_ignores_masked_targets
        from fasticl.tasks.sampler_check import check_sampler

        if self._is_users and steps not in self._sampled_steps:
            check_hooks(type(self.task))
            if self._has_sampler:
                check_sampler(self.task, steps)
            elif self._is_first and not self._sampled_steps:
                datasets_of(self.task).check_repeatable()
            _ = self.loss
            if self._is_first and not self._sampled_steps:
                check_ignores_masked_targets(self.task)
            self._sampled_steps.add(steps)

    def check_metrics(self, model: "ModelSpec") -> None:
        """Dry-runs the evaluation with an untrained model, if the task's metrics ask for the model."""
        from fasticl.tasks.evaluation import placeholder_predictor
        from fasticl.tasks.hooks import takes
        from fasticl.tasks.task_check import check_scores

        if takes(self.task, "test_metrics", "model") and model not in self._evaluated_models:
            check_scores(self.task, placeholder_predictor(self.layout, 3)._replace(module=model.untrained_module))
            self._evaluated_models.add(model)


cell_task = lru_cache(maxsize=4096)(CellTask)
