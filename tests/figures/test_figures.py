import numpy as np
import pytest
from matplotlib.collections import QuadMesh
from matplotlib.figure import Figure

from fasticl.figures import render
from tests.helpers import tiny, train


def test_every_figure_names_its_preset(small_run):
    figures = small_run.figures()
    assert list(figures) == ["phase-diagram", "loss-vs-delta"]
    for figure in figures.values():
        assert isinstance(figure, Figure)
        assert figure.get_suptitle().startswith("laptop preset")


def test_the_diagram_shows_each_cells_phase_the_interval_and_disagreement(small_run):
    scores = small_run.table("scores")
    threshold = scores.query("phi == 90 and n > 4")["loss_ood"].mean() * 1.0001  # between that cell's two seeds
    table, figure = small_run.phases(threshold), small_run.figures(threshold)["phase-diagram"]
    (ax,) = [ax for ax in figure.axes if ax.get_title() == "phase"]
    (mesh,) = [artist for artist in ax.collections if isinstance(artist, QuadMesh)]
    names = np.array(["out-of-distribution", "in-distribution", "in-weights"])
    assert (
        names[mesh.get_array().astype(int)].tolist()
        == table.pivot(index="phi", columns="n", values="phase").to_numpy().tolist()
    )
    assert len(ax.lines[0].get_xdata()) == (table["agreeing"] < 2).sum() > 0
    assert ax.containers[0].has_yerr


@pytest.mark.parametrize(
    "sweep",
    [
        {},
        dict(phi="30,60"),
        dict(n="2,inf"),
        dict(lr="1e-3,2e-3", clip="0,1"),
        dict(phi="30,60", n="2,4", schedule="linear,cosine"),
    ],
)
def test_any_sweep_can_be_drawn(sweep, tmp_path):
    run = train(tiny(**sweep), tmp_path)
    figure = run.figures()["phase-diagram"]
    meshes = [ax.collections[0] for ax in figure.axes if ax.get_xlabel() and not ax.get_title().startswith("loss")]
    assert sum(mesh.get_array().count() for mesh in meshes) == len(run.phases())
    assert render(figure, "png", 40)


def test_a_run_opens_as_an_xarray_dataset(small_run):
    data = small_run.to_xarray()
    assert dict(data.sizes) == dict(phi=3, n=2, seed=2, delta=13)
    (expected,) = small_run.results().query("phi == 90 and n == 4 and seed == 1 and delta == 175")["mse"]
    assert data["mse"].sel(phi=90, n=4, seed=1, delta=175) == expected
