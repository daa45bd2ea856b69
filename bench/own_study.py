"""Times a dataset, a user-defined loss and a user-defined optimiser at the `laptop` preset, each beside its rival."""

import runpy
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
import torch
from torch import Tensor
from torch.nn import functional

import fasticl
from bench import baselines, speed
from bench.machine import describe_machine, markdown, with_spread
from fasticl.grid.cell import Cell
from fasticl.grid.machine import cores

LION = Path(__file__).parents[1] / "docs" / "examples" / "lion.py"
DIM, EXAMPLES, SAMPLES = 3, 12, 100_000  # the shape of the `laptop` cap task, and the size of the dataset


def _tokens_and_labels(w: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    tokens, y = torch.zeros(len(x), 2 * EXAMPLES - 1, DIM), (x * w).sum(-1)
    tokens[:, 0::2], tokens[:, 1::2, 0] = x, y[:, :-1]
    return tokens, y


class Sampled(fasticl.Task):
    def sample(self, rng: fasticl.Random) -> fasticl.Prompts:
        return fasticl.Prompts(*_tokens_and_labels(rng.normal(1, DIM), rng.normal(EXAMPLES, DIM)), slice(0, None, 2))


class Stored(fasticl.Task):
    def datasets(self) -> dict[str, Any]:
        tokens, y = _tokens_and_labels(torch.randn(SAMPLES, 1, DIM), torch.randn(SAMPLES, EXAMPLES, DIM))
        targets, mask = torch.zeros(2, *tokens.shape[:2])
        targets[:, 0::2], mask[:, 0::2] = y, 1
        return {"train": (tokens, targets, mask)}


class Huber(Sampled):
    def loss(self, outputs: Tensor, prompts: fasticl.Prompts) -> Tensor:
        return functional.huber_loss(outputs[..., 0], prompts.targets, reduction="none")


def _cell(task: type, **settings: Any) -> Cell:
    return fasticl.Grid(task, preset="laptop", lr=1e-4, **settings).cells[0]


def _prepare_plain_loop() -> None:
    """Make this worker's plain loop, with Lion in place of the baseline's optimiser."""
    loop = baselines.PlainLoop(_cell(Sampled), "cpu")
    loop.optimiser = runpy.run_path(str(LION))["Lion"](loop.weights.values(), lr=1e-4)
    loop.step()
    speed.PREPARED["plain"] = loop.step


@click.command(help=__doc__)
@click.option("--rounds", default=11, show_default=True)
@click.option("--seconds", default=1.0, show_default=True, help="The time of each method in a round.")
def main(rounds: int, seconds: float) -> None:
    torch.set_num_threads(1)
    cells = {"sample": _cell(Sampled), "datasets": _cell(Stored), "loss": _cell(Huber)}
    cells["Lion"] = _cell(Sampled, optimiser=f"{LION}:Lion")
    assert len({cell.layout for cell in cells.values()}) == 1
    with speed.worker_processes(cores()) as workers:

        def everywhere(function: Callable[..., Any], *arguments: Any) -> list[Any]:
            return [job.result() for job in [worker.submit(function, *arguments) for worker in workers]]

        everywhere(_prepare_plain_loop)
        steps = {name: [speed.fasticl_step(cell, "cpu") for _ in workers] for name, cell in cells.items()}
        methods: dict[str, Callable[[], float]] = {
            name: partial(speed.throughput_on_threads, each, seconds) for name, each in steps.items()
        }
        methods["plain"] = lambda: sum(everywhere(speed.time_prepared, "plain", seconds))
        rates = dict(zip(methods, zip(*[[method() for method in methods.values()] for _ in range(rounds + 1)][1:])))

    def ratio(ours: str, theirs: str) -> str:
        return f"{statistics.median(a / b for a, b in zip(rates[ours], rates[theirs])):.2f}x"

    rows = [
        [title, with_spread(rates[ours]), rival, with_spread(rates[theirs]), ratio(ours, theirs)]
        for title, ours, rival, theirs in (
            (f"A dataset of {SAMPLES:,} prompts", "datasets", "The same task with `sample`", "sample"),
            ("A Huber loss", "loss", "The built-in loss", "sample"),
            ("Lion", "Lion", "A plain loop with Lion", "plain"),
        )
    ]
    click.echo(f"{describe_machine()}; model-steps per second at the laptop preset\n")
    click.echo(markdown(["User-defined part", "Speed", "Compared with", "Its speed", "Ratio"], rows))


if __name__ == "__main__":
    main()
