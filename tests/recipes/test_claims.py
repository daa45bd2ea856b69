"""A claim's verdict follows from the interval of the median over seeds."""

import itertools
import math

import numpy as np
import pytest

from fasticl.recipes.claims import Claim, Evidence, Relation
from fasticl.recipes.measures import Measure
from fasticl.results.crossing import Curve
from fasticl.results.median import DIVERGED, SeedValue, seeds_per_look
from tests.helpers import tiny
from tests.made_up import Plain, made_up

LOSS = Measure("loss")


@pytest.fixture(scope="module")
def six_seeds(tmp_path_factory):
    return made_up(tmp_path_factory.mktemp("run"), tiny(Plain, seeds=6), lambda cell: 0.75 + 0.1 * cell["seed"]).data


@pytest.mark.parametrize(
    ("relation", "against", "margin", "outcome"),
    [
        ("below", 1.3, 0, "holds"), ("below", 1.2, 0, "undecided"), ("below", 0.7, 0, "fails"),
        ("above", 0.7, 0, "holds"), ("above", 0.7, 0.1, "undecided"), ("above", 1.3, 0, "fails"),
        ("near", 1, 0.3, "holds"), ("near", 1, 0.1, "undecided"), ("near", 2, 0.5, "fails"),
    ],
)  # fmt: skip
def test_a_claim_is_decided_only_if_its_whole_interval_lies_on_one_side(relation, against, margin, outcome, six_seeds):
    verdict = Claim("it", LOSS, relation, against, margin).judge(six_seeds)
    assert (verdict.ours, verdict.outcome, verdict.holds) == ("1 [0.75, 1.25] (6 seeds)", outcome, outcome == "holds")
    assert verdict.seeds[1] == [0.85]


def test_a_verdict_names_its_model_and_optimiser(six_seeds):
    about = Claim("it", LOSS, "below", 2).judge(six_seeds).about
    assert about == "laptop preset: transformer (2 layers, width 8, 30 steps of adamw)"


def test_too_few_seeds_another_task_or_a_plateau_decide_nothing(tmp_path):
    results = made_up(tmp_path, tiny(Plain, k="1,2", seeds=6), marked=lambda cell: cell["k"] == 2).data

    def outcome(k, seed="0:5:1", **keys):
        return Claim("", Measure("loss", where={"k": k, "seed": seed}), "below", 5, **keys).judge(results).outcome

    assert [outcome(1, seed=seeds) for seeds in ("0,1", "0:4:1")] == ["undecided"] * 2
    assert [outcome(1, needs={"kind": kind}) for kind in "ab"] == ["holds", "not testable at this preset"]
    assert [outcome(k) for k in (1, 2)] == ["holds", "undecided"]
    assert [outcome(k, control={"k": 3 - k}) for k in (1, 2)] == ["undecided", "holds"]


def test_a_comparison_with_a_plateau_can_hold_but_cannot_fail_or_be_near(tmp_path):
    grid = tiny(Plain, k="1,2", seeds=6)
    results = made_up(tmp_path, grid, lambda cell: cell["k"], marked=lambda cell: cell["k"] == 2).data
    converged, plateau = (Measure("loss", where={"k": k}) for k in (1, 2))
    claims = [("below", 0), ("above", 0), ("near", 0.1), ("near", 5)]
    outcomes = [Claim("", converged, relation, plateau, margin).judge(results).outcome for relation, margin in claims]
    assert outcomes == ["holds", "undecided", "undecided", "undecided"]


def test_a_verdict_counts_each_model_that_has_not_converged_once_on_either_side(tmp_path):
    grid = tiny(Plain, k="1,2,3", seeds=6)
    results = made_up(tmp_path, grid, lambda cell: cell["k"], marked=lambda cell: cell["k"] == 3 and cell["seed"] < 4)
    best, second, slow = (Measure("loss", where={"k": k}) for k in (1, 2, 3))

    def judged(*relation, **keys):
        verdict = Claim("", *relation, **keys).judge(results.data)
        return verdict.outcome, verdict.converged, verdict.ours.partition("(6 seeds")[2]

    rivals = "models that it is compared with have not converged)"
    assert judged(best, "below", second) == ("holds", True, ")")
    assert judged(best, "below", slow) == ("holds", True, f"; 4 of 6 {rivals}")
    assert judged(best, "below", second, also=[Relation("", best, "below", slow)])[2] == f"; 4 of 12 {rivals}"
    for relation in [(best, "above", slow), (slow, "above", best), (slow, "near", slow)]:
        assert judged(*relation) == ("undecided", False, "; 4 of 6 models have not converged)")


@pytest.mark.parametrize(
    ("value", "count", "outcome"),
    [
        (math.nan, 1, "holds"), (math.nan, 2, "undecided"), (math.nan, 9, "fails"),
        (None, 1, "holds"), (None, 2, "undecided"), (None, 9, "undecided"),
    ],
)  # fmt: skip
def test_a_diverged_or_missing_cell_counts_against_its_seed(value, count, outcome, tmp_path):
    grid = tiny(Plain, k="1,2", seeds=10)
    results = made_up(tmp_path, grid, lambda cell: value if cell["seed"] < count and cell["k"] == 2 else 1).data
    verdict = Claim("", Measure("loss", mean_over=["k"]), "below", 5).judge(results)
    assert verdict.outcome == outcome
    assert f"{'missing' if value is None else 'diverged'}: {count}" in verdict.ours


def test_last_selects_the_last_value_of_the_grid_even_if_it_is_not_trained(tmp_path):
    results = made_up(tmp_path, tiny(Plain, k="1,2", seeds=6), lambda cell: 1 if cell["k"] == 1 else None).data
    outcomes = [
        Claim("", Measure("loss", where={"k": k}), "below", 5).judge(results).outcome for k in ("first", "last")
    ]
    assert outcomes == ["holds", "undecided"]


def test_a_measure_averages_only_the_keys_that_it_names(tmp_path):
    results = made_up(tmp_path, tiny(Plain, k="1,3", seeds=6), lambda cell: cell["k"]).data
    open_ended = Claim("", LOSS, "below", 5).judge(results)
    assert open_ended.outcome == "undecided"
    assert "several values of k" in open_ended.ours
    for measure in (Measure("loss", mean_over=["k"]), Measure("loss", where={"k": [1, 3]})):
        assert Claim("", measure, "below", 5).judge(results).ours == "2 [2, 2] (6 seeds)"


def test_two_measures_are_compared_seed_by_seed(tmp_path):
    grid = tiny(Plain, kind="a,b", seeds=6)
    results = made_up(tmp_path, grid, lambda cell: cell["seed"] + (1.1 if cell["kind"] == "b" else 1)).data
    first, second = (Measure("loss", where={"kind": kind}) for kind in "ab")
    verdict = Claim("", first, "below", second).judge(results)
    assert (verdict.holds, verdict.ours) == (
        True,
        "3.5 [1, 6] against 3.6 [1.1, 6.1]; difference -0.1 [-0.1, -0.1] (6 seeds)",
    )


def test_two_crossings_are_subtracted_seed_by_seed(tmp_path):
    def loss(cell):
        return np.exp((80 + 10 * cell["seed"] - cell["k"]) / 50 + 0.1 * (cell["kind"] == "b"))

    results = made_up(tmp_path, tiny(Plain, k="30:170:20", kind="a,b", seeds=6), loss).data
    first, second = (Measure("loss", where={"kind": kind}, along="k", level=1) for kind in "ab")
    assert (
        Claim("", first, "below", second)
        .judge(results)
        .ours.startswith("105 [80, 130] against 110 [85, 135]; difference -5 [-5, -5]")
    )
    never = Measure("loss", where={"kind": "a"}, along="k", level=1e-9)
    assert Claim("", never, "near", 100, 15).judge(results).outcome == "fails"
    assert Claim("", never, "above", first).judge(results).outcome == "holds"
    assert Claim("", never, "near", 200, 50).judge(results).outcome == "undecided"
    assert Claim("", never, "near", never, 15).judge(results).outcome == "undecided"


@pytest.mark.parametrize("level", [0.1, 3, 100])
@pytest.mark.parametrize(("relation", "against"), [("below", 2), ("above", 6), ("below", 100), ("above", 0)])
def test_a_crossing_in_the_wrong_direction_supports_no_claim(level, relation, against, tmp_path_factory):
    folder = tmp_path_factory.getbasetemp() / "rising"
    results = made_up(folder, tiny(Plain, k="1,2,4,8", seeds=6), lambda cell: cell["k"]).data
    verdict = Claim("", Measure("loss", along="k", level=level), relation, against).judge(results)
    assert not verdict.holds
    assert "the other way: 6" in verdict.ours


def test_rising_crossings_and_ranges_are_computed_for_each_seed(tmp_path):
    def accuracy(cell):
        return {"accuracy": float(cell["step"] > [1, 3, 1][cell["seed"]])}

    results = made_up(tmp_path, tiny("mqar", "gru", steps=4, evals=4, seeds=3), accuracy).data

    def values(**keys):
        return list(Claim("", Measure("accuracy", "training", **keys), "below", 0).judge(results).seeds.values())

    assert values(along="step", level=0.5, rising=True) == [[1.5], [3.5], [1.5]]
    assert values(along="step", level=2, rising=True) == [["above 4"]] * 3
    assert values(range_over="step") == [[1]] * 3


@pytest.mark.parametrize("guess", [math.nan, -5, 3, 99])
def test_a_search_finds_every_crossing_of_the_whole_curve_from_few_of_its_points(guess):
    positions = np.arange(12.0)

    def curve(scores):
        return Curve(positions, scores, np.zeros(12, bool), 0)

    for fall in np.arange(-0.5, 12):
        whole, scores = fall - positions, np.full(12, np.nan)
        while wanted := curve(scores).next_positions(guess):
            assert curve(scores).value() == SeedValue.missing()
            scores[int(wanted[0])] = whole[int(wanted[0])]
        assert curve(scores).value() == curve(whole).value()
        assert np.isfinite(scores).sum() <= (3 if abs(fall - guess) < 1 else 7)


def test_the_chance_of_ever_missing_the_median_is_summed_exactly():
    assert seeds_per_look()[:4] == (6, 10, 15, 19)
    paths = np.array(list(itertools.product((0, 1), repeat=19)), dtype=np.int8).cumsum(1)
    is_wrong = np.any([paths[:, seeds - 1] <= left_out for left_out, seeds in enumerate(seeds_per_look()[:4])], axis=0)
    assert 1 / 64 < is_wrong.mean() <= 0.025


def decided(claim, values):
    """Returns the outcome as `--decide` would, by adding seeds in rounds until the claim is decided."""
    gaps = []
    while (look := claim.next_look(gaps)) <= len(values):
        gaps = [SeedValue.contrary(DIVERGED) if np.isnan(v) else SeedValue(v, v) for v in values[:look].tolist()]
        if (outcome := claim.outcome(gaps)) != "undecided":
            return outcome
    return "undecided"


# In each distribution, the median seed is not above 0, but is as close to being so as possible.
SEEDS = {
    "normal": lambda random, count: random.normal(size=count),
    "two-humped": lambda random, count: np.where(random.random(count) < 0.5, 1.0, -0.01 * random.random(count)),
    "identical": lambda random, count: np.zeros(count),
    "diverging": lambda random, count: np.where(random.random(count) < 0.5, np.nan, 1.0),
}


@pytest.mark.parametrize("kind", SEEDS)
@pytest.mark.parametrize(("relation", "against", "margin"), [("above", 0, 0), ("near", 5.001, 5)])
def test_a_false_claim_holds_at_most_once_in_twenty_despite_repeated_looks(kind, relation, against, margin):
    claim, random = Claim("", LOSS, relation, against, margin), np.random.default_rng(0)
    outcomes = [decided(claim, SEEDS[kind](random, 40) - against) for _ in range(1000)]
    assert outcomes.count("holds") <= 50


def test_a_true_claim_holds_even_if_one_seed_in_ten_disagrees():
    claim, random = Claim("", LOSS, "above", 0), np.random.default_rng(0)
    assert [decided(claim, random.random(40) - 0.1) for _ in range(200)].count("holds") >= 195


def test_a_seed_counts_against_a_claim_if_it_fails_what_is_also_claimed(tmp_path):
    def loss(cell):
        return None if cell["k"] == 3 else 1 if cell["k"] == 1 else cell["seed"]

    results = made_up(tmp_path, tiny(Plain, k="1,2,3", seeds=6), loss).data

    def claim(k, limit):
        also = Relation("the other is low", Measure("loss", where={"k": k}), "below", limit)
        return Claim("", Measure("loss", where={"k": 1}), "below", 5, also=[also])

    assert [claim(2, limit).judge(results).outcome for limit in (6, 5, 0)] == ["holds", "undecided", "fails"]
    verdict = claim(2, 4).judge(results)
    assert (verdict.ours, verdict.seeds[5]) == ("1 [1, 1] (6 seeds; not true that the other is low: 2)", [1, 5])
    assert "missing: 6" in claim(3, 6).judge(results).ours
    wanted = Evidence(claim(3, 6), results).wanted([0, 1]).now
    assert results.all_cells.frame.loc[wanted, ["k", "seed"]].to_numpy().tolist() == [[3, 0], [3, 1]]
