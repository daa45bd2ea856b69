"""The optimiser's settings, as the kernels take them."""

import numpy as np
import torch
from torch import Tensor

from fasticl.cell import Cell


def learning_rates(cell: Cell, steps: range) -> Tensor:
    """The rate of each step, counted from 0."""
    step = np.arange(steps.start, steps.stop, dtype=np.float64)
    warmup = max(cell["warmup"], 1)
    left = np.clip((cell["steps"] - step) / (cell["decay"] * cell["steps"]), 0, 1)
    after = {
        "constant": lambda: 1.0,
        "linear": lambda: left,
        "cosine": lambda: (1 - np.cos(np.pi * left)) / 2,
        "inverse-sqrt": lambda: np.sqrt(warmup / (step + 1)),
    }[cell["schedule"]]()
    return torch.from_numpy(cell["lr"] * np.minimum((step + 1) / warmup, after)).float()


def hyper(cell: Cell) -> list[float]:
    """A row of `fasticl_kernels.adamw`'s hyper."""
    return [1 - cell["beta1"], 1 - cell["beta2"], cell["eps"], cell["weight_decay"], cell["clip"]]
