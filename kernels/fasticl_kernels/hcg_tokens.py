"""The token layout of hypothesis-class guidance prompts (Lin, Bharti and Lee), and how they are sampled.

A hypothesis gives each of X inputs a binary label. A prompt starts with a prefix of L rows, which lists the hypotheses
of one class, each with an index token. K examples follow, labelled by one of these hypotheses. The answer is the index
token of that hypothesis:

    L x [ P P  x0 y , x1 y , ... >  index ]    P P P P    x y , x y , ... >  answer

Tokens 0 to X - 1 are the inputs. They are followed by the labels 0 and 1, `P` (padding), `,`, `>`, `N` (blank), and the
L index tokens. A row that holds no hypothesis has `N` in place of its inputs and labels, and also of its index unless
`named_blanks` is set. A prompt without the prefix has no rows.

The examples are either i.i.d., or taken from the hypothesis's teaching set ("Opt-T"): a set of inputs whose labels tell
it apart from the rest of its class.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fasticl_kernels.philox import to_integer

LABEL, PAD, COMMA, ARROW, BLANK, INDEX = 0, 2, 3, 4, 5, 6  # token ids, relative to X
LOSS_MASKS = ("all", "context", "labels", "index", "unindexed")


class HcgTables(NamedTuple):
    """The hypothesis classes and sampling options of M models. Every tensor is int64."""

    classes: Tensor  # [M, C, L] hypotheses as bit masks (bit x is the label of x), then -1 as padding
    teaching: Tensor  # [M, C, L] each hypothesis's teaching set as a bit mask of inputs; read only for Opt-T
    counts: Tensor  # [M] how many of the C classes are in use
    thresholds: Tensor  # [M, X] the inputs' cumulative probabilities times 2^32; the last is 2^32
    optimal: Tensor  # [M] 1 for Opt-T examples, 0 for i.i.d.
    loss_mask: Tensor  # [M] an index into LOSS_MASKS


def stack_tables(each: Sequence[HcgTables], room: int = 0) -> HcgTables:
    """Concatenates tables along the model axis, and pads the class axis to at least `room` classes."""
    room = max(room, *(tables.classes.shape[1] for tables in each))

    def padded(table: Tensor) -> Tensor:
        missing = room - table.shape[1] if table.ndim == 3 else 0
        return torch.nn.functional.pad(table, (0, 0, 0, missing)) if missing else table

    return HcgTables(*(torch.cat([padded(table) for table in field]) for field in zip(*each)))


def prompt_length(inputs: int, rows: int, examples: int, prefix: bool) -> int:
    """Returns the number of tokens in a prompt, including the answer."""
    return (rows if prefix else 0) * (3 * inputs + 3) + 4 + 3 * examples + 1


def _ranks(keys: Tensor) -> Tensor:
    """Returns each key's rank in a stable sort. Random keys give a random permutation."""
    return keys.argsort(dim=-1, stable=True).argsort(dim=-1)


def full_prompts(
    draw: Callable[[int], Tensor], tables: HcgTables, examples: int, prefix: bool, named_blanks: bool,
    per_prefix: Callable[[Tensor], Tensor] = lambda words: words,
) -> Tensor:  # fmt: skip
    """Samples prompts that include their answer, [M, B, prompt length].

    Each call of `draw(count)` must return the next draw's random words, [M, B, count]. The words that determine the
    prefix pass through `per_prefix`, which can make several prompts share a prefix by giving them the same words.
    """
    device, X, L = tables.classes.device, tables.thresholds.shape[1], tables.classes.shape[2]

    # 1. Choose a class, and the hypothesis in it that labels the examples.
    choice = draw(2)
    class_index = to_integer(per_prefix(choice[..., :1]), tables.counts[:, None, None]).expand(-1, -1, L)
    members = tables.classes.gather(1, class_index)  # [M, B, L]
    target = to_integer(choice[..., 1:], (members >= 0).sum(-1, keepdim=True))

    # 2. Hypothesis j goes in row row_of[j], with index token name_of[j].
    row_of, name_of = _ranks(per_prefix(draw(L))), _ranks(per_prefix(draw(L)))

    # 3. The examples are either i.i.d., or the teaching set plus random repeats of its inputs, shuffled.
    pick = draw(examples)
    iid_x = (pick[..., None] >= tables.thresholds[:, None, None]).sum(-1)
    every_x, slot = torch.arange(X, device=device), torch.arange(examples, device=device)
    in_set = (tables.teaching.gather(1, class_index).gather(2, target) >> every_x) & 1  # [M, B, X]
    size = in_set.sum(-1, keepdim=True)
    element = torch.where(slot < size, slot, to_integer(pick, size))
    teaching_x = (in_set.cumsum(-1)[:, :, None] <= element[..., None]).sum(-1)
    teaching_x = teaching_x.scatter(2, _ranks(draw(examples)), teaching_x)
    # A class with one hypothesis has an empty teaching set, so it gets i.i.d. examples.
    x = torch.where((tables.optimal[:, None, None] == 1) & (size > 0), teaching_x, iid_x)

    # 4. Tokens.
    def pairs(x: Tensor, y: Tensor, last: Tensor) -> Tensor:
        triples = torch.stack([x, y, torch.full_like(x, X + COMMA)], dim=-1).flatten(-2)
        return torch.cat([triples[..., :-1], torch.full_like(last, X + ARROW), last], dim=-1)

    def padded(tokens: Tensor, pads: int) -> Tensor:
        return torch.nn.functional.pad(tokens, (pads, 0), value=X + PAD)

    y = X + LABEL + ((members.gather(2, target) >> x) & 1)
    prompt = padded(pairs(x, y, X + INDEX + name_of.gather(2, target)), 4)
    if prefix:
        order = row_of.argsort(dim=-1)
        hypothesis, name = members.gather(2, order)[..., None], name_of.gather(2, order)[..., None]
        blank, labels = hypothesis < 0, X + LABEL + ((hypothesis >> every_x) & 1)
        index = X + INDEX + name if named_blanks else torch.where(blank, X + BLANK, X + INDEX + name)
        rows = padded(pairs(torch.where(blank, X + BLANK, every_x), torch.where(blank, X + BLANK, labels), index), 2)
        prompt = torch.cat([rows.flatten(2), prompt], dim=-1)
    return prompt


def loss_masks(length: int, examples: int, prefix: bool, device: torch.device) -> Tensor:
    """Returns, for each of LOSS_MASKS, which targets count in the loss: [len(LOSS_MASKS), length - 1].

    Without a prefix the answer cannot be known, so no mask includes it.
    """
    position = torch.arange(1, length, device=device) - (length - 3 * examples - 1)  # 0 at the first example's x
    answer = position == 3 * examples
    labels = answer | ((position >= 0) & (position % 3 == 1))
    masks = torch.stack([torch.ones_like(answer), position >= 0, labels, answer, position < 3 * examples - 1])
    return (masks if prefix else masks & ~answer).float()
