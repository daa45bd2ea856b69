import math

import numpy as np
import pytest

import fasticl
from fasticl.settings.catalog import SETTINGS


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("phi", "15:180:15", tuple(range(15, 181, 15))),
        ("phi", "10:50:15", (10, 25, 40)),
        ("phi", "30, 60°,30.0", (30, 60)),
        ("phi", np.array([30, 60]), (30, 60)),
        ("noise_var", "0.1:0.3:0.1", (0.1, 0.2, 0.3)),
        ("n", "4:2048", tuple(2**i for i in range(2, 12))),
        ("n", "3:20,inf", (3, 6, 12, math.inf)),
        ("n", [4, math.inf, "1e3"], (4, math.inf, 1000)),
        ("class_size", "7-9,4,5-5", ("7-9", 4, 5)),
        ("prefix", "on,OFF", (True, False)),
    ],
)
def test_sweeps(name, given, expected):
    assert SETTINGS[name].values(given) == expected


def test_a_cells_identity_is_its_settings_however_they_are_written():
    def identity(**settings):
        released = dict(band_step=15, embed_dropout=True, test_dropout=False, read_in="plain")
        return fasticl.Grid(preset="paper", **released, **settings).cells[0].id

    assert identity(phi=90, n=16) == identity(num_tasks="16:32", phi="90.0", lr="0.0003") == "8de021492d366114"
    assert identity(phi=90, n=16) != identity(phi=90, n=16, seed=1)


def test_a_setting_that_a_model_lacks_does_not_multiply_its_cells():
    grid = fasticl.Grid(model="transformer,lstm", heads="1,2", preset="laptop")
    assert [(cell["model"], cell.get("heads")) for cell in grid] == [
        ("transformer", 1),
        ("transformer", 2),
        ("lstm", None),
    ]


def test_the_paper_preset_is_the_papers_model():
    (cell,) = fasticl.Grid(preset="paper")
    expected = dict(
        dim=10, examples=50, layers=10, width=128, heads=8, batch=128, steps=58_000, lr=3e-4, schedule="constant"
    )
    assert cell.items() >= expected.items()
