"""Checks that a user's `sample` takes all its randomness from `rng`."""

from torch import Tensor

from fasticl.errors import UserCodeError
from fasticl.tasks.base import Task
from fasticl.tasks.random import Random
from fasticl.usercode.blame import names_used_by, place
from fasticl_kernels.philox import Stream

_CHECKED_PROMPTS = 12
_SEEDING = {"default_rng", "RandomState", "Generator", "Random", "manual_seed", "seed"}


def _fault(task: Task, what: str) -> UserCodeError:
    return UserCodeError(f"{place(type(task), 'sample')} {what}.")


def check_sampler(task: Task, steps: int) -> None:
    """Refuses a `sample` whose prompts would repeat, wholly or in part."""

    def drawn(seed: int, drawn_steps: range) -> list[Tensor]:
        prompts = task.draw(Random(seed, Stream.TRAIN, drawn_steps, _CHECKED_PROMPTS))
        return [tensor[-_CHECKED_PROMPTS:].double() for tensor in (prompts.packed, prompts.targets)]

    def same(ours: list[Tensor], theirs: list[Tensor]) -> bool:
        return all((a - b).norm() <= 1e-4 * a.norm() for a, b in zip(ours, theirs))

    if not same(drawn(0, range(1)), drawn(0, range(1))):
        raise _fault(task, "gave different prompts for the same rng. Take all randomness from rng, none from torch")
    alone = drawn(0, range(1, 2))
    if all(same(alone, drawn(seed, range(step, step + 1))) for seed, step in enumerate((0, 2, 101, 10_007), 1)):
        raise _fault(
            task,
            "gave the same prompts at every step and for every seed, so a model would be tested on what it has "
            "learned by heart. Take all randomness from rng, and none from a generator of your own",
        )
    # Rows may take turns, as in arange(rng.count) % n, and a generator may make a constant. But not both.
    if _SEEDING & names_used_by(type(task)) and not same(alone, drawn(0, range(2))):
        raise _fault(
            task,
            "gave a step other prompts when it was drawn together with the step before, so a generator of its "
            "own repeats its numbers. Take all randomness from rng",
        )
