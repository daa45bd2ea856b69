"""Evaluates conditions that differ in the shape or the number of their prompts, and skips any that do not fit."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from fasticl.tasks.datasets import TRAIN, datasets_of
from fasticl.tasks.evaluation import Chunk, EvaluationBatch, Predictor, placeholder_predictor, run_evaluations
from fasticl.tasks.hooks import AnyTask, generates, has_datasets, is_built_in, takes
from fasticl.tasks.prompts import Layout, layout_of
from fasticl.tasks.random import Random
from fasticl.tasks.scoring import Totals
from fasticl_kernels.philox import Stream


class _Form(NamedTuple):
    """All that conditions must have in common to be evaluated together."""

    layout: Layout
    prompts: int
    generates: bool


def condition_layout(condition: AnyTask) -> Layout:
    """Returns the layout of an evaluation condition's prompts."""
    return layout_of(condition.draw(Random(0, Stream.TEST, range(1), 3)))


def distinct_prompts(condition: AnyTask) -> float:
    """Returns the size of the set from which a condition takes its prompts, or infinity if it has a sampler."""
    if not has_datasets(type(condition)):
        return math.inf
    return datasets_of(condition).summaries[condition._dataset_name].size  # noqa: SLF001


def _form(condition: AnyTask, layout: Layout, predictor: Predictor) -> _Form:
    size = distinct_prompts(condition)
    is_whole = predictor.takes_whole_sets and condition._dataset_name != TRAIN  # noqa: SLF001
    layout = layout if is_built_in(condition) else condition_layout(condition)
    return _Form(layout, int(size if is_whole else min(size, predictor.prompts)), generates(condition))


def _skipped(totals: Totals, reason: str) -> Totals:
    """Returns totals with the same columns, but with no values."""
    return totals._replace(
        means=dict.fromkeys(totals.means, math.nan), counted=np.zeros_like(totals.counted), skipped=reason
    )


def _with_equal_columns(totals: dict[Any, Totals]) -> dict[Any, Totals]:
    """Gives each skipped condition the columns of a measured one, which may have metrics that need the model."""
    if (measured := next((each for each in totals.values() if not each.skipped), None)) is None:
        return totals
    empty = dict.fromkeys(measured.means, math.nan)
    return {key: each._replace(means=empty) if each.skipped else each for key, each in totals.items()}


def measure_conditions(
    conditions: Mapping[Any, AnyTask],
    draws: Mapping[Any, Callable[[Chunk], EvaluationBatch]],
    layout: Layout,
    predictor: Predictor,
    test_on: str,
    stacked: bool = False,
) -> list[dict[Any, Totals]]:
    """Returns each model's totals by condition, as `run_evaluations` does. `layout` is that of the conditions' task."""
    groups: dict[_Form, dict[Any, Any]] = defaultdict(dict)
    for key, condition in conditions.items():
        groups[_form(condition, layout, predictor)][key] = draws[key]
    by_model: dict[int, dict[Any, Totals]] = defaultdict(dict)
    for form, group in groups.items():
        predict = predictor.predict if form.layout == predictor.layout else predictor.for_layout(form.layout)
        if isinstance(predict, str):  # a placeholder's results supply the names of the columns
            placeholder = placeholder_predictor(form.layout, 2)
            chosen = predictor._replace(predict=placeholder.predict, prompts=2, module=None)
        else:
            chosen = predictor._replace(predict=predict, prompts=form.prompts)
        for model, found in enumerate(run_evaluations(group, form.layout, chosen, test_on, stacked, form.generates)):
            for key, totals in found.items():
                is_partial = chosen.module is None and takes(conditions[key], "test_metrics", "model")
                totals = totals._replace(layout=form.layout, is_partial=is_partial)
                by_model[model][key] = _skipped(totals, predict) if isinstance(predict, str) else totals
    return [_with_equal_columns({key: totals[key] for key in conditions}) for totals in by_model.values()]
