"""A figure shows all its data legibly, or is refused with the option that narrows it."""

import math
import re
import shlex

import numpy as np
import pytest

import fasticl
from fasticl.errors import SettingsError
from fasticl.figures import layout
from fasticl.figures.attention import draw_attention
from fasticl.figures.text import text_diagram
from tests.helpers import cli, tiny
from tests.made_up import Plain, made_up


def panels_of(figure):
    return [ax for ax in figure.axes if ax.get_label() != "<colorbar>"]


def points_in_view(ax):
    """Returns the finite points of a panel's lines that lie within its limits."""
    (left, right), (bottom, top) = ax.get_xlim(), ax.get_ylim()
    points = [tuple(point) for line in ax.lines for point in line.get_xydata()]
    return sorted((x, y) for x, y in points if left <= x <= right and bottom <= y <= top)


def sloping(cell):
    return 8 * (1 + cell["delta"]) / (cell["phi"] * cell["n"]) * (1 + cell["seed"] / 2)


@pytest.fixture(scope="module")
def main_grid(tmp_path_factory):
    return made_up(tmp_path_factory.mktemp("main"), tiny(phi="15:180:15", n="4:2048"), sloping)


def test_the_standard_figures_of_the_main_grid_are_complete_and_legible(main_grid):
    figures = main_grid.figures()
    assert list(figures) == ["phase-diagram", "loss-vs-delta"]
    drawn = [point for ax in panels_of(figures["loss-vs-delta"]) for point in points_in_view(ax)]
    assert sorted(drawn) == sorted(map(tuple, main_grid.results()[["delta", "mse"]].to_numpy()))
    assert all(layout.is_legible(figure, panels_of(figure)) for figure in figures.values())


def test_every_line_and_column_is_drawn_in_a_distinct_style(tmp_path):
    columns = ["loss", *"abcdefg"]
    run = made_up(tmp_path, tiny(Plain, k="1:32:1", lr="1,2"), lambda cell: dict.fromkeys(columns, cell["k"]))
    (ax,) = panels_of(run.chart("lr", "loss", lines="k", caption=False))
    assert sorted(line.get_ydata()[0] for line in ax.lines) == list(range(1, 33))
    assert len({tuple(line.get_color()) for line in ax.lines}) == 32
    figure = run.chart("k", columns, where={"lr": 1})
    assert len(figure.axes[0].lines) == 8
    assert [text.get_text() for text in figure.legends[0].get_texts()] == columns[1:]


def follow_the_advice(run, words):
    """Checks that the command is refused, and that it works with the --where that the error suggests."""
    refusal = cli(f"plot {words}", run.path)
    assert refusal.exit_code and not (run.path / "chart.png").exists()
    advice = re.search(r"as with (--where .*)\.", " ".join(refusal.output.split()))[1]
    assert cli(f"plot {words} {advice}", run.path).exit_code == 0


def test_too_many_panels_are_refused_with_an_option_that_works(tmp_path):
    follow_the_advice(made_up(tmp_path, tiny(Plain, k="1:7:1", lr="1:7:1", clip="1,2")), "--x clip --y loss")


def test_too_many_named_lines_are_refused_with_an_option_that_works(tmp_path):
    grid = tiny(Plain, kind=",".join("abcdefg"), k="1,2,3", clip="1,2")
    follow_the_advice(made_up(tmp_path, grid), "--x clip --y loss --lines kind,k")


def test_a_chart_that_does_not_fit_its_size_is_refused_with_an_option_that_works(tmp_path):
    follow_the_advice(made_up(tmp_path, tiny(Plain, k="1:9:1", lr="1,2")), "--x lr --y loss --size 3.5x2.5")


def test_a_standard_figure_that_is_too_large_warns_with_a_command_that_draws_a_part(tmp_path):
    run = made_up(tmp_path / "a run", tiny(Plain, k="1,2", lr="1,2", clip="1:7:1", eps="1:7:1"))
    with pytest.warns(UserWarning) as caught:
        assert not run.figures()
    lines = {str(warning.message).split("'")[1]: str(warning.message) for warning in caught}
    assert lines.keys() == {"phase-diagram", "loss"} and not any("\n" in line for line in lines.values())
    for line in lines.values():
        assert cli("plot", *shlex.split(line.split("fasticl plot ")[1])).exit_code == 0


def test_the_diagram_has_every_panel(tmp_path):
    run = made_up(tmp_path, tiny(phi="30,60", n="2,4", lr="1:14:1"))
    assert [ax.get_title() for ax in run.figures()["phase-diagram"].axes] == [f"lr = {lr}" for lr in range(1, 15)]
    assert re.findall(r"lr = (\d+)", text_diagram(run.data, False, 80)) == [str(lr) for lr in range(1, 15)]


def test_a_narrow_terminal_shows_every_configuration(main_grid):
    _, *lines, _ = text_diagram(main_grid.data, False, 30).splitlines()
    assert len(re.findall(r"\b[OIWU]\b", "\n".join(lines))) == 120
    assert max(map(len, lines)) <= 30


def test_the_attention_figure_shows_every_head(main_grid):
    maps = np.random.default_rng(0).random((3, 6, 4, 4))
    figure = draw_attention(main_grid.data, list(maps), {}, None)
    np.testing.assert_array_equal([ax.images[0].get_array() for ax in panels_of(figure)], maps.reshape(18, 4, 4))


def test_log_scales_keep_a_zero_and_an_exact_baseline_in_view(tmp_path):
    values = {"loss": 0.5, "loss_exact": 1e-14, "loss_wild": 1e4}
    run = made_up(tmp_path, tiny(Plain, k="0,1,10,100,1000"), lambda cell: values)
    (ax,) = run.chart("k", list(values), log_x=True).axes
    assert len(points_in_view(ax)) == 15
    across = ax.transData.transform([(k, 1) for k in (1, 10, 100, 1000)])[:, 0]
    assert np.diff(across) == pytest.approx(np.diff(across)[0])


def test_a_cell_that_lacks_the_setting_on_x_is_still_drawn(tmp_path):
    run = made_up(tmp_path, tiny(Plain, schedule="constant,linear", decay="0.2,0.4"), lambda cell: 2)
    (ax,) = run.chart("decay", "loss", lines="schedule").axes
    assert [label.get_text() for label in ax.get_xticklabels()] == ["0.2", "0.4", "n/a"]
    assert points_in_view(ax) == [(0, 2), (1, 2), (2, 2)]


def test_a_point_between_two_gaps_has_a_marker(tmp_path):
    run = made_up(
        tmp_path, tiny(Plain, k="1:20:1"), lambda cell: {"loss": 1, "a": math.nan if cell["k"] in (4, 6) else 1}
    )
    (line,) = run.chart("k", "a").axes[0].lines
    assert line.get_marker() == "o" and line.get_xdata()[line.get_markevery()].tolist() == [5]


def test_every_name_on_an_axis_has_its_label(tmp_path):
    kinds = [f"kind-{letter}" for letter in "abcdefghijklmnopqrstuvwxyz"]
    figure = made_up(tmp_path, tiny(Plain, kind=kinds, k="1,2")).chart("kind", "k", colour="loss")
    assert layout.is_legible(figure, panels_of(figure))
    assert [label.get_text() for label in figure.axes[0].get_xticklabels()] == kinds


@pytest.mark.parametrize("caption", [True, False])
@pytest.mark.parametrize(
    "keys",
    [
        dict(x="delta", y="mse", lines="phi", where={"n": 4}),
        dict(x="n", y="mse", lines="phi,delta", where={"phi": [30, 60, 90], "delta": [0, 175]}),
        dict(x="n", y="phi", colour="mse", where={"delta": 0}),
        dict(x="n", y="phi", colour="phase", table="phases"),
        dict(x="n", y="critical", lines="criterion", table="boundary"),
    ],
    ids=str,
)
def test_in_one_column_of_a_paper_the_data_has_most_of_the_width(keys, caption, main_grid):
    figure = main_grid.chart(**keys, size="3.5x2.5", caption=caption)
    main_grid.data.folder.write_view(type(main_grid.data.view)())  # the folder is shared, so clear its stored chart
    (ax,) = panels_of(figure)
    width, height = ax.bbox.size / figure.dpi
    assert figure.get_size_inches().tolist() == [3.5, 2.5] and width > 2.1 and height > 0.9
    assert figure.bbox_inches.padded(0.01).contains(*figure.get_tightbbox().max)
    assert not any(legend.get_window_extent().overlaps(ax.get_tightbbox()) for legend in figure.legends)


def test_a_heat_map_refuses_a_second_y_that_it_would_not_show(main_grid):
    with pytest.raises(SettingsError, match="one column as y"):
        main_grid.chart("n", "phi,delta", colour="mse")


def test_models_that_learned_nothing_get_their_own_colour_where_they_are_the_majority(tmp_path, monkeypatch):
    grid = fasticl.Grid("markov", model="gru", preset="laptop", n="2,4", seeds=3, steps=2, evals=2, test_prompts=4)
    run = fasticl.train(grid, tmp_path, backend="reference", draw=False, quiet=True)
    table = run.data.table("training")
    frame = table.frame
    frame["nearest"] = np.where((frame["step"] == 2) | ((frame["seed"] == 0) & (frame["n"] == 2)), "bigram", None)
    monkeypatch.setattr("fasticl.results.results.Results.table", lambda *_: table)
    figure = run.chart("step", "n", table="training", colour="nearest", where={"test": "fresh"})
    legend, (mesh,) = figure.legends[0], figure.axes[0].collections
    colours = {text.get_text(): patch.get_facecolor() for text, patch in zip(legend.get_texts(), legend.get_patches())}
    assert colours.keys() == {"bigram", "learned nothing"}
    np.testing.assert_allclose(mesh.to_rgba(mesh.get_array()), [[colours["learned nothing"], colours["bigram"]]] * 2)
