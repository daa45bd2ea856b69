"""Takes one stack of cells from wherever their files stand to the end: steps, tests, snapshots and checkpoints."""

import time
from collections.abc import Sequence

from fasticl.backends.plain import PlainStack
from fasticl.backends.stack import Engine, Stack
from fasticl.grid.cell import Cell
from fasticl.training.orders import Orders, Watch
from fasticl.training.trainee import Trainee


class _StoppedError(Exception):
    """Ends a test early."""


def train_stack(stack: Stack, cells: Sequence[Cell], orders: Orders, watch: Watch) -> None:
    """Returns when every cell is finished, or soon after `watch.stop` is set, with checkpoints written.

    A cell that this stack turns out to be wrong for is finished in a plain loop.
    """
    with stack.timing("files"):
        trainees = [Trainee(cell, orders.folder) for cell in cells]
    _train_together(stack, trainees, orders, watch)
    for trainee in trainees:
        if trainee.training and not watch.stop.is_set():
            plain = PlainStack(
                Engine("plain", stack.engine.device, why=trainee.plain_cause, fallback=True), trainee.cell
            )
            plain.seconds = stack.seconds
            watch.say(f"A cell of {trainee.cell['model']} goes to {plain.engine.path}: {trainee.plain_cause}.")
            _train_together(plain, [trainee], orders, watch)


def _train_together(stack: Stack, waiting: list[Trainee], orders: Orders, watch: Watch) -> None:
    while (waiting := [trainee for trainee in waiting if trainee.fits(stack)]) and not watch.stop.is_set():
        # A kill can leave a stack's files at different steps. Those behind catch up, and then all go on together.
        steps = sorted({trainee.record.step for trainee in waiting} | {waiting[0].cell["steps"]})
        group = [trainee for trainee in waiting if trainee.record.step == steps[0]]
        stack.load(*zip(*((trainee.cell, trainee.state, trainee.rest) for trainee in group)))
        _train_group(stack, group, steps[min(1, len(steps) - 1)], orders, watch)
        for index, trainee in enumerate(group):
            if trainee.fits(stack):
                trainee.leave(stack, index)


def _begin(stack: Stack, group: list[Trainee], orders: Orders, watch: Watch) -> None:
    """Does what is due before the next step: a snapshot of the start, or a test that was interrupted."""

    def check_stop() -> None:
        if watch.stop.is_set():
            raise _StoppedError

    stack.between_pieces = check_stop
    for index, trainee in enumerate(group):
        if trainee.record.step == 0 and 0 in trainee.snapshots:
            trainee.snapshot(orders, stack, index)
        if trainee.untested:
            _arrive(stack, index, trainee, True, orders, watch)


def _train_group(stack: Stack, group: list[Trainee], stop: int, orders: Orders, watch: Watch) -> None:
    step = halt = group[0].record.step
    _begin(stack, group, orders, watch)
    first, saved_at, stride = group[0].cell.first_step, time.monotonic(), 1
    halts = iter(sorted({stop}.union(*(trainee.tests | trainee.snapshots for trainee in group))))
    while step < stop and any(t.fits(stack) for t in group) and not any(t.untested and t.fits(stack) for t in group):
        while halt <= step:
            halt = next(halts)
        began = time.monotonic()
        losses = stack.advance(first + step, first + min(halt, step + stride))
        step += losses.shape[1]
        # Aim at a quarter of a second a call, so that Ctrl-C and checkpoints never wait long.
        stride = max(1, int(0.25 * losses.shape[1] / max(time.monotonic() - began, 1e-6)))
        stopping = watch.stop.is_set()
        due = stopping or step == stop or time.monotonic() - saved_at >= orders.checkpoint_seconds
        saved_at = time.monotonic() if due else saved_at
        for index, trainee in enumerate(group):
            if trainee.fits(stack):
                trainee.took(stack, index, losses[index])
                _arrive(stack, index, trainee, due, orders, watch)
        if stopping:
            return


def _arrive(stack: Stack, index: int, trainee: Trainee, save: bool, orders: Orders, watch: Watch) -> None:
    """Does what is due at the step that a cell has reached."""
    if trainee.must_leave(stack):
        return
    trainee.conclude()
    if trainee.untested:
        try:
            with stack.timing("evaluation"):
                trainee.test(orders, stack, index)
        except _StoppedError:
            trainee.record.state, save = "training", True
    record = trainee.record
    if trainee.must_leave(stack):
        return
    with stack.timing("files"):
        if record.step in trainee.snapshots and record.state != "diverged":
            trainee.snapshot(orders, stack, index)
        if save or not trainee.training:
            trainee.save(orders, stack, index)
    watch.reached(trainee.cell, record.step, not trainee.training)
