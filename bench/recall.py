"""Compares fasticl with a plain PyTorch loop on `mqar`, with vocabularies of 64 and 8,192, on one core.

Both use AdamW, and both apply the read-out only at the queried positions.
"""

import statistics

import click
import torch
from torch.nn import functional

import fasticl
from bench.machine import describe_machine, figure, markdown
from bench.speed import Step, fasticl_step, keep_freed_memory, throughput
from fasticl.grid.cell import Cell


def plain_loop(cell: Cell) -> Step:
    module, prompts = cell.model.module(), cell.task.draw(fasticl.Random(0, 2, range(1), cell["batch"]))
    optimiser, rows = torch.optim.AdamW(module.parameters(), 1e-4, fused=True), torch.arange(cell["batch"])[:, None]

    def step() -> int:
        logits = module.readout(module.norm(module.hidden_states(prompts.inputs)[-1][rows, prompts.read]))
        optimiser.zero_grad()
        functional.cross_entropy(logits.flatten(0, 1), prompts.targets.flatten()).backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1, foreach=True)
        optimiser.step()
        return 1

    return step


@click.command(help=__doc__)
@click.option(
    "--seconds", default=1.0, type=click.FloatRange(0), show_default=True, help="Seconds per method and round."
)
def main(seconds: float) -> None:
    torch.set_num_threads(1)
    keep_freed_memory()
    rows = []
    for vocab in (64, 8192):
        (cell,) = fasticl.Grid("mqar", preset="laptop", vocab=vocab, length=64, optimiser="adamw", lr=1e-4).cells
        steps = fasticl_step(cell, "cpu"), plain_loop(cell)
        fast, plain = (
            statistics.median(speeds) for speeds in zip(*([throughput(s, seconds) for s in steps] for _ in range(5)))
        )
        read_out = 6 * cell["batch"] * cell["pairs"] * cell["width"] * vocab
        rows.append([f"{vocab:,}", figure(fast), figure(plain), f"{fast / plain:.1f}x", figure(fast * read_out / 1e9)])
    head = ["Vocabulary", "fasticl", "Plain loop", "Over loop", "GFLOP/s in the read-out"]
    click.echo(f"{describe_machine()}\n\n{markdown(head, rows)}")


if __name__ == "__main__":
    main()
