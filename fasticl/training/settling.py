"""Whether a finished model had settled. One that had not says nothing about its phase."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fasticl.tasks.scoring import mean_and_error

LEAST_PROMPTS = 256  # enough to see a loss fall by half
_SOLVED = 1e-3  # of the first step's loss. Below it, there is nothing left to learn from context or from more steps
_CONTEXT_FALL, _FAST_FALL = 0.1, 0.15


def _falls(before: Any, drop: Any, error: Any, share: float) -> bool:
    """By more than this share, and by more than three standard errors."""
    return bool(drop > max(share * before, 3 * error))


def marks(losses: NDArray[np.float32], early: NDArray[Any], late: NDArray[Any]) -> dict[str, bool]:
    """From the loss of every training step, and from prompts' losses with little context and with much."""
    solved, found = _SOLVED * float(losses[0]), {"no_context": False, "still_falling": False}
    if len(late) > 1 and late.mean() > solved:
        found["no_context"] = not _falls(early.mean(), *mean_and_error(early - late), _CONTEXT_FALL)
    if (tenth := len(losses) // 10) > 1:
        before, last = losses[-2 * tenth :].astype(float).reshape(2, tenth)
        error = np.sqrt((before.var() + last.var()) / tenth)
        found["still_falling"] = bool(last.mean() > solved) and _falls(
            before.mean(), (before - last).mean(), error, _FAST_FALL
        )
    return found
