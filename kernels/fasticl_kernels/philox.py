"""Counter-based random numbers. The CPU and Triton kernels reproduce this implementation bit for bit.

A random word is a 32-bit integer. Philox 4x32-10 (Salmon et al. 2011) computes a block of four words from

    key      (seed, stream)
    counter  (block, draw, index, step)

`step` and `index` identify a sequence: its training step, and its index in the batch. `draw` identifies one random
array of that sequence. Element e of the array is word e % 4 of block e // 4. Words are stored in int64 tensors, because
PyTorch has no uint32 arithmetic.
"""

import math
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

TASK_DRAW = 1 << 16  # a task's draw numbers start here, so that they do not collide with those of its sequence
SITES = 3  # dropout sites per transformer block: the attention probabilities, then the two residual branches
_LOW = 0xFFFFFFFF


class Stream(IntEnum):
    """The second word of the key. Every stored result depends on these values, so never change them."""

    INIT = 0
    POOL = 1
    TRAIN = 2
    TEST = 3
    DROPOUT = 4


def _multiply(word: Tensor, factor: int) -> tuple[Tensor, Tensor]:
    product = word * factor  # wraps at 2^64, which leaves the bits right
    return (product >> 32) & _LOW, product & _LOW


def philox(c0: Tensor, c1: Tensor | int, c2: Tensor, c3: Tensor, k0: Tensor | int, k1: Tensor | int) -> Tensor:
    """Returns the four words [..., 4] for counter (c0, c1, c2, c3) and key (k0, k1). The arguments broadcast."""
    # Inductor treats an arange as an index and multiplies it in int32 (pytorch/pytorch#175966). Masking it first makes
    # Inductor treat it as an int64 value.
    c0, c2 = c0 & _LOW, c2 & _LOW
    for _ in range(10):
        high0, low0 = _multiply(c0, 0xD2511F53)
        high2, low2 = _multiply(c2, 0xCD9E8D57)
        c0, c1, c2, c3 = high2 ^ c1 ^ k0, low2, high0 ^ c3 ^ k1, low0
        k0, k1 = (k0 + 0x9E3779B9) & _LOW, (k1 + 0xBB67AE85) & _LOW
    return torch.stack(torch.broadcast_tensors(c0, c1, c2, c3), dim=-1)


def words(seed: Tensor | int, stream: Tensor | int, draw: int, index: Tensor, step: Tensor, count: int) -> Tensor:
    """Returns `count` random words of one draw, [..., count]. `seed`, `stream`, `index` and `step` broadcast."""
    k0, k1 = (key[..., None] if isinstance(key, Tensor) else int(key) for key in (seed, stream))
    blocks = torch.arange((count + 3) // 4, device=index.device)
    return philox(blocks, draw, index[..., None], step[..., None], k0, k1).flatten(-2)[..., :count]


def to_uniform(word: Tensor) -> Tensor:
    """Converts a word to a uniform number, (k + 1/2) / 2^23, where k is its top 23 bits.

    The result u is never 0 or 1, and both u and 1 - u are exact in fp32.
    """
    return ((word >> 9).float() + 0.5) * 2.0**-23


def to_integer(word: Tensor, bound: Tensor | int) -> Tensor:
    """Converts a word to an integer in [0, bound), for a bound of up to 2^31."""
    return (word * bound) >> 32


def normals(seed: Tensor | int, stream: Tensor | int, draw: int, index: Tensor, step: Tensor, count: int) -> Tensor:
    """[..., count] standard normals by Box-Muller: words 2i and 2i + 1 give elements 2i (cos) and 2i + 1 (sin)."""
    uniform = to_uniform(words(seed, stream, draw, index, step, count + count % 2))
    radius = (-2 * uniform[..., 0::2].log()).sqrt()
    angle = 2 * math.pi * uniform[..., 1::2]
    return torch.stack([radius * angle.cos(), radius * angle.sin()], dim=-1).flatten(-2)[..., :count]


class Dropout(NamedTuple):
    """One application of dropout. These fields determine the mask, so a backward pass can regenerate it."""

    rate: float  # the probability of dropping an element
    seeds: Tensor  # [M] int64
    step: Tensor  # [] int64, on the device so that a CUDA graph does not freeze it
    site: int  # a different number for each dropout layer of a model


def drop_threshold(rate: float) -> int:
    """Returns the value that an element's 16 random bits must reach for the element to be kept."""
    return round(rate * 65536)


def dropout_reference(x: Tensor, dropout: Dropout | None) -> Tensor:
    """The reference implementation of dropout on x [M, B, rows, columns], scaled by 1 / (1 - rate).

    Each element uses 16 random bits, so one Philox block serves 8 columns of a row. The block's number is row *
    ceil(columns / 8) + column // 8. Within it, column % 8 selects the low half of word 0, its high half, the low half
    of word 1, and so on. The draw number is `dropout.site`.
    """
    if dropout is None:
        return x
    models, batch, rows, columns = x.shape
    index = torch.arange(batch, device=x.device)
    count = rows * ((columns + 7) // 8) * 4
    word = words(dropout.seeds[:, None], Stream.DROPOUT, dropout.site, index, dropout.step, count)
    halves = torch.stack([word & 0xFFFF, word >> 16], dim=-1).view(models, batch, rows, -1)[..., :columns]
    return x * (halves >= drop_threshold(dropout.rate)) * (1 / (1 - dropout.rate))
