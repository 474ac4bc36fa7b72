"""Runs the steps of one case: `testScript`, and those after it.

Together they are one text, whose lines are counted through.
"""

import linecache
import re
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from .connection import SCRIPT, describe, is_clean_exit

CALLERS = 5
"""How many of the lines that led to a failure are shown."""

Failure = dict[str, Any]


class Steps:
    def __init__(self, variables: dict[str, Any]) -> None:
        self._variables = variables
        self.lines: list[str] = []
        self._errors: list[BaseException | None] = []

    def add(self, text: str) -> Callable[[], None]:
        """Returns what runs it."""
        # Nix takes only spaces for the indentation of a string.
        if re.match(r"\s*\t", text):
            from textwrap import dedent

            text = dedent(text)
        code: CodeType = compile("\n" * len(self.lines) + text, SCRIPT, "exec", dont_inherit=True)
        self.lines += [f"{line}\n" for line in text.split("\n")]
        linecache.cache[SCRIPT] = (0, None, self.lines, SCRIPT)
        return lambda: exec(code, self._variables)

    def run(self, text: str) -> BaseException | None:
        """The first exception that has ended the step, or a thread of the script."""
        threading.excepthook = lambda uncaught: self._errors.append(uncaught.exc_value)
        try:
            self.add(text)()
        except BaseException as error:
            self._errors.append(error)
        return next((error for error in self._errors if error and not is_clean_exit(error)), None)

    def failure(self, error: BaseException) -> Failure:
        """At the script's innermost line."""
        lines, message = [line for _, line in script_frames(error)], describe(error)[: 1 << 16]
        if isinstance(error, AssertionError) and not error.args and lines:
            message += f": {self.lines[lines[-1] - 1].strip()}"
        for caller in lines[-2::-1][:CALLERS]:
            message += f"\n  called from: {self.lines[caller - 1].strip()}"
        return {"message": message, "line": lines[-1] if lines else None}


def script_frames(error: BaseException) -> list[tuple[FrameType, int]]:
    frames, trace = [], error.__traceback__
    while trace is not None:
        if trace.tb_frame.f_code.co_filename == SCRIPT:
            frames.append((trace.tb_frame, trace.tb_lineno))
        trace = trace.tb_next
    return frames
