"""Whether a model has learned, converged or diverged. The measure is the best constant prediction on its task."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fasticl.tasks.scoring import mean_and_error

MIN_PROMPTS = 256  # enough to see a loss fall by half
_SOLVED, _BLOWN_UP = 1e-3, 1000  # times the constant prediction's loss
_CONTEXT_FALL, _FAST_FALL = 0.1, 0.15


def _falls(before: Any, drop: Any, error: Any, share: float) -> bool:
    """By more than this share, and by more than three standard errors."""
    return bool(drop > max(share * before, 3 * error))


class PromptLosses(NamedTuple):
    """One model's results on each of some prompts like its training ones. See `context.against_constant`."""

    model: NDArray[Any]
    constant: NDArray[Any]
    is_right: NDArray[Any]

    @property
    def at_chance(self) -> bool:
        """A training set may be too small for a standard error, so half the constant's loss always counts as better."""
        gain, error = mean_and_error(self.constant - self.model)
        return not (gain > 3 * error or gain > self.constant.mean() / 2)

    def has_blown_up(self, losses: NDArray[np.float32]) -> bool:
        """From every step's loss. A model that never came near a task's tiny targets has not diverged."""
        end = losses[-max(len(losses) // 20, 1) :].mean(dtype=float)
        return bool(end > _BLOWN_UP * max(self.constant.mean(dtype=float), float(losses.min())))

    def convergence_flags(
        self, losses: NDArray[np.float32], early: NDArray[Any], late: NDArray[Any]
    ) -> dict[str, bool]:
        """From every step's loss, and from prompts' losses with little context and with much."""
        found = {"at_chance": self.at_chance, "no_context": False, "still_falling": False}
        solved = _SOLVED * self.constant.mean(dtype=float)
        if not self.at_chance and (self.is_right.all() or self.model.mean() <= solved):
            return found
        if len(late) > 1 and late.mean() > solved:
            found["no_context"] = not _falls(early.mean(), *mean_and_error(early - late), _CONTEXT_FALL)
        if (tenth := len(losses) // 10) > 1:
            before, last = losses[-2 * tenth :].astype(float).reshape(2, tenth)
            error = np.sqrt((before.var() + last.var()) / tenth)
            is_falling = _falls(before.mean(), (before - last).mean(), error, _FAST_FALL)
            found["still_falling"] = is_falling and bool(last.mean() > solved)
        return found
