"""Tracks one cell while it trains, and writes its checkpoints and snapshots."""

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


def _warm_start_state(cell: Cell, origin: Origin) -> tuple[TrainingState, ExtraState]:
    """Reads the state from which a warm-started cell begins. The optimiser's state is reset unless it is to be kept."""
    folder = Folder(origin.folder)
    state, extra_state = checkpoint.read_state(folder, cell.model, *folder.read_weights(origin.id, None))
    if not origin.optimiser_steps:
        state = TrainingState.of_weights(state.params)
        extra_state.moments, extra_state.updates, extra_state.optimiser = {}, {}, {}
    return state, checkpoint.inherited_extra_state(cell.model, extra_state)


class CellProgress:
    """The in-memory state of one cell in training. The constructor resumes from the cell's checkpoint, if it has one.

    While the cell is loaded in a stack, the stack has its current weights, and `state` and `extra_state` are out of
    date until `unload`. Methods that take `stack` and `index` expect the cell to be at that index.

    `plain_cause` is the reason why the cell can be trained only by a plain PyTorch loop, and is empty if there is none.
    It is stored in the cell's file, as `Record.fallback`.
    """

    def __init__(self, cell: Cell, folder: Folder) -> None:
        self.cell, self.losses, self._folder = cell, np.empty(cell["steps"], dtype=np.float32), folder
        self.evaluation_steps, self.snapshot_steps = cell.evaluation_steps(), set(cell.snapshot_steps())
        _, _, record, arrays, _ = folder.read(cell.id)
        if record:
            self.losses[: record.step] = arrays["losses"]
            self._set_state(record, *checkpoint.read_state(folder, cell.model, record, arrays))
        else:
            self._start_from_scratch()

    def _start_from_scratch(self) -> None:
        """Puts the cell at step 0, with its initial or warm-start weights."""
        cell, seed = self.cell, self.cell["seed"]
        tokens, reads, *others = cell.layout if cell.layout.picks else cell.layout[:-1]
        record = Record(cell.id, [tokens, [reads.start, reads.stop, reads.step], *others], [])
        start = (
            _warm_start_state(cell, cell.origin)
            if cell.origin
            else (initial_state(cell.model, seed), cell.model.extra_state(seed))
        )
        self._set_state(record, *start)

    def _set_state(self, record: Record, state: TrainingState, extra_state: ExtraState) -> None:
        model = self.cell.model
        self.record, self.state, self.extra_state, self.saved_step = record, state, extra_state, record.step
        record.parameters = [(parameter.name, list(parameter.shape)) for parameter in model.parameters]
        record.other_weights = model.other_weights
        self.plain_cause = record.fallback if record.backends.endswith("plain") else ""
        self.plain_cause = self.plain_cause or model.why_needs_plain_loop(extra_state) or ""
        self._stored_extra_state: tuple[ExtraState, Arrays, Arrays] | None = None

    @property
    def training(self) -> bool:
        return self.record.state == "training"

    @property
    def needs_evaluation(self) -> bool:
        """Whether an evaluation is due at the current step. An interrupted one is still due when the run resumes."""
        evaluated = any(evaluation["step"] == self.record.step for evaluation in self.record.tests)
        return self.record.step in self.evaluation_steps and not evaluated and self.record.state != "diverged"

    def can_train_in(self, stack: Stack) -> bool:
        """Whether the cell has more training to do, and this stack can do it."""
        return self.training and (not self.plain_cause or stack.engine.backend == "plain")

    def needs_plain_loop(self, stack: Stack) -> bool:
        """Whether the cell has more training to do, but needs a plain loop instead of this stack."""
        return self.training and not self.can_train_in(stack)

    def unload(self, stack: Stack, index: int) -> None:
        """Copies the cell's state out of the stack, so that it can be loaded again or into another stack."""
        self.state = TrainingState(*(buffer.clone() for buffer in stack.state(index)))
        self.extra_state = stack.extra_state(index)
        self._record_engine(stack)

    def record_losses(self, stack: Stack, index: int, losses: NDArray[np.float32]) -> None:
        """Records the losses of the steps that the stack has just taken, up to the first that is not finite."""
        record, non_finite = self.record, np.flatnonzero(~np.isfinite(losses))
        finite = losses[: non_finite[0]] if len(non_finite) else losses
        self.losses[record.step : record.step + len(finite)] = finite
        record.step += len(finite)
        if len(non_finite) and (self.cell.pairing.model.code or self.cell.loss) and stack.engine.backend == "cpu":
            # The compiled kernel stopped before that step. PyTorch may manage it, or raise an error that explains it.
            self.plain_cause = f"compiled, it is not finite at step {record.step}"
            self.unload(stack, index)
        elif len(non_finite):
            record.state = "diverged"

    def mark_if_done(self) -> None:
        """Marks the cell as done if it has taken its last step."""
        if self.training and self.record.step == self.cell["steps"]:
            self.record.state = "done"

    def record_evaluation(self, stack: Stack, index: int, evaluation: CellEvaluation) -> None:
        """Records an evaluation, or marks the cell as diverged if the evaluation shows that it has.

        At its last evaluation, a user-defined model is also compared with PyTorch. If the outputs differ, the cell
        starts again from step 0 in a plain loop.
        """
        is_last = self.record.step == self.cell["steps"] or not evaluation.all_finite
        is_compared = is_last and self.cell.pairing.model.code and not evaluation.has_blown_up
        if is_compared and not compare.after_training(stack, index, *evaluation.sample()):
            self._start_from_scratch()
            self.plain_cause = f"trained on {stack.engine.path}, it gave other outputs than in PyTorch"
        elif evaluation.all_finite and not evaluation.has_blown_up:
            self.record.tests.append(evaluation.test)
            self.record.scores = evaluation.test["scores"]
        else:
            self.record.state = "diverged"

    def _record_engine(self, stack: Stack) -> None:
        """Adds the stack's backend, its precision and any reason for a fallback to the record."""
        engine = stack.engine
        engines = [*filter(None, self.record.backend.split(", ")), f"{engine.backend} {engine.precision}"]
        self.record.backend = ", ".join(dict.fromkeys(engines))
        if engine.fallback:  # strip the folders from the user's path, because a run folder may be shared
            self.record.fallback = re.sub(r", at [^;]*[/\\]", ", at ", engine.why)

    def _arrays(self, stack: Stack, index: int, with_optimiser: bool) -> Arrays:
        """Returns the model's arrays for a checkpoint or a snapshot, and updates the record's extra state to match."""
        extra_state = stack.extra_state(index)
        if self._stored_extra_state is None or self._stored_extra_state[0] is not extra_state:
            self._stored_extra_state = (
                extra_state,
                *checkpoint.store_extra_state(self._folder, extra_state, self.record),
            )
        _, module_arrays, optimiser_arrays = self._stored_extra_state
        state = dict(zip(checkpoint.STATE_ARRAYS, stack.state(index)))
        arrays = {name: buffer.numpy() for name, buffer in state.items() if with_optimiser or name == "params"}
        return arrays | module_arrays | (optimiser_arrays if with_optimiser else {})

    def save(self, config: WorkerConfig, stack: Stack, index: int, write: Write) -> None:
        """Hands a checkpoint to `write`, followed by TensorBoard's logs if they are enabled."""
        self._record_engine(stack)
        arrays = self._arrays(stack, index, with_optimiser := self.training or config.keep_optimiser)
        record = dataclasses.replace(self.record, tests=list(self.record.tests))  # a copy, because training continues
        record.optimiser = record.optimiser if with_optimiser else {}
        losses = self.losses[: record.step].copy()
        write(partial(write_cell, config.folder.cell(self.cell.id), record, arrays | {"losses": losses}))
        if config.tensorboard_axes is not None:
            from fasticl.training.tensorboard import log_curves

            name = format_settings(self.cell.effective, config.tensorboard_axes)
            write(partial(log_curves, config.folder, name, self.cell.task, record, losses, self.saved_step))
        self.saved_step = record.step

    def snapshot(self, config: WorkerConfig, stack: Stack, index: int, write: Write) -> None:
        """Hands a snapshot of the current weights to `write`."""
        arrays = self._arrays(stack, index, with_optimiser=False)
        record = dataclasses.replace(self.record, tests=[], scores={}, snapshots=[], optimiser={})
        self.record.snapshots = sorted({*self.record.snapshots, record.step})
        write(partial(write_cell, config.folder.snapshot(self.cell.id, record.step), record, arrays))
