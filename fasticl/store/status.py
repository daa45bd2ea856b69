"""How far a run folder has come. It can be asked while another process trains."""

import time
from collections import Counter
from dataclasses import dataclass

import msgspec

from fasticl.errors import FolderError, QueueError
from fasticl.grid.axes import find_columns
from fasticl.settings.setting import describe, duration
from fasticl.store.files import read_json
from fasticl.store.folder import Folder
from fasticl.store.jobs import Jobs, listed
from fasticl.store.manifest import Manifest


@dataclass(frozen=True)
class Status:
    """Every cell is done, under way, waiting, diverged or damaged."""

    done: int
    under_way: int
    waiting: int
    diverged: list[str]
    damaged: list[str]
    share: float  # of all steps
    running: bool
    seconds_left: float | None
    error: str | None  # what ended the last run, if anything did
    jobs: str | None = None  # what Slurm says of the jobs that the folder records

    def __str__(self) -> str:
        counts = {
            "done": self.done, "under way": self.under_way, "waiting": self.waiting,
            "diverged": len(self.diverged), "damaged": len(self.damaged),
        }  # fmt: skip
        summary = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
        lines = [f"{sum(counts.values()):,} cells: {summary}. {self.share:.0%} of the steps are taken."]
        if self.running:
            lines.append(
                "Running" + ("." if self.seconds_left is None else f", about {duration(self.seconds_left)} left.")
            )
        elif self.under_way or self.waiting or self.damaged:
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
    return any(state.alive for state in states.values()), f"Slurm jobs: {listed(states)}.", fault


def _live_progress(folder: Folder) -> _Live:
    try:
        return read_json(folder.path / "progress.json", _Live, "") or _Live()
    except FolderError:
        return _Live()


def _name_cells(manifest: Manifest, steps: dict[str, int]) -> list[str]:
    settings = {cell_id: manifest.effective(cell_id) for cell_id in manifest.cell_ids} if steps else {}
    axes = find_columns(settings.values(), manifest.schema.axes, manifest.follows).axes
    return [f"{describe(settings[cell_id], axes)} at step {step}" for cell_id, step in steps.items()]


def read_status(folder: Folder) -> Status:
    manifest, locked, live = folder.manifest(), folder.locked(), _live_progress(folder)
    queued, jobs, fault = _ask_slurm(folder)
    counts: Counter[str] = Counter()
    diverged: dict[str, int] = {}
    damaged = []
    for cell_id, record, _ in folder.survey(manifest.cell_ids):
        steps = manifest.settings(cell_id)["steps"]
        counts["all steps"] += steps
        if isinstance(record, str):
            damaged.append(record)
        elif record is None or record.state == "training":
            step = max(record.step if record else 0, live.steps.get(cell_id, 0) if locked else 0)
            counts.update({"steps taken": step, "under way" if step else "waiting": 1})
        else:
            counts.update({"steps taken": steps, record.state: 1})
            diverged |= {cell_id: record.step} if record.state == "diverged" else {}
    left = live.seconds_left if locked else None
    return Status(
        done=counts["done"],
        under_way=counts["under way"],
        waiting=counts["waiting"],
        diverged=_name_cells(manifest, diverged),
        damaged=damaged,
        share=counts["steps taken"] / max(counts["all steps"], 1),
        running=locked or queued,
        seconds_left=None if left is None else max(left - (time.time() - live.time), 0),
        error=live.error or fault,
        jobs=jobs,
    )
