"""In-context learning with hypothesis-class guidance (Lin, Bharti and Lee). `hcg_tokens` has the prompts' layout."""

import math
import statistics
from collections import defaultdict
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fasticl.errors import SettingsError
from fasticl.settings.schema import TableForm, Tables
from fasticl.settings.setting import span_range
from fasticl.tasks import context
from fasticl.tasks.base import EvaluationResults, Task
from fasticl.tasks.evaluation import Chunk, EvaluationBatch, stack_rows
from fasticl.tasks.hypotheses import (
    Integers,
    bayes_accuracy,
    distinct_classes,
    split_universe,
    stack_classes,
    teaching_sets,
)
from fasticl.tasks.prompts import Layout, Prompts, position_losses
from fasticl.tasks.random import Random
from fasticl.tasks.scoring import Totals
from fasticl_kernels import hcg_tokens
from fasticl_kernels.hcg_tokens import HcgTables

PAPER_TRAIN_CLASSES = 12_358
_TRAINED = "train-class"  # the name of the evaluation condition that uses training classes


class TestSet(NamedTuple):
    """The classes of one size in one evaluation condition, whose name is `test`."""

    test: str
    size: int
    classes: Integers


class Guidance(Task):
    """A prompt lists a class of hypotheses, and then examples from one of them. The last target is its index."""

    inputs: int
    examples: int
    class_size: int | str
    test_sizes: int | str
    rows: int
    id_pool: int
    ood_pool: int
    train_classes: float
    test_classes: int
    test_share: float
    named_blanks: bool
    sampling: str
    disparity: float
    prefix: bool
    loss_on: str
    queries: int = 1
    prefix_weight: float = 1.0
    evaluated_on: HcgTables | None = None  # in an evaluation condition, the tables to draw its prompts from

    axes = ("model",)
    learns_in_context = True
    table_form = TableForm("test", "accuracy", by_step=True, criteria=(("id-class_error", 0.25),))

    def __post_init__(self) -> None:
        largest, largest_tested = self.train_sizes[-1], span_range(self.test_sizes)[-1]
        if self.id_pool + self.ood_pool > 2**self.inputs:
            raise SettingsError(
                f"Pools of {self.id_pool} and {self.ood_pool} need {self.id_pool + self.ood_pool} hypotheses, but "
                f"{self.inputs} inputs have only {2**self.inputs}. Lower --id-pool or --ood-pool, or raise --inputs."
            )
        for name, size in (("id", self.id_pool), ("ood", self.ood_pool)):
            if size and largest > size:
                raise SettingsError(
                    f"A class of {largest} is larger than the {name.upper()} pool of {size}. "
                    f"Lower --class-size, or raise --{name}-pool."
                )
        if largest_tested > max(self.id_pool, self.ood_pool):
            raise SettingsError(
                f"A test class of {largest_tested} is larger than both pools ({self.id_pool} and {self.ood_pool}). "
                "Lower --test-sizes."
            )
        if self.rows and max(largest, largest_tested) > self.rows:
            raise SettingsError(
                f"A class of {max(largest, largest_tested)} does not fit {self.rows} rows. Raise --rows."
            )
        if self.examples > 128:
            raise SettingsError(f"A prompt holds at most 128 examples, not {self.examples}. Lower --examples.")
        if self.loss_on == "index" and not self.prefix:
            raise SettingsError("Without the prefix the index cannot be known. Use --prefix on, or another --loss-on.")
        left = sum(self._trainable(size) for size in self.train_sizes)
        if left < self.train_classes < math.inf:
            total = sum(math.comb(self.id_pool, size) for size in self.train_sizes)
            raise SettingsError(
                f"A pool of {self.id_pool} has {total:,} classes of size {self.class_size}, and {total - left:,} are "
                f"held out, so {self.train_classes:,} cannot be trained on. "
                f"Set --train-classes to {left:,} or less."
            )

    @property
    def train_sizes(self) -> range:
        return span_range(self.class_size)

    @property
    def row_count(self) -> int:
        """The number of rows in the prefix."""
        return self.rows or max(self.train_sizes[-1], span_range(self.test_sizes)[-1])

    def _held_out(self, size: int) -> int:
        """Returns how many ID classes of this size are held out for evaluation."""
        total = math.comb(self.id_pool, size)
        return min(self.test_classes, max(int(total * self.test_share), min(total - 1, 1)))

    def _trainable(self, size: int) -> int:
        """Returns how many ID classes of this size are available for training."""
        return math.comb(self.id_pool, size) - self._held_out(size)

    def train_counts(self) -> dict[int, int]:
        """Returns the number of training classes of each size, as equal as the available classes allow."""
        wanted = PAPER_TRAIN_CLASSES if self.train_classes == math.inf else int(self.train_classes)
        counts: dict[int, int] = {}
        for done, size in enumerate(sorted(self.train_sizes, key=self._trainable)):
            counts[size] = min(self._trainable(size), (wanted - sum(counts.values())) // (len(self.train_sizes) - done))
        return counts

    def training_classes(self, seed: int) -> Integers:
        """Returns the training classes. For each size, they follow the held-out classes in one random order."""
        pool, _ = split_universe(seed, self.inputs, self.id_pool, self.ood_pool)
        parts = [
            distinct_classes(seed, 1, pool, size, self._held_out(size) + count)[self._held_out(size) :]
            for size, count in sorted(self.train_counts().items())
        ]
        return stack_classes(parts, self.row_count)

    def test_sets(self, seed: int) -> list[TestSet]:
        """Returns the held-out classes. The `-class` conditions have the trained sizes, and `-size` the others."""
        others = span_range(self.test_sizes) if self.test_sizes else range(1, self.row_count + 1)
        sets = []
        for purpose, (name, pool) in enumerate(
            zip(("id", "ood"), split_universe(seed, self.inputs, self.id_pool, self.ood_pool)), 1
        ):
            for size in sorted({*self.train_sizes, *others} - {0}):
                trained = size in self.train_sizes
                count = (
                    self._held_out(size)
                    if trained and name == "id"
                    else min(self.test_classes, math.comb(len(pool), size))
                )
                if count:
                    classes = stack_classes([distinct_classes(seed, purpose, pool, size, count)], self.row_count)
                    sets.append(TestSet(f"{name}-{'class' if trained else 'size'}", size, classes))
        return sets

    def tables(self, seed: int, classes: Integers, optimal: bool, disparity: float = 1.0) -> HcgTables:
        """Builds the tables from which the sampler draws one model's prompts.

        With `optimal`, the examples come from a smallest teaching set, and otherwise they are i.i.d.
        """
        teaching = teaching_sets(seed, classes, self.inputs) if optimal else np.zeros_like(classes)
        longest = max(int(subset).bit_count() for subset in np.unique(teaching))
        if longest > self.examples:
            raise SettingsError(
                f"Seed {seed} has a teaching set of {longest} examples, but a prompt holds {self.examples}. "
                f"Set --examples to {min(self.inputs, self.row_count - 1)}, which fits every teaching set."
            )
        side = np.sign(np.arange(self.inputs) - (self.inputs - 1) / 2)
        cumulative = np.cumsum(disparity ** (side / 2))
        thresholds = np.round(cumulative / cumulative[-1] * 2**32).astype(np.int64)
        fields = classes, teaching, len(classes), thresholds, int(optimal), hcg_tokens.LOSS_MASKS.index(self.loss_on)
        return HcgTables(*(torch.as_tensor(field, device="cpu")[None] for field in fields))

    def check_seed(self, seed: int) -> None:
        if self.examples < min(self.inputs, self.row_count - 1):  # only then can a teaching set be too long
            training_tables(self, seed)
            _evaluation_sets(self, seed)

    def layout(self) -> Layout:
        tokens = hcg_tokens.prompt_length(self.inputs, self.row_count, self.examples, self.prefix) - 1
        vocabulary = self.inputs + hcg_tokens.INDEX + self.row_count
        return Layout(tokens, range(tokens), vocabulary, True, vocabulary, True)

    def prompts(self, rng: Random, tables: HcgTables) -> Prompts:
        """Draws prompts from the given tables, which may be for training or for an evaluation condition."""
        on_device = HcgTables(*(table.to(rng.device) for table in tables))
        whole = hcg_tokens.full_prompts(
            lambda count: rng.words(count)[None],
            on_device,
            self.examples,
            self.prefix,
            self.named_blanks,
            lambda words: rng.per_prefix(words[0], self.queries)[None],
        )[0]
        return self.from_tokens(whole[:, :-1], whole[:, 1:])

    def from_tokens(self, tokens: Tensor, targets: Tensor) -> Prompts:
        mask, vocabulary = self.mask(tokens.device).expand(len(tokens), -1), self.layout().features
        return Prompts(
            tokens, targets, mask=mask, vocabulary=vocabulary, prefix=self._prefix_length, queries=self.queries
        )

    @property
    def _prefix_length(self) -> int:
        """The number of tokens whose targets depend only on the prefix: all before the pad that starts the examples."""
        return self.layout().tokens - 3 * self.examples - 1

    def mask(self, device: torch.device) -> Tensor:
        """Returns each position's weight in the loss, as [tokens]. It is the same for every prompt."""
        masks = hcg_tokens.loss_masks(self.layout().tokens + 1, self.examples, self.prefix, device)
        mask = masks[hcg_tokens.LOSS_MASKS.index(self.loss_on)]
        return torch.cat([self.prefix_weight * mask[: self._prefix_length], mask[self._prefix_length :]])

    def sample(self, rng: Random) -> Prompts:
        return self.prompts(rng, training_tables(self, rng.seed))

    def plan_conditions(self, seed: int) -> dict[Any, Task]:
        """Evaluates each set of classes twice: with teaching sets, and with uniform i.i.d. examples."""
        return {
            (index, taught): self.replace(evaluated_on=test.taught if taught else test.independent)
            for index, test in enumerate(_evaluation_sets(self, seed))
            for taught in (True, False)
        }

    def named_conditions(self, seed: int) -> dict[str, Task]:
        """Names each set of classes with its size, as in "id-class/8". The examples come from teaching sets."""
        return {
            f"{test.name}/{test.size}": self.replace(evaluated_on=test.taught) for test in _evaluation_sets(self, seed)
        }

    def draw_test_prompts(self, rng: Random) -> Prompts:
        return self.draw(rng) if self.evaluated_on is None else self.prompts(rng, self.evaluated_on)

    def draw_condition(self, chunk: Chunk) -> EvaluationBatch:
        assert self.evaluated_on is not None
        prompts = self.prompts(chunk.random(), self.evaluated_on)
        return EvaluationBatch(prompts.inputs, None, partial(accuracy, prompts.targets))

    def tabulate_conditions(self, totals: dict[Any, Totals], seed: int) -> EvaluationResults:
        sizes, labels = [], []
        for index, test in enumerate(_evaluation_sets(self, seed)):
            taught, independent = totals[index, True], totals[index, False]
            sizes.append(
                {
                    "test": test.name,
                    "size": test.size,
                    "accuracy": taught.means["accuracy"],
                    "bayes": 1.0 if self.prefix else test.iid_bayes,
                    "iid_accuracy": independent.means["accuracy"],
                    "iid_bayes": test.iid_bayes,
                }
            )
            at_labels = independent.by_position()[-3 * self.examples :: 3]
            for position, (row, bayes) in enumerate(zip(at_labels, test.label_bayes)):
                labels.append({"test": test.name, "position": position, "accuracy": row["accuracy"], "bayes": bayes})

        tables: Tables = {}
        for name, rows in {"sizes": sizes, "labels": _mean_over_sizes(labels, "test", "position")}.items():
            tables[name] = stack_rows([row for row in rows if row["test"] != _TRAINED])
            tables[f"train-{name}"] = stack_rows([row for row in rows if row["test"] == _TRAINED])
        results = stack_rows([row for row in _mean_over_sizes(sizes, "test") if row["test"] != _TRAINED])
        return EvaluationResults({"results": results, **tables}, {})

    @property
    def learns_index(self) -> bool:
        """Whether the final index can be known and is in the loss."""
        return self.prefix and self.loss_on != "unindexed"

    @property
    def blind_loss(self) -> float:
        """The loss of a uniform guess at the index, averaged over the training classes."""
        counts = self.train_counts()
        return statistics.fmean([math.log(size) for size in counts], counts.values())

    def measure_context(self, targets: Tensor, blind_loss: Tensor | float, outputs: Tensor) -> dict[str, Tensor]:
        """Measures what the convergence flags need.

        If the index is learned, the early loss is that of a uniform guess, and the late loss is the model's on the
        index. Otherwise, both are measured on the labels.
        """
        reads = slice(-1, None) if self.learns_index else slice(-3 * self.examples, None, 3)
        outputs, targets = outputs[..., reads, :], targets[..., reads]
        measured = context.against_constant(outputs, targets)
        if self.learns_index:
            return measured | {"early": torch.zeros_like(measured["model"]) + blind_loss, "late": measured["model"]}
        return measured | context.quarters(position_losses(outputs, targets))

    def draw_convergence_batch(self, chunk: Chunk) -> EvaluationBatch:
        prompts = self.draw(chunk.random())
        return EvaluationBatch(prompts.inputs, None, partial(self.measure_context, prompts.targets, self.blind_loss))

    def format_prompt(self, prompts: Prompts, row: int) -> str:
        indices = [chr(ord("A") + i) if self.row_count <= 13 else f"h{i}" for i in range(self.row_count)]
        names = [f"x{x}" for x in range(self.inputs)] + ["0", "1", "P", ",", ">", "N", *indices]
        words = [names[token] for token in [*prompts.inputs[row].tolist(), int(prompts.targets[row, -1])]]
        width = 3 * self.inputs + 3
        starts = [width * line for line in range(self.row_count + 1 if self.prefix else 1)]
        return "\n".join("  " + " ".join(words[start:stop]) for start, stop in zip(starts, [*starts[1:], None]))


def accuracy(targets: Tensor, outputs: Tensor) -> dict[str, Tensor]:
    return {"accuracy": (outputs.argmax(-1) == targets).float()}


@lru_cache(maxsize=64)
def training_tables(task: Guidance, seed: int) -> HcgTables:
    return task.tables(seed, task.training_classes(seed), task.sampling == "opt-t", task.disparity)


class _EvaluationSet(NamedTuple):
    """A set of classes to evaluate, with its sampler tables and its Bayes-optimal accuracies from i.i.d. examples."""

    name: str
    size: int
    taught: HcgTables  # with examples from teaching sets
    independent: HcgTables  # with i.i.d. examples
    iid_bayes: float  # of the index
    label_bayes: list[float]  # of the label at each position


def _trained_sets(task: Guidance, seed: int) -> list[TestSet]:
    """Returns up to `test_classes` training classes of each size, among those whose teaching sets fit a prompt."""
    classes = task.training_classes(seed)
    longest = [max(int(subset).bit_count() for subset in row) for row in teaching_sets(seed, classes, task.inputs)]
    classes = classes[np.array(longest) <= task.examples]
    by_size = {size: classes[(classes >= 0).sum(1) == size][: task.test_classes] for size in task.train_sizes}
    return [TestSet(_TRAINED, size, sized) for size, sized in by_size.items() if len(sized)]


@lru_cache(maxsize=256)
def _evaluation_sets(task: Guidance, seed: int) -> list[_EvaluationSet]:
    """Returns every set of classes that a cell with this seed is evaluated on."""
    sets = []
    for name, size, classes in [*task.test_sets(seed), *_trained_sets(task, seed)]:
        taught, independent = (task.tables(seed, classes, optimal) for optimal in (True, False))
        bayes = bayes_accuracy(classes, task.inputs, task.examples, task.prefix)
        sets.append(_EvaluationSet(name, size, taught, independent, *bayes))
    return sets


def _mean_over_sizes(rows: list[dict[str, Any]], *keys: str) -> list[dict[str, Any]]:
    """Averages `accuracy` and `bayes` over the rows that agree in `keys`."""
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[key] for key in keys)].append(row)
    return [
        dict(zip(keys, values)) | {name: statistics.fmean(row[name] for row in group) for name in ("accuracy", "bayes")}
        for values, group in groups.items()
    ]
