"""Timeouts, and the waits that are implemented by polling in Python, and not by `store` itself."""

import math
import time
from collections.abc import Callable
from datetime import timedelta

from .connection import RequestedAssertionFailed

# A number of seconds or a duration. With None, only the time limit of the whole test applies, which
# is its option `globalTimeout`.
Timeout = float | timedelta | None

# The bounds of the pause between two attempts, in seconds.
SHORTEST_PAUSE = 0.02
LONGEST_PAUSE = 0.25


def seconds(timeout: Timeout) -> float | None:
    if isinstance(timeout, timedelta):
        return timeout.total_seconds()
    if timeout is not None and not isinstance(timeout, int | float):
        raise TypeError(f"a timeout is seconds or a timedelta, not {timeout!r}")
    return None if timeout == math.inf else timeout


class Deadline:
    def __init__(self, timeout: Timeout) -> None:
        self.length = seconds(timeout)
        self._start = time.monotonic()

    def left(self) -> float | None:
        """Returns the remaining seconds, or None if there is no timeout."""
        if self.length is None:
            return None
        return max(0.0, self.length - (time.monotonic() - self._start))

    def repeat(self, attempt: Callable[[], object]) -> bool:
        """Calls `attempt` until it returns true, and returns whether that happened before the
        deadline.

        A slow attempt is followed by a longer pause.
        """
        while True:
            start = time.monotonic()
            if attempt():
                return True
            pause = min(max(SHORTEST_PAUSE, time.monotonic() - start), LONGEST_PAUSE)
            left = self.left()
            time.sleep(pause if left is None else min(pause, left))
            if self.left() == 0:
                return False


def retry(
    fn: Callable[[bool], object], timeout: Timeout = 900, timeout_seconds: Timeout = None
) -> None:
    """Calls `fn(False)` until it returns true. At the timeout, it calls `fn(True)` one last time,
    and raises if that returns false too.

    `timeout_seconds` is another name for `timeout`, and overrides it unless it is None.
    """
    deadline = Deadline(timeout if timeout_seconds is None else timeout_seconds)
    if not deadline.repeat(lambda: fn(False)) and not fn(True):
        name = getattr(fn, "__name__", fn)
        raise RequestedAssertionFailed(
            f"{name} timed out: it was not true within {deadline.length}s"
        )
