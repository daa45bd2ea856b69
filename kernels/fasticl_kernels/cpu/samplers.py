"""Python bindings of the C++ samplers. One call samples the batches of many steps for one model."""

import ctypes

import torch
from torch import Tensor

from fasticl_kernels.cpu.build import call, load
from fasticl_kernels.hcg_tokens import HcgTables, prompt_length


def library() -> ctypes.CDLL:
    """Returns the compiled samplers. Raises a BuildError if they cannot be built."""
    return load("#include <samplers.cpp>\n")


def _fill(normal: bool, seed: int, stream: int, draw: int, index: Tensor, step: Tensor, count: int) -> Tensor:
    out = torch.empty(len(index), count, dtype=torch.float32 if normal else torch.int64)
    counters = index.long().contiguous(), step.long().expand_as(index).contiguous()
    call(library().random_fill, normal, seed, stream, draw, *counters, len(index), count, out)
    return out


def words(seed: int, stream: int, draw: int, index: Tensor, step: Tensor, count: int) -> Tensor:
    """`philox.words` for index and step [n]."""
    return _fill(False, seed, stream, draw, index, step, count)


def normals(seed: int, stream: int, draw: int, index: Tensor, step: Tensor, count: int) -> Tensor:
    """`philox.normals` for index and step [n]."""
    return _fill(True, seed, stream, draw, index, step, count)


def cap_steps(
    seed: int,
    stream: int,
    steps: range,
    batch: int,
    table: Tensor,
    pool: int,
    noise_std: float,
    examples: int,
    dim: int,
) -> tuple[Tensor, Tensor]:
    """Returns one model's `cap_batch` tokens and labels for consecutive steps, as steps * batch sequences."""
    tokens = torch.empty(len(steps) * batch, 2 * examples - 1, dim, dtype=torch.float32)
    labels = torch.empty(len(steps) * batch, examples, dtype=torch.float32)
    counter_range = seed, stream, steps.start, len(steps), batch
    call(library().cap_batch, *counter_range, table, pool, float(noise_std), examples, dim, tokens, labels)
    return tokens, labels


def hcg_steps(
    seed: int, stream: int, steps: range, batch: int, tables: HcgTables, examples: int, prefix: bool,
    named_blanks: bool, queries: int = 1,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Returns tokens and targets [steps * batch, length - 1] of `full_prompts`, for the first model of `tables`."""
    classes, teaching, count, thresholds, optimal, _ = (table[0].contiguous() for table in tables)
    inputs, rows = len(thresholds), classes.shape[1]
    if max(rows, examples) > 128 or inputs > 62:
        raise ValueError(
            f"The CPU sampler supports at most 128 rows, 128 examples and 62 inputs, not {rows}, {examples} and "
            f"{inputs}."
        )
    length = prompt_length(inputs, rows, examples, prefix) - 1
    tokens, targets = (torch.empty(len(steps) * batch, length, dtype=torch.int64) for _ in range(2))
    counter_range = seed, stream, steps.start, len(steps), batch
    shape = inputs, rows, examples, prefix, named_blanks, queries
    call(
        library().hcg_prompts,
        *counter_range,
        classes,
        teaching,
        int(count),
        thresholds,
        int(optimal),
        *shape,
        tokens,
        targets,
    )
    return tokens, targets
