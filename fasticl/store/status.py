"""How far a run folder has come. It can be asked while another process trains."""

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
    """Every cell is done, under way, waiting, untested, diverged or damaged."""

    done: int
    under_way: int
    waiting: int
    untested: int
    diverged: list[str]
    damaged: list[str]
    share: float  # of all steps
    running: bool
    seconds_left: float | None
    error: str | None  # what ended the last run, if anything did
    jobs: str | None = None  # what Slurm says of the jobs that the folder records

    def __str__(self) -> str:
        counts = {
            "done": self.done, "under way": self.under_way, "waiting": self.waiting, "untested": self.untested,
            "diverged": len(self.diverged), "damaged": len(self.damaged),
        }  # fmt: skip
        summary = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
        lines = [f"{sum(counts.values()):,} cells: {summary}. {self.share:.0%} of the steps are taken."]
        if self.running:
            lines.append(
                "Running"
                + ("." if self.seconds_left is None else f", about {format_duration(self.seconds_left)} left.")
            )
        elif self.under_way or self.waiting or self.untested or self.damaged:
            lines.append("Not running. The same train-grid command carries on.")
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


class _Live(msgspec.Struct):
    """progress.json, which a running command keeps ahead of the checkpoints."""

    time: float = 0
    seconds_left: float | None = None
    steps: dict[str, int] = {}
    error: str | None = None


def _ask_slurm(folder: Folder) -> tuple[bool, str | None, str | None]:
    """Whether a job may be alive, a line on them all, and a fault that one has reported."""
    try:
        if not (jobs := Jobs.read(folder.path)) or not (states := jobs.states()):
            return False, None, None
    except QueueError as error:
        return True, str(error), None
    fault = next(filter(None, map(jobs.report, states)), None)
    return any(state.alive for state in states.values()), f"Slurm jobs: {format_states(states)}.", fault


def _live_progress(folder: Folder) -> _Live:
    try:
        return read_json(folder.path / "progress.json", _Live, "") or _Live()
    except RunFolderError:
        return _Live()


def _name_cells(manifest: Manifest, steps: dict[str, int]) -> list[str]:
    settings = {cell_id: manifest.effective(cell_id) for cell_id in manifest.cell_ids} if steps else {}
    axes = find_columns(settings.values(), manifest.schema.axes, manifest.follows).axes
    return [f"{format_settings(settings[cell_id], axes)} at step {step}" for cell_id, step in steps.items()]


def read_status(folder: Folder) -> Status:
    manifest, locked, live = folder.manifest(), folder.locked(), _live_progress(folder)
    queued, jobs, fault = _ask_slurm(folder)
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
        diverged=_name_cells(manifest, diverged),
        damaged=damaged,
        share=steps_taken / max(all_steps, 1),
        running=locked or queued,
        seconds_left=None if left is None else max(left - (time.time() - live.time), 0),
        error=live.error or fault,
        jobs=jobs,
    )
