"""Makes calls to the driver. Any number may be open at once, from any thread."""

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

SCRIPT = "<testScript>"
"""The file name under which the script is compiled."""
IDLE = 0.1
"""How often a call that waits lets the polling conditions be checked, in seconds."""

OURS = "store-driver"
"""The name of the threads that are not the script's."""

IS_SCRIPT = "STORE_SCRIPT" in os.environ
"""Whether this runs in the driver's sandbox, and not in another tool's Python."""

T = TypeVar("T")
Sink = Callable[[bytes], object]
Event = bytes | dict[str, Any]
"""A call's output, or its answer."""


class MachineError(Exception):
    """The driver could not do what was asked."""


class RequestedAssertionFailed(AssertionError):
    """What the script asked the driver to check is not so."""


class Fatal(BaseException):
    """This would have ended the test, were there no person to give a prompt to."""


ERRORS = {"assertion": RequestedAssertionFailed, "machine": MachineError, "fatal": Fatal}


class Call:
    """One that was made. Its sink gets the bytes that come ahead of its result."""

    def __init__(self, connection: "Connection", number: int, sink: Sink | None) -> None:
        self.connection, self.number, self.sink = connection, number, sink
        self.answers: SimpleQueue[dict[str, Any]] = SimpleQueue()
        self.problem: Exception | None = None

    def write(self, data: bytes) -> bool:
        """Gives it input, of which none is the end. Says whether it was taken."""
        return bool(self.connection.open("input", data=data, call=self.number).result())

    def take(self, event: Event) -> None:
        if isinstance(event, dict):
            return self.answers.put(event)
        try:
            if sink := self.sink:
                sink(event)
        except Exception as problem:
            self.sink, self.problem = None, problem

    def cancel(self) -> None:
        self.connection.open("cancel", call=self.number)

    def result(self, meanwhile: Callable[[], None] = lambda: None) -> Any:
        try:
            while True:
                try:
                    answer = self.answers.get(timeout=IDLE)
                    break
                except Empty:
                    self.connection.observer.waited(self)
                    meanwhile()
        except BaseException:
            self.sink = None
            self.cancel()
            raise
        if self.problem:
            raise self.problem
        if error := answer.get("error"):
            raise ERRORS[error["kind"]](error["message"])
        return answer["result"]


class Observer:
    """Sees all calls, and may answer them in the driver's place."""

    is_replaying = False

    def opened(self, call: Call, method: str, params: dict[str, Any], data: bytes) -> bool:
        """Says whether it answers this one."""
        return False

    def heard(self, call: Call, event: Event) -> None:
        pass

    def waited(self, call: Call) -> None:
        pass

    def value(self, kind: str, produce: Callable[[], T]) -> T:
        """Something that a replay is not to produce again."""
        return produce()


class Connection:
    def __init__(self, descriptor: int, out: Path) -> None:
        self.out = out
        """Where files are saved."""
        self.ending: dict[str, Any] = {}
        """What the driver has said last, to the client of a fork."""
        self._is_closed = False
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._writing = threading.Lock()
        self._numbers = itertools.count()
        self._calls: dict[int, Call] = {}
        self.check_conditions: Callable[[], None] = lambda: None
        self.observer = Observer()
        self._aside = threading.local()
        self._listener = threading.Thread(target=self._listen, name=OURS, daemon=True)
        self._listener.start()

    def call(self, method: str, sink: Sink | None = None, **params: object) -> Any:
        self.check_conditions()
        return self.open(method, sink, b"", **params).result(self.check_conditions)

    def open(
        self, method: str, sink: Sink | None = None, data: bytes = b"", **params: object
    ) -> Call:
        call = Call(self, next(self._numbers), sink)
        request = {"id": call.number, "method": method, "params": params, "line": script_line()}
        text = json.dumps(
            {**request, "bytes": len(data)}, ensure_ascii=False, allow_nan=False, default=as_text
        )
        if self.observer.opened(call, method, params, data):
            return call
        with self._writing:
            self._calls[call.number] = call
            # If the driver has gone, the listener finds that out too.
            with suppress(OSError):
                # A lone surrogate is not JSON's to carry.
                self._socket.sendall(text.encode(errors="replace") + b"\n" + data)
        if self._is_closed:
            self._fail_open_calls()
        return call

    def wait_until_closed(self) -> None:
        self._listener.join()
        self._socket.close()

    @contextmanager
    def step(self, call: str, subject: str, machine: str = "") -> Iterator[None]:
        """Enters what is done meanwhile in the report and the log, as one step."""
        step = self.open("begin", on=machine, call=call, subject=subject).result()
        try:
            yield
        except BaseException as error:
            failure = None if is_clean_exit(error) else describe(error)
            self.open("end", step=step, failure=failure).result()
            raise
        self.open("end", step=step, failure=None).result()

    @contextmanager
    def aside(self) -> Iterator[None]:
        """What this thread does meanwhile depends on timing, and is left out of a replay."""
        before, self._aside.is_on = self.is_aside(), True
        try:
            yield
        finally:
            self._aside.is_on = before

    def is_aside(self) -> bool:
        return getattr(self._aside, "is_on", False)

    def _listen(self) -> None:
        with suppress(OSError), self._socket.makefile("rb") as stream:
            while (line := stream.readline()).endswith(b"\n"):
                message = json.loads(line)
                if "end" in message:
                    self.ending = message["end"]
                    break
                if "bytes" in message:
                    call, event = self._calls[message["id"]], stream.read(message["bytes"])
                else:
                    call, event = self._calls.pop(message["id"]), message
                self.observer.heard(call, event)
                call.take(event)
        # A script is about to be ended, and is to say nothing more.
        if not IS_SCRIPT:
            self._is_closed = True
            self._fail_open_calls()

    def _fail_open_calls(self) -> None:
        why = self.ending.get("failure") or "the machines have been stopped"
        for number in list(self._calls):
            if call := self._calls.pop(number, None):
                call.take({"error": {"kind": "machine", "message": why}})


def own_threads() -> list[threading.Thread]:
    """Those that the script has started, and that still run."""
    main = threading.main_thread()
    return [it for it in threading.enumerate() if it is not main and it.name != OURS]


def as_text(value: object) -> str:
    if hasattr(value, "__fspath__"):
        return str(value)
    raise TypeError(f"a call cannot take {value!r}")


def describe(error: BaseException) -> str:
    if isinstance(error, MachineError | RequestedAssertionFailed | Fatal):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def is_clean_exit(error: BaseException) -> bool:
    return isinstance(error, SystemExit) and not error.code


def script_line() -> int | None:
    """The innermost line of the script that led here."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename != SCRIPT:
        frame = frame.f_back
    return None if frame is None else frame.f_lineno
