"""Lets a test's cases continue from an earlier step, each in a Python process of its own.

A test runs its Python setup script, `testScript`, and then its *cases*. A case is one scenario,
written as a list of *steps*, each of which is a piece of Python.

Where cases continue differently, the test *forks*: the machines are restored from a snapshot, but
Python's state cannot be restored that way. So each step is recorded when it first runs, and a
fork's process *replays* the earlier steps: it runs them again, but their calls, such as
`machine.succeed`, get the recorded answers and reach no machine. recorder.py does the recording.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from . import saved_variables
from .connection import Connection, describe_error
from .nondeterminism import Nondeterminism
from .recorder import Recorder


class ForkSupport:
    """Records and replays the steps of one Python process.

    In the methods, `depth` is the number of steps that come before a step.
    """

    def __init__(self, connection: Connection, variables: dict[str, Any]) -> None:
        self._variables = variables
        self._recorder = Recorder(connection)
        self._nondeterminism = Nondeterminism(self._recorder)
        self._why_not_replayable: str | None = None

    def begin_step(self, depth: int) -> None:
        """Starts recording a step that is about to run for real."""
        self._recorder.begin_step(depth, replay=False)
        self._nondeterminism.begin_step()

    def end_step(self) -> str | None:
        """Saves the step's record. If no fork can start from here, returns the reason."""
        if self._why_not_replayable is None:
            final_state = saved_variables.save(self._variables), self._nondeterminism.read_clocks()
            self._why_not_replayable = self._recorder.save_step(final_state)
        return self._why_not_replayable

    def replay_step(self, depth: int, run: Callable[[], BaseException | None]) -> None:
        """Replays a recorded step. `run` runs the step's code, and returns any exception."""
        # The step's output is already in the log, from when it first ran.
        with discarded_output():
            self._recorder.begin_step(depth, replay=True)
            self._nondeterminism.begin_step()
            if error := run():
                self._recorder.report_divergence(f"it raised {describe_error(error)[:200]}")
            variables, clocks = self._recorder.finish_replay()
            saved_variables.restore(self._variables, variables)
            self._nondeterminism.set_clocks(clocks)
            self._recorder.begin_step(depth + 1, replay=False)


@contextmanager
def discarded_output() -> Iterator[None]:
    """Redirects standard output and standard error to /dev/null, for child processes too."""
    originals = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with open(os.devnull, "wb") as null:
        for descriptor in originals:
            os.dup2(null.fileno(), descriptor)
    try:
        yield
    finally:
        sys.stdout.flush()
        for descriptor, original in originals.items():
            os.dup2(original, descriptor)
            os.close(original)
