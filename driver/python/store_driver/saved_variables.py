"""Saves a script's plain data at the end of a step, and restores it after the step is replayed.

A test's Python is written as pieces that run in order, called *steps*. When a test continues from a
snapshot of its machines (*forks*), a new Python process *replays* the earlier steps: it runs them
again, and their calls to the machines get recorded answers.

A replay can compute other values than the first run did, for example if the script reads a process
ID or a temporary file's name. Restoring the saved values makes a fork see the values of the first
run.
"""

import pickle
from contextlib import suppress
from typing import Any

# A larger variable is not saved. It is most likely a call's output, which the replay reproduces.
MAX_VARIABLE_BYTES = 1 << 20
# Plain data consists of Python's built-in types and the types of these modules.
PLAIN_MODULES = {"collections", "datetime", "decimal", "fractions", "ipaddress", "pathlib", "uuid"}


class PlainDataChecker(pickle.Pickler):
    """A pickler that discards its output, and raises if a value is too large or not plain data."""

    def __init__(self) -> None:
        self._size = 0
        super().__init__(self)

    def write(self, data: Any) -> None:
        self._size += len(data)
        if self._size > MAX_VARIABLE_BYTES:
            raise pickle.PicklingError

    def reducer_override(self, obj: object) -> Any:
        # Pickle does not call this method for the built-in types.
        kind = obj if isinstance(obj, type) else type(obj)
        if kind.__module__.partition(".")[0] not in PLAIN_MODULES:
            raise pickle.PicklingError
        return NotImplemented


def save(variables: dict[str, Any]) -> bytes:
    plain = {}
    for name, value in list(variables.items()):
        with suppress(Exception):
            PlainDataChecker().dump(value)
            plain[name] = value
    return pickle.dumps(plain)


def restore(variables: dict[str, Any], saved: bytes) -> None:
    for name, value in pickle.loads(saved).items():
        # An equal value is left in place, because other objects may refer to it.
        if name not in variables or variables[name] != value:
            variables[name] = value
