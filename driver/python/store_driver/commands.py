"""A machine's commands, on which its other calls are built."""

from contextlib import AbstractContextManager
from typing import Any, Literal, overload

from .connection import Connection, RequestedAssertionFailed, Sink
from .waiting import Timeout, seconds


class Commands:
    def __init__(self, connection: Connection, name: str) -> None:
        self._connection = connection
        self.name = name

    def execute(
        self,
        command: str,
        check_return: bool = True,
        check_output: bool = True,
        timeout: Timeout = 900,
    ) -> tuple[int, str]:
        """Runs a line of bash, with `set -euo pipefail`, and returns its status and output.

        After the timeout the command is killed, and the status is 124. Without `check_output` it
        is only started, and the status is -2. Without `check_return` the status is -1, and the
        command may switch the machine off.
        """
        if not check_output:
            self._run("spawn", command, None)
            return -2, ""
        result, output = self._run("execute", command, timeout, may_stop=not check_return)
        return result["status"] if check_return else -1, text(output)

    @overload
    def succeed(self, *commands: str, timeout: Timeout = None) -> str: ...
    @overload
    def succeed(self, *commands: str, timeout: Timeout = None, binary: Literal[True]) -> bytes: ...
    def succeed(self, *commands: str, timeout: Timeout = None, binary: bool = False) -> str | bytes:
        """Runs each command, checks that its status is zero, and returns all their output."""
        output = b"".join(self._run("succeed", command, timeout)[1] for command in commands)
        return output if binary else text(output)

    def fail(self, *commands: str, timeout: Timeout = None) -> str:
        """Runs each command, checks that its status is not zero, and returns all their output.

        It raises if a program of the command is missing or cannot be executed.
        """
        return "".join(text(self._run("fail", command, timeout)[1]) for command in commands)

    def wait_until_succeeds(self, command: str, timeout: Timeout = 900) -> str:
        """Repeats a command until its status is zero, and returns its last output."""
        return text(self._run("wait_until_succeeds", command, timeout)[1])

    def wait_until_fails(self, command: str, timeout: Timeout = 900) -> str:
        """Repeats a command until its status is not zero, and returns its last output.

        It raises if a program of the command is missing or cannot be executed.
        """
        return text(self._run("wait_until_fails", command, timeout)[1])

    def sleep(self, secs: Timeout) -> None:
        """Sleeps by the machine's clock."""
        self.succeed(f"sleep {seconds(secs)}")

    def log(self, msg: str) -> None:
        print(f"{self.name}: {msg}")

    def nested(self, msg: str, attrs: object = None) -> AbstractContextManager[None]:
        """Makes what is done within one further step of the report."""
        return self._step("nested", msg)

    def _run(
        self, method: str, command: str, timeout: Timeout, **params: object
    ) -> tuple[Any, bytes]:
        if not isinstance(command, str):
            raise TypeError(f"a command is one string, not {command!r}")
        pieces: list[bytes] = []
        result = self._call(method, timeout, pieces.append, command=command, stream=True, **params)
        return result, b"".join(pieces)

    def _peek(self, command: str, timeout: Timeout) -> str:
        """The output of a command that is a part of another step, whatever its status."""
        return text(self._run("execute", command, timeout, quiet=True)[1])

    def _call(
        self, method: str, timeout: Timeout = None, sink: Sink | None = None, **params: Any
    ) -> Any:
        return self._connection.call(
            method, sink, machine=self.name, timeout=seconds(timeout), **params
        )

    def _step(self, call: str, subject: object) -> AbstractContextManager[None]:
        return self._connection.step(call, str(subject), self.name)

    def _boot(self) -> None:
        """So that a timeout does not count the boot."""
        self._call("power_on", quiet=True)

    def is_up(self) -> bool:
        return bool(self._call("is_up", quiet=True))

    def _untrue(self, problem: str, seen: str = "") -> RequestedAssertionFailed:
        lines = [line.rstrip()[:200] for line in seen.splitlines() if line.strip()][-25:]
        shown = "".join(f"\n  | {line}" for line in lines)
        return RequestedAssertionFailed(f"{self.name}: {problem}{shown and '; it shows:'}{shown}")


def text(output: bytes) -> str:
    return output.decode(errors="replace")
