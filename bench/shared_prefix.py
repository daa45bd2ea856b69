"""A step of guidance at `small`, with eight queries behind each prefix, against as many separate prompts. One core."""

import statistics

import torch

import fasticl
from bench.machine import describe_machine, markdown, with_spread
from bench.speed import ours, rate_on_threads

MODELS = ("transformer", "mamba", "lstm", "gru")
BATCH, ROUNDS = 128, 7  # sixteen prefixes fill the widest vector


def row_of(model: str) -> list[str]:
    cells = fasticl.Grid("hcg", model=model, preset="small", batch=BATCH, queries=[8, 1], lr=1e-4).cells
    steps = [ours(cell, "cpu") for cell in cells]
    rounds = [[1000 / rate_on_threads([step], 0.7) for step in steps] for _ in range(ROUNDS + 1)][1:]
    share = statistics.median(shared / separate for shared, separate in rounds)
    return [model, *map(with_spread, zip(*rounds)), f"{share:.2f}"]


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(f"{describe_machine()}; milliseconds for a step of {BATCH} prompts, with its data and optimiser\n")
    print(markdown(["Model", "Eight to a prefix", "Separate", "Share"], [row_of(model) for model in MODELS]))
