import numpy as np
import pytest
from scipy import stats

from fasticl.results.claims import Claim
from fasticl.results.measures import Measure, difference
from tests.helpers import tiny
from tests.made_up import Plain, made_up

LOSS = Measure("loss")


@pytest.fixture(scope="module")
def three_seeds(tmp_path_factory):
    return made_up(tmp_path_factory.mktemp("run"), tiny(Plain, seeds=3), lambda cell: 0.9 + 0.1 * cell["seed"]).data


@pytest.mark.parametrize(
    ("relation", "against", "margin", "outcome"),
    [  # the interval is 0.752 to 1.248
        ("below", 1.3, 0, "holds"), ("below", 1.1, 0, "undecided"), ("below", 0.7, 0, "fails"),
        ("above", 0.7, 0, "holds"), ("above", 0.7, 0.1, "undecided"), ("above", 1.3, 0, "fails"),
        ("near", 1, 0.3, "holds"), ("near", 1, 0.1, "undecided"), ("near", 2, 0.5, "fails"),
    ],
)  # fmt: skip
def test_the_whole_interval_decides(relation, against, margin, outcome, three_seeds):
    verdict = Claim("it", LOSS, relation, against, margin).judge(three_seeds)
    assert (verdict.ours, verdict.outcome, verdict.holds) == ("1 [0.752, 1.25]", outcome, outcome == "holds")


def test_one_seed_another_task_or_a_plateau_decides_nothing(tmp_path):
    results = made_up(tmp_path, tiny(Plain, k="1,2", seeds=2), marked=lambda cell: cell["k"] == 2).data

    def outcome(k, seed="0,1", **keys):
        return Claim("", Measure("loss", where={"k": k, "seed": seed}), "below", 5, **keys).judge(results).outcome

    assert outcome(1, seed=0) == "undecided"
    assert [outcome(1, needs={"kind": kind}) for kind in "ab"] == ["holds", "not testable at this preset"]
    assert [outcome(k) for k in (1, 2)] == ["holds", "undecided"]
    assert [outcome(k, control={"k": 3 - k}) for k in (1, 2)] == ["undecided", "holds"]


def test_a_measure_averages_only_the_keys_that_it_names(tmp_path):
    results = made_up(tmp_path, tiny(Plain, k="1,3", seeds=2), lambda cell: cell["k"]).data
    open_ended = Claim("", LOSS, "below", 5).judge(results)
    assert open_ended.outcome == "undecided"
    assert "several values of k" in open_ended.ours
    for measure in (Measure("loss", mean_over=["k"]), Measure("loss", where={"k": [1, 3]})):
        assert Claim("", measure, "below", 5).judge(results).ours == "2 [2, 2]"


def test_two_measures_on_the_same_seeds_are_compared_pair_by_pair(tmp_path):
    losses = {"a": np.array([1, 5, 9, 3]), "b": np.array([1.1, 5.2, 9.1, 3.15])}
    results = made_up(tmp_path, tiny(Plain, kind="a,b", seeds=4), lambda cell: losses[cell["kind"]][cell["seed"]]).data
    first, second = (Measure("loss", where={"kind": kind}) for kind in "ab")
    assert difference(first, second, results)[1:] == pytest.approx(
        stats.ttest_rel(*losses.values()).confidence_interval()
    )
    assert Claim("", first, "below", second).judge(results).holds


def test_so_are_two_crossings(tmp_path):
    def loss(cell):
        return np.exp((80 + 20 * cell["seed"] - cell["k"]) / 50 + 0.1 * (cell["kind"] == "b"))

    results = made_up(tmp_path, tiny(Plain, k="30:170:20", kind="a,b", seeds=3), loss).data
    first, second = (Measure("loss", where={"kind": kind}, along="k", level=1) for kind in "ab")
    assert first.interval(first.values(results)).high > 120
    assert difference(first, second, results) == pytest.approx((-5, -5, -5))
    assert (
        Claim("", Measure("loss", where={"kind": "a"}, along="k", level=1e-9), "near", 100, 15).judge(results).outcome
        == "fails"
    )


def test_medians_rises_ranges_and_the_bounds_of_an_accuracy(tmp_path):
    def accuracy(cell):
        return {"accuracy": 0.5 if cell["step"] == 1 else [0.7, 1, 1][cell["seed"]]}

    results = made_up(tmp_path, tiny("mqar", "gru", steps=2, evals=2, seeds=3), accuracy).data

    def interval(**keys):
        measure = Measure("accuracy", "training", **keys)
        return measure.interval(measure.values(results))

    assert interval(median=True, where={"step": "last"}) == (1, 0.7, 1)
    assert interval(along="step", level=0.7, rising=True).value == pytest.approx(1.5)
    assert interval(along="step", level=2, rising=True).value == np.inf
    assert interval(range_over="step").value == pytest.approx(0.4)
    assert interval(where={"step": 2, "seed": [0, 1]}) == pytest.approx((0.85, 0, 1))
