"""Compares a user-defined copy of the cap task, in plain PyTorch, with the built-in task and its C++ sampler."""

import statistics
from pathlib import Path

import torch
from joblib import cpu_count

import fasticl
from bench.machine import describe_machine, markdown, with_spread
from bench.speed import fasticl_step, throughput_on_threads

MY_CAP = f"{Path(__file__).parents[1] / 'docs' / 'examples' / 'my_cap.py'}:MyCap"

if __name__ == "__main__":
    torch.set_num_threads(1)
    cells = [fasticl.Grid(task, preset="laptop", phi=90, n=64, lr=1e-4).cells[0] for task in ("cap", MY_CAP)]
    assert cells[0].layout == cells[1].layout
    steps = [[fasticl_step(cell, "cpu") for _ in range(cpu_count())] for cell in cells]
    built_in, user_defined = zip(*[[throughput_on_threads(each, 1.0) for each in steps] for _ in range(6)][1:])
    ratio = statistics.median(user_defined) / statistics.median(built_in)
    print(f"{describe_machine()}; model-steps per second at the laptop preset\n")
    row = [with_spread(built_in), with_spread(user_defined), f"{ratio:.0%}"]
    print(markdown(["Built-in", "User-defined copy", "Ratio"], [row]))
