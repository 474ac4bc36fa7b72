"""Gives a fork its variables: the earlier steps run again, and are told what they were told before.

A step's record has the answers to its calls, and the values it got elsewhere, as from clocks.
"""

import hashlib
import json
import pickle
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NoReturn

from .connection import Call, Connection, Event, Observer, T, own_threads

FOLDER = "/journal"
LIMIT = 256 << 20
"""The most bytes that one step's record may hold."""
UNRECORDED = {"next", "finish", "explain", "input", "cancel", "resize"}
PATIENCE = 2.0
"""For connections that are being closed at the end of a step, in seconds."""
IDLE_LIMIT = 100
"""How often a replayed call may be waited for in vain."""


@dataclass
class Exchange:
    """What became of one call."""

    events: deque[tuple[int, Event]] = field(default_factory=deque)
    """Each comes after so much input, of which the end counts as one byte."""
    digest: bytes = b""
    """Of all its input."""


@dataclass
class Record:
    calls: dict[str, deque[Exchange]] = field(default_factory=lambda: defaultdict(deque))
    values: dict[Hashable, deque[Any]] = field(default_factory=lambda: defaultdict(deque))
    ending: Any = None


class Open:
    """A call that is being recorded or replayed."""

    def __init__(self, call: Call, key: str, exchange: Exchange) -> None:
        self.call, self.key, self.exchange = call, key, exchange
        self.count, self.idle, self.hash = 0, 0, hashlib.blake2b()


class Journal(Observer):
    def __init__(self, connection: Connection) -> None:
        self._connection, self._record, self._size = connection, Record(), 0
        self._open: dict[int, Open] = {}
        self._changed = threading.Condition()
        self._depth = 0
        self.is_replaying = False
        connection.observer = self

    def begin(self, depth: int, replay: bool) -> None:
        self._depth, self.is_replaying, self._record, self._size = depth, replay, Record(), 0
        if replay:
            with open(f"{FOLDER}/{depth}", "rb") as file:
                self._record = pickle.load(file)

    def save(self, ending: object) -> str | None:
        """Ends a step that has really run. Says why it could not be replayed, if that is so."""
        if not self._settle():
            return "a call or a connection of the script's is still open"
        if own_threads():
            return "a thread of the script's is still running"
        if self._size > LIMIT:
            return "its calls gave more than 256 MiB"
        record, self._record = self._record, Record()
        record.ending = ending
        with open(f"{FOLDER}/{self._depth}", "wb") as file:
            pickle.dump(record, file)
        return None

    def check(self) -> Any:
        """Ends a step that was replayed, and returns what `save` was given."""
        self._settle()
        unasked = [key for key, left in self._record.calls.items() if left]
        for key in unasked + [it.key for it in self._open.values()]:
            self.diverge(f"it left out {brief(key)}")
        return self._record.ending

    def diverge(self, why: str) -> NoReturn:
        self._connection.open("finish", failure={"message": why, "diverged": self._depth}).result()
        raise AssertionError("the driver has not ended the script")

    def value(self, kind: str, produce: Callable[[], T]) -> T:
        """Values are told apart by who asks, so that one more or less does not shift the others."""
        if self._connection.is_aside():
            return produce()
        caller = sys._getframe(2)
        key = (threading.current_thread().name, kind, caller.f_code.co_filename, caller.f_lineno)
        values: deque[T] = self._record.values[key]
        if self.is_replaying:
            return values.popleft() if values else produce()
        value = produce()
        if self._has_room(32 + (len(value) if isinstance(value, bytes | str) else 0)):
            values.append(value)
        return value

    def opened(self, call: Call, method: str, params: dict[str, Any], data: bytes) -> bool:
        with self._changed:
            if method == "input" and (other := self._open.get(params["call"])):
                other.count += len(data) or 1
                other.idle = 0
                other.hash.update(data)
                self._advance(other)
            if method in UNRECORDED or self._connection.is_aside():
                if is_ours := self.is_replaying and method != "finish":
                    call.take({"result": True})
                return is_ours
            key = json.dumps([method, {**params, "timeout": None}], default=str)
            exchanges = self._record.calls[key]
            if not self.is_replaying:
                exchanges.append(Exchange())
            elif not exchanges:
                self.diverge(f"it asked something new, {brief(key)}")
            exchange = exchanges.popleft() if self.is_replaying else exchanges[-1]
            self._open[call.number] = Open(call, key, exchange)
            self._advance(self._open[call.number])
            return self.is_replaying

    def heard(self, call: Call, event: Event) -> None:
        with self._changed:
            if it := self._open.get(call.number):
                if self._has_room(len(event) if isinstance(event, bytes) else 256):
                    it.exchange.events.append((it.count, event))
                if isinstance(event, dict):
                    it.exchange.digest = it.hash.digest()
                    del self._open[call.number]
                    self._changed.notify_all()

    def waited(self, call: Call) -> None:
        # A replayed answer comes at once, unless it is waiting for input that is not to come.
        if self.is_replaying and (it := self._open.get(call.number)):
            it.idle += 1
            if it.idle > IDLE_LIMIT:
                self.diverge(f"it sent less to {brief(it.key)}")

    def _advance(self, it: Open) -> None:
        """Replays the events whose input has come."""
        events = it.exchange.events
        while self.is_replaying and events and events[0][0] <= it.count:
            if isinstance(event := events.popleft()[1], dict):
                if it.hash.digest() != it.exchange.digest:
                    self.diverge(f"it sent other bytes to {brief(it.key)}")
                del self._open[it.call.number]
                self._changed.notify_all()
            it.call.take(event)

    def _has_room(self, size: int) -> bool:
        self._size += size
        return self._size <= LIMIT

    def _settle(self) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._open, PATIENCE)


def brief(key: str) -> str:
    method, params = json.loads(key)
    subject = params.get("command") or params.get("path") or params.get("subject")
    return f"{method} `{subject[:100]}`" if isinstance(subject, str) else str(method)
