"""Guards the process-wide state that user code can touch: the global generators, tracing, and the default dtype."""

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

GLOBAL_STATE = threading.RLock()  # held while a thread uses the global generators or changes PyTorch's global modes


@contextmanager
def seeded(seed: int, locked: bool = True) -> Iterator[None]:
    """Seeds the global generators of PyTorch, NumPy and Python, and restores their states afterwards.

    All three are seeded because a user-defined module may draw from any of them. Unless `locked` is False, the block
    holds `GLOBAL_STATE`.
    """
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


@contextmanager
def global_state_released() -> Iterator[None]:
    """Lets other threads take `GLOBAL_STATE`, which this thread holds, within a block."""
    GLOBAL_STATE.release()
    try:
        yield
    finally:
        GLOBAL_STATE.acquire()


def trace_without_values(function: Callable[..., Any], *arguments: Any) -> Any:
    """Traces a function on fake tensors, and returns the graph of its ops. Reading a tensor's value makes it fail.

    Tracing patches `nn.Module.__call__` for the whole process, so no other thread may run a module meanwhile.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    with GLOBAL_STATE:
        return make_fx(lambda *given: function(*given), tracing_mode="fake", _allow_non_fake_inputs=True)(*arguments)


@contextmanager
def in_float32() -> Iterator[None]:
    """Sets PyTorch's default dtype to float32, and restores it afterwards. It can also be used as a decorator.

    Everything that runs a task or a model needs it, because the user's script or a library may have changed the
    default.
    """
    import torch

    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
