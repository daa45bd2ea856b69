"""Hypotheses and classes of them: pools, disjoint splits, teaching sets and Bayes-optimal accuracy.

A hypothesis is a bit mask whose bit x is its label of input x. A table of classes is [classes, rows], padded with -1.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from fasticl_kernels import philox

Integers = NDArray[np.int64]
_LIST_UP_TO = 50_000  # with more classes than this, draw them and skip repeats


def _keys(seed: int, purpose: int, page: int, rows: int, columns: int) -> Integers:
    """Returns random integers [rows, columns] to sort by. Each `purpose` and `page` has independent ones."""
    index = torch.arange(rows, device="cpu")  # a task is sampled with the training device as the default
    return philox.words(seed, philox.Stream.POOL, purpose, index, index.new_tensor(page), columns).numpy()


def split_universe(seed: int, inputs: int, id_size: int, ood_size: int) -> tuple[Integers, Integers]:
    """Returns the ID and OOD pools. They are opposite ends of one shuffle, so neither depends on the other's size."""
    order = _keys(seed, 0, 0, 1, 2**inputs)[0].argsort(kind="stable")
    return np.sort(order[:id_size]), np.sort(order[len(order) - ood_size :])


def distinct_classes(seed: int, purpose: int, pool: Integers, size: int, count: int) -> Integers:
    """Returns the first `count` classes [count, size] in a random order of all the pool's classes of this size.

    The order does not depend on `count`.
    """
    total, purpose = math.comb(len(pool), size), 256 * purpose + size
    if total <= _LIST_UP_TO:
        every = np.array(list(itertools.combinations(range(len(pool)), size)))
        return pool[every[_keys(seed, purpose, 0, 1, total)[0].argsort(kind="stable")[:count]]]
    found: dict[tuple[int, ...], None] = {}
    for page in itertools.count():
        members = np.sort(_keys(seed, purpose, page, 2048, len(pool)).argsort(axis=1, kind="stable")[:, :size], axis=1)
        found |= dict.fromkeys(map(tuple, members.tolist()))
        if len(found) >= count:
            break
    return pool[np.array(list(found)[:count], dtype=np.int64).reshape(count, size)]


def stack_classes(parts: list[Integers], rows: int) -> Integers:
    """Pads classes of several sizes to `rows` members, and concatenates them into one table."""
    return np.concatenate([np.pad(part, ((0, 0), (0, rows - part.shape[1])), constant_values=-1) for part in parts])


def _subsets_by_size(seed: int, inputs: int) -> Iterator[int]:
    """Yields every subset of the inputs, smallest first. Ties are in random order, so no input is favoured."""
    keys = _keys(seed, 1, 0, 1, 2**inputs)[0]
    return iter(sorted(range(2**inputs), key=lambda subset: (subset.bit_count(), keys[subset])))


def teaching_sets(seed: int, classes: Integers, inputs: int) -> Integers:
    """Returns, for each member of each class, a smallest set of inputs that tells it from the others, as a bit mask."""
    found = np.zeros_like(classes)
    which, member = np.nonzero(classes >= 0)
    others = (classes[which] >= 0) & (np.arange(classes.shape[1]) != member[:, None])
    differences = classes[which] ^ classes[which, member][:, None]
    for subset in _subsets_by_size(seed, inputs):
        solved = ~(((differences & subset) == 0) & others).any(axis=1)
        found[which[solved], member[solved]] = subset
        which, member, others, differences = (array[~solved] for array in (which, member, others, differences))
        if not len(which):
            break
    return found


def _chances_of_seeing(inputs: int, draws: int) -> NDArray[np.float64]:
    """Returns the probability that k uniform draws show exactly each subset of the inputs: [draws + 1, 2^inputs]."""
    subsets = np.arange(2**inputs)
    chances = np.zeros((draws + 1, 2**inputs))
    chances[0, 0] = 1
    for k, x in itertools.product(range(draws), range(inputs)):
        np.add.at(chances[k + 1], subsets | 1 << x, chances[k] / inputs)
    return chances


def bayes_accuracy(classes: Integers, inputs: int, examples: int, prefix: bool = True) -> tuple[float, list[float]]:
    """Returns the Bayes-optimal accuracy from uniform i.i.d. examples, of the index and of each position's label.

    The result is exact: it sums over every class, member and set of inputs seen. Without the prefix, the class is
    unknown but its distribution is known.
    """
    which, member = np.nonzero(classes >= 0)
    hypothesis = classes[which, member]
    prior = 1 / (len(classes) * (classes >= 0).sum(axis=1)[which])
    labels = (hypothesis[:, None] >> np.arange(inputs)) & 1
    chances, known_class = _chances_of_seeing(inputs, examples), which << inputs if prefix else 0
    index_accuracy, label_accuracy = np.zeros(2**inputs), np.zeros(2**inputs)
    for seen in np.nonzero(chances.any(axis=0))[0]:
        # Members that agree on what was seen cannot be told apart; the best guess is their majority's.
        _, first, group = np.unique(known_class | hypothesis & seen, return_index=True, return_inverse=True)
        total = np.bincount(group, prior)
        ones = np.stack([np.bincount(group, prior * labels[:, x]) for x in range(inputs)])
        index_accuracy[seen], label_accuracy[seen] = prior[first].sum(), np.maximum(ones, total - ones).sum() / inputs
    identification = float(chances[-1] @ index_accuracy) if prefix else 1 / classes.shape[1]
    return identification, (chances[:-1] @ label_accuracy).tolist()
