"""The modules of the compiler's tests train on the fake device as in a plain loop on the CPU."""

import pytest

from fasticl.errors import UserCodeError
from tests.compiler.habits import HABITS, Habitual
from tests.compiler.test_random_modules import MODULES, AnySuccessor, AnySums, must_be_refused, random_settings
from tests.device.worker import as_the_gpu, in_worker, path_of
from tests.helpers import train
from tests.plain_loop import assert_as_in_a_plain_loop, grid_of

pytestmark = pytest.mark.slow


def train_and_compare(grid, folder):
    """Returns the backend that trained the grid's cell, and the reason for any fallback."""
    stays = "TiedByStorage" in grid.cells[0]["habits"]  # no move to another device keeps that tie
    with as_the_gpu(is_used=not stays):
        run = train(grid, folder, "auto")
    assert_as_in_a_plain_loop(run, grid.cells[0])
    backend, reason = path_of(run)
    assert reason.endswith("on the CPU") == stays, reason
    return backend, reason


@pytest.mark.parametrize("habit", HABITS)
@in_worker
def test_a_habit_trains_as_in_a_plain_loop_or_is_refused(habit, tmp_path):
    if (on_cpu := HABITS[habit][1]) is None:
        with pytest.raises(UserCodeError), as_the_gpu():
            train(grid_of(Habitual, habits=habit), tmp_path, "auto")
    else:
        backend, reason = train_and_compare(grid_of(Habitual, habits=habit, steps=5), tmp_path)
        assert backend == ("plain" if on_cpu == "plain" else "reference"), reason


@pytest.mark.parametrize("number", range(MODULES))
@in_worker
def test_a_random_module_trains_as_in_a_plain_loop_or_is_refused(number, tmp_path):
    settings = random_settings(number)
    try:
        train_and_compare(grid_of(Habitual, AnySuccessor if settings["symbols"] else AnySums, **settings), tmp_path)
    except UserCodeError:
        if not must_be_refused(settings):
            raise
