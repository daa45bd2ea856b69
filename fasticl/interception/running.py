"""The conditions under which fasticl runs any module."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from fasticl.interception.calls import OnlyDropout
from fasticl.process import GLOBAL_STATE, seeded


def has_fast_path(module: nn.Module) -> bool:
    """Whether PyTorch may run parts of it by other code, which any interception would switch off."""
    return any(isinstance(part, nn.MultiheadAttention) and not part.training for part in module.modules())


@contextmanager
def running(module: nn.Module, training: bool) -> Iterator[None]:
    """Every run of a module is inside this."""
    with GLOBAL_STATE, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # vmap's and cuDNN's advice on speed, at every step
        module.train(training)
        yield


@contextmanager
def at_step(
    module: nn.Module, training: bool, batch: int, seed: int = 0, step: int = 0, device: torch.device | str = "cpu"
) -> Iterator[OnlyDropout]:
    """Seeds the global generators from the seed and the step. It yields a mode that counts dropout's masks likewise."""
    on_device = [torch.tensor(number, device=device) for number in (seed, step)]
    # PyTorch's CPU generator reads 32 bits of a seed. A constructor has the seed itself, which a step must not.
    with running(module, training), seeded(seed * 0x9E3779B1 + step + (1 << 31)):
        yield OnlyDropout(batch, *on_device)


@torch.no_grad()
def outputs_of(module: nn.Module, inputs: Tensor, training: bool = False) -> Tensor:
    """At every token, with the same random numbers each time."""
    with at_step(module, training, len(inputs)):
        return module(inputs.clone())
