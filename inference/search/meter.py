"""Accounting of search effort in predicted seconds, which do not depend on the clock."""

import math
from dataclasses import dataclass

from semx.inference.runtime.threads import Deadline

# The maximum predicted time of a kernel call. The deadline and Ctrl-C are checked between calls.
CALL_SECONDS = 0.01
# The Python code around one kernel call.
CALL_OVERHEAD_SECONDS = 5e-5


@dataclass(eq=False)
class WorkMeter:
    """The predicted ``seconds`` spent so far, with a limit on them and a deadline."""

    deadline: Deadline
    max_seconds: float = math.inf
    seconds: float = 0.0

    def add_seconds(self, seconds: float) -> None:
        """Count one call that is predicted to have taken `seconds`."""
        self.seconds += seconds + CALL_OVERHEAD_SECONDS

    def is_exhausted(self) -> bool:
        """Return whether the deadline or ``max_seconds`` is reached."""
        return self.deadline.expired() or self.seconds >= self.max_seconds

    def get_remaining_seconds(self) -> float:
        """Return the time until the meter is exhausted."""
        return min(self.deadline.remaining(), self.max_seconds - self.seconds)

    def get_call_operations(self, seconds_per_operation: float) -> int:
        """Return the number of operations after which a kernel should return."""
        seconds = min(CALL_SECONDS, self.deadline.remaining() / 2)
        return 1 + int(seconds / seconds_per_operation)
