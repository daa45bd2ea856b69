"""Finds the user-defined classes that name a GPU, and runs them on the CPU as if the machine had none.

Other code gets no mode, because a mode slows every call and disables PyTorch's fused attention path.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

from fasticl.usercode.source import Source

NAMES_A_GPU: "WeakSet[type]" = WeakSet()  # always empty on a machine without a GPU


def has_gpu() -> bool:
    """Returns whether the user's code finds a GPU, which need not be one that fasticl can use."""
    import torch

    return torch.cuda.is_available()


def may_use_a_gpu(source: Source) -> bool:
    """Returns whether the source mentions CUDA, and this machine has a GPU."""
    return any(re.search(rb"\bcuda\b", text) for text in source.files.values()) and has_gpu()


@contextmanager
def cpu_for_gpu(is_needed: bool) -> Iterator[Callable[[Any], Any]]:
    """Enters `CpuForGpu` if `is_needed`, and yields a decorator that exempts a function from it.

    Enter it before any other mode, so that it also sees the calls which that mode makes.
    """
    if not is_needed:
        yield lambda function: function
        return
    from fasticl.usercode.cpu_for_gpu import CpuForGpu

    with CpuForGpu() as mode:
        yield mode.paused()
