"""Counter-based randomness: the definition that the CPU and Triton kernels follow bit for bit.

Every random number is Philox 4x32-10 (Salmon et al. 2011) of

    key      (seed, stream)
    counter  (block, draw, index, step)

`index` and `step` name a sequence, `draw` names one array of that sequence, and element e of the array is
word e % 4 of block e // 4. Words are held in int64 tensors, since PyTorch has no uint32 arithmetic.
"""

import math
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

TASK_DRAW = 1 << 16  # the draws that make a task start here, clear of the sequence's own
SITES = 3  # of dropout in a transformer's block: the attention map, then each of the two branches
_LOW = 0xFFFFFFFF


class Stream(IntEnum):
    """The second word of the key. These numbers are part of every stored result: never change one."""

    INIT = 0
    POOL = 1
    TRAIN = 2
    TEST = 3
    DROPOUT = 4


def _multiply(word: Tensor, factor: int) -> tuple[Tensor, Tensor]:
    product = word * factor  # wraps at 2^64, which leaves the bits right
    return (product >> 32) & _LOW, product & _LOW


def philox(c0: Tensor, c1: Tensor | int, c2: Tensor, c3: Tensor, k0: Tensor | int, k1: Tensor | int) -> Tensor:
    """The four words [..., 4] of counter (c0, c1, c2, c3) under key (k0, k1). Arguments broadcast."""
    # Inductor would multiply an arange as an index, in int32 (pytorch/pytorch#175966). Masked, it is a value in int64.
    c0, c2 = c0 & _LOW, c2 & _LOW
    for _ in range(10):
        high0, low0 = _multiply(c0, 0xD2511F53)
        high2, low2 = _multiply(c2, 0xCD9E8D57)
        c0, c1, c2, c3 = high2 ^ c1 ^ k0, low2, high0 ^ c3 ^ k1, low0
        k0, k1 = (k0 + 0x9E3779B9) & _LOW, (k1 + 0xBB67AE85) & _LOW
    return torch.stack(torch.broadcast_tensors(c0, c1, c2, c3), dim=-1)


def words(seed: Tensor | int, stream: Tensor | int, draw: int, index: Tensor, step: Tensor, count: int) -> Tensor:
    """[..., count] words of one draw. `seed`, `stream`, `index` and `step` broadcast to [...]."""
    k0, k1 = (key[..., None] if isinstance(key, Tensor) else int(key) for key in (seed, stream))
    blocks = torch.arange((count + 3) // 4, device=index.device)
    return philox(blocks, draw, index[..., None], step[..., None], k0, k1).flatten(-2)[..., :count]


def to_uniform(word: Tensor) -> Tensor:
    """(k + 1/2) / 2^23 from the top 23 bits: exact in fp32, as is 1 minus it, and never 0 or 1."""
    return ((word >> 9).float() + 0.5) * 2.0**-23


def to_integer(word: Tensor, bound: Tensor | int) -> Tensor:
    """An integer in [0, bound), for bound up to 2^31."""
    return (word * bound) >> 32


def normals(seed: Tensor | int, stream: Tensor | int, draw: int, index: Tensor, step: Tensor, count: int) -> Tensor:
    """[..., count] standard normals by Box-Muller: words 2i and 2i + 1 give elements 2i (cos) and 2i + 1 (sin)."""
    uniform = to_uniform(words(seed, stream, draw, index, step, count + count % 2))
    radius = (-2 * uniform[..., 0::2].log()).sqrt()
    angle = 2 * math.pi * uniform[..., 1::2]
    return torch.stack([radius * angle.cos(), radius * angle.sin()], dim=-1).flatten(-2)[..., :count]


class Dropout(NamedTuple):
    """One use of dropout. The mask is a pure function of these, so a backward pass draws it again."""

    rate: float
    seeds: Tensor  # [M] int64
    step: Tensor  # [] int64, on the device so that a CUDA graph does not freeze it
    site: int  # tells apart the places in a model that drop


def drop_threshold(rate: float) -> int:
    """An element is kept when its 16 random bits are at least this."""
    return round(rate * 65536)


def dropout_reference(x: Tensor, dropout: Dropout | None) -> Tensor:
    """Dropout on x [M, B, rows, columns], scaled by 1 / (1 - rate).

    One block serves 8 columns of a row: block = row * ceil(columns / 8) + column // 8, and column % 8 picks
    the low half of word 0, its high half, the low half of word 1, and so on. `draw` is the site.
    """
    if dropout is None:
        return x
    models, batch, rows, columns = x.shape
    index = torch.arange(batch, device=x.device)
    count = rows * ((columns + 7) // 8) * 4
    word = words(dropout.seeds[:, None], Stream.DROPOUT, dropout.site, index, dropout.step, count)
    halves = torch.stack([word & 0xFFFF, word >> 16], dim=-1).view(models, batch, rows, -1)[..., :columns]
    return x * (halves >= drop_threshold(dropout.rate)) * (1 / (1 - dropout.rate))
