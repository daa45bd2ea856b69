"""Figures of boundaries and onsets name their criterion, and tell "already" from "never" and from "no data"."""

import math

import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import LineCollection

from tests.helpers import tiny
from tests.made_up import Plain, made_up

# For each k, the step after which each seed has learned. NaN makes the seed diverge.
LEARNS_AFTER = {1: [0, 0, 0], 2: [10, 16, 99], 3: [10, 99, 99], 4: [99, 99, 99], 5: [math.nan] * 3}


def loss(cell):
    after = LEARNS_AFTER[cell["k"]][cell["seed"]]
    return math.nan if math.isnan(after) else 0.5 if cell["step"] > after else 2


@pytest.fixture
def run(tmp_path, no_figures):
    run = made_up(tmp_path, tiny(Plain, k="1:5:1", kind="a,b", seeds=3, evals=15), loss)
    run.plot(along="step")
    return run


def legend_of(figure):
    (legend,) = figure.legends
    return [text.get_text() for text in (legend.get_title(), *legend.get_texts()) if text.get_text()]


def marker_positions(ax, marker, fill="full"):
    lines = [line for line in ax.lines if (line.get_marker(), line.get_fillstyle()) == (marker, fill)]
    return [x for line in lines for x in line.get_xdata()]


def test_a_line_of_onsets_counts_the_seeds_that_never_learned(run):
    figure = run.chart("k", "critical", table="onsets", where={"kind": "a"}, caption=False)
    (ax,) = figure.axes
    assert [(x, y) for x, y in ax.lines[0].get_xydata() if not math.isnan(y)] == [(2, pytest.approx(17))]
    assert (marker_positions(ax, "v"), marker_positions(ax, "^", "none"), marker_positions(ax, "^")) == (
        [1],
        [2],
        [3, 4],
    )
    assert ax.get_xlim()[0] < 1 and ax.get_xlim()[1] > 4
    assert legend_of(figure) == ["criterion: train < 1", "already met", "never met", "never met (some seeds)"]


@pytest.mark.parametrize("table", ["onsets", "boundary"])
def test_a_heat_map_has_distinct_colours_for_already_met_never_met_and_no_data(table, run):
    made_up(run.path, tiny(Plain, k=5, kind="c", evals=15), lambda cell: 2)  # so that k = 5 has a column
    figure = run.chart("k", "kind", table=table, colour="critical", caption=False)
    canvas, (legend,) = FigureCanvasAgg(figure), figure.legends
    canvas.draw()

    def colour_at(k):
        x, y = figure.axes[0].transData.transform((k - 0.4, 0.4))
        return [canvas.buffer_rgba()[int(figure.bbox.height - y), int(x), channel] for channel in range(3)]

    keys = zip(legend.get_texts(), legend.get_patches())
    names = {tuple(round(255 * part) for part in patch.get_facecolor()[:3]): text.get_text() for text, patch in keys}
    shown = [names.get(tuple(colour_at(k))) for k in LEARNS_AFTER]
    assert shown == ["already met", None, "never met", "never met", "no data"]
    assert legend.get_title().get_text() == "criterion: train < 1"


def test_several_criteria_are_each_named_by_score_and_level(run):
    run.plot(criterion="train=3")
    lines = run.chart("k", "critical", table="boundary", lines="criterion", where={"kind": "a"}, caption=False)
    assert legend_of(lines)[:2] == ["train < 3", "train < 1"]
    panels = run.chart("k", "critical", table="onsets", lines="kind", caption=False)
    assert [ax.get_title() for ax in panels.axes] == ["train < 3", "train < 1"]


@pytest.mark.parametrize("seeds", [1, 2, 6])
def test_the_boundary_line_marks_censored_ends_and_its_legend_lists_only_drawn_intervals(seeds, tmp_path):
    def mse(cell):
        return {2: 1, 4: 0.04 * 2 ** ((100 + cell["seed"] - cell["phi"]) / 10), 8: 1e-4}[cell["n"]]

    run = made_up(tmp_path, tiny(phi="30,90,180", n="2,4,8", seeds=seeds), mse)
    figure = run.figures()["phase-diagram"]
    (ax,) = [ax for ax in figure.axes if ax.get_title() == "phase"]
    assert [marker_positions(ax, marker) for marker in "^sv"] == [[0.5], [1.5], [2.5]]
    assert {"critical φ: loss_ood < 0.01", "already met", "never met"} <= set(legend_of(figure))
    row = run.boundary().query("along == 'phi' and criterion == 'threshold' and n == 4").iloc[0]
    is_drawn = any(isinstance(artist, LineCollection) for artist in ax.collections)
    assert is_drawn == ("95% interval" in legend_of(figure)) == (not math.isnan(row["low"]))


def test_boundaries_along_two_axes_never_share_a_panel(tmp_path, no_figures):
    run = made_up(tmp_path, tiny(Plain, k="1,2", width="8,16", seeds=3, evals=15), loss)
    run.plot(along="step,k")
    figure = run.chart("parameters", "critical", table="boundary", lines="k")
    assert sorted(ax.get_title() for ax in figure.axes) == ["along = k", "along = step"]
