"""The methods of `Machine` that run commands, and the helpers that its other methods are built on.

Each method sends a call to the driver, which is the part of `store` that runs the machines.
"""

from contextlib import AbstractContextManager
from typing import Any, Literal, overload

from .connection import Connection, RequestedAssertionFailed, Sink
from .waiting import Timeout, seconds


class Commands:
    """The base class of the classes, such as `Files` and `Screen`, from which `Machine`
    inherits.
    """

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
        """Runs a bash command with `set -euo pipefail`, and returns its exit status and standard
        output.

        After the timeout, the command is killed and the status is 124. With `check_output=False`,
        the command is started in the background and the status is -2. With `check_return=False`,
        the status is -1 and the command may power off the machine.
        """
        if not check_output:
            self._run("spawn", command, None)
            return -2, ""
        result, output = self._run("execute", command, timeout, may_stop=not check_return)
        return result["status"] if check_return else -1, decode_output(output)

    @overload
    def succeed(self, *commands: str, timeout: Timeout = None) -> str: ...
    @overload
    def succeed(self, *commands: str, timeout: Timeout = None, binary: Literal[True]) -> bytes: ...
    def succeed(self, *commands: str, timeout: Timeout = None, binary: bool = False) -> str | bytes:
        """Runs each command, raises unless its exit status is zero, and returns the combined
        standard output. With `binary=True`, the output is returned as bytes.
        """
        output = b"".join(self._run("succeed", command, timeout)[1] for command in commands)
        return output if binary else decode_output(output)

    def fail(self, *commands: str, timeout: Timeout = None) -> str:
        """Runs each command, raises if its exit status is zero, and returns the combined standard
        output.

        It also raises if a program that the command runs is missing or cannot be executed.
        """
        return "".join(
            decode_output(self._run("fail", command, timeout)[1]) for command in commands
        )

    def wait_until_succeeds(self, command: str, timeout: Timeout = 900) -> str:
        """Repeats a command until its exit status is zero, and returns its last output."""
        return decode_output(self._run("wait_until_succeeds", command, timeout)[1])

    def wait_until_fails(self, command: str, timeout: Timeout = 900) -> str:
        """Repeats a command until its exit status is not zero, and returns its last output.

        It raises if a program that the command runs is missing or cannot be executed.
        """
        return decode_output(self._run("wait_until_fails", command, timeout)[1])

    def is_up(self) -> bool:
        """Returns whether the machine is running."""
        return bool(self._call("is_up", quiet=True))

    def sleep(self, secs: Timeout) -> None:
        """Sleeps for a number of seconds, measured by the machine's clock."""
        self.succeed(f"sleep {seconds(secs)}")

    def log(self, msg: str) -> None:
        """Prints a message to the test's log, after the machine's name."""
        print(f"{self.name}: {msg}")

    def nested(self, msg: str, attrs: object = None) -> AbstractContextManager[None]:
        """Returns a context manager that groups the calls inside it under the heading `msg` in the
        report. `attrs` is ignored, and exists for scripts that were written for NixOS.
        """
        return self._report_step("nested", msg)

    def _run(
        self, method: str, command: str, timeout: Timeout, **params: object
    ) -> tuple[Any, bytes]:
        """Makes one of the driver's calls that run a command, and returns its result and the
        output.
        """
        if not isinstance(command, str):
            raise TypeError(f"a command is one string, not {command!r}")
        pieces: list[bytes] = []
        result = self._call(method, timeout, pieces.append, command=command, stream=True, **params)
        return result, b"".join(pieces)

    def _run_quietly(self, command: str, timeout: Timeout) -> str:
        """Runs a command without showing it in the report, and returns its output whatever its
        status.
        """
        return decode_output(self._run("execute", command, timeout, quiet=True)[1])

    def _call(
        self, method: str, timeout: Timeout = None, sink: Sink | None = None, **params: Any
    ) -> Any:
        """Makes a call to the driver about this machine, and returns the result."""
        return self._connection.call(
            method, sink, machine=self.name, timeout=seconds(timeout), **params
        )

    def _report_step(self, call: str, subject: object) -> AbstractContextManager[None]:
        return self._connection.report_step(call, str(subject), self.name)

    def _boot(self) -> None:
        """Boots the machine if it is off. A wait calls this first, so that its timeout excludes the
        boot.
        """
        self._call("power_on", quiet=True)

    def _assertion_error(self, problem: str, seen: str = "") -> RequestedAssertionFailed:
        """Returns the exception for a failed check. Its message quotes the last lines of `seen`,
        which is the text that the check has searched.
        """
        lines = [line.rstrip()[:200] for line in seen.splitlines() if line.strip()][-25:]
        message = f"{self.name}: {problem}"
        if lines:
            message += "; it shows:" + "".join(f"\n  | {line}" for line in lines)
        return RequestedAssertionFailed(message)


def decode_output(output: bytes) -> str:
    return output.decode(errors="replace")
