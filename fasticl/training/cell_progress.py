"""One cell in training, between its checkpoints: its record, its tests and its files."""

import dataclasses
import re
from functools import partial

import numpy as np
from numpy.typing import NDArray

from fasticl.backends import compare
from fasticl.backends.stack import Stack, initial_state
from fasticl.grid.cell import Cell, Origin
from fasticl.optimisers.base import TrainingState
from fasticl.settings.setting import format_settings
from fasticl.stacking.extra_state import ExtraState
from fasticl.store.cellfile import Arrays, Record, write_cell
from fasticl.store.folder import Folder
from fasticl.training import checkpoint
from fasticl.training.evaluation import CellEvaluation
from fasticl.training.worker import WorkerConfig
from fasticl.training.writer import Write


def _inherited(cell: Cell, origin: Origin) -> tuple[TrainingState, ExtraState]:
    folder = Folder(origin.folder)
    state, rest = checkpoint.read_state(folder, cell.model, *folder.read_weights(origin.id, None))
    if not origin.optimiser_steps:
        state, rest.moments, rest.updates = TrainingState.of_weights(state.params), {}, {}
    return state, checkpoint.inherited_extra_state(cell.model, rest)


class CellProgress:
    """`plain_cause` says why it can go on only in a plain loop, once that is so."""

    def __init__(self, cell: Cell, folder: Folder) -> None:
        self.cell, self.losses, self._folder = cell, np.empty(cell["steps"], dtype=np.float32), folder
        self.tests, self.snapshots = cell.evaluation_steps(), set(cell.snapshot_steps())
        _, _, record, arrays, _ = folder.read(cell.id)
        if record:
            self.losses[: record.step] = arrays["losses"]
            self._begin(record, *checkpoint.read_state(folder, cell.model, record, arrays))
        else:
            self._begin_afresh()

    def _begin_afresh(self) -> None:
        cell, seed = self.cell, self.cell["seed"]
        tokens, reads, *others = cell.layout if cell.layout.picks else cell.layout[:-1]
        record = Record(cell.id, [tokens, [reads.start, reads.stop, reads.step], *others], [])
        start = (
            _inherited(cell, cell.origin)
            if cell.origin
            else (initial_state(cell.model, seed), cell.model.extra_state(seed))
        )
        self._begin(record, *start)

    def _begin(self, record: Record, state: TrainingState, rest: ExtraState) -> None:
        model = self.cell.model
        self.record, self.state, self.extra_state, self.saved_step = record, state, rest, record.step
        record.parameters = [(parameter.name, list(parameter.shape)) for parameter in model.parameters]
        record.other_weights = model.other_weights
        self.plain_cause = record.fallback if record.backends.endswith("plain") else ""
        self.plain_cause = self.plain_cause or model.why_needs_plain_loop(rest) or ""
        self._stored_extra_state: tuple[ExtraState, Arrays, Arrays] | None = None

    @property
    def training(self) -> bool:
        return self.record.state == "training"

    @property
    def untested(self) -> bool:
        """Whether a test is due at this step. One that was interrupted is still due when the run carries on."""
        tested = any(test["step"] == self.record.step for test in self.record.tests)
        return self.record.step in self.tests and not tested and self.record.state != "diverged"

    def fits(self, stack: Stack) -> bool:
        """Whether it has more to do, and can do that there."""
        return self.training and (not self.plain_cause or stack.engine.backend == "plain")

    def must_leave(self, stack: Stack) -> bool:
        """Whether it has more to do, but only a plain loop can do that."""
        return self.training and not self.fits(stack)

    def leave(self, stack: Stack, index: int) -> None:
        self.state = TrainingState(*(buffer.clone() for buffer in stack.state(index)))
        self.extra_state = stack.extra_state(index) or self.extra_state
        self._note_engine(stack)

    def took(self, stack: Stack, index: int, losses: NDArray[np.float32]) -> None:
        record, bad = self.record, np.flatnonzero(~np.isfinite(losses))
        new = losses[: bad[0]] if len(bad) else losses
        self.losses[record.step : record.step + len(new)] = new
        record.step += len(new)
        if len(bad) and self.cell.pairing.model.code and stack.engine.backend == "cpu":
            # The kernel has stopped short of that step. PyTorch may take it, or say what is wrong.
            self.plain_cause = f"compiled, it is not finite at step {record.step}"
            self.leave(stack, index)
        elif len(bad):
            record.state = "diverged"

    def conclude(self) -> None:
        if self.training and self.record.step == self.cell["steps"]:
            self.record.state = "done"

    def was_evaluated(self, stack: Stack, index: int, outcome: CellEvaluation) -> None:
        is_last = self.record.step == self.cell["steps"] or not outcome.all_finite
        is_compared = is_last and self.cell.pairing.model.code and not outcome.has_blown_up
        if is_compared and not compare.after_training(
            stack, index, stack.extra_state(index) or self.extra_state, *outcome.sample()
        ):
            self._begin_afresh()
            self.plain_cause = f"trained on {stack.engine.path}, it gave other outputs than in PyTorch"
        elif outcome.all_finite and not outcome.has_blown_up:
            self.record.tests.append(outcome.test)
            self.record.scores = outcome.test["scores"]
        else:
            self.record.state = "diverged"

    def _note_engine(self, stack: Stack) -> None:
        engine = stack.engine
        engines = [*filter(None, self.record.backend.split(", ")), f"{engine.backend} {engine.precision}"]
        self.record.backend = ", ".join(dict.fromkeys(engines))
        if engine.fallback:  # without the folders of the user's file, since a run folder may be sent on
            self.record.fallback = re.sub(r", at [^;]*[/\\]", ", at ", engine.why)

    def _arrays(self, stack: Stack, index: int, with_optimiser: bool) -> Arrays:
        rest = stack.extra_state(index) or self.extra_state
        if self._stored_extra_state is None or self._stored_extra_state[0] is not rest:
            self._stored_extra_state = rest, *checkpoint.store_extra_state(self._folder, rest, self.record)
        _, of_module, of_optimiser = self._stored_extra_state
        state = dict(zip(checkpoint.STATE_ARRAYS, stack.state(index)))
        arrays = {name: buffer.numpy() for name, buffer in state.items() if with_optimiser or name == "params"}
        return arrays | of_module | (of_optimiser if with_optimiser else {})

    def save(self, config: WorkerConfig, stack: Stack, index: int, write: Write) -> None:
        self._note_engine(stack)
        arrays = self._arrays(stack, index, self.training or config.keep_optimiser)
        record = dataclasses.replace(self.record, tests=list(self.record.tests))  # training goes on meanwhile
        losses = self.losses[: record.step].copy()
        write(partial(write_cell, config.folder.cell(self.cell.id), record, arrays | {"losses": losses}))
        if config.tensorboard_axes is not None:
            from fasticl.training.tensorboard import log_curves

            name = format_settings(self.cell.effective, config.tensorboard_axes)
            write(partial(log_curves, config.folder, name, self.cell.task, record, losses, self.saved_step))
        self.saved_step = record.step

    def snapshot(self, config: WorkerConfig, stack: Stack, index: int, write: Write) -> None:
        arrays = self._arrays(stack, index, with_optimiser=False)
        record = dataclasses.replace(self.record, tests=[], scores={}, snapshots=[])
        self.record.snapshots = sorted({*self.record.snapshots, record.step})
        write(partial(write_cell, config.folder.snapshot(self.cell.id, record.step), record, arrays))
