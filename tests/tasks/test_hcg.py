"""The `hcg` task: its prompts, its split into training and test classes, and its Bayes-optimal accuracies."""

import itertools
import math
import re
from collections import Counter
from typing import NamedTuple

import numpy as np
import pytest
from scipy import stats

import fasticl
from fasticl.backends.cpu.cpu_stack import NativeRandom
from fasticl.errors import SettingsError
from fasticl.tasks.evaluation import Predictor
from fasticl.tasks.hypotheses import bayes_accuracy, split_universe, teaching_sets
from fasticl_kernels.philox import Stream

MIXED = dict(class_size="7-9", test_sizes="2-14", rows=16, train_classes=4096)


def task_of(**settings):
    return fasticl.Grid("hcg", preset="paper", **dict(named_blanks=False) | settings).cells[0].task


class Parsed(NamedTuple):
    rows: list  # (labels, index token), or None for a blank row
    examples: list  # (x, y)
    answer: str

    @property
    def members(self):
        return frozenset(sum(y << x for x, y in enumerate(labels)) for labels, _ in filter(None, self.rows))

    @property
    def consistent(self):
        return [name for labels, name in filter(None, self.rows) if all(labels[x] == y for x, y in self.examples)]


def parse(tokens, inputs):
    """Parses a prompt, using only the paper's grammar and the order of the vocabulary."""
    alphabet = "abcdefghijkl"[:inputs] + "01_,>." + "ABCDEFGHIJKLMNOP"
    pairs = r"(?:[a-l][01],)*[a-l][01]"
    text = "".join(alphabet[token] for token in tokens)
    prefix, query, answer = re.fullmatch(rf"((?:__[^_]+)*)____({pairs})>([A-P])", text).groups()
    rows = []
    for row in prefix.split("__")[1:]:
        if row == ",".join([".."] * inputs) + ">.":
            rows.append(None)
        else:
            *labels, name = re.fullmatch(",".join(f"{x}([01])" for x in alphabet[:inputs]) + ">([A-P])", row).groups()
            rows.append((tuple(map(int, labels)), name))
    return Parsed(rows, [(alphabet.index(x), int(y)) for x, y in query.split(",")], answer)


def parsed(task, count=2000, tables=None):
    rng = NativeRandom(0, Stream.TRAIN, range(count // 10), 10)
    prompts = task.sample(rng) if tables is None else task.prompts(rng, tables)
    assert (prompts.inputs[:, 1:] == prompts.targets[:, :-1]).all()
    return [
        parse([*row, last], task.inputs) for row, last in zip(prompts.inputs.tolist(), prompts.targets[:, -1].tolist())
    ]


def as_sets(classes):
    return {frozenset(row[row >= 0].tolist()) for row in classes}


def test_the_base_setting_has_the_papers_sizes():
    task = task_of()
    assert (task.layout().tokens + 1, task.layout().features) == (164, 19)
    assert len(as_sets(task.training_classes(0))) == 12_358
    assert [len(found.classes) for found in task.test_sets(0) if found.size == 8] == [512, 512]


@pytest.mark.parametrize("settings", [{}, MIXED | dict(sampling="opt-t"), dict(disparity=4, examples=12)])
def test_an_independent_parser_recovers_class_examples_and_answer(settings):
    task = task_of(**settings)
    training, prompts = as_sets(task.training_classes(0)), parsed(task)
    for prompt in prompts:
        assert (len(prompt.rows), len(prompt.examples)) == (task.row_count, task.examples)
        assert prompt.members in training
        assert len({name for _, name in filter(None, prompt.rows)}) == len(prompt.members)
        assert prompt.answer in prompt.consistent
        assert task.sampling == "iid" or len(prompt.consistent) == 1
    assert {len(prompt.members) for prompt in prompts} == set(task.train_sizes)


@pytest.mark.parametrize(
    "settings",
    [{}, MIXED, dict(inputs=4, class_size=2, id_pool=10, ood_pool=6), dict(inputs=10, id_pool=900, ood_pool=100)],
)
@pytest.mark.parametrize("seed", [0, 1])
def test_no_test_class_or_ood_hypothesis_reaches_training(settings, seed):
    task = task_of(examples=10, **settings)  # the last case has 10^19 classes
    classes = task.training_classes(seed)
    training, seen = as_sets(classes), set(classes.flatten().tolist()) - {-1}
    assert len(training) == len(classes)
    sets = task.test_sets(seed)
    assert {"id-class", "ood-class"} <= {found.test for found in sets}
    for found in sets:
        assert len(as_sets(found.classes)) == len(found.classes)
        assert not as_sets(found.classes) & training
        members = set(found.classes.flatten().tolist()) - {-1}
        assert not members & seen if found.test.startswith("ood") else members <= seen
        assert (found.size in task.train_sizes) == found.test.endswith("class")


def test_a_larger_id_pool_or_more_training_classes_do_not_change_the_test_classes():
    assert (split_universe(0, 6, 8, 16)[1] == split_universe(0, 6, 48, 16)[1]).all()
    few, many = task_of(train_classes=4), task_of(train_classes=64)
    assert as_sets(few.training_classes(0)) < as_sets(many.training_classes(0))
    assert all((a.classes == b.classes).all() for a, b in zip(few.test_sets(0), many.test_sets(0)))


def test_teaching_sets_single_out_their_hypothesis_and_none_is_shorter():
    classes = task_of(**MIXED).training_classes(0)[::40]
    for row, sets in zip(classes, teaching_sets(0, classes, 5)):
        members = row[row >= 0].tolist()
        for member, found in zip(members, sets.tolist()):
            working = [
                subset
                for size in range(6)
                for subset in itertools.combinations(range(5), size)
                if all(any((member ^ other) >> x & 1 for x in subset) for other in members if other != member)
            ]
            assert tuple(x for x in range(5) if found >> x & 1) in working
            assert found.bit_count() == len(working[0])


@pytest.mark.parametrize("settings", [dict(train_classes=1), MIXED | dict(sampling="opt-t")])
def test_the_answer_cannot_be_inferred_from_row_order_or_index_token(settings):
    task = task_of(**settings)
    prompts, size = parsed(task, 8000), task.row_count
    rows = [[row and row[1] for row in prompt.rows].index(prompt.answer) for prompt in prompts]
    assert stats.chisquare(np.bincount(rows, minlength=size)).pvalue > 1e-3
    joint = Counter(zip(rows, (prompt.answer for prompt in prompts)))
    assert len(joint) == size**2
    assert stats.chisquare(list(joint.values())).pvalue > 1e-3
    # The true hypothesis is also independent of its row and of its index token.
    truths = [prompt.rows[row][0] for prompt, row in zip(prompts, rows)]
    for other in (rows, [prompt.answer for prompt in prompts]):
        table = stats.contingency.crosstab([str(truth) for truth in truths], other).count
        assert stats.chi2_contingency(table).pvalue > 1e-3


def test_the_lowest_possible_loss_is_a_quarter_of_a_nat_per_token():
    """The lowest loss is the entropy of a prompt, which is summed here over the parts that the parser finds."""
    total = [
        math.log(12_358) + 2 * math.lgamma(9)  # the class, its order and its names
        + 5 * math.log(5)  # the inputs
        - math.log(len(prompt.consistent) / 8) + math.log(len(prompt.consistent))  # the labels, then the answer
        for prompt in parsed(task_of(), 100)
    ]  # fmt: skip
    assert np.mean(total) / task_of().layout().tokens == pytest.approx(0.250, abs=5e-4)


def test_bayes_identification_accuracy_is_076_from_iid_examples_and_1_from_teaching_sets():
    task = task_of()
    classes = task.training_classes(0)
    exact = bayes_accuracy(classes, 5, 5)[0]
    assert exact == pytest.approx(0.76, abs=0.015)
    assert np.mean([1 / len(prompt.consistent) for prompt in parsed(task, 10_000)]) == pytest.approx(exact, abs=0.01)
    assert {len(prompt.consistent) for prompt in parsed(task, tables=task.tables(0, classes, optimal=True))} == {1}


@pytest.mark.parametrize("prefix", [True, False])
def test_bayes_label_accuracy_equals_enumeration(prefix):
    classes = np.array([[0, 3, 5], [1, 6, -1], [2, 3, 7]])
    expected = []
    for seen in range(3):
        masses = Counter()
        for which, row in enumerate(classes):
            for member, xs in itertools.product(row[row >= 0], itertools.product(range(3), repeat=seen + 1)):
                labels = tuple(member >> x & 1 for x in xs)
                masses[(which * prefix, xs, labels[:-1]), labels[-1]] += 1 / (3 * (row >= 0).sum() * 3 ** (seen + 1))
        expected.append(sum(max(masses[context, 0], masses[context, 1]) for context in {key for key, _ in masses}))
    assert bayes_accuracy(classes, 3, 3, prefix)[1] == pytest.approx(expected)


def test_a_perfect_learner_scores_the_bayes_values():
    import torch

    task = task_of(inputs=4, class_size=3, id_pool=10, ood_pool=6, examples=4, rows=4)

    def predict(inputs):
        out = torch.zeros(*inputs.shape, 14)
        for row, tokens in enumerate(inputs.tolist()):
            prompt = parse([*tokens, 10], 4)
            out[row, -1, 10 + ord(prompt.consistent[0]) - ord("A")] = 1
            for k, (x, _) in enumerate(prompt.examples):
                names = prompt._replace(examples=prompt.examples[:k]).consistent
                votes = [labels[x] for labels, name in filter(None, prompt.rows) if name in names]
                out[row, 3 * k - 12, 4 + (np.mean(votes) > 0.5)] = 1
        return out

    tables = task.evaluate(
        Predictor(predict, task.layout(), 0, 1000, NativeRandom, torch.device("cpu")), task.layout()
    ).tables
    assert sorted(tables["results"]["test"]) == ["id-class", "id-size", "ood-class", "ood-size"]
    assert tables["results"]["accuracy"] == tables["results"]["bayes"] == [1.0] * 4
    assert (tables["train-sizes"]["test"], tables["train-sizes"]["accuracy"]) == (["train-class"], [1.0])
    assert tables["labels"]["accuracy"] == pytest.approx(tables["labels"]["bayes"], abs=0.05)  # three standard errors
    assert tables["sizes"]["iid_accuracy"] == pytest.approx(tables["sizes"]["iid_bayes"], abs=0.05)


def test_a_named_blank_row_takes_an_unused_index_token():
    def rows(named):
        inputs = task_of(class_size=3, rows=8, named_blanks=named).sample(fasticl.Random(0, 2, range(1), 50)).inputs
        return inputs[:, : 8 * 18].unflatten(1, (8, 18))

    named, plain = rows(True), rows(False)
    assert named[..., -1].sort().values.tolist() == [list(range(11, 19))] * 50
    assert (named != plain).sum((0, 1)).tolist() == [0] * 17 + [5 * 50]


def test_the_papers_recipes_have_the_papers_numbers_of_classes():
    def task(name):
        return fasticl.Recipe(name, "paper", seeds=1).grid.cells[-1].task

    assert task("hcg-class-size").train_counts() == {7: 4096, 8: 4096, 9: 4096}
    assert task("hcg-class-count").train_counts() == task("hcg-diversity").train_counts() == {8: 12_358}
    assert task("hcg-prefix").train_counts() == {8: 12_358}
    assert [len(found.classes) for found in task("hcg-prefix").test_sets(0) if found.test == "id-class"] == [512]


def test_disparity_sets_the_frequencies_of_the_inputs():
    counts = Counter(x for prompt in parsed(task_of(disparity=4)) for x, _ in prompt.examples)
    assert stats.chisquare([counts[x] for x in range(5)], np.array([1, 1, 2, 4, 4]) * 10_000 / 12).pvalue > 1e-3


@pytest.mark.parametrize(("mask", "count"), [("all", 163), ("context", 16), ("labels", 6), ("index", 1)])
def test_loss_on_selects_the_tokens_in_the_loss_mask(mask, count):
    prompts = task_of(loss_on=mask).sample(NativeRandom(0, 2, range(1), 3))
    assert prompts.mask.sum(1).tolist() == [count] * 3
    assert prompts.mask[:, -1].all()
    if mask == "labels":
        assert set(prompts.targets[:, :-1][prompts.mask[:, :-1] > 0].tolist()) == {5, 6}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(class_size=17), "class of 17 is larger than the ID pool of 16"),
        (dict(ood_pool=7), "class of 8 is larger than the OOD pool of 7"),
        (dict(id_pool=20), "need 36 hypotheses, but 5 inputs have only 32"),
        (dict(train_classes=12_359), "12,870 classes of size 8, and 512 are held out, so 12,359"),
        (dict(examples=2), r"teaching set of \d examples, but a prompt holds 2"),
        (dict(rows=4), "class of 8 does not fit 4 rows"),
        (dict(test_sizes="2-20"), "test class of 20"),
        (dict(prefix=False, loss_on="index"), "index cannot be known"),
    ],
)
def test_impossible_settings_are_refused_with_their_numbers(settings, message):
    with pytest.raises(SettingsError, match=message):
        task_of(**settings)
