"""Computes the learning rate of each step, from a warm-up and a schedule."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

SCHEDULE_SETTINGS = "lr", "warmup", "schedule", "decay", "steps"  # every setting that `learning_rates` reads


def learning_rates(
    settings: dict[str, Any], steps: range, first: int = 0, previous_learning_rate: float = math.inf
) -> Tensor:
    """Return the learning rates of `steps`, which count from 0, for a cell's settings.

    A run that inherits its optimiser's state at step `first` warms up from `previous_learning_rate`, the last learning
    rate of that optimiser, instead of from zero.
    """
    step = np.arange(steps.start, steps.stop, dtype=np.float64)
    warmup = max(settings["warmup"], 1)
    decay_left = np.clip((first + settings["steps"] - step) / (settings["decay"] * settings["steps"]), 0, 1)
    after_warmup = {
        "constant": lambda: 1.0,
        "linear": lambda: decay_left,
        "cosine": lambda: (1 - np.cos(np.pi * decay_left)) / 2,
        "inverse-sqrt": lambda: np.sqrt(warmup / (step + 1)),
    }[settings["schedule"]]()
    rising = np.minimum((step + 1) / warmup, previous_learning_rate / settings["lr"] + (step - first + 1) / warmup)
    return torch.from_numpy(settings["lr"] * np.minimum(rising, after_warmup)).float()
