"""Argument checks for the public ops. A kernel given a wrong shape would read outside its tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fasticl_kernels.philox import Dropout

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
FP32 = (torch.float32,)
INT64 = (torch.int64,)

MAX_WIDTH = 512  # a tile holds whole rows of the residual stream
MAX_HEAD_SIZE = 256
NORM_EPS = 1e-5


class Arguments:
    """Validates the arguments of one call. Axes with the same name must match, and tensors must share a device."""

    def __init__(self, op: str) -> None:
        self.op = op
        self.sizes: dict[str, int] = {}
        self.device: torch.device | None = None

    def tensor(self, name: str, value: Tensor, axes: str, dtypes: Sequence[torch.dtype]) -> None:
        """Checks that `value` is not empty, and has the space-separated `axes` (names or sizes) and one of `dtypes`."""
        names = axes.split()
        if not isinstance(value, Tensor):
            raise ValueError(f"{self.op}: {name} must be a tensor [{', '.join(names)}], not {type(value).__name__}.")
        known = [int(axis) if axis.isdigit() else self.sizes.get(axis) for axis in names]
        if value.ndim != len(names) or any(size is not None and size != n for size, n in zip(known, value.shape)):
            wanted = ", ".join(f"{axis}={self.sizes[axis]}" if axis in self.sizes else axis for axis in names)
            raise ValueError(f"{self.op}: {name} must have shape [{wanted}], not {list(value.shape)}.")
        if value.numel() == 0:
            raise ValueError(f"{self.op}: {name} is empty, with shape {list(value.shape)}.")
        if value.dtype not in dtypes:
            raise ValueError(f"{self.op}: {name} must be {' or '.join(map(str, dtypes))}, not {value.dtype}.")
        if self.device is not None and value.device != self.device:
            raise ValueError(f"{self.op}: {name} is on {value.device}, but the tensors before it are on {self.device}.")
        self.device = value.device
        self.sizes.update(zip(names, value.shape))

    def number(self, name: str, value: int, low: int, high: int = 2**31 - 1) -> None:
        """Checks that `value` is an integer with `low <= value <= high`."""
        if isinstance(value, float) or not low <= value <= high:
            raise ValueError(f"{self.op}: {name} must be an integer from {low} to {high}, not {value}.")

    def dropout(self, dropout: Dropout | None) -> tuple[Tensor | None, Tensor | None, float, int]:
        """Checks a `Dropout`, and returns it in the form that the registered ops take: (seeds, step, rate, site)."""
        if dropout is None:
            return None, None, 0.0, 0
        if not isinstance(dropout, Dropout):
            raise ValueError(f"{self.op}: dropout must be a Dropout or None, not {type(dropout).__name__}.")
        rate, seeds, step, site = dropout
        if not 0 <= rate < 1:
            raise ValueError(f"{self.op}: the dropout rate must be at least 0 and below 1, not {rate}.")
        self.tensor("dropout.seeds", seeds, "M", INT64)
        self.tensor("dropout.step", step, "", INT64)
        self.number("dropout.site", site, 0)
        return (seeds, step, float(rate), site) if rate else (None, None, 0.0, 0)
