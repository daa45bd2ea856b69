from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from fasticl.analysis.claims import Claim
from fasticl.analysis.measures import Measure, difference
from fasticl.analysis.select import select


class Fixed:
    """Stands in for a run with these results."""

    axes = ["phi", "seed"]  # noqa: RUF012

    def __init__(self, no_context=(), **columns):
        self.results = pd.DataFrame(dict(phi=90) | columns)
        cells = self.results[self.axes].drop_duplicates()
        self.scores = cells.assign(no_context=cells["phi"].isin(no_context), still_falling=False)
        self.manifest, self.cell_ids, self.gathered = self, ["one"], SimpleNamespace(unfinished=0, diverged=[])

    def settings(self, cell_id):
        return {"dim": 3}

    def rows(self, name, where, needed=()):
        return select(getattr(self, name), where)


LOSS = Measure("loss")


@pytest.mark.parametrize(
    ("relation", "against", "margin", "outcome"),
    [  # the interval is 0.752 to 1.248
        ("below", 1.3, 0, "holds"), ("below", 1.1, 0, "undecided"), ("below", 0.7, 0, "fails"),
        ("above", 0.7, 0, "holds"), ("above", 0.7, 0.1, "undecided"), ("above", 1.3, 0, "fails"),
        ("near", 1, 0.3, "holds"), ("near", 1, 0.1, "undecided"), ("near", 2, 0.5, "fails"),
    ],
)  # fmt: skip
def test_the_whole_interval_decides(relation, against, margin, outcome):
    verdict = Claim("it", LOSS, relation, against, margin).judge(Fixed(seed=[0, 1, 2], loss=[0.9, 1, 1.1]))
    assert verdict.outcome == outcome
    assert tuple(verdict) == ("it", "1 [0.752, 1.25]", outcome == "holds")


def test_one_seed_another_task_or_a_plateau_decides_nothing():
    def judge(run, **keys):
        return Claim("", Measure("loss", where={"phi": 90}), "below", 5, **keys).judge(run)

    two_caps = dict(seed=[0, 1] * 2, phi=[90, 90, 30, 30], loss=1)
    assert judge(Fixed(seed=[0], loss=[1])).outcome == "undecided"
    assert judge(Fixed(**two_caps), needs={"dim": 3}).holds
    assert judge(Fixed(**two_caps), needs={"dim": 10}).outcome == "not testable at this preset"
    assert [judge(Fixed([phi], **two_caps)).outcome for phi in (90, 30)] == ["undecided", "holds"]
    assert [judge(Fixed([phi], **two_caps), control={"phi": 30}).outcome for phi in (90, 30)] == ["holds", "undecided"]


def test_two_measures_on_the_same_seeds_are_compared_pair_by_pair():
    loss, other = np.array([1, 5, 9, 3]), np.array([1.1, 5.2, 9.1, 3.15])
    run = Fixed(seed=range(4), loss=loss, other=other)
    assert difference(LOSS, Measure("other"), run)[1:] == pytest.approx(
        stats.ttest_rel(loss, other).confidence_interval()
    )
    assert Claim("", LOSS, "below", Measure("other")).judge(run).holds


def test_so_are_two_crossings():
    phi, seed = (axis.ravel() for axis in np.meshgrid(np.arange(30.0, 180, 10), range(3)))
    loss = np.exp((80 + 20 * seed - phi) / 50)
    run = Fixed(seed=seed, phi=phi, loss=loss, other=loss * np.exp(0.1))
    first, second = (Measure(column, along="phi", level=1) for column in ("loss", "other"))
    assert first.interval(first.values(run)).high > 120
    assert difference(first, second, run) == pytest.approx((-5, -5, -5))
    assert Claim("", Measure("loss", along="phi", level=1e-9), "near", 100, 15).judge(run).outcome == "fails"


def test_an_accuracys_interval_stays_within_0_and_1():
    assert (
        Claim("", Measure("accuracy"), "above", 0.5).judge(Fixed(seed=[0, 1], accuracy=[0.5, 0.7])).ours == "0.6 [0, 1]"
    )


def test_medians_rises_and_ranges():
    run = Fixed(seed=[0, 0, 1, 1, 2, 2], step=[1, 3] * 3, accuracy=[0.5, 0.7, 0.5, 1.0, 0.5, 1.0])

    def interval(**keys):
        measure = Measure("accuracy", **keys)
        return measure.interval(measure.values(run))

    assert interval(median=True, where={"step": "last"}) == (1, 0.7, 1)
    assert interval(along="step", level=0.7, rising=True).value == pytest.approx(2)
    assert interval(along="step", level=2, rising=True).value == np.inf
    assert interval(range_over="step").value == pytest.approx(0.4)
