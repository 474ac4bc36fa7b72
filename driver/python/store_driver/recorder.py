"""Records the steps of a test script, and replays them to restore the script's variables in a fork.

A *step* is one piece of a test's Python: its setup script `testScript`, or a part of one of the
scenarios (*cases*) that follow it. A *fork* is a copy of a test's machines that was restored from a
snapshot. The snapshot does not hold the Python process, so a fork needs a new process with the same
variables.

A *call* is a request that a step sends to the *driver*, the part of `store` that runs the machines.
A step's record holds the driver's answers to its calls. The record also holds the values that the
step got from elsewhere, such as clocks.

In a replay, the step's code runs again, but its calls never reach the machines: they get the
recorded answers. If the code behaves differently from the first time, the replay has *diverged*.
The driver is then told, and runs that step for real instead.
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

from .connection import Call, Connection, Observer, Reply, T, script_threads

# The driver mounts this directory in the sandbox, and passes its files on to forks.
RECORD_DIRECTORY = "/journal"
MAX_RECORD_BYTES = 256 << 20
# These calls steer the script or another call, and are not part of a step's record.
UNRECORDED_METHODS = {"next", "finish", "explain", "input", "cancel", "resize"}
# At the end of a step, calls that have no result yet get this many seconds to finish.
CLOSE_TIMEOUT = 2.0
# A replayed call has diverged if the script waits for it through this many polling intervals
# without sending it input.
MAX_IDLE_POLLS = 100


@dataclass
class RecordedCall:
    # Each reply comes with the number of input bytes that the script had sent before it. The end of
    # the input counts as one byte.
    replies: deque[tuple[int, Reply]] = field(default_factory=deque)
    input_digest: bytes = b""


@dataclass
class StepRecord:
    # The key is a call's method and parameters, as JSON. Identical calls are kept in order.
    calls: dict[str, deque[RecordedCall]] = field(default_factory=lambda: defaultdict(deque))
    values: dict[Hashable, deque[Any]] = field(default_factory=lambda: defaultdict(deque))
    # The script's saved variables and its clocks at the end of the step.
    final_state: Any = None


class OpenCall:
    """A call that is being recorded or replayed, and that has no result yet."""

    def __init__(self, call: Call, key: str, recorded: RecordedCall) -> None:
        self.call = call
        self.key = key
        self.recorded = recorded
        self.input_size = 0
        self.input_hash = hashlib.blake2b()
        self.idle_polls = 0


class Recorder(Observer):
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._record = StepRecord()
        self._record_size = 0
        self._open_calls: dict[int, OpenCall] = {}
        self._call_closed = threading.Condition()
        self._depth = 0
        self.is_replaying = False
        connection.observer = self

    def begin_step(self, depth: int, replay: bool) -> None:
        """Starts to record or to replay the step that follows `depth` earlier steps."""
        self._depth = depth
        self.is_replaying = replay
        self._record = StepRecord()
        self._record_size = 0
        if replay:
            with open(f"{RECORD_DIRECTORY}/{depth}", "rb") as file:
                self._record = pickle.load(file)

    def save_step(self, final_state: object) -> str | None:
        """Writes the record of a step that has run. If it cannot be replayed, returns
        the reason.
        """
        if not self._wait_for_open_calls():
            return "the script still has a call or a connection open"
        if script_threads():
            return "a thread that the script started is still running"
        if self._record_size > MAX_RECORD_BYTES:
            return "its calls returned more than 256 MiB"
        record = self._record
        self._record = StepRecord()
        record.final_state = final_state
        with open(f"{RECORD_DIRECTORY}/{self._depth}", "wb") as file:
            pickle.dump(record, file)
        return None

    def finish_replay(self) -> Any:
        """Checks that the replay made all recorded calls, and returns the saved final state."""
        self._wait_for_open_calls()
        skipped = [key for key, remaining in self._record.calls.items() if remaining]
        skipped += [open_call.key for open_call in self._open_calls.values()]
        if skipped:
            self.report_divergence(f"it left out {describe_call(skipped[0])}")
        return self._record.final_state

    def report_divergence(self, reason: str) -> NoReturn:
        """Tells the driver that the replay has diverged. The driver then ends this process."""
        failure = {"message": reason, "diverged": self._depth}
        self._connection.open("finish", failure=failure).result()
        raise AssertionError("the driver has not ended the script")

    def value(self, kind: str, produce: Callable[[], T]) -> T:
        if self._connection.is_unrecorded():
            return produce()
        # Values are kept separately for each thread and line of code. So if one place asks for a
        # value more or less often in the replay, the other places still get their own values.
        caller = sys._getframe(2)
        key = (threading.current_thread().name, kind, caller.f_code.co_filename, caller.f_lineno)
        values: deque[T] = self._record.values[key]
        if self.is_replaying:
            return values.popleft() if values else produce()
        value = produce()
        if self._reserve(32 + (len(value) if isinstance(value, bytes | str) else 0)):
            values.append(value)
        return value

    def intercept(self, call: Call, method: str, params: dict[str, Any], data: bytes) -> bool:
        with self._call_closed:
            if method == "input" and (receiver := self._open_calls.get(params["call"])):
                receiver.input_size += len(data) or 1
                receiver.idle_polls = 0
                receiver.input_hash.update(data)
                self._deliver_due_replies(receiver)
            if method in UNRECORDED_METHODS or self._connection.is_unrecorded():
                if self.is_replaying and method != "finish":
                    call.receive({"result": True})
                    return True
                return False

            # The timeout is left out of the key, because scripts compute timeouts from the clock.
            key = json.dumps([method, {**params, "timeout": None}], default=str)
            identical_calls = self._record.calls[key]
            if not self.is_replaying:
                recorded = RecordedCall()
                identical_calls.append(recorded)
            elif identical_calls:
                recorded = identical_calls.popleft()
            else:
                self.report_divergence(f"it asked something new, {describe_call(key)}")
            open_call = self._open_calls[call.number] = OpenCall(call, key, recorded)
            self._deliver_due_replies(open_call)
            return self.is_replaying

    def on_reply(self, call: Call, reply: Reply) -> None:
        with self._call_closed:
            open_call = self._open_calls.get(call.number)
            if open_call is None:
                return
            if self._reserve(len(reply) if isinstance(reply, bytes) else 256):
                open_call.recorded.replies.append((open_call.input_size, reply))
            if isinstance(reply, dict):
                open_call.recorded.input_digest = open_call.input_hash.digest()
                self._close(open_call)

    def on_idle(self, call: Call) -> None:
        # A replayed call is answered at once, unless its reply needs input that was never sent.
        if self.is_replaying and (open_call := self._open_calls.get(call.number)):
            open_call.idle_polls += 1
            if open_call.idle_polls > MAX_IDLE_POLLS:
                self.report_divergence(f"it sent less input to {describe_call(open_call.key)}")

    def _deliver_due_replies(self, open_call: OpenCall) -> None:
        """In a replay, delivers the recorded replies for which the script has sent enough input."""
        replies = open_call.recorded.replies
        while self.is_replaying and replies and replies[0][0] <= open_call.input_size:
            _, reply = replies.popleft()
            if isinstance(reply, dict):
                if open_call.input_hash.digest() != open_call.recorded.input_digest:
                    self.report_divergence(f"it sent other input to {describe_call(open_call.key)}")
                self._close(open_call)
            open_call.call.receive(reply)

    def _close(self, open_call: OpenCall) -> None:
        del self._open_calls[open_call.call.number]
        self._call_closed.notify_all()

    def _reserve(self, size: int) -> bool:
        """Adds `size` bytes to the record's size, and returns whether it is still
        within its limit.
        """
        self._record_size += size
        return self._record_size <= MAX_RECORD_BYTES

    def _wait_for_open_calls(self) -> bool:
        with self._call_closed:
            return self._call_closed.wait_for(lambda: not self._open_calls, CLOSE_TIMEOUT)


def describe_call(key: str) -> str:
    method, params = json.loads(key)
    subject = params.get("command") or params.get("path") or params.get("subject")
    return f"{method} `{subject[:100]}`" if isinstance(subject, str) else str(method)
