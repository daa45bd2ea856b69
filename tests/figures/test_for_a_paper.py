"""Chart options for a paper: labels, scales, size, a line for each seed, and categorical colours."""

import shutil

import numpy as np
import pytest

import fasticl
from fasticl.errors import SettingsError
from fasticl.settings.schema import distance_columns
from tests.helpers import cli, stored


@pytest.fixture
def run(small_run, tmp_path):
    return fasticl.Run(shutil.copytree(small_run.path, tmp_path / "copy"))


def test_plot_applies_its_label_scale_size_caption_and_each_seed_options(run):
    words = "plot --x phi --y mse --lines n --where delta=175 --x-label '$ cap' --y-label error --log-x --no-log-y"
    assert cli(f"{words} --size 3.5x2.5 --no-caption --each-seed --name mine", run.path).exit_code == 0
    figure = fasticl.Run(run.path).figures()["mine"]
    (ax,) = figure.axes
    assert (ax.get_xlabel(), ax.get_ylabel(), ax.get_xscale(), ax.get_yscale()) == (r"\$ cap", "error", "log", "linear")
    assert (figure.get_size_inches().tolist(), figure.get_suptitle()) == ([3.5, 2.5], "")
    by_seed = run.results().query("delta == 175").groupby(["n", "seed"])["mse"].agg(list).tolist()
    assert [line.get_ydata().tolist() for line in ax.lines] == by_seed and not ax.collections


@pytest.mark.parametrize("size", ["3", "0x2", "100x2", "3inx2in"])
def test_a_size_that_cannot_be_drawn_is_refused(size, run):
    with pytest.raises(SettingsError, match="size"):
        run.chart("phi", "mse", size=size)


def test_a_categorical_column_is_coloured_by_its_commonest_value_among_the_seeds(run):
    table = run.evaluate(tasks="pool", context=2, baselines=["least_squares", "in_cap_bound", "dmmse"])
    figure = run.chart("n", "phi", table="eval", colour="nearest")
    (ax,) = figure.axes
    order = [*distance_columns(table.columns), "learned nothing"]
    drawn = np.array(order)[ax.collections[0].get_array().astype(int)].ravel()
    seeds = table.fillna({"nearest": "learned nothing"}).groupby(["phi", "n"])["nearest"].agg(set).tolist()
    assert all(name in names for name, names in zip(drawn, seeds, strict=True))
    assert len(ax.lines[0].get_xdata()) == sum(len(names) > 1 for names in seeds)
    assert len(figure.legends[0].get_patches()) == len(set(drawn))


def test_the_phases_can_be_drawn_as_a_chart(run):
    figure = run.chart("n", "phi", table="phases", colour="phase", size=[4, 3], caption=False)
    labels = set(run.phases()["phase"].replace("unsettled", "not converged"))
    assert {text.get_text() for text in figure.legends[0].get_texts()} == labels


def test_a_new_chart_is_added_to_an_existing_report(run):
    page = run.report()
    run.chart("phi", "mse", name="for-the-paper", where={"delta": 0})
    assert '"for-the-paper"' in page.read_text()


def test_the_full_loss_table_has_every_step(run):
    table = run.table("full-loss").query("phi == 30 and n == 4 and seed == 0")
    assert table["step"].tolist() == list(range(1, 201))
    assert table["loss"].tolist() == stored(run)[run.data.cell_ids[0]][1]["losses"].tolist()
