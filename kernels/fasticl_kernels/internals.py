"""Guards the uses of PyTorch's and Triton's private names, which any release may remove or change."""

from collections.abc import Iterator
from contextlib import contextmanager

CHANGED = ImportError, AttributeError, LookupError, TypeError, ValueError  # what a missing or changed name raises
_lost: set[str] = set()
_notices: list[str] = []


@contextmanager
def optional(what: str) -> Iterator[None]:
    """Skips the rest of the `with` block if a private name is missing or has changed. `what` names what is lost."""
    try:
        yield
    except CHANGED as error:
        if what not in _lost:
            _lost.add(what)
            cause = next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
            _notices.append(
                f"Continuing without {what}, which this version of torch or Triton does not allow: {cause}."
            )


def take_notices() -> Iterator[str]:
    """Yields one message for each thing that has been lost. No message is yielded twice in a process."""
    while _notices:
        yield _notices.pop(0)
