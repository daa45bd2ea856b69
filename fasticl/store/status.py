"""Reports how far the training in a run folder has got. It works while another process is training."""

import time
from collections import Counter
from dataclasses import dataclass

import msgspec

from fasticl.errors import QueueError, RunFolderError
from fasticl.grid.axes import find_columns
from fasticl.settings.setting import format_duration, format_settings
from fasticl.store.files import read_json
from fasticl.store.folder import Folder
from fasticl.store.jobs import Jobs, format_states
from fasticl.store.manifest import Manifest
from fasticl.store.state import CellState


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
        for title, items in (("Diverged: ", self.diverged), ("", self.damaged)):
            lines += [title + item for item in items[:20]]
            if len(items) > 20:
                lines.append(f"... and {len(items) - 20:,} more")
        return "\n".join(lines)


class _LiveProgress(msgspec.Struct):
    """The contents of progress.json, which a running command updates more often than its checkpoints."""

    time: float = 0
    seconds_left: float | None = None
    steps: dict[str, int] = {}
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


def read_status(folder: Folder) -> Status:
    manifest, locked, live = folder.manifest(), folder.locked(), _live_progress(folder)
    queued, jobs, job_error = _slurm_status(folder)
    counts: Counter[CellState] = Counter()
    diverged, damaged, all_steps, steps_taken = dict[str, int](), [], 0, 0
    for cell in folder.survey(manifest.cell_ids, manifest.tests_version):
        steps = manifest.settings(cell.id)["steps"]
        step = max(cell.step, live.steps.get(cell.id, 0) if locked else 0) if cell.needs_training else steps
        all_steps, steps_taken = all_steps + steps, steps_taken + step
        counts[CellState.TRAINING if cell.state == CellState.WAITING and step else cell.state] += 1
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
    )
