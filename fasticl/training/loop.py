"""Takes one stack of cells from wherever their files stand to the end: steps, tests, snapshots and checkpoints."""

import time
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from fasticl.backends.plain import PlainStack
from fasticl.backends.stack import Engine, Stack
from fasticl.grid.cell import Cell
from fasticl.training.cell_progress import CellProgress
from fasticl.training.evaluation import evaluate_stack
from fasticl.training.worker import Callback, WorkerConfig
from fasticl.training.writer import Write, at_once


class _StoppedError(Exception):
    """Ends a test early."""


def train_stack(
    stack: Stack, cells: Sequence[Cell], config: WorkerConfig, callback: Callback, write: Write = at_once
) -> None:
    """Returns when every cell is finished, or soon after `watch.stop` is set, with checkpoints handed to `write`.

    A cell that this stack turns out to be wrong for is finished in a plain loop.
    """
    with stack.timing("files"):  # by seed, so that cells that start from the same weights make them once
        trainees = [CellProgress(cell, config.folder) for cell in sorted(cells, key=lambda cell: cell["seed"])]
    _TrainingLoop(stack, config, callback, write).train(trainees)
    for trainee in trainees:
        if trainee.training and not callback.stop.is_set():
            plain = PlainStack(
                Engine("plain", stack.engine.device, why=trainee.plain_cause, fallback=True), trainee.cell
            )
            plain.seconds = stack.seconds
            callback.log(f"A cell of {trainee.cell['model']} goes to {plain.engine.path}: {trainee.plain_cause}.")
            _TrainingLoop(plain, config, callback, write).train([trainee])


def _check_stop(callback: Callback) -> None:
    if callback.stop.is_set():
        raise _StoppedError


class _TrainingLoop(NamedTuple):
    stack: Stack
    config: WorkerConfig
    callback: Callback
    write: Write

    def train(self, waiting: list[CellProgress]) -> None:
        stack = self.stack
        stack.between_pieces = partial(_check_stop, self.callback)
        while (waiting := [trainee for trainee in waiting if trainee.fits(stack)]) and not self.callback.stop.is_set():
            # A kill can leave a stack's files at different steps. Those behind catch up, and then all go on together.
            steps = sorted({trainee.record.step for trainee in waiting} | {waiting[0].cell["steps"]})
            group = [trainee for trainee in waiting if trainee.record.step == steps[0]]
            stack.load(*zip(*((trainee.cell, trainee.state, trainee.extra_state) for trainee in group)))
            self._train_group(dict(enumerate(group)), steps[0], steps[min(1, len(steps) - 1)])
            for index, trainee in enumerate(group):
                if trainee.fits(stack):
                    trainee.leave(stack, index)

    def _train_group(self, group: dict[int, CellProgress], step: int, stop: int) -> None:
        """The trainees are keyed by their places in the stack."""
        stack, halt = self.stack, step
        first, saved_at, stride = group[0].cell.first_step, time.monotonic(), 1
        halts = iter(sorted({stop}.union(*(trainee.tests | trainee.snapshots for trainee in group.values()))))
        self._begin(group, step)
        while step < stop and (group := {index: trainee for index, trainee in group.items() if trainee.fits(stack)}):
            if any(trainee.untested for trainee in group.values()):
                return
            while halt <= step:
                halt = next(halts)
            began = time.monotonic()
            losses = stack.advance(first + step, first + min(halt, step + stride)).numpy()
            step += losses.shape[1]
            # Aim at a quarter of a second a call, so that Ctrl-C and checkpoints never wait long.
            stride = max(1, int(0.25 * losses.shape[1] / max(time.monotonic() - began, 1e-6)))
            stopping = self.callback.stop.is_set()
            due = stopping or step == stop or time.monotonic() - saved_at >= self.config.checkpoint_seconds
            for index, trainee in group.items():
                trainee.took(stack, index, losses[index])
            self._arrive(group, step, due)
            saved_at = time.monotonic() if due else saved_at  # after the save, which may outlast the interval
            if stopping:
                return

    def _begin(self, group: dict[int, CellProgress], step: int) -> None:
        """Does what is due before the next step: a snapshot of the start, or a test that was interrupted."""
        for index, trainee in group.items():
            if step == 0 and 0 in trainee.snapshots:
                trainee.snapshot(self.config, self.stack, index, self.write)
        self._arrive({index: trainee for index, trainee in group.items() if trainee.untested}, step, True)

    def _arrive(self, group: dict[int, CellProgress], step: int, save: bool) -> None:
        """Does what is due at the step that these cells have reached."""
        stack, config = self.stack, self.config
        group = {index: trainee for index, trainee in group.items() if not trainee.must_leave(stack)}
        for trainee in group.values():
            trainee.conclude()
        self._test({index: trainee for index, trainee in group.items() if trainee.untested}, step)
        with stack.timing("files"):
            for index, trainee in group.items():
                if not trainee.must_leave(stack):
                    if trainee.record.step in trainee.snapshots and trainee.record.state != "diverged":
                        trainee.snapshot(config, stack, index, self.write)
                    if save or trainee.untested or not trainee.training:
                        trainee.save(config, stack, index, self.write)
                    self._report(trainee)

    def _test(self, due: dict[int, CellProgress], step: int) -> None:
        losses = {index: trainee.losses for index, trainee in due.items()}
        try:
            with self.stack.timing("evaluation"):
                for index, outcome in evaluate_stack(self.stack, losses, step, self.config.tests_version):
                    due[index].was_evaluated(self.stack, index, outcome)
        except _StoppedError:
            for trainee in due.values():
                if trainee.untested:
                    trainee.record.state = "training"

    def _report(self, trainee: CellProgress) -> None:
        """A cell counts as finished once its file is written."""
        report = partial(self.callback.reached, trainee.cell, trainee.record.step, not trainee.training)
        (at_once if trainee.training else self.write)(report)
