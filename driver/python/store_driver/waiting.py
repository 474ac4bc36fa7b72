"""Timeouts, and the waits that Python itself has to do."""

import math
import time
from collections.abc import Callable
from datetime import timedelta

from .connection import RequestedAssertionFailed

Timeout = float | timedelta | None
"""Seconds or a duration. With None, only the test's own limit applies."""

PAUSE = 0.02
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
        if self.length is None:
            return None
        return max(0.0, self.length - (time.monotonic() - self._start))

    def repeat(self, attempt: Callable[[], object]) -> bool:
        """Says whether an attempt came true in time. A costly one is made less often."""
        while True:
            start = time.monotonic()
            if attempt():
                return True
            pause = min(max(PAUSE, time.monotonic() - start), LONGEST_PAUSE)
            left = self.left()
            time.sleep(pause if left is None else min(pause, left))
            if self.left() == 0:
                return False


def retry(
    fn: Callable[[bool], object], timeout: Timeout = 900, timeout_seconds: Timeout = None
) -> None:
    """Calls `fn(False)` until that is true. At the timeout, `fn(True)` is the last try."""
    deadline = Deadline(timeout if timeout_seconds is None else timeout_seconds)
    if not deadline.repeat(lambda: fn(False)) and not fn(True):
        name = getattr(fn, "__name__", fn)
        raise RequestedAssertionFailed(
            f"{name} timed out: it was not true within {deadline.length}s"
        )
