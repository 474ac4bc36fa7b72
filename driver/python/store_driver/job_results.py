"""Makes sure that a test cannot pass by ignoring a oneshot job that it has started, and that has
failed. A *job* is a background program that a machine's configuration declares.
"""

from .connection import Connection


class FailedJobStatus(int):
    """The exit status that `start_job` returns for a oneshot job that has failed.

    The failure stays in `Connection.unread_failures` until the script compares this number with
    another, or uses it as a condition. Assigning or printing the number does not count.
    """

    _connection: Connection
    _key: tuple[str, str]

    @classmethod
    def record(
        cls, connection: Connection, machine: str, job: str, status: int, output: str
    ) -> "FailedJobStatus":
        result = cls(status)
        result._connection = connection
        result._key = (machine, job)
        connection.unread_failures[result._key] = (
            f"{machine}: the script ignored the status of start_job({job!r}): {output}"
        )
        return result

    def _read(self) -> int:
        """Marks the failure as handled, and returns the status as a plain number."""
        self._connection.unread_failures.pop(self._key, None)
        return int(self)

    def __bool__(self) -> bool:
        return bool(self._read())

    def __eq__(self, other: object) -> bool:
        return self._read() == other

    def __ne__(self, other: object) -> bool:
        return self._read() != other

    def __lt__(self, other: int) -> bool:
        return self._read() < other

    def __le__(self, other: int) -> bool:
        return self._read() <= other

    def __gt__(self, other: int) -> bool:
        return self._read() > other

    def __ge__(self, other: int) -> bool:
        return self._read() >= other

    def __hash__(self) -> int:
        return hash(self._read())
