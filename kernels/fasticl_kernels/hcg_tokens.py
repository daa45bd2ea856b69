"""Hypothesis-class guidance prompts (Lin, Bharti and Lee): from counters to tokens, targets and mask.

With X inputs, L rows and K examples, a prompt is

    L x [ P P  x0 y , x1 y , ... >  index ]    P P P P    x y , x y , ... >  answer

Tokens 0 to X - 1 are the inputs; then come the labels 0 and 1, `P`, `,`, `>`, `N`, and the L index tokens. A row
that holds no hypothesis has `N` in place of its inputs, labels and (unless blanks are named) index. Without the
prefix there are no rows.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fasticl_kernels.philox import to_integer

LABEL, PAD, COMMA, ARROW, BLANK, INDEX = 0, 2, 3, 4, 5, 6  # token numbers, counted from X
LOSS_MASKS = ("all", "context", "labels", "index", "unindexed")


class HcgTables(NamedTuple):
    """What each of M models draws its prompts from. Every tensor is int64."""

    classes: Tensor  # [M, C, L] hypotheses as bit masks (bit x is the label of x), then -1 as padding
    teaching: Tensor  # [M, C, L] each hypothesis's teaching set as a bit mask of inputs; read only for Opt-T
    counts: Tensor  # [M] how many of the C classes are in use
    thresholds: Tensor  # [M, X] an i.i.d. input is the number of these that its word reaches; the last is 2^32
    optimal: Tensor  # [M] 1 for Opt-T examples, 0 for i.i.d.
    loss_mask: Tensor  # [M] a place in LOSS_MASKS


def stack_tables(each: Sequence[HcgTables], room: int = 0) -> HcgTables:
    """The tables of all these models, with room for at least that many classes."""
    room = max(room, *(tables.classes.shape[1] for tables in each))

    def padded(table: Tensor) -> Tensor:
        missing = room - table.shape[1] if table.ndim == 3 else 0
        return torch.nn.functional.pad(table, (0, 0, 0, missing)) if missing else table

    return HcgTables(*(torch.cat([padded(table) for table in field]) for field in zip(*each)))


def prompt_length(inputs: int, rows: int, examples: int, prefix: bool) -> int:
    """Tokens in a whole prompt, the answer included."""
    return (rows if prefix else 0) * (3 * inputs + 3) + 4 + 3 * examples + 1


def _ranks(keys: Tensor) -> Tensor:
    """A random permutation: where each key stands once sorted, earlier ones first on a tie."""
    return keys.argsort(dim=-1, stable=True).argsort(dim=-1)


def whole_prompts(
    draw: Callable[[int], Tensor], tables: HcgTables, examples: int, prefix: bool, named_blanks: bool,
    per_prefix: Callable[[Tensor], Tensor] = lambda words: words,
) -> Tensor:  # fmt: skip
    """[M, B, prompt length]. Each call of `draw(count)` gives the next draw's random words, [M, B, count].

    The words that decide the prefix go through `per_prefix`, which may give several prompts the same ones.
    """
    device, X, L = tables.classes.device, tables.thresholds.shape[1], tables.classes.shape[2]

    # 1. A class, and the member that labels the examples.
    choice = draw(2)
    which = to_integer(per_prefix(choice[..., :1]), tables.counts[:, None, None]).expand(-1, -1, L)
    members = tables.classes.gather(1, which)  # [M, B, L]
    truth = to_integer(choice[..., 1:], (members >= 0).sum(-1, keepdim=True))

    # 2. Member j stands in row row_of[j], under index token name_of[j].
    row_of, name_of = _ranks(per_prefix(draw(L))), _ranks(per_prefix(draw(L)))

    # 3. Examples: i.i.d., or the teaching set in rising order and then random repeats of it, shuffled.
    pick = draw(examples)
    independent = (pick[..., None] >= tables.thresholds[:, None, None]).sum(-1)
    every_x, slot = torch.arange(X, device=device), torch.arange(examples, device=device)
    in_set = (tables.teaching.gather(1, which).gather(2, truth) >> every_x) & 1  # [M, B, X]
    size = in_set.sum(-1, keepdim=True)
    element = torch.where(slot < size, slot, to_integer(pick, size))
    taught = (in_set.cumsum(-1)[:, :, None] <= element[..., None]).sum(-1)
    taught = taught.scatter(2, _ranks(draw(examples)), taught)
    # A class of one has an empty teaching set: any example will do.
    x = torch.where((tables.optimal[:, None, None] == 1) & (size > 0), taught, independent)

    # 4. Tokens.
    def pairs(x: Tensor, y: Tensor, last: Tensor) -> Tensor:
        triples = torch.stack([x, y, torch.full_like(x, X + COMMA)], dim=-1).flatten(-2)
        return torch.cat([triples[..., :-1], torch.full_like(last, X + ARROW), last], dim=-1)

    def padded(tokens: Tensor, pads: int) -> Tensor:
        return torch.nn.functional.pad(tokens, (pads, 0), value=X + PAD)

    y = X + LABEL + ((members.gather(2, truth) >> x) & 1)
    prompt = padded(pairs(x, y, X + INDEX + name_of.gather(2, truth)), 4)
    if prefix:
        order = row_of.argsort(dim=-1)
        hypothesis, name = members.gather(2, order)[..., None], name_of.gather(2, order)[..., None]
        blank, labels = hypothesis < 0, X + LABEL + ((hypothesis >> every_x) & 1)
        index = X + INDEX + name if named_blanks else torch.where(blank, X + BLANK, X + INDEX + name)
        rows = padded(pairs(torch.where(blank, X + BLANK, every_x), torch.where(blank, X + BLANK, labels), index), 2)
        prompt = torch.cat([rows.flatten(2), prompt], dim=-1)
    return prompt


def loss_masks(length: int, examples: int, prefix: bool, device: torch.device) -> Tensor:
    """[len(LOSS_MASKS), length - 1]: the targets that each mask counts. Without a prefix no answer can be known."""
    place = torch.arange(1, length, device=device) - (length - 3 * examples - 1)  # after the first example's x
    answer = place == 3 * examples
    labels = answer | ((place >= 0) & (place % 3 == 1))
    masks = torch.stack([torch.ones_like(answer), place >= 0, labels, answer, place < 3 * examples - 1])
    return (masks if prefix else masks & ~answer).float()
