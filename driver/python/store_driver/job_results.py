"""Makes sure that a test cannot pass by ignoring a oneshot job that it has started, and that has
failed. A *job* is a background program that a machine's configuration declares.
"""

from collections.abc import Iterator
from typing import Any

from .connection import Connection


class FailedJobResult(tuple[int, str]):
    """The status and the output that `start_job` returns for a oneshot job that has failed.

    Until the script looks at this value, the failure stays in `Connection.unread_failures`.
    """

    _connection: Connection
    _key: tuple[str, str]

    @classmethod
    def record(
        cls, connection: Connection, machine: str, job: str, status: int, output: str
    ) -> "FailedJobResult":
        result = cls((status, output))
        result._connection = connection
        result._key = (machine, job)
        connection.unread_failures[result._key] = (
            f"{machine}: the script ignored the status of start_job({job!r}): {output}"
        )
        return result

    def _mark_as_read(self) -> None:
        self._connection.unread_failures.pop(self._key, None)

    def __getitem__(self, index: Any) -> Any:
        self._mark_as_read()
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[Any]:
        self._mark_as_read()
        return super().__iter__()

    def __eq__(self, other: object) -> bool:
        self._mark_as_read()
        return super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return super().__hash__()
