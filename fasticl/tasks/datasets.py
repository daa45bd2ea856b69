"""Loads the sets of a task that defines `datasets`, gives them one layout, and draws prompts from them."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Mapping
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from fasticl.errors import UserCodeError
from fasticl.process import seeded
from fasticl.tasks.hooks import AnyTask, generates, hook_error, task_context
from fasticl.tasks.prompts import Layout, Prompts, last_positions, layout_of, map_tensors, standardised
from fasticl.tasks.random import Random
from fasticl.tasks.samples import SetError, pad
from fasticl.usercode.tracebacks import explain_user_errors
from fasticl_kernels.philox import Stream

TRAIN = "train"  # the name of the training set
_ORDER_STEP = (1 << 30) + 3  # after the steps that training_set.py uses
_MAX_SYMBOLS = 1 << 20
_KEPT_BYTES = 1 << 31  # above this, the sets that were used longest ago are dropped, and made again when needed
_ROWS_AT_ONCE = 1 << 14
_CPU = torch.device("cpu")

Digest = list[tuple[float, float]]  # in the form of a `Fingerprint`
Sets = dict[str, Prompts]


class SetSummary(NamedTuple):
    """What is kept of a set even when its prompts are dropped from memory."""

    size: int
    layout: Layout
    digest: Digest
    exact: bytes  # a hash of every bit


def _tensors(prompts: Prompts) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(prompts) if isinstance(leaf, Tensor)]


def _summary(prompts: Prompts) -> SetSummary:
    """Summarises a set. Its digest changes with any integer, but not with another machine's rounding of floats."""
    layout, tensors = layout_of(prompts), _tensors(prompts)
    discrete = hashlib.sha256(repr((layout, [*prompts.extras], [[*tensor.shape] for tensor in tensors])).encode())
    floats, digest = hashlib.sha256(), []
    for tensor in tensors:
        (floats if tensor.is_floating_point() else discrete).update(tensor.numpy().tobytes())
        if tensor.is_floating_point():
            square = cosine = sine = 0.0
            for number, part in enumerate(tensor.flatten().split(1 << 22)):
                values = part.double().nan_to_num(0, 0, 0).asinh()  # so that a large feature does not hide the others
                angles = torch.arange(len(part)).double() + number / 2
                square += float(values @ values)
                cosine, sine = cosine + float(values @ angles.cos()), sine + float(values @ angles.sin())
            digest += [(square**0.5 / 10, cosine), (square**0.5 / 10, sine)]  # a tenth of a fingerprint's tolerance
    hashed = 1.0, float(int.from_bytes(discrete.digest()[:6]))
    return SetSummary(len(prompts.inputs), layout, [hashed, *digest], discrete.digest() + floats.digest())


def _covering_reads(mask: Tensor) -> range:
    """Returns the shortest evenly spaced range of tokens that includes every one with a target."""
    used = (mask > 0).any(0).nonzero()[:, 0].numpy()
    return range(int(used[0]), int(used[-1]) + 1, int(np.gcd.reduce(used - used[0])) or 1)


def _laid_out(prompts: Prompts, trained: Layout | None, may_pad: bool) -> Prompts:
    """Narrows a padded set to the positions that it needs, or widens it to the training set's if it fits in those."""
    assert prompts.mask is not None
    tokens, reads = prompts.inputs.shape[1], _covering_reads(prompts.mask)
    if trained and (tokens == trained.tokens or (may_pad and tokens < trained.tokens)) and {*reads} <= {*trained.reads}:
        tokens, reads = trained.tokens, trained.reads
    inputs, targets, mask = (
        functional.pad(tensor, (*[0, 0] * (tensor.ndim - 2), 0, tokens - tensor.shape[1]))
        for tensor in (prompts.inputs, prompts.targets, prompts.mask)
    )
    read = slice(reads.start, reads.stop, reads.step)
    return standardised(prompts._replace(inputs=inputs, targets=targets[:, read], read=read, mask=mask[:, read]), _CPU)


def row_hashes(prompts: Prompts) -> Tensor:
    """Hashes each prompt's inputs up to its last target, so that padding does not matter."""
    hashes = []
    for inputs, last in zip(prompts.inputs.split(_ROWS_AT_ONCE), last_positions(prompts).split(_ROWS_AT_ONCE)):
        words = (inputs + 0.0).view(torch.int32).long() if inputs.is_floating_point() else inputs[..., None]
        places = torch.arange(1, words[0].numel() + 1).view(words.shape[1:])
        mixed = (words + places * 0x2545F4914F6CDD1D) * 0x5851F42D4C957F2D  # these products wrap around
        mixed = (mixed ^ (mixed >> 29)) * 0x14057B7EF767814F
        hashes.append(((mixed ^ (mixed >> 32)).sum(2) * (torch.arange(inputs.shape[1]) <= last[:, None])).sum(1))
    return torch.cat(hashes)


class Datasets:
    """The sets that one task gives for one seed.

    `trained` is given for a task with other settings than a model was trained with. Its sets then take the vocabulary
    and the classes of those.
    """

    _kept: ClassVar[OrderedDict[bytes, Sets]] = OrderedDict()  # by hash, so that seeds share what they read from a file
    _lock = threading.Lock()

    def __init__(self, task: AnyTask, seed: int, trained: "Datasets | None" = None) -> None:
        self._task, self.seed, self._trained = task, seed, trained
        self._variants = {task: self}
        self._orders: dict[str, Tensor] = {}

    def with_settings_of(self, task: AnyTask) -> "Datasets":
        """Returns the sets of a copy of the task with other settings."""
        trained = self._trained or self
        return trained._variants.setdefault(task, Datasets(task, self.seed, trained))  # noqa: SLF001

    def _error(self, what: str) -> UserCodeError:
        return hook_error(self._task, "datasets", what)

    def _padded(self) -> Sets:
        """Calls the task's method, and pads each set. A `Dataset` may draw random numbers as it is read."""
        task, sets = self._task, {}
        with seeded(self.seed), explain_user_errors(type(task), "datasets"), task_context(task):
            given = task.datasets()
            if not isinstance(given, Mapping) or TRAIN not in given or not all(isinstance(name, str) for name in given):
                raise self._error("must return a dict of named sets that has 'train', like {'train': ..., 'test': ...}")
            for name in sorted(given, key=lambda name: name != TRAIN):  # so that a new test set changes no training
                try:
                    sets[name], is_ragged = pad(given[name])
                except SetError as error:
                    raise self._error(f"gave a set '{name}' that {error}") from None
                if is_ragged and task.may_look_ahead:
                    raise self._error(
                        f"gave a set '{name}' of different lengths, but with may_look_ahead a model could see the "
                        "padding. Pad the samples yourself, with a token that means nothing else"
                    )
        return sets

    def _symbols(self, sets: Sets) -> dict[str, int | None]:
        """Returns the vocabulary and the number of classes, which are the smallest that hold every set."""
        first = sets[TRAIN]
        for name, prompts in sets.items():
            for field, ours, theirs in zip(("inputs", "targets"), prompts[:2], first[:2]):
                if (ours.dtype, ours.shape[2:]) != (theirs.dtype, theirs.shape[2:]):
                    kinds = [f"{tensor.dtype} {['tokens', *tensor.shape[2:]]}" for tensor in (ours, theirs)]
                    raise self._error(f"gave {field} of {kinds[0]} in '{name}', but of {kinds[1]} in 'train'")
            if prompts.extras.keys() != first.extras.keys():
                raise self._error(f"gave other extras in '{name}' than in 'train'. Give every set the same ones")
        vocabulary, classes = (
            0 if tensors[0].is_floating_point() else 1 + max(int(tensor.max()) for tensor in tensors)
            for tensors in zip(*(prompts[:2] for prompts in sets.values()))
        )
        if (largest := max(vocabulary, classes)) > _MAX_SYMBOLS:
            raise self._error(
                f"gave the symbol {largest - 1:,}, but the limit is {_MAX_SYMBOLS - 1:,}. Integers are tokens or "
                "classes, numbered from 0. Give floats for real values"
            )
        if self._trained:
            layout = self._trained.summaries[TRAIN].layout
            vocabulary, classes = max(vocabulary, layout.features), max(classes, layout.outputs)
        elif generates(self._task):
            vocabulary = classes = largest
        return {"vocabulary": vocabulary or None, "classes": classes or None}

    def _make(self) -> tuple[Sets, dict[str, SetSummary]]:
        sets = self._padded()
        symbols, layout = self._symbols(sets), self._trained and self._trained.summaries[TRAIN].layout
        for name, prompts in sets.items():
            sets[name] = _laid_out(prompts._replace(**symbols), layout, not self._task.may_look_ahead)  # type: ignore[arg-type]
            layout = layout or layout_of(sets[name])
        return sets, {name: _summary(prompts) for name, prompts in sets.items()}

    def _keep(self, sets: Sets, summaries: dict[str, SetSummary]) -> Sets:
        with self._lock:
            sets = self._kept.setdefault(key := _key(summaries), sets)
            self._kept.move_to_end(key)
            while (
                len(self._kept) > 1
                and sum(
                    tensor.nbytes for each in self._kept.values() for part in each.values() for tensor in _tensors(part)
                )
                > _KEPT_BYTES
            ):
                self._kept.popitem(last=False)
        return sets

    @cached_property
    def summaries(self) -> dict[str, SetSummary]:
        """The summary of each set by name, with the training set first."""
        sets, summaries = self._make()
        self._keep(sets, summaries)
        return summaries

    def _make_again(self) -> Sets:
        sets, summaries = self._make()
        if _key(summaries) != _key(self.summaries):
            raise self._error(
                "gave different data for the same seed, so training could not be repeated or resumed. Draw from the "
                "global generators of PyTorch, NumPy or Python, which fasticl seeds, or seed your own generator from "
                "torch.initial_seed(). If it reads a file, keep that file unchanged"
            )
        return self._keep(sets, summaries)

    def check_repeatable(self) -> None:
        """Raises UserCodeError unless a second call of the task's method gives the same data."""
        self._make_again()

    def prompts(self, name: str) -> Prompts:
        """Returns a whole set, in the order in which the task gave it."""
        return (self._kept.get(_key(self.summaries)) or self._make_again())[name]

    def order(self, name: str) -> Tensor:
        """Returns the seed's shuffle of a set, so that its first rows are a random sample."""
        if name not in self._orders:
            rng = Random(self.seed, Stream.TRAIN, range(_ORDER_STEP, _ORDER_STEP + 1), 1)
            self._orders[name] = rng.words(self.summaries[name].size)[0].argsort(stable=True).int()
        return self._orders[name]

    def rows(self, name: str, indices: Tensor) -> Prompts:
        """Returns the prompts at these indices of a shuffled set. An index past its end starts the set again."""
        order = self.order(name)
        chosen = order[indices % len(order)]
        return map_tensors(lambda tensor: tensor.index_select(0, chosen), self.prompts(name))


def _key(summaries: dict[str, SetSummary]) -> bytes:
    return b"".join(name.encode(errors="replace") + summary.exact for name, summary in summaries.items())


def datasets_of(task: AnyTask, seed: int = 0) -> Datasets:
    """Returns the sets of a task that defines `datasets`. The first call decides their seed."""
    task._cell_datasets = task._cell_datasets or Datasets(task, seed)  # noqa: SLF001
    return task._cell_datasets  # noqa: SLF001


def draw_from(task: AnyTask, datasets: Datasets, name: str) -> AnyTask:
    """Makes a copy of a task draw its prompts from one of these sets, and returns it."""
    task._cell_datasets, task._dataset_name = datasets, name  # noqa: SLF001
    return task
