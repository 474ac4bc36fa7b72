"""Compiles and runs the steps of one case.

A *case* is one scenario of a test, and a *step* is one piece of its Python. The first step of every
case is the test's setup script, `testScript`.

All steps share their variables. Their lines are numbered as if they were one file, and `store` maps
those numbers back to lines of the test's Nix file.
"""

import linecache
import re
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from .connection import SCRIPT_FILE_NAME, describe_error, is_clean_exit

# A failure's message shows at most this many of the calls that led to the failing line.
MAX_CALLERS = 5

# A failure's description, as this process sends it to `store` in its last call, `finish`.
Failure = dict[str, Any]


class Steps:
    def __init__(self, variables: dict[str, Any]) -> None:
        self._variables = variables
        self.lines: list[str] = []
        self._errors: list[BaseException | None] = []

    def compile(self, text: str) -> Callable[[], None]:
        """Compiles the next step, and returns a function that runs it."""
        # Nix strips the indentation of a string only if the indentation consists of spaces, so tabs
        # are stripped here.
        if re.match(r"\s*\t", text):
            from textwrap import dedent

            text = dedent(text)
        code: CodeType = compile(
            "\n" * len(self.lines) + text, SCRIPT_FILE_NAME, "exec", dont_inherit=True
        )
        self.lines += [f"{line}\n" for line in text.split("\n")]
        linecache.cache[SCRIPT_FILE_NAME] = (0, None, self.lines, SCRIPT_FILE_NAME)
        return lambda: exec(code, self._variables)

    def run(self, text: str) -> BaseException | None:
        """Runs the next step. Returns the first exception of the step or of a thread of
        the script.
        """
        threading.excepthook = lambda uncaught: self._errors.append(uncaught.exc_value)
        try:
            self.compile(text)()
        except BaseException as error:
            self._errors.append(error)
        return next((error for error in self._errors if error and not is_clean_exit(error)), None)

    def describe_failure(self, error: BaseException) -> Failure:
        """Describes an exception for `store`, with the innermost line of the script that raised
        it.
        """
        lines = [line for _, line in script_frames(error)]
        message = describe_error(error)[: 1 << 16]
        if isinstance(error, AssertionError) and not error.args and lines:
            message += f": {self.lines[lines[-1] - 1].strip()}"
        for caller in lines[-2::-1][:MAX_CALLERS]:
            message += f"\n  called from: {self.lines[caller - 1].strip()}"
        return {"message": message, "line": lines[-1] if lines else None}


def script_frames(error: BaseException) -> list[tuple[FrameType, int]]:
    """Returns the script's own frames in a traceback, outermost first, each with its
    line number.
    """
    frames = []
    trace = error.__traceback__
    while trace is not None:
        if trace.tb_frame.f_code.co_filename == SCRIPT_FILE_NAME:
            frames.append((trace.tb_frame, trace.tb_lineno))
        trace = trace.tb_next
    return frames
