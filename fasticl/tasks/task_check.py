"""Finds a task's layout, and dry-runs its evaluation to find faults before anything is trained."""

from fasticl.errors import SettingsError, UserCodeError
from fasticl.settings.schema import named_scores
from fasticl.tasks.conditions import condition_layout
from fasticl.tasks.evaluation import Predictor, placeholder_predictor
from fasticl.tasks.hooks import AnyTask, generates, hook_error, takes
from fasticl.tasks.prompts import Layout, layout_of
from fasticl.tasks.random import Random
from fasticl_kernels.philox import Stream

_MAX_NUMBERS = 1 << 27  # in one prompt and its outputs; an evaluation holds at least 16 prompts at a time


def _check_size(task: AnyTask, layout: Layout) -> None:
    if layout.numbers > _MAX_NUMBERS:
        raise SettingsError(
            f"One prompt of {type(task).__name__} and its outputs hold {layout.numbers:,} numbers, but the limit "
            f"is {_MAX_NUMBERS:,}. Use a smaller vocabulary, or read fewer positions."
        )


def checked_layout(task: AnyTask) -> Layout:
    """Returns the layout of the task's training prompts, after checking that one model could take all its tests."""
    layout = layout_of(task.draw(Random(0, Stream.TRAIN, range(1), 5)))
    _check_size(task, layout)
    for name, condition in task.plan_conditions(0).items():
        _check_size(task, tested := condition_layout(condition))
        if tested.io_shape != layout.io_shape:
            raise hook_error(
                task,
                "tests",
                f"gave '{name}' {tested.describe()}, but training has {layout.describe()}. A test may have another "
                "length, but not another size of a token or of an output",
            )
        if generates(condition) and task.may_look_ahead:
            raise UserCodeError(
                f"{type(task).__name__} sets both generate and may_look_ahead, but only a causal model can generate."
            )
    check_scores(task, placeholder_predictor(layout, 3))
    return layout


def check_scores(task: AnyTask, predictor: Predictor) -> None:
    """Evaluates a predictor, and refuses score names that collide, or a phase whose score does not exist."""
    evaluated = task.evaluate(predictor, predictor.layout)
    for score in evaluated.scores:
        if score in ("seed", "model", "phase", *vars(task)):
            raise hook_error(task, "tests", f"uses the name '{score}', which is also a setting or a column. Rename it")
    results = evaluated.tables["results"]
    derived = [f"{test}_{column}" for test in results["test"] for column in results]
    for score in derived:
        if derived.count(score) > 1:
            raise hook_error(
                task, "tests", f"has two conditions whose metrics both make the score '{score}'. Rename one"
            )
    scores = evaluated.scores | named_scores(results, "test")
    is_complete = predictor.module is not None or not takes(task, "test_metrics", "model")
    for score in task.phases.values() if is_complete else ():
        if score not in scores:
            name = type(task).__name__
            raise UserCodeError(f"{name}.phases names '{score}', but the scores are: {', '.join(scores)}.")
