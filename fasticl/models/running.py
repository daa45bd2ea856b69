"""The conditions under which fasticl runs any module."""

import inspect
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from fasticl.models.intercept import Intercept, Maps, OnlyDropout
from fasticl.process import GLOBAL_STATE, seeded
from fasticl.tasks.heads import Head


def _just_call(function: Any = None, *arguments: Any, **named: Any) -> Any:
    if function is None:  # as a decorator
        return lambda decorated: decorated
    options = (
        "use_reentrant preserve_rng_state context_fn determinism_check debug early_stop respect_saved_tensors_hooks"
    )
    return function(*arguments, **{name: value for name, value in named.items() if name not in options.split()})


@contextmanager
def _without_checkpoints() -> Iterator[None]:
    """Checkpointing changes no number, but it runs the module again once its weights and dropout sites have gone.

    The function's code is swapped, since a user's file has imported the function itself. What it has
    decorated calls `_checkpoint_impl`.
    """
    checkpoint = inspect.unwrap(torch.utils.checkpoint.checkpoint)
    code, checkpoint.__code__ = checkpoint.__code__, _just_call.__code__
    try:
        with mock.patch("torch.utils.checkpoint._checkpoint_impl", lambda f, a, k, **_: f(*a, **k), create=True):
            yield
    finally:
        checkpoint.__code__ = code


@contextmanager
def running(module: nn.Module, training: bool) -> Iterator[None]:
    """Every run of a module is inside this."""
    with GLOBAL_STATE, _without_checkpoints(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # vmap's and cuDNN's advice on speed, at every step
        module.train(training)
        yield


@contextmanager
def at_step(
    module: nn.Module, training: bool, batch: int, seed: int = 0, step: int = 0, device: torch.device | str = "cpu",
    ablated: Collection[Head] = (),
) -> Iterator[Intercept]:  # fmt: skip
    """Runs a module as a plain loop does, with all its random numbers counted from the seed and the step."""
    on_device = [torch.tensor(number, device=device) for number in (seed, step)]
    # PyTorch's CPU generator reads 32 bits of a seed. A constructor has the seed itself, which a step must not.
    with running(module, training), seeded(seed * 0x9E3779B1 + step + (1 << 31)):
        yield Maps(batch, on_device[0], on_device[1], ablated) if ablated else OnlyDropout(batch, *on_device)


@torch.no_grad()
def outputs_of(module: nn.Module, inputs: Tensor, training: bool = False) -> Tensor:
    """At every token, with the same random numbers each time."""
    with at_step(module, training, len(inputs)) as calls, calls:
        return module(inputs.clone())
