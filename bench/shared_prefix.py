"""Times a guidance step at `small` on one core, with eight prompts to a prefix and with separate prompts."""

import statistics

import torch

import fasticl
from bench.machine import describe_machine, markdown, with_spread
from bench.speed import fasticl_step, throughput_on_threads

MODELS = ("transformer", "mamba", "lstm", "gru")
BATCH, ROUNDS = 128, 7  # sixteen prefixes fill the widest vector


def row_of(model: str) -> list[str]:
    cells = fasticl.Grid("hcg", model=model, preset="small", batch=BATCH, queries=[8, 1], lr=1e-4).cells
    steps = [fasticl_step(cell, "cpu") for cell in cells]
    rounds = [[1000 / throughput_on_threads([step], 0.7) for step in steps] for _ in range(ROUNDS + 1)][1:]
    ratio = statistics.median(shared / separate for shared, separate in rounds)
    return [model, *map(with_spread, zip(*rounds)), f"{ratio:.2f}"]


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(f"{describe_machine()}; milliseconds for a step of {BATCH} prompts, with its data and optimiser\n")
    head = ["Model", "Eight prompts to a prefix, ms", "Separate prompts, ms", "Ratio"]
    print(markdown(head, [row_of(model) for model in MODELS]))
