"""One machine of a test, with the names and arguments of the NixOS test driver."""

from datetime import timedelta
from typing import Any

from .connection import Connection

Timeout = float | timedelta | None
"""Seconds or a duration. With None, only the test's own limit applies."""


class Machine:
    """It starts on first use."""

    def __init__(self, connection: Connection, name: str) -> None:
        self._connection = connection
        self.name = name

    def __repr__(self) -> str:
        return f"<Machine '{self.name}'>"

    def start(self) -> None:
        """Boots the machine, and returns once its jobs have been started."""
        self._connection.call("start", machines=[self.name])

    def crash(self) -> None:
        """Cuts the power. What the machine has not synced is lost; it starts again on next use."""
        self._call("crash", None)

    def execute(
        self,
        command: str,
        check_return: bool = True,
        check_output: bool = True,
        timeout: Timeout = 900,
    ) -> tuple[int, str]:
        """Runs a line of bash, with `set -euo pipefail`, and returns its status and output.

        After the timeout the command is killed, and the status is 124. Without `check_output` it
        is only started, and the status is -2; without `check_return` the status is -1.
        """
        if not check_output:
            self._call("spawn", None, command=command)
            return -2, ""
        result = self._call("execute", timeout, command=command)
        return result["status"] if check_return else -1, result["output"]

    def succeed(self, *commands: str, timeout: Timeout = None) -> str:
        """Runs each command, checks that its status is zero, and returns all their output."""
        return "".join(self._call("succeed", timeout, command=command) for command in commands)

    def fail(self, *commands: str, timeout: Timeout = None) -> str:
        """Runs each command, checks that its status is not zero, and returns all their output."""
        return "".join(self._call("fail", timeout, command=command) for command in commands)

    def wait_until_succeeds(self, command: str, timeout: Timeout = 900) -> str:
        """Repeats a command until its status is zero, and returns its last output."""
        return str(self._call("wait_until_succeeds", timeout, command=command))

    def wait_until_fails(self, command: str, timeout: Timeout = 900) -> str:
        """Repeats a command until its status is not zero, and returns its last output."""
        return str(self._call("wait_until_fails", timeout, command=command))

    def wait_for_open_port(
        self, port: int, addr: str = "localhost", timeout: Timeout = 900
    ) -> None:
        """Waits until the machine can open a TCP connection to this port."""
        self._call("wait_for_open_port", timeout, port=port, address=addr)

    def _call(self, method: str, timeout: Timeout, **params: object) -> Any:
        if not isinstance(command := params.get("command", ""), str):
            raise TypeError(f"a command is one string, not {command!r}")
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        return self._connection.call(method, machine=self.name, timeout=seconds, **params)
