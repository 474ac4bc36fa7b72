"""The script API for looking inside the programs that run on a machine.

A watch reports each time that a process reaches a function or a line. Each such time is a *hit*,
and an *event* describes one hit. The values that an event records are its *captures*.
docs/guides/watches.md explains how to use watches.
"""

import base64
from collections.abc import Iterable
from os import PathLike
from typing import Any, Literal, Self

from .commands import Commands
from .waiting import Timeout, seconds

# A path on the machine, the name of a program on its PATH, or the name of a library.
Binary = str | PathLike[str]
Listing = dict[str, dict[str, Any]]


class Event(dict[str, Any]):
    """One hit of a watch. As a dictionary, it holds the captured values by name, and "pid".

    If the watch has `suspend`, the process stays suspended at the hit. Using the event in a `with`
    statement resumes the process at the end.
    """

    def __init__(self, watch: "Watch", hit: dict[str, Any]) -> None:
        super().__init__(pid=hit["pid"])
        self.update(zip(watch.capture, map(decode, hit["values"]), strict=False))
        self.watch = watch
        self.machine = watch.machine
        self._number = hit["number"]
        self.pid: int = hit["pid"]
        self.tid: int = hit["tid"]
        # The time of the hit in seconds since 1970, by a clock that all machines share.
        self.time: float = hit["time"]

    def __missing__(self, name: str) -> Any:
        """Finds a capture with a format, such as "path:string", by its name alone."""
        for key, value in self.items():
            if key.startswith(f"{name}:") and not key.startswith(f"{name}::"):
                return value
        raise KeyError(f"{name!r} was not captured, only {list(self)}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.resume()

    def probe(self, expression: str, frame: int = 0, timeout: Timeout = 60) -> Any:
        """Evaluates an expression in the suspended process, in the program's language, and returns
        its value. The expression may assign to variables and call functions. `frame` counts
        outwards from the innermost stack frame.
        """
        return decode(self._call("probe", timeout, expression=expression, frame=frame))

    def backtrace(self) -> list[dict[str, Any]]:
        """Returns the stack frames of the suspended process, innermost first. Each has the keys
        "function", "file", "line" and "binary".
        """
        return list(self._call("backtrace", 60))

    def force_return(self, value: float | str | None = None) -> None:
        """Makes the current function of the suspended process return `value` immediately. `value`
        is a number, or a string with an expression as for `probe`.

        The process stays suspended, in the caller.
        """
        text = None if value is None else str(int(value) if isinstance(value, bool) else value)
        self._call("force_return", 60, expression=text)

    def resume(self) -> None:
        """Lets the suspended process continue. The watch suspends it again at its next hit."""
        self._call("resume_process", 900, place=self.watch.place)

    def _call(self, method: str, timeout: Timeout, **params: object) -> Any:
        return self.watch._call(method, timeout, event=self._number, **params)


class Watch:
    """A watch that has been set on a machine. Using it in a `with` statement removes it
    at the end.
    """

    def __init__(self, machine: Commands, number: int, place: str, capture: list[str]) -> None:
        self.machine = machine
        self._number = number
        self.place = place
        self.capture = capture

    def __repr__(self) -> str:
        return f"<Watch of {self.place} on {self.machine.name}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def count(self) -> int:
        """Returns the number of hits so far for which the watch's condition was true."""
        return int(self._call("watch_count", quiet=True)["count"])

    def lost(self) -> int:
        """Returns the number of hits whose events were dropped.

        The machine buffers 4 MiB of events for each core, and drops events that come faster than
        they are read. The host keeps 128 MiB of events for each watch, and drops further events
        unless they suspend a process.
        """
        return int(self._call("watch_count", quiet=True)["lost"])

    def events(self) -> list[Event]:
        """Returns all of the watch's events so far, oldest first.

        An event describes one hit. It is a dictionary that maps each entry of the watch's `capture`
        to its value, and "pid" to the process ID. It also has the attributes `machine`, `watch`,
        `pid`, `tid` (the thread ID) and `time` (seconds since 1970, by a clock that all machines
        share).
        """
        return [Event(self, hit) for hit in self._call("watch_events", quiet=True)]

    def wait(self, timeout: Timeout = 900) -> Event:
        """Waits for the watch's oldest event that no earlier wait has returned, and returns it. If
        the watch has `suspend`, the event has the methods that control the suspended process.
        """
        return wait_for_any(self, timeout=timeout)

    def remove(self) -> None:
        """Removes the watch, and resumes the processes that it has suspended. Its count and its
        events can still be read.
        """
        self._call("unwatch", place=self.place)

    def _call(self, method: str, timeout: Timeout = 900, **params: Any) -> Any:
        return self.machine._call(method, timeout, watch=self._number, **params)


class Watching(Commands):
    def functions(self, binary: Binary, pattern: str = "*") -> Listing:
        """Lists the functions of a program or library on the machine, by name. `binary` is a path,
        the name of a program on the machine's PATH, or the file name of a library. `pattern`
        filters the names, and may contain `*` and `?`.
        """
        return dict(self._call("functions", binary=binary, pattern=pattern))

    def variables(self, binary: Binary, pattern: str = "*") -> Listing:
        """Lists the global and static variables of a program or library on the machine, by name.
        The parameters are those of `functions`.
        """
        return dict(self._call("variables", binary=binary, pattern=pattern))

    def types(self, binary: Binary, pattern: str = "*") -> Listing:
        """Lists the named types of a program or library on the machine, with their members. The
        parameters are those of `functions`.
        """
        return dict(self._call("types", binary=binary, pattern=pattern))

    def lines(self, binary: Binary, pattern: str = "*") -> dict[str, list[int]]:
        """Lists the line numbers that have code, for each source file of a program or library on
        the machine. `binary` is as for `functions`, and `pattern` filters the source files' paths.
        """
        return dict(self._call("lines", binary=binary, pattern=pattern))

    def watch(
        self,
        binary: Binary,
        place: str,
        capture: str | Iterable[str] = (),
        condition: str | None = None,
        suspend: bool | Literal["thread"] = False,
        at: Literal["entry", "return"] = "entry",
        once: bool = False,
    ) -> Watch:
        """Watches `place`, which is a function or a line such as "main.c:42", in all processes of
        the program or library `binary` from now on. Returns the watch. Each time that a process
        reaches the place is a hit.

        `capture` lists the values to record at each hit, such as "arg0" (the first argument),
        "queue->length", "path:string" (the variable `path`, read as text) or "return" (the return
        value). `condition` is an expression over such values, such as "arg0 > 3", and only hits for
        which it is true count.

        `at` is "entry" for a hit when the function is entered, or "return" for a hit when it
        returns. Capturing "return" implies `at="return"`. `suspend=True` suspends the process at
        each hit, and `suspend="thread"` only the thread. With `once=True`, the watch ends at its
        first hit.
        """
        if at not in {"entry", "return"}:
            raise ValueError(f'a watch is at "entry" or at "return", not at {at!r}')
        if suspend not in {False, True, "thread"}:
            raise ValueError(f'suspend is False, True or "thread", not {suspend!r}')
        names = [capture] if isinstance(capture, str) else list(capture)
        number = self._call(
            "watch",
            binary=binary,
            place=place,
            capture=names,
            condition=condition,
            suspend=suspend if suspend == "thread" else "process" if suspend else None,
            at_return=at == "return",
            once=bool(once),
        )
        return Watch(self, number, place, names)


def wait_for_any(*watches: Watch | Iterable[Watch], timeout: Timeout = 900) -> Event:
    """Waits for the oldest event of any of these watches that no earlier wait has returned, and
    returns it. The watches may be on different machines.
    """
    return wait_for_events(watches, "any", timeout)[0]


def wait_for_all(
    *watches: Watch | Iterable[Watch], ordered: bool = False, timeout: Timeout = 900
) -> list[Event]:
    """Waits for each watch's oldest event that no earlier wait has returned, and returns those
    events. With `ordered=True`, it raises unless they occur in the order of the arguments.
    """
    return wait_for_events(watches, "ordered" if ordered else "all", timeout)


def all_events(*watches: Watch | Iterable[Watch]) -> list[Event]:
    """Returns all events of these watches so far, as one list that is sorted by time."""
    return sorted(
        (event for watch in flatten_watches(watches) for event in watch.events()),
        key=lambda event: event.time,
    )


def wait_for_events(
    arguments: Iterable[Watch | Iterable[Watch]], mode: str, timeout: Timeout
) -> list[Event]:
    watches = flatten_watches(arguments)
    names = [[watch.machine.name, watch._number] for watch in watches]
    hits = watches[0].machine._connection.call(
        "wait_for_events", watches=names, mode=mode, timeout=seconds(timeout)
    )
    return [Event(watches[hit["position"]], hit) for hit in hits]


def flatten_watches(arguments: Iterable[Watch | Iterable[Watch]]) -> list[Watch]:
    watches = [
        watch for item in arguments for watch in (item if isinstance(item, Iterable) else [item])
    ]
    if not watches or not all(isinstance(watch, Watch) for watch in watches):
        raise TypeError(f"this takes one or more watches, not {watches!r}")
    return watches


def decode(value: Any) -> Any:
    """Converts a value that `store` has sent as JSON. Bytes, and floats such as NaN, come wrapped
    in a JSON object.
    """
    match value:
        case {"$bytes": text}:
            return base64.b64decode(text)
        case {"$float": text}:
            return float(text)
        case dict():
            return {name: decode(item) for name, item in value.items()}
        case list():
            return [decode(item) for item in value]
    return value
