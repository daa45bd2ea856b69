"""What a user's code shares with the whole process: the global generators, tracing, and PyTorch's default type."""

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

GLOBAL_STATE = threading.RLock()  # held by the thread that is using the global generators or PyTorch's switches


@contextmanager
def seeded(seed: int, locked: bool = True) -> Iterator[None]:
    """A module may draw from PyTorch's, NumPy's or Python's generator, so all are set from the cell, and put back."""
    import torch

    with GLOBAL_STATE if locked else nullcontext():
        generators = [torch.default_generator, *(torch.cuda.default_generators if torch.cuda.is_initialized() else ())]
        states = [generator.get_state() for generator in generators]
        numpy_state, python_state = np.random.get_state(), random.getstate()
        try:
            for generator in generators:
                generator.manual_seed(seed)
            np.random.seed(seed % 2**32)
            random.seed(seed)
            yield
        finally:
            for generator, state in zip(generators, states):
                generator.set_state(state)
            np.random.set_state(numpy_state)
            random.setstate(python_state)


def trace_without_values(function: Callable[..., Any], *arguments: Any) -> Any:
    """The graph of its ops, on fake tensors: anything that reads a value on the host fails.

    Tracing patches `nn.Module.__call__` for the whole process, so no other thread may run a module meanwhile.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    with GLOBAL_STATE:
        return make_fx(lambda *given: function(*given), tracing_mode="fake", _allow_non_fake_inputs=True)(*arguments)


@contextmanager
def in_float32() -> Iterator[None]:
    """Around all that runs a task or a model, since a script or a library may have changed PyTorch's default."""
    import torch

    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
