"""The one loop by which every model is tested. A test is a task, and a question is a task with settings replaced."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fasticl.settings.schema import Columns
from fasticl.tasks.prompts import Layout
from fasticl.tasks.random import Random
from fasticl.tasks.scoring import MetricAccumulator, Totals
from fasticl_kernels.philox import Stream


@dataclass(frozen=True)
class Chunk:
    """Some of a test's prompts. Their random numbers are the same for every test, and for every cell of one seed."""

    source: type[Random]
    seed: int
    first: int
    prompts: int
    device: torch.device

    def random(self) -> Random:
        return self.source(self.seed, Stream.TEST, range(1), self.prompts, device=self.device, first=self.first)


class Predictor(NamedTuple):
    """What a test needs of one trained model."""

    predict: Callable[[Tensor], Tensor]  # packed inputs to [count, reads, outputs]
    seed: int
    prompts: int
    source: type[Random]
    device: torch.device
    joins_evaluations: bool = True  # whether several tests' prompts may share a batch

    def whole(self) -> Chunk:
        return Chunk(self.source, self.seed, 0, self.prompts, self.device)

    def random(self) -> Random:
        """For all of its prompts at once."""
        return self.whole().random()

    def chunks(self, size: int) -> Iterator[Chunk]:
        for first in range(0, self.prompts, size):
            yield Chunk(self.source, self.seed, first, min(size, self.prompts - first), self.device)


class Trace(NamedTuple):
    """A forward pass, opened up."""

    output: Tensor  # [B, T, outputs]
    hidden: list[Tensor]  # [B, T, width]: the embedding, then each block's output
    attention: list[Tensor]  # [B, heads, T, T] for each block that attends


class EvaluationBatch(NamedTuple):
    """One chunk of one test."""

    inputs: Tensor  # packed
    mask: Tensor | None
    measure: Callable[[Tensor], dict[str, Tensor]]  # from outputs to metrics, each [count, reads] or [count]


def run_evaluations(
    draws: Mapping[Any, Callable[[Chunk], EvaluationBatch]],
    layout: Layout,
    probe: Predictor,
    test_on: str,
    stacked: bool = False,
) -> list[dict[Any, Totals]]:
    """For each model: one, unless the tensors of the trials and the probe are `stacked`, with a model axis first.

    Small tests go through the models together, and tests that share their inputs go through them once.
    """
    tallies, axis = {key: MetricAccumulator(test_on) for key in draws}, int(stacked)
    models = (...,) if stacked else (None,)
    for chunk in probe.chunks(layout.test_chunk):
        trials = ((tallies[key], draw(chunk)) for key, draw in draws.items())
        sharing = (list(run) for _, run in itertools.groupby(trials, lambda pair: id(pair[1].inputs)))
        while batch := list(
            itertools.islice(sharing, layout.test_chunk // chunk.prompts if probe.joins_evaluations else 1)
        ):
            inputs = torch.cat([run[0][1].inputs for run in batch], axis)
            for run, outputs in zip(batch, probe.predict(inputs).split(chunk.prompts, axis)):
                for tally, trial in run:
                    metrics = {name: values[models] for name, values in trial.measure(outputs).items()}
                    tally.add(metrics, None if trial.mask is None else trial.mask[models])
    return [dict(zip(tallies, own)) for own in zip(*(tally.totals() for tally in tallies.values()))]


def placeholder_predictor(layout: Layout, prompts: int) -> Predictor:
    """A model with no weights, for trying a task's tests. Every output is the mean of its prompt's inputs."""

    def predict(inputs: Tensor) -> Tensor:
        return inputs.flatten(1).float().mean(1)[:, None, None].repeat(1, len(layout.reads), layout.outputs)

    return Predictor(predict, 0, prompts, Random, torch.device("cpu"))


def stack_rows(rows: Iterable[dict[str, Any]]) -> Columns:
    """The table of rows that all have the same columns."""
    columns: Columns = {}
    for row in rows:
        for name, value in row.items():
            columns.setdefault(name, []).append(value)
    return columns
