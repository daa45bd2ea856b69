"""The training loop of one stack: it takes the steps, and evaluates, snapshots and checkpoints the cells when due."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from fasticl.backends.plain import PlainStack
from fasticl.backends.stack import Engine, Stack
from fasticl.grid.cell import Cell
from fasticl.training.cell_progress import CellProgress
from fasticl.training.evaluation import evaluate_stack, try_evaluation
from fasticl.training.worker import Callback, Report, WorkerConfig
from fasticl.training.writer import Write, at_once

_EVALUATION_SECONDS = 5.0  # an evaluation brings a checkpoint forward, so that it can be read, but at most this often


class _StoppedError(Exception):
    """Raised to interrupt an evaluation when the run is told to stop."""


def train_stack(
    stack: Stack, cells: Sequence[Cell], config: WorkerConfig, callback: Callback, write: Write = at_once
) -> None:
    """Trains the cells in the stack, each from its checkpoint if it has one.

    It returns when every cell is finished, or soon after `callback.stop` is set, with the checkpoints handed to
    `write`. A cell that this stack turns out to be unable to train is finished in a plain PyTorch loop.
    """
    with stack.timing("files"):  # sorted by seed, so that initial weights that cells share are computed once
        progresses = [CellProgress(cell, config.folder) for cell in sorted(cells, key=lambda cell: cell["seed"])]
    _TrainingLoop(stack, config, callback, write).train(progresses)
    for progress in progresses:
        if progress.training and not callback.stop.is_set():
            plain = PlainStack(
                Engine("plain", stack.engine.device, why=progress.plain_cause, fallback=True), progress.cell
            )
            plain.seconds = stack.seconds
            callback.log(
                f"A cell of {progress.cell['model']} falls back to {plain.engine.path}: {progress.plain_cause}."
            )
            _TrainingLoop(plain, config, callback, write).train([progress])


def _check_stop(callback: Callback) -> None:
    if callback.stop.is_set():
        raise _StoppedError


class _TrainingLoop(NamedTuple):
    """Trains cells in one stack. A `group` maps each cell's index in the stack to its progress."""

    stack: Stack
    config: WorkerConfig
    callback: Callback
    write: Write

    def train(self, waiting: list[CellProgress]) -> None:
        """Trains the cells until each is finished or needs a plain loop, or the run is told to stop."""
        stack = self.stack
        stack.between_pieces = partial(_check_stop, self.callback)
        while (waiting := [each for each in waiting if each.can_train_in(stack)]) and not self.callback.stop.is_set():
            # A kill can leave the checkpoints at different steps. The cells that are behind catch up with the others.
            steps = sorted({progress.record.step for progress in waiting} | {waiting[0].cell["steps"]})
            group = [progress for progress in waiting if progress.record.step == steps[0]]
            stack.load(*zip(*((progress.cell, progress.state, progress.extra_state) for progress in group)))
            if stack.engine.device != "cpu":  # on the CPU, creating the grid has already tried an evaluation
                with suppress(_StoppedError), stack.timing("evaluation"):
                    try_evaluation(stack)
            self._train_group(dict(enumerate(group)), steps[0], steps[min(1, len(steps) - 1)])
            for index, progress in enumerate(group):
                if progress.can_train_in(stack):
                    progress.unload(stack, index)

    def _train_group(self, group: dict[int, CellProgress], step: int, stop: int) -> None:
        """Trains the loaded cells from `step` to `stop`, pausing at each evaluation and snapshot."""
        stack, next_pause = self.stack, step
        first, saved_at, stride = group[0].cell.first_step, time.monotonic(), 1
        pauses = iter(sorted({stop}.union(*(each.evaluation_steps | each.snapshot_steps for each in group.values()))))
        self._before_steps(group, step)
        while step < stop and (group := {index: each for index, each in group.items() if each.can_train_in(stack)}):
            if any(progress.needs_evaluation for progress in group.values()):  # an evaluation was interrupted
                return
            while next_pause <= step:
                next_pause = next(pauses)
            began = time.monotonic()
            losses = stack.advance(first + step, first + min(next_pause, step + stride)).numpy()
            step += losses.shape[1]
            # Aim at a quarter of a second a call, so that Ctrl-C and checkpoints never wait long.
            stride = max(1, int(0.25 * losses.shape[1] / max(time.monotonic() - began, 1e-6)))
            stopping = self.callback.stop.is_set()
            is_evaluated = any(step in progress.evaluation_steps for progress in group.values())
            interval = min(self.config.checkpoint_seconds, _EVALUATION_SECONDS if is_evaluated else math.inf)
            save_due = stopping or step == stop or time.monotonic() - saved_at >= interval
            for index, progress in group.items():
                progress.record_losses(stack, index, losses[index])
            self._after_steps(group, step, save_due)
            saved_at = time.monotonic() if save_due else saved_at  # after the save, which may outlast the interval
            if stopping:
                return

    def _before_steps(self, group: dict[int, CellProgress], step: int) -> None:
        """Does what is due before the first step: a snapshot of the initial weights, or an interrupted evaluation."""
        for index, progress in group.items():
            if step == 0 and 0 in progress.snapshot_steps:
                progress.snapshot(self.config, self.stack, index, self.write)
        interrupted = {index: progress for index, progress in group.items() if progress.needs_evaluation}
        self._after_steps(interrupted, step, save=True)

    def _after_steps(self, group: dict[int, CellProgress], step: int, save: bool) -> None:
        """Evaluates, snapshots and saves the cells as is due at `step`. With `save`, every cell gets a checkpoint."""
        stack, config = self.stack, self.config
        group = {index: progress for index, progress in group.items() if not progress.needs_plain_loop(stack)}
        for progress in group.values():
            progress.mark_if_done()
        self._evaluate({index: progress for index, progress in group.items() if progress.needs_evaluation}, step)
        with stack.timing("files"):
            for index, progress in group.items():
                if not progress.needs_plain_loop(stack):
                    if progress.record.step in progress.snapshot_steps and progress.record.state != "diverged":
                        progress.snapshot(config, stack, index, self.write)
                    if save or progress.needs_evaluation or not progress.training:
                        progress.save(config, stack, index, self.write)
                    self._report(progress)

    def _evaluate(self, due: dict[int, CellProgress], step: int) -> None:
        """Evaluates the cells. If that is interrupted, a cell that has no result yet does not count as done."""
        losses = {index: progress.losses for index, progress in due.items()}
        try:
            with self.stack.timing("evaluation"):
                for index, evaluation in evaluate_stack(self.stack, losses, step, self.config.tests_version):
                    due[index].record_evaluation(self.stack, index, evaluation)
        except _StoppedError:
            for progress in due.values():
                if progress.needs_evaluation:
                    progress.record.state = "training"

    def _report(self, progress: CellProgress) -> None:
        """Reports a cell's progress. A finished cell is reported only after its file has been written."""
        step, evaluations = progress.record.step, list(progress.record.tests)
        report = partial(
            self.callback.reached,
            progress.cell,
            Report(step, not progress.training, progress.losses[:step], evaluations),
        )
        (at_once if progress.training else self.write)(report)
