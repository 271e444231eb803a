"""The deadline check of computations that have no partial result."""

from semx.inference.elimination.errors import TimeLimitError
from semx.inference.runtime.threads import Deadline


def check_deadline(deadline: Deadline) -> None:
    """Raise `TimeLimitError` if `deadline` has expired."""
    if deadline.expired():
        raise TimeLimitError
