"""Decides whether a model has learned, converged or diverged.

Losses are judged relative to the loss of the best constant prediction on the model's task. A user-defined loss may be
negative, so sizes are absolute values.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fasticl.tasks.scoring import mean_and_error

MIN_PROMPTS = 256  # enough prompts to detect that a loss has halved
_SOLVED, _BLOWN_UP = 1e-3, 1000  # as multiples of the constant prediction's loss
_CONTEXT_FALL, _FAST_FALL = 0.1, 0.15  # the fractions by which a loss must fall: along a prompt, and late in training


def _falls(before: Any, drop: Any, error: Any, fraction: float) -> bool:
    """Whether `drop` is more than `fraction` of `before`, and more than three times its standard `error`."""
    return bool(drop > max(fraction * abs(before), 3 * error))


class PromptLosses(NamedTuple):
    """One model's results on prompts from its training distribution, with one entry for each prompt.

    `fasticl.tasks.context.against_constant` computes the fields.
    """

    model: NDArray[Any]  # the model's loss
    constant: NDArray[Any]  # the loss of the best constant prediction
    is_right: NDArray[Any]  # whether the model predicts every class correctly

    @property
    def at_chance(self) -> bool:
        """Whether the model is no better than the best constant prediction.

        It is better if it gains three standard errors, or if it halves the loss. The second rule is for a finite
        training set that is too small to pass the first.
        """
        gain, error = mean_and_error(self.constant - self.model)
        return not (gain > 3 * error or gain > abs(self.constant.mean()) / 2)

    def has_blown_up(self, losses: NDArray[np.float32]) -> bool:
        """Whether the training loss has ended far above both the constant prediction's loss and its own minimum.

        `losses` has the loss of every step. The minimum matters for a task with tiny targets, where a model that never
        came near them has not diverged.
        """
        end = losses[-max(len(losses) // 20, 1) :].mean(dtype=float)
        return bool(end > _BLOWN_UP * max(abs(self.constant.mean(dtype=float)), abs(float(losses.min()))))

    def convergence_flags(
        self, losses: NDArray[np.float32], early: NDArray[Any], late: NDArray[Any]
    ) -> dict[str, bool]:
        """Returns the flags `at_chance`, `no_context` and `still_falling`.

        All are False for a model that solves its task. `losses` has the training loss of every step, and
        `still_falling` compares its last two tenths. `early` and `late` have each prompt's loss with little context and
        with much, which `no_context` compares.
        """
        flags = {"at_chance": self.at_chance, "no_context": False, "still_falling": False}
        solved = _SOLVED * abs(self.constant.mean(dtype=float))
        if not self.at_chance and (self.is_right.all() or abs(self.model.mean()) <= solved):
            return flags
        if len(late) > 1 and late.mean() > solved:
            flags["no_context"] = not _falls(early.mean(), *mean_and_error(early - late), _CONTEXT_FALL)
        if (tenth := len(losses) // 10) > 1:
            before, last = losses[-2 * tenth :].astype(float).reshape(2, tenth)
            error = np.sqrt((before.var() + last.var()) / tenth)
            is_falling = _falls(before.mean(), (before - last).mean(), error, _FAST_FALL)
            flags["still_falling"] = is_falling and bool(abs(last.mean()) > solved)
        return flags
