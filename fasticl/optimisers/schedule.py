"""The learning rate of each step."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

SCHEDULE_SETTINGS = "lr", "warmup", "schedule", "decay", "steps"  # all that `learning_rates` reads


def learning_rates(
    settings: dict[str, Any], steps: range, first: int = 0, previous_learning_rate: float = math.inf
) -> Tensor:
    """For a cell's settings. Steps count from 0.

    A run that goes on with its optimiser from step `first` warms up only from `previous_learning_rate`, the last that it had.
    """
    step = np.arange(steps.start, steps.stop, dtype=np.float64)
    warmup = max(settings["warmup"], 1)
    left = np.clip((first + settings["steps"] - step) / (settings["decay"] * settings["steps"]), 0, 1)
    after = {
        "constant": lambda: 1.0,
        "linear": lambda: left,
        "cosine": lambda: (1 - np.cos(np.pi * left)) / 2,
        "inverse-sqrt": lambda: np.sqrt(warmup / (step + 1)),
    }[settings["schedule"]]()
    rising = np.minimum((step + 1) / warmup, previous_learning_rate / settings["lr"] + (step - first + 1) / warmup)
    return torch.from_numpy(settings["lr"] * np.minimum(rising, after)).float()
