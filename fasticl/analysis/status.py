"""How far a run folder has come. It can be asked while another process trains."""

import json
import time
from collections import Counter
from dataclasses import dataclass

from fasticl.errors import QueueError
from fasticl.settings.setting import describe, duration
from fasticl.store.cellfile import Record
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


def _ask_slurm(folder: Folder) -> tuple[bool, str | None, str | None]:
    """Whether a job may be alive, a line on them all, and a fault that one has reported."""
    try:
        if not (jobs := Jobs.read(folder.path)) or not (states := jobs.states()):
            return False, None, None
    except QueueError as error:
        return True, str(error), None
    fault = next(filter(None, map(jobs.report, states)), None)
    return any(state.alive for state in states.values()), f"Slurm jobs: {listed(states)}.", fault


def read_status(folder: Folder) -> Status:
    manifest, locked = Manifest.read(folder.path), folder.locked()
    queued, jobs, fault = _ask_slurm(folder)
    try:
        live = json.loads((folder.path / "progress.json").read_bytes())
    except (OSError, ValueError):
        live = {}
    ahead = live.get("steps", {}) if locked else {}  # of their checkpoints
    counts: Counter[str] = Counter()
    diverged, damaged, taken, total = [], [], 0, 0
    for cell_id, record, _ in folder.survey(manifest.cells):
        steps = manifest.settings(cell_id)["steps"]
        total += steps
        if isinstance(record, str):
            damaged.append(record)
        elif isinstance(record, Record) and record.state != "training":
            taken += steps
            counts[record.state] += 1
            if record.state == "diverged":
                diverged.append(f"{describe(manifest.place(cell_id))} at step {record.step}")
        else:
            step = max(record.step if record else 0, ahead.get(cell_id, 0))
            taken += step
            counts["under way" if step else "waiting"] += 1
    left = live.get("seconds_left") if locked else None
    left = None if left is None else max(left - (time.time() - live["time"]), 0)
    states = counts["done"], counts["under way"], counts["waiting"]
    error = live.get("error") or fault
    return Status(*states, diverged, damaged, taken / max(total, 1), locked or queued, left, error, jobs)
