"""`Run.chart` draws the columns of a table as lines or as heat maps."""

import pytest

from tests.helpers import cli, tiny
from tests.made_up import Plain, made_up


def lines_of(figure):
    """Returns the points of each line, by the title of its panel."""
    return {ax.get_title(): [line.get_xydata().tolist() for line in ax.lines] for ax in figure.axes}


def maps_of(figure):
    return {ax.get_title(): ax.collections[0].get_array().tolist() for ax in figure.axes if ax.get_xlabel()}


@pytest.fixture
def run(tmp_path):
    """The test loss is width * lr, plus or minus 1 by the seed. The lower learning rate has the lower training loss."""
    grid = tiny(Plain, width="8,16", heads="width/8", lr="1,2", seeds=2)
    return made_up(tmp_path, grid, lambda c: c["width"] * c["lr"] + 2 * c["seed"] - 1, loss=lambda cell: cell["lr"])


def test_a_derived_setting_can_be_an_axis(run):
    assert lines_of(run.chart("heads", "loss", lines="lr")) == {"": [[[1, 8], [2, 16]], [[1, 16], [2, 32]]]}


def test_the_parameter_count_can_be_an_axis(run):
    sizes = sorted(set(run.table("cells")["parameters"]))
    assert lines_of(run.chart("parameters", "loss", where={"lr": 1})) == {"": [[[sizes[0], 8], [sizes[1], 16]]]}


def test_a_key_that_a_heat_map_cannot_show_gets_panels(run):
    figure = run.chart("width", "model", colour="loss", lines="lr")
    assert maps_of(figure) == {"lr = 1": [[8, 16]], "lr = 2": [[16, 32]]}
    assert [type(figure.axes[0].collections[0].norm).__name__, figure.axes[0].collections[0].cmap.name] == [
        "LogNorm",
        "magma_r",
    ]


@pytest.mark.parametrize("size", [None, (7, 4)])
def test_the_first_of_two_panel_columns_chooses_the_row(tmp_path, size):
    run = made_up(tmp_path, tiny(Plain, width="8,16,32", lr="1,2", layers="1,2"), lambda cell: cell["layers"])
    for panels, shape, second in (["lr", "width"], (2, 3), "width = 16"), (["width", "lr"], (3, 2), "lr = 2"):
        figure = run.chart("layers", "loss", panels=panels, caption=False, **({"size": size} if size else {}))
        assert figure.axes[0].get_gridspec().get_geometry() == shape
        assert second in figure.axes[1].get_title()


def test_a_chart_of_the_tried_table_has_a_panel_for_each_learning_rate(run, no_figures):
    run.plot(best_of="lr")
    assert lines_of(run.chart("width", "loss", table="tried")) == {
        "lr = 1": [[[8, 1], [16, 1]]],
        "lr = 2": [[[8, 2], [16, 2]]],
    }
    best = run.chart("width", "loss")
    assert lines_of(best) == {"": [[[8, 8], [16, 16]]]}
    assert "best lr" in best.get_suptitle()


def test_a_new_chart_is_among_the_figures_of_the_same_run_object(run):
    run.chart("width", "loss", name="mine")
    assert "mine" in run.figures()


def test_a_chart_without_a_caption_still_says_how_many_cells_it_lacks(run):
    assert run.chart("width", "loss", caption=False).get_suptitle() == ""
    run.data.folder.cell(run.data.cell_ids[0]).unlink()
    with pytest.warns(UserWarning, match="not finished"):
        assert run.chart("width", "loss", caption=False, title="Loss").get_suptitle() == "Loss · 1 cell unfinished"


def test_a_named_chart_is_redrawn_when_the_cells_change(run):
    run.chart("width", "loss", name="mine")
    assert b"2 seeds" in (run.path / "mine.png").read_bytes()
    run.remove(seed=1)
    assert b"1 seed" in (run.path / "mine.png").read_bytes()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--y lsos", "Did you mean 'loss'"),
        ("--y test", "holds no numbers"),
        ("--y loss --where lr=7", "No row of results"),
    ],
)
def test_a_chart_that_cannot_be_drawn_is_refused_and_not_stored(words, message, run):
    assert message in cli(f"plot --x width {words}", run.path).output
    assert not run.data.folder.view().charts
