"""Context managers that set the mode and the random state in which fasticl runs a module."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from fasticl.interception.calls import OnlyDropout, split_penalty
from fasticl.interception.devices import module_context
from fasticl.process import GLOBAL_STATE, seeded


def has_fast_path(module: nn.Module) -> bool:
    """Return whether the module may use PyTorch's fused attention path, which any interception would disable."""
    return any(isinstance(part, nn.MultiheadAttention) and not part.training for part in module.modules())


@contextmanager
def running(module: nn.Module, training: bool) -> Iterator[None]:
    """Hold the lock on global state, silence warnings and set the module's mode. Every run of a module needs this."""
    with GLOBAL_STATE, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # vmap's and cuDNN's advice on speed, at every step
        module.train(training)
        yield


@contextmanager
def at_step(
    module: nn.Module, training: bool, batch: int, seed: int = 0, step: int = 0, device: torch.device | str = "cpu"
) -> Iterator[OnlyDropout]:
    """Enter `running` and `module_context`, with the global generators seeded from the seed and the step.

    It yields a mode that the caller may enter, to derive the dropout masks from the same seed and step.
    """
    counters = [torch.tensor(number, device=device) for number in (seed, step)]
    # PyTorch's CPU generator uses only 32 bits of a seed. The offset keeps a step's random numbers apart from those of
    # the module's constructor, which is seeded with the seed itself.
    step_seed = seed * 0x9E3779B1 + step + (1 << 31)
    with running(module, training), seeded(step_seed), module_context(type(module), device):
        yield OnlyDropout(batch, *counters)


@torch.no_grad()
def outputs_of(module: nn.Module, inputs: Tensor, training: bool = False) -> Tensor:
    """Return the module's outputs at every token, using the same random numbers on every call."""
    with at_step(module, training, len(inputs), device=inputs.device):
        return split_penalty(module(inputs.clone()))[0]
