"""A user's own copy of the cap task, in plain PyTorch, against the built-in one with its native sampler."""

import statistics
from pathlib import Path

import torch
from joblib import cpu_count

import fasticl
from bench.machine import describe_machine, markdown, with_spread
from bench.speed import ours, rate_on_threads

OWN = f"{Path(__file__).parents[1] / 'docs' / 'examples' / 'my_cap.py'}:MyCap"

if __name__ == "__main__":
    torch.set_num_threads(1)
    cells = [fasticl.Grid(task, preset="laptop", phi=90, n=64, lr=1e-4).cells[0] for task in ("cap", OWN)]
    assert cells[0].layout == cells[1].layout
    steps = [[ours(cell, "cpu") for _ in range(cpu_count())] for cell in cells]
    built_in, own = zip(*[[rate_on_threads(each, 1.0) for each in steps] for _ in range(6)][1:])
    share = statistics.median(own) / statistics.median(built_in)
    print(f"{describe_machine()}; model-steps per second at the laptop preset\n")
    print(markdown(["Built-in", "Own copy", "Share"], [[with_spread(built_in), with_spread(own), f"{share:.0%}"]]))
