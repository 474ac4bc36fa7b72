"""The client side of the protocol between a test script and the driver.

The *driver* is the part of `store`, written in Rust, that runs a test's machines and carries out
its script's calls. docs/reference/protocol.md describes the messages.

Any thread may make calls, and any number of calls may be open at once. One background thread reads
the replies and hands them to their calls.

A *fork* is a copy of the test's machines that was restored from a snapshot. The Python process of a
fork *replays* the script up to that snapshot, with recorded answers to its calls. A *polling
condition* is a check that the script wants repeated for as long as a `with` block runs.
"""

import itertools
import json
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from types import FrameType
from typing import Any, TypeVar

# The file name under which the script is compiled, and by which its stack frames are recognised.
SCRIPT_FILE_NAME = "<testScript>"
# While a call waits for its result, the polling conditions are checked at this interval in seconds.
POLL_INTERVAL = 0.1
# All threads that this package starts have this name, which distinguishes them from the script's
# threads.
CLIENT_THREAD_NAME = "store-driver"
# True in the sandbox in which the driver runs test scripts. False when another program, such as
# pytest, imports this package.
IN_SANDBOX = "STORE_SCRIPT" in os.environ

T = TypeVar("T")
# A function that receives a call's output while the call runs.
Sink = Callable[[bytes], object]
# A chunk of a call's output, or the final answer that holds its result or error.
Reply = bytes | dict[str, Any]


class MachineError(Exception):
    """The driver could not carry out a call."""


class RequestedAssertionFailed(AssertionError):
    """A check that the script asked for has failed, such as a command that had to succeed."""

    # If a command had to succeed and did not, this is the end of its standard error.
    stderr: str = ""


class Fatal(BaseException):
    """A failure that normally ends the test at once. At an interactive prompt, it is raised
    instead.
    """


EXCEPTION_BY_KIND = {"assertion": RequestedAssertionFailed, "machine": MachineError, "fatal": Fatal}


class Call:
    """A call that has been sent to the driver. Its output goes to `sink` until its
    result arrives.
    """

    def __init__(self, connection: "Connection", number: int, sink: Sink | None) -> None:
        self.connection = connection
        self.number = number
        self.sink = sink
        self.answers: SimpleQueue[dict[str, Any]] = SimpleQueue()
        self.sink_error: Exception | None = None

    def write(self, data: bytes) -> bool:
        """Sends input to the call, and returns whether it was accepted. Empty data ends
        the input.
        """
        return bool(self.connection.open("input", data=data, call=self.number).result())

    def receive(self, reply: Reply) -> None:
        if isinstance(reply, dict):
            self.answers.put(reply)
            return
        try:
            if sink := self.sink:
                sink(reply)
        except Exception as error:
            # This runs on the reader thread, so the error is kept for `result` to raise.
            self.sink = None
            self.sink_error = error

    def cancel(self) -> None:
        self.connection.open("cancel", call=self.number)

    def result(self, while_waiting: Callable[[], None] = lambda: None) -> Any:
        """Waits for the call's result, and raises its error. An exception cancels the call."""
        try:
            while True:
                try:
                    answer = self.answers.get(timeout=POLL_INTERVAL)
                    break
                except Empty:
                    self.connection.observer.on_idle(self)
                    while_waiting()
        except BaseException:
            self.sink = None
            self.cancel()
            raise
        if self.sink_error:
            raise self.sink_error
        if error := answer.get("error"):
            exception = EXCEPTION_BY_KIND[error["kind"]](error["message"])
            if isinstance(exception, RequestedAssertionFailed):
                exception.stderr = error.get("stderr", "")
            raise exception
        return answer["result"]


class Observer:
    """Hooks through which recorder.py records calls and replays them. By default they
    do nothing.
    """

    is_replaying = False

    def intercept(self, call: Call, method: str, params: dict[str, Any], data: bytes) -> bool:
        """Runs before a call is sent. Returns True if the observer answers the call itself."""
        return False

    def on_reply(self, call: Call, reply: Reply) -> None:
        """Runs for each reply from the driver."""

    def on_idle(self, call: Call) -> None:
        """Runs each time that the script has waited `POLL_INTERVAL` for a call's result."""

    def value(self, kind: str, produce: Callable[[], T]) -> T:
        """Returns `produce()`. A replay returns the recorded value instead, without calling it."""
        return produce()


class Connection:
    def __init__(self, descriptor: int, out: Path) -> None:
        # A message for each failed job that the script has not looked at, by machine and job; see
        # job_results.py.
        self.unread_failures: dict[tuple[str, str], str] = {}
        # The directory in which the script saves files for the test's result.
        self.out = out
        # The driver's last message to a client of `store forks`, the command that gives forks to
        # other tools. The message says how the fork ended.
        self.ending: dict[str, Any] = {}
        self.check_polling_conditions: Callable[[], None] = lambda: None
        self.observer = Observer()
        self._is_closed = False
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._write_lock = threading.Lock()
        self._call_numbers = itertools.count()
        self._open_calls: dict[int, Call] = {}
        self._thread_state = threading.local()
        self._reader = threading.Thread(
            target=self._read_replies, name=CLIENT_THREAD_NAME, daemon=True
        )
        self._reader.start()

    def call(self, method: str, sink: Sink | None = None, **params: object) -> Any:
        """Makes a call and returns its result. Polling conditions are checked before
        and meanwhile.
        """
        self.check_polling_conditions()
        return self.open(method, sink, b"", **params).result(self.check_polling_conditions)

    def open(
        self, method: str, sink: Sink | None = None, data: bytes = b"", **params: object
    ) -> Call:
        """Sends a call, with `data` as its binary payload, and does not wait for the result."""
        call = Call(self, next(self._call_numbers), sink)
        request = {
            "id": call.number,
            "method": method,
            "params": params,
            "line": current_script_line(),
            "bytes": len(data),
        }
        text = json.dumps(request, ensure_ascii=False, allow_nan=False, default=path_to_json)
        if self.observer.intercept(call, method, params, data):
            return call
        with self._write_lock:
            self._open_calls[call.number] = call
            # If the driver has gone away, the reader thread notices that too and fails the call.
            with suppress(OSError):
                # A Python string may hold a lone surrogate, which UTF-8 cannot encode.
                self._socket.sendall(text.encode(errors="replace") + b"\n" + data)
        if self._is_closed:
            self._fail_open_calls()
        return call

    def wait_until_closed(self) -> None:
        self._reader.join()
        self._socket.close()

    @contextmanager
    def report_step(self, call: str, subject: str, machine: str = "") -> Iterator[None]:
        """Shows the body of the `with` statement as one entry in the report and in the log."""
        step = self.open("begin", on=machine, call=call, subject=subject).result()
        try:
            yield
        except BaseException as error:
            failure = None if is_clean_exit(error) else describe_error(error)
            self.open("end", step=step, failure=failure).result()
            raise
        self.open("end", step=step, failure=None).result()

    @contextmanager
    def unrecorded(self) -> Iterator[None]:
        """Keeps this thread's calls out of the record that forks replay. This is for calls that
        are made more or less often, depending on timing.
        """
        previous = self.is_unrecorded()
        self._thread_state.is_unrecorded = True
        try:
            yield
        finally:
            self._thread_state.is_unrecorded = previous

    def is_unrecorded(self) -> bool:
        return getattr(self._thread_state, "is_unrecorded", False)

    def _read_replies(self) -> None:
        with suppress(OSError), self._socket.makefile("rb") as stream:
            while (line := stream.readline()).endswith(b"\n"):
                message = json.loads(line)
                if "end" in message:
                    self.ending = message["end"]
                    break
                reply: Reply
                if "bytes" in message:
                    call = self._open_calls[message["id"]]
                    reply = stream.read(message["bytes"])
                else:
                    call = self._open_calls.pop(message["id"])
                    reply = message
                self.observer.on_reply(call, reply)
                call.receive(reply)
        # In the sandbox, the driver is about to kill the script. Failing its calls would only add
        # misleading errors to the log.
        if not IN_SANDBOX:
            self._is_closed = True
            self._fail_open_calls()

    def _fail_open_calls(self) -> None:
        message = self.ending.get("failure") or "the machines have been stopped"
        for number in list(self._open_calls):
            if call := self._open_calls.pop(number, None):
                call.receive({"error": {"kind": "machine", "message": message}})


def script_threads() -> list[threading.Thread]:
    """Returns the threads that the script has started and that are still running."""
    return [
        thread
        for thread in threading.enumerate()
        if thread is not threading.main_thread() and thread.name != CLIENT_THREAD_NAME
    ]


def path_to_json(value: object) -> str:
    if hasattr(value, "__fspath__"):
        return str(value)
    raise TypeError(f"a call cannot take {value!r}")


def describe_error(error: BaseException) -> str:
    if isinstance(error, MachineError | RequestedAssertionFailed | Fatal):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def is_clean_exit(error: BaseException) -> bool:
    return isinstance(error, SystemExit) and not error.code


def current_script_line() -> int | None:
    """Returns the innermost line of the script that is on the call stack, if there is one."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename != SCRIPT_FILE_NAME:
        frame = frame.f_back
    return None if frame is None else frame.f_lineno
