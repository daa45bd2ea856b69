"""The loop that evaluates models on a task's evaluation conditions, and the records that it passes around."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fasticl.settings.schema import Columns
from fasticl.tasks.generation import decode
from fasticl.tasks.prompts import Layout
from fasticl.tasks.random import Random
from fasticl.tasks.scoring import MetricAccumulator, Totals
from fasticl_kernels.philox import Stream


@dataclass(frozen=True)
class Chunk:
    """A range of test prompts: `prompts` of them, starting at index `first`.

    Their random numbers are the same in every evaluation condition, and for every cell with the same seed.
    """

    source: type[Random]
    seed: int
    first: int
    prompts: int
    device: torch.device
    module: Callable[[], nn.Module] | None = field(default=None, compare=False)  # as in `Predictor`

    def random(self) -> Random:
        return self.source(self.seed, Stream.TEST, range(1), self.prompts, device=self.device, first=self.first)


Predict = Callable[[Tensor], Tensor]  # maps packed inputs to [count, reads, outputs]


def _no_other_layout(layout: Layout) -> str:
    return "this predictor takes only the training prompts' shape"


class Predictor(NamedTuple):
    """A trained model, with the seed and the number of the prompts to evaluate it on."""

    predict: Predict
    layout: Layout  # of the inputs that `predict` takes
    seed: int
    prompts: int
    source: type[Random]
    device: torch.device
    joins_evaluations: bool = True  # whether several conditions' prompts may share a batch
    takes_whole_sets: bool = False  # whether a test set of `Task.datasets` is evaluated whole, whatever `prompts` is
    for_layout: Callable[[Layout], Predict | str] = _no_other_layout  # or the reason why the model cannot take it
    module: Callable[[], nn.Module] | None = None  # makes a copy of the model on the CPU, for a task that asks for it

    def whole(self) -> Chunk:
        """Returns all the prompts as one chunk."""
        return Chunk(self.source, self.seed, 0, self.prompts, self.device, self.module)

    def random(self) -> Random:
        """Returns a generator for all the prompts at once."""
        return self.whole().random()

    def chunks(self, size: int) -> Iterator[Chunk]:
        for first in range(0, self.prompts, size):
            yield Chunk(self.source, self.seed, first, min(size, self.prompts - first), self.device, self.module)


class Trace(NamedTuple):
    """The outputs and intermediate values of one forward pass."""

    output: Tensor  # [B, T, outputs]
    hidden: list[Tensor]  # [B, T, width]: the embedding, then each block's output
    attention: list[Tensor]  # [B, heads, T, T] for each attention layer


class EvaluationBatch(NamedTuple):
    """One chunk of one condition's prompts, with the function that measures a model's outputs on them."""

    inputs: Tensor  # as `Prompts.packed` gives them
    mask: Tensor | None
    measure: Callable[[Tensor], dict[str, Tensor]]  # maps outputs to metrics, each [count, reads] or [count]


def run_evaluations(
    draws: Mapping[Any, Callable[[Chunk], EvaluationBatch]],
    layout: Layout,
    predictor: Predictor,
    test_on: str,
    stacked: bool = False,
    generates: bool = False,
) -> list[dict[Any, Totals]]:
    """Evaluates every condition in `draws`, and returns each model's totals by condition.

    There is one model, unless `stacked` is true. Then the tensors of the batches and of the predictor have a leading
    model axis. Small conditions share a forward pass, and consecutive conditions with the same input tensor reuse the
    same outputs. If `generates` is true, the model is fed its own outputs.
    """
    accumulators, axis = {key: MetricAccumulator(test_on) for key in draws}, int(stacked)
    models = (...,) if stacked else (None,)
    for chunk in predictor.chunks(layout.test_chunk):
        drawn = ((accumulators[key], draw(chunk)) for key, draw in draws.items())
        same_inputs = itertools.groupby(drawn, lambda pair: id(pair[0] if generates else pair[1].inputs))
        by_inputs = (list(group) for _, group in same_inputs)
        at_once = layout.test_chunk // chunk.prompts if predictor.joins_evaluations and not generates else 1
        while groups := list(itertools.islice(by_inputs, at_once)):
            inputs, mask = torch.cat([group[0][1].inputs for group in groups], axis), groups[0][0][1].mask
            joined = decode(predictor.predict, inputs, mask, layout) if generates else predictor.predict(inputs)
            for group, outputs in zip(groups, joined.split(chunk.prompts, axis)):
                for accumulator, evaluation in group:
                    metrics = {name: values[models] for name, values in evaluation.measure(outputs).items()}
                    accumulator.add(metrics, None if evaluation.mask is None else evaluation.mask[models])
    return [
        dict(zip(accumulators, model_totals))
        for model_totals in zip(*(accumulator.totals() for accumulator in accumulators.values()))
    ]


def placeholder_predictor(layout: Layout, prompts: int) -> Predictor:
    """Returns a model without weights, for a dry run of an evaluation. Each output is its prompt's mean input."""

    def predict(inputs: Tensor) -> Tensor:
        means = inputs.flatten(-1 if layout.symbols else -2).float().mean(-1)
        return means[..., None, None].expand(*means.shape, len(layout.reads), layout.outputs).clone()

    def for_layout(other: Layout) -> Predict:
        return placeholder_predictor(other, prompts).predict

    return Predictor(predict, layout, 0, prompts, Random, torch.device("cpu"), for_layout=for_layout)


def stack_rows(rows: Iterable[dict[str, Any]]) -> Columns:
    """Converts rows that all have the same keys into a table of columns."""
    columns: Columns = {}
    for row in rows:
        for name, value in row.items():
            columns.setdefault(name, []).append(value)
    return columns
