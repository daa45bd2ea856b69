"""Reports how far the training in a run folder has got. It works while another process is training."""

import time
from collections import Counter
from dataclasses import dataclass, field

import msgspec

from fasticl.errors import QueueError, RunFolderError
from fasticl.grid.axes import find_columns
from fasticl.settings.setting import format_duration, format_settings, format_value
from fasticl.store.cellfile import recent_loss
from fasticl.store.files import read_json
from fasticl.store.folder import Folder
from fasticl.store.jobs import Jobs, format_states
from fasticl.store.manifest import Manifest
from fasticl.store.state import CellState

_MAX_LISTED, _MAX_CONDITIONS = 20, 4


@dataclass(frozen=True)
class Status:
    """The progress of a run folder, as `Run.status` returns it. Printing it gives the text of `fasticl status`.

    Every cell is counted in exactly one of the first six attributes.

    Attributes:
        done: The number of cells that are trained and evaluated.
        under_way: The number of cells that are partly trained.
        waiting: The number of cells whose training has not started.
        untested: The number of trained cells that must be evaluated again, because the evaluation code has changed.
        diverged: A description of each diverged cell, with its settings and its last step.
        damaged: A message for each damaged cell, which names the file.
        share: The fraction of all training steps that are complete. A diverged cell counts as complete.
        running: Whether a command is writing to the cells, or a Slurm job may be queued or running.
        seconds_left: The estimated time until the running command finishes training, or `None` if it is unknown.
        error: The error that ended the last run, or `None`.
        jobs: A line on the states of the folder's Slurm jobs, or `None` if it has none.
        training: A description of each of the first 20 cells that are under way, with its step, its training loss and
            the results of its last evaluation.
    """

    done: int
    under_way: int
    waiting: int
    untested: int
    diverged: list[str]
    damaged: list[str]
    share: float
    running: bool
    seconds_left: float | None
    error: str | None
    jobs: str | None = None
    training: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        counts = {
            "done": self.done, "under way": self.under_way, "waiting": self.waiting, "untested": self.untested,
            "diverged": len(self.diverged), "damaged": len(self.damaged),
        }  # fmt: skip
        summary = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
        lines = [f"{sum(counts.values()):,} cells: {summary}. {self.share:.0%} of the steps are complete."]
        if self.running:
            lines.append(
                "Running"
                + ("." if self.seconds_left is None else f", about {format_duration(self.seconds_left)} left.")
            )
        elif self.under_way or self.waiting or self.untested or self.damaged:
            lines.append("Not running. Run the same train-grid command to resume.")
        elif self.jobs:
            lines.append("Trained. The same train-grid command writes the results.")
        else:
            lines.append("Finished.")
        if self.jobs:
            lines.append(self.jobs)
        if self.error:
            lines.append(f"The last run failed: {self.error}")
        lines += [f"Under way: {cell}" for cell in self.training]
        for title, items in (("Diverged: ", self.diverged), ("", self.damaged)):
            lines += [title + item for item in items[:_MAX_LISTED]]
            if len(items) > _MAX_LISTED:
                lines.append(f"... and {len(items) - _MAX_LISTED:,} more")
        return "\n".join(lines)


class _LiveProgress(msgspec.Struct):
    """The contents of progress.json, which a running command updates more often than its checkpoints."""

    time: float = 0
    seconds_left: float | None = None
    steps: dict[str, int] = {}
    losses: dict[str, float] = {}  # recent training losses
    error: str | None = None


def _slurm_status(folder: Folder) -> tuple[bool, str | None, str | None]:
    """Returns whether a Slurm job may be active, a line on the jobs' states, and any error that a job reported."""
    try:
        if not (jobs := Jobs.read(folder.path)) or not (states := jobs.states()):
            return False, None, None
    except QueueError as error:
        return True, str(error), None
    job_error = next(filter(None, map(jobs.report, states)), None)
    return any(state.alive for state in states.values()), f"Slurm jobs: {format_states(states)}.", job_error


def _live_progress(folder: Folder) -> _LiveProgress:
    try:
        return read_json(folder.path / "progress.json", _LiveProgress, "") or _LiveProgress()
    except RunFolderError:
        return _LiveProgress()


def _describe_cells(manifest: Manifest, steps: dict[str, int]) -> list[str]:
    """Describes each cell of `steps` by its swept settings and its step."""
    settings = {cell_id: manifest.effective(cell_id) for cell_id in manifest.cell_ids} if steps else {}
    axes = find_columns(settings.values(), manifest.schema.axes, manifest.follows).axes
    return [f"{format_settings(settings[cell_id], axes)} at step {step}" for cell_id, step in steps.items()]


def _latest_losses(folder: Folder, manifest: Manifest, cell_id: str, live_loss: float | None) -> str:
    """Describes a cell's recent training loss and its last evaluation, as the end of a sentence."""
    _, _, record, arrays, _ = folder.read(cell_id)
    loss = recent_loss(arrays["losses"]) if live_loss is None and record else live_loss
    text, form = "" if loss is None else f", training loss {loss:.3g}", manifest.schema.form
    for evaluation in record.evaluations_of(manifest.tests_version)[-1:] if record else ():
        results = evaluation["tables"]["results"]
        values = [
            f"{value:.3g} ({form.key} {format_value(key)})"
            for key, value in zip(results[form.key], results[form.value])
        ]
        shown = values if len(values) <= _MAX_CONDITIONS else [values[0], "...", values[-1]]
        text += f"; at step {evaluation['step']}, {form.value} {', '.join(shown)}"
    return text


def read_status(folder: Folder) -> Status:
    manifest, locked, live = folder.manifest(), folder.locked(), _live_progress(folder)
    queued, jobs, job_error = _slurm_status(folder)
    counts: Counter[CellState] = Counter()
    diverged, under_way, damaged, all_steps, steps_taken = dict[str, int](), dict[str, int](), [], 0, 0
    for cell in folder.survey(manifest.cell_ids, manifest.tests_version):
        steps = manifest.settings(cell.id)["steps"]
        step = max(cell.step, live.steps.get(cell.id, 0) if locked else 0) if cell.needs_training else steps
        all_steps, steps_taken = all_steps + steps, steps_taken + step
        counts[state := CellState.TRAINING if cell.state == CellState.WAITING and step else cell.state] += 1
        under_way |= {cell.id: step} if state == CellState.TRAINING and len(under_way) < _MAX_LISTED else {}
        diverged |= {cell.id: cell.step} if cell.state == CellState.DIVERGED else {}
        damaged += [cell.damage] if cell.damage else []
    left = live.seconds_left if locked else None
    return Status(
        done=counts[CellState.DONE],
        under_way=counts[CellState.TRAINING],
        waiting=counts[CellState.WAITING],
        untested=counts[CellState.UNTESTED],
        diverged=_describe_cells(manifest, diverged),
        damaged=damaged,
        share=steps_taken / max(all_steps, 1),
        running=locked or queued,
        seconds_left=None if left is None else max(left - (time.time() - live.time), 0),
        error=live.error or job_error,
        jobs=jobs,
        training=[
            description + _latest_losses(folder, manifest, cell_id, live.losses.get(cell_id) if locked else None)
            for cell_id, description in zip(under_way, _describe_cells(manifest, under_way))
        ],
    )
