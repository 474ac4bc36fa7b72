"""Makes calls to the driver: one line of JSON each way."""

import json
import socket
import sys
import threading
from types import FrameType
from typing import Any

SCRIPT = "<testScript>"
"""The file name under which the script is compiled."""


class MachineError(Exception):
    """The driver could not do what was asked."""


class RequestedAssertionFailed(AssertionError):
    """What the script asked the driver to check is not so."""


class Connection:
    def __init__(self, descriptor: int) -> None:
        self._stream = socket.socket(fileno=descriptor).makefile("rwb")
        self._lock = threading.Lock()

    def call(self, method: str, **params: object) -> Any:
        request = json.dumps({"method": method, "params": params, "line": script_line()})
        with self._lock:
            self._stream.write(request.encode() + b"\n")
            self._stream.flush()
            answer = json.loads(self._stream.readline())
        if error := answer.get("error"):
            kind = RequestedAssertionFailed if error["kind"] == "assertion" else MachineError
            raise kind(error["message"])
        return answer["result"]


def script_line() -> int | None:
    """The innermost line of the script that led here."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename != SCRIPT:
        frame = frame.f_back
    return None if frame is None else frame.f_lineno
