"""A random module either trains as in a plain loop or is refused.

Set FASTICL_MODULES=300 to try 300 modules, which takes about five minutes.
"""

import os
import random

import pytest

from fasticl.errors import UserCodeError
from tests.compiler.habits import HABITS, Habitual
from tests.compiler.pieces import PIECES
from tests.helpers import train
from tests.plain_loop import Successor, Sums, assert_as_in_a_plain_loop, grid_of

MODULES = int(os.environ.get("FASTICL_MODULES", 24))


class AnySums(Sums):
    may_look_ahead = True


class AnySuccessor(Successor):
    may_look_ahead = True


def random_settings(number):
    """Returns a random module's settings. An even `number` uses only layers that need no plain loop."""
    draw = random.Random(number)
    names = [name for name, (_, backend) in HABITS.items() if number % 2 or backend in ("cpu", "reference")]
    return dict(
        habits="+".join(draw.sample(names, draw.randint(1, 3))),
        pieces="+".join(piece.__name__ for piece in draw.choices(PIECES, k=2)),
        width=draw.choice([4, 6, 10]),
        symbols=draw.random() < 0.5,
        seed=draw.randrange(4),
    )


def must_be_refused(settings):
    return any(HABITS[name][1] is None for name in settings["habits"].split("+"))


@pytest.mark.parametrize("number", [pytest.param(n, marks=pytest.mark.slow if n > 1 else ()) for n in range(MODULES)])
def test_a_random_module_trains_as_in_a_plain_loop_or_is_refused(number, tmp_path, record_property):
    settings = random_settings(number)
    try:
        grid = grid_of(Habitual, AnySuccessor if settings["symbols"] else AnySums, **settings)
        run = train(grid, tmp_path, "auto")
    except UserCodeError:
        record_property("backend", "refused")
        assert must_be_refused(settings)
        return
    record_property("backend", run.table("cells")["backend"].item())
    assert_as_in_a_plain_loop(run, grid.cells[0])


def test_fewer_than_one_in_ten_random_modules_may_be_refused():
    assert 0 < sum(must_be_refused(random_settings(number)) for number in range(300)) < 30
