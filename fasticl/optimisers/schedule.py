"""The learning rate of each step."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def learning_rates(settings: dict[str, Any], steps: range, first: int = 0) -> Tensor:
    """For a cell's settings. Steps count from 0. A run that goes on from step `first` is not warmed up again."""
    step = np.arange(steps.start, steps.stop, dtype=np.float64)
    warmup = max(settings["warmup"], 1)
    left = np.clip((first + settings["steps"] - step) / (settings["decay"] * settings["steps"]), 0, 1)
    after = {
        "constant": lambda: 1.0,
        "linear": lambda: left,
        "cosine": lambda: (1 - np.cos(np.pi * left)) / 2,
        "inverse-sqrt": lambda: np.sqrt(warmup / (step + 1)),
    }[settings["schedule"]]()
    return torch.from_numpy(settings["lr"] * np.minimum((step + 1) / warmup, after)).float()
