"""Carries a script's plain data over a replay, even where that got other values from the host."""

import pickle
from contextlib import suppress
from typing import Any

LIMIT = 1 << 20
"""The bytes that one variable may take. Larger ones are output of calls, which is replayed."""
MODULES = {"collections", "datetime", "decimal", "fractions", "ipaddress", "pathlib", "uuid"}


class Trial(pickle.Pickler):
    """Fails for what is large, or is not made of the builtin types and those of `MODULES`."""

    def __init__(self) -> None:
        self._size = 0
        super().__init__(self)

    def write(self, data: Any) -> None:
        self._size += len(data)
        if self._size > LIMIT:
            raise pickle.PicklingError

    def reducer_override(self, obj: object) -> Any:
        kind = obj if isinstance(obj, type) else type(obj)
        if kind.__module__.partition(".")[0] not in MODULES:
            raise pickle.PicklingError
        return NotImplemented


def save(variables: dict[str, Any]) -> bytes:
    plain = {}
    for name, value in list(variables.items()):
        with suppress(Exception):
            Trial().dump(value)
            plain[name] = value
    return pickle.dumps(plain)


def restore(variables: dict[str, Any], saved: bytes) -> None:
    for name, value in pickle.loads(saved).items():
        if name not in variables or variables[name] != value:
            variables[name] = value
