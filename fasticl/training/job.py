"""Takes one stack of cells from wherever their files stand to the end: steps, tests, snapshots and checkpoints."""

import dataclasses
import math
import signal
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fasticl.backends.stack import Stack, initial_state
from fasticl.errors import FolderError
from fasticl.grid.cell import Cell, Origin
from fasticl.optimisers.base import State
from fasticl.settings.setting import describe
from fasticl.store.cellfile import FIXED, Arrays, Record, write_cell
from fasticl.store.folder import Folder
from fasticl.training import settling

BLOWN_UP = 1000  # a finite loss this many times the first one has diverged all the same


@dataclass(frozen=True)
class Orders:
    """All that a worker needs besides its cells."""

    folder: Folder
    backend: str = "auto"
    precision: str | None = None
    checkpoint_seconds: float = 40.0
    tensorboard_axes: tuple[str, ...] | None = None
    keep_optimiser: bool = False
    tests_version: str = ""


class _StoppedError(Exception):
    """Ends a test early."""


class Watch:
    """How a worker hears that it should stop, and tells how far it is. This one keeps only the timings."""

    def __init__(self) -> None:
        self.stop = threading.Event()
        self.interrupted = False  # whether a signal set `stop`
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Ctrl-C, SIGTERM and SIGHUP set `stop`, so that checkpoints are written. A second Ctrl-C does not wait."""

        def handle(number: int, frame: object) -> None:
            if self.interrupted and number == signal.SIGINT:
                raise KeyboardInterrupt
            self.interrupted = True
            self.stop.set()

        main = threading.current_thread() is threading.main_thread()
        hang_up = [signal.SIGHUP] if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN else []  # nohup ignores it
        before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM, *hang_up) if main}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def reached(self, cell: Cell, step: int, finished: bool) -> None:
        """Called from any thread."""

    def meanwhile(self) -> None:
        """Called on the waiting thread while workers start. Their kernels may be compiling, on one core."""

    def say(self, message: str) -> None:
        """One line for the user."""


def _inherited(origin: Origin) -> State:
    _, record, arrays = next(Folder(origin.folder).survey([origin.id], whole=True))
    if not isinstance(record, Record) or record.state != "done":
        raise FolderError(f"{Folder(origin.folder).cell(origin.id)} is gone or damaged. Train that folder again first.")
    return _stored_state(arrays if origin.optimiser_steps else {"params": arrays["params"]})


def _stored_state(arrays: Arrays) -> State:
    if "mean" not in arrays:
        return State.of_weights(torch.from_numpy(arrays["params"]))
    return State(*(torch.from_numpy(arrays[name]) for name in State._fields))


def run_test(
    stack: Stack, index: int, step: int, losses: NDArray[np.float32], version: str
) -> tuple[dict[str, Any], bool]:
    """One entry of a record's tests, and whether every output was finite. The last step's also has the marks."""
    cell, finite = stack.cells[index], []

    def predict(inputs: Tensor) -> Tensor:
        outputs = stack.predict(index, inputs)
        # Logits may be enormous on prompts unlike the training ones, and still name a class.
        finite.append(math.isfinite(outputs.sum() if cell.layout.classes else outputs.square().sum()))
        return outputs

    probe = stack.probe(index, cell["test_prompts"])._replace(predict=predict)
    tables, scores = cell.task.evaluate(probe, cell.layout)
    test = {"step": step, "version": version, "tables": tables, "scores": scores}
    if step == cell["steps"]:
        prompts = max(probe.prompts, min(settling.LEAST_PROMPTS, 16 * cell["batch"]))
        prompts = min(prompts, max(cell.layout.test_chunk, settling.LEAST_PROMPTS))
        test["marks"] = settling.marks(losses, *cell.task.early_and_late(probe._replace(prompts=prompts)))
    return test, all(finite)


class _Progress:
    """One cell between its checkpoints."""

    def __init__(self, cell: Cell, folder: Folder) -> None:
        self.cell, self.losses = cell, np.empty(cell["steps"], dtype=np.float32)
        _, record, arrays = next(folder.survey([cell.id], whole=True))
        if isinstance(record, Record):
            self.record = record
            self.losses[: record.step] = arrays["losses"]
            self.state = _stored_state(arrays)
        else:
            tokens, reads, *rest = cell.layout if cell.layout.picks else cell.layout[:-1]
            shapes = [(parameter.name, list(parameter.shape)) for parameter in cell.model.parameters]
            self.record = Record(cell.id, [tokens, [reads.start, reads.stop, reads.step], *rest], shapes)
            self.state = _inherited(cell.origin) if cell.origin else initial_state(cell.model, cell["seed"])
        self.record.shared, fixed = cell.model.untrained
        self.fixed = {FIXED + name: tensor.numpy() for name, tensor in fixed.items()}
        self.saved_step = self.record.step
        self.tests, self.snapshots = cell.test_steps(), set(cell.snapshot_steps())

    @property
    def training(self) -> bool:
        return self.record.state == "training"

    @property
    def untested(self) -> bool:
        """Whether a test is due at this step. One that was interrupted is still due when the run carries on."""
        tested = any(test["step"] == self.record.step for test in self.record.tests)
        return self.record.step in self.tests and not tested and self.record.state != "diverged"

    def took(self, losses: Tensor) -> None:
        record, new = self.record, losses.numpy()
        bad = np.flatnonzero(~np.isfinite(new))
        new = new[: bad[0]] if len(bad) else new
        self.losses[record.step : record.step + len(new)] = new
        record.step += len(new)
        if len(bad):
            record.state = "diverged"

    def conclude(self) -> None:
        record = self.record
        if self.training and record.step == self.cell["steps"]:
            end = self.losses[-max(record.step // 20, 1) :].mean(dtype=np.float64)
            record.state = "diverged" if end > BLOWN_UP * float(self.losses[0]) > 0 else "done"

    def test(self, orders: Orders, stack: Stack, index: int) -> None:
        test, finite = run_test(stack, index, self.record.step, self.losses, orders.tests_version)
        if finite:
            self.record.tests.append(test)
            self.record.scores = test["scores"]
        else:
            self.record.state = "diverged"

    def save(self, orders: Orders, stack: Stack, index: int) -> None:
        engines = [*filter(None, self.record.backend.split(", ")), f"{stack.engine.backend} {stack.engine.precision}"]
        self.record.backend = ", ".join(dict.fromkeys(engines))
        state = stack.state(index)._asdict()
        whole = self.training or orders.keep_optimiser
        arrays = {name: buffer.numpy() for name, buffer in state.items() if whole or name == "params"}
        arrays |= self.fixed | {"losses": self.losses[: self.record.step]}
        write_cell(orders.folder.cell(self.cell.id), self.record, arrays)
        if orders.tensorboard_axes is not None:
            from fasticl.training.tensorboard import log_curves

            name = describe(self.cell.effective, orders.tensorboard_axes)
            log_curves(orders.folder, name, self.cell.task, self.record, self.losses, self.saved_step)
        self.saved_step = self.record.step

    def snapshot(self, orders: Orders, stack: Stack, index: int) -> None:
        record = dataclasses.replace(self.record, tests=[], scores={})
        arrays = self.fixed | {"params": stack.state(index).params.numpy()}
        write_cell(orders.folder.snapshot(self.cell.id, record.step), record, arrays)


def train_stack(stack: Stack, cells: Sequence[Cell], orders: Orders, watch: Watch) -> None:
    """Returns when every cell is finished, or soon after `watch.stop` is set, with checkpoints written."""
    with stack.timing("files"):
        waiting = [_Progress(cell, orders.folder) for cell in cells]
    while (waiting := [progress for progress in waiting if progress.training]) and not watch.stop.is_set():
        # A kill can leave a stack's files at different steps. Those behind catch up, and then all go on together.
        steps = sorted({progress.record.step for progress in waiting} | {cells[0]["steps"]})
        group = [progress for progress in waiting if progress.record.step == steps[0]]
        stack.load([progress.cell for progress in group], [progress.state for progress in group])
        _train_group(stack, group, steps[min(1, len(steps) - 1)], orders, watch)
        for index, progress in enumerate(group):
            if progress.training:
                progress.state = State(*(buffer.clone() for buffer in stack.state(index)))


def _begin(stack: Stack, group: list[_Progress], orders: Orders, watch: Watch) -> None:
    """Does what is due before the next step: a snapshot of the start, or a test that was interrupted."""

    def check_stop() -> None:
        if watch.stop.is_set():
            raise _StoppedError

    stack.between_pieces = check_stop
    for index, progress in enumerate(group):
        if progress.record.step == 0 and 0 in progress.snapshots:
            progress.snapshot(orders, stack, index)
        if progress.untested:
            _arrive(stack, index, progress, True, orders, watch)


def _train_group(stack: Stack, group: list[_Progress], stop: int, orders: Orders, watch: Watch) -> None:
    _begin(stack, group, orders, watch)
    step = halt = group[0].record.step
    first, saved_at, stride = group[0].cell.first_step, time.monotonic(), 1
    halts = iter(sorted({stop}.union(*(progress.tests | progress.snapshots for progress in group))))
    while step < stop and any(progress.training for progress in group) and not any(p.untested for p in group):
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
        for index, progress in enumerate(group):
            if progress.training:
                progress.took(losses[index])
                _arrive(stack, index, progress, due, orders, watch)
        if stopping:
            return


def _arrive(stack: Stack, index: int, progress: _Progress, save: bool, orders: Orders, watch: Watch) -> None:
    """Does what is due at the step that a cell has reached."""
    progress.conclude()
    record = progress.record
    if progress.untested:
        try:
            with stack.timing("evaluation"):
                progress.test(orders, stack, index)
        except _StoppedError:
            record.state, save = "training", True
    with stack.timing("files"):
        if record.step in progress.snapshots and record.state != "diverged":
            progress.snapshot(orders, stack, index)
        if save or not progress.training:
            progress.save(orders, stack, index)
    watch.reached(progress.cell, record.step, not progress.training)
