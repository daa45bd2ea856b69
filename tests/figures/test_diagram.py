"""The phase diagram's colours, markers and caption."""

import math

import numpy as np
import pytest
from matplotlib.collections import QuadMesh
from matplotlib.colors import to_hex

import fasticl
from fasticl.figures import style
from tests.helpers import tiny
from tests.made_up import made_up


def falling(cell):
    """Returns a loss that falls with phi. At 90°, the two seeds lie on either side of the threshold."""
    return 0.04 * 2 ** ((90 - cell["phi"]) / 10) * (0.5 + 0.9 * cell["seed"]) * (2 if cell["n"] == 4 else 1)


def test_the_diagram_shows_each_phase_and_marks_where_seeds_disagree(tmp_path):
    run = made_up(tmp_path, tiny(phi="30,90,180", n="4,inf", seeds=2), falling)
    table, figures = run.phases(), run.figures()
    assert list(figures) == ["phase-diagram", "loss-vs-delta"]
    assert all(figure.get_suptitle().startswith("laptop preset") for figure in figures.values())
    (ax,) = [ax for ax in figures["phase-diagram"].axes if ax.get_title() == "phase"]
    (mesh,) = [artist for artist in ax.collections if isinstance(artist, QuadMesh)]
    names = np.array(["out-of-distribution", "in-distribution", "in-weights"])
    expected = table.pivot(index="phi", columns="n", values="phase").to_numpy()
    assert names[mesh.get_array().astype(int)].tolist() == expected.tolist()
    assert len(ax.lines[0].get_xdata()) == (table["agreeing"] < 2).sum() == 1


def test_a_diverged_configuration_has_a_distinct_colour(tmp_path):
    run = made_up(tmp_path, tiny(phi="30,90"), lambda cell: math.nan if cell["phi"] == 30 else 1)
    ax = run.figures()["phase-diagram"].axes[0]
    assert ax.collections[0].get_array().mask.ravel().tolist() == [True, False]
    assert to_hex(ax.get_facecolor()) == style.NO_VALUE


def test_the_caption_gives_each_models_size(tmp_path):
    grid = fasticl.Grid(model="transformer,mamba", preset="laptop")
    caption = " ".join(made_up(tmp_path, grid).figures()["phase-diagram"].get_suptitle().split())
    for cell in grid.cells:
        described = caption.split(f"{cell['model']} (")[1].split(")")[0].split(", ")
        assert {f"width = {cell['width']}", f"parameters = {cell.model.size}"} <= set(described)


@pytest.mark.renders
@pytest.mark.parametrize(
    "sweep",
    [
        {},
        dict(n="2,inf"),
        dict(lr="1e-3,2e-3", clip="0,1"),
        dict(phi="30,60", n="2,4", schedule="linear,constant", decay="0.2,0.4"),
    ],
)
def test_any_sweep_can_be_drawn(sweep, tmp_path):
    run = made_up(tmp_path, tiny(**sweep), falling)
    figure = run.figures()["phase-diagram"]
    meshes = [ax.collections[0] for ax in figure.axes if ax.get_xlabel() and not ax.get_title().startswith("loss")]
    assert sum(mesh.get_array().count() for mesh in meshes) == len(run.phases())
    assert style.render(figure, "png", 40).startswith(b"\x89PNG")
