"""The models that the benchmarks time at the `small` guidance preset, and a way to time two settings of one."""

import importlib
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import click
import torch
from torch import Tensor, nn

import fasticl
from bench.machine import describe_machine, markdown, with_spread
from bench.speed import fasticl_step, throughput_on_threads
from fasticl.backends.choose import choose
from fasticl.grid.machine import cores


class TokenTransformer(nn.Module):
    """The user-defined transformer of docs/examples, with the preset's sizes and an embedding for integer tokens."""

    def __init__(
        self, features: int, outputs: int, tokens: int, width: int = 32, heads: int = 4, layers: int = 3
    ) -> None:
        super().__init__()
        examples = importlib.import_module("docs.examples.my_models")
        self.transformer = examples.Transformer(features, outputs, tokens, width, heads, layers)
        self.transformer.embed = nn.Embedding(features, width)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.transformer(tokens)


MODELS: dict[str, dict[str, Any]] = {
    **{name: dict(model=name) for name in ("transformer", "mamba", "lstm", "gru")},  # these have hand-written kernels
    "positions=rope": dict(positions="rope"),
    "mamba+attention": dict(blocks="mamba+attention"),
    "deltanet": dict(model="deltanet"),
    "mamba2": dict(model="mamba2"),
    "copy": dict(model=TokenTransformer),
}
Variants = dict[str, dict[str, Any]]  # two column headings, each with the settings that it changes


def row_of(name: str, variants: Variants, rounds: int, seconds: float) -> list[str]:
    """Time the two variants of a model in turn, with a copy on each core. Return their times and the ratio of these."""
    cells = [
        fasticl.Grid("hcg", **dict[str, Any](preset="small", lr=1e-4) | MODELS[name] | each).cells[0]
        for each in variants.values()
    ]
    for engine in (choose("cpu", None, cell) for cell in cells):
        assert engine.backend == "cpu", engine.why
    methods = [[fasticl_step(cell, "cpu") for _ in range(cores())] for cell in cells]
    for steps in methods:
        throughput_on_threads(steps, 0)
    times = [[1000 * cores() / throughput_on_threads(steps, seconds) for steps in methods] for _ in range(rounds)]
    ratio = statistics.median(first / second for first, second in times)
    return [name, *map(with_spread, zip(*times)), f"{ratio:.2f}"]


def command(description: str, variants: Callable[[], Variants]) -> click.Command:
    """Return a command that prints a table of the variants' times, with a row for each model."""

    @click.command(help=description)
    @click.argument("names", nargs=-1, type=click.Choice(list(MODELS)))
    @click.option("--rounds", default=11, type=click.IntRange(1), show_default=True, help="Times to run each variant.")
    @click.option(
        "--seconds", default=0.5, type=click.FloatRange(0), show_default=True, help="Seconds per variant and round."
    )
    def main(names: Sequence[str], rounds: int, seconds: float) -> None:
        torch.set_num_threads(1)
        click.echo(f"{describe_machine()}; milliseconds for a step, with its data and optimiser, on all cores at once")
        click.echo(f"\n{markdown(['Model', *variants(), 'Ratio'], [])}")
        for name in names or MODELS:
            click.echo(markdown(row_of(name, variants(), rounds, seconds), []).splitlines()[0])

    return main
