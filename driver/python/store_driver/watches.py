"""Looks inside a machine's running programs. docs/guides/watches.md describes it."""

import base64
from collections.abc import Iterable
from os import PathLike
from typing import Any, Literal, Self

from .commands import Commands
from .waiting import Timeout, seconds

Binary = str | PathLike[str]
"""A path in the machine, or the name of a program on its PATH, or of a library."""
Listing = dict[str, dict[str, Any]]


class Event(dict[str, Any]):
    """One hit: what was captured, by those names, and "pid".

    If its watch suspends, the process is held there. A `with` resumes that at its end.
    """

    def __init__(self, watch: "Watch", told: dict[str, Any]) -> None:
        super().__init__(pid=told["pid"])
        self.update(zip(watch.capture, map(decode, told["values"]), strict=False))
        self.watch, self.machine, self._number = watch, watch.machine, told["number"]
        self.pid: int = told["pid"]
        self.tid: int = told["tid"]
        self.time: float = told["time"]
        """Seconds since 1970, by a clock that all machines share."""

    def __missing__(self, name: str) -> Any:
        """A capture's format may be left out."""
        for key, value in self.items():
            if key.startswith(f"{name}:") and not key.startswith(f"{name}::"):
                return value
        raise KeyError(f"{name!r} was not captured, only {list(self)}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.resume()

    def probe(self, expression: str, frame: int = 0, timeout: Timeout = 60) -> Any:
        """Evaluates an expression in the program's language. It may assign, and call functions."""
        return decode(self._call("probe", timeout, expression=expression, frame=frame))

    def backtrace(self) -> list[dict[str, Any]]:
        """The "function", "file", "line" and "binary" of each frame, from the innermost."""
        return list(self._call("backtrace", 60))

    def force_return(self, value: float | str | None = None) -> None:
        """Has the function return a number, or an expression's value, without doing the rest.

        The process stays held, in the caller.
        """
        text = None if value is None else str(int(value) if isinstance(value, bool) else value)
        self._call("force_return", 60, expression=text)

    def resume(self) -> None:
        """Lets the process go on. The watch holds it again at its next hit."""
        self._call("resume_process", 900, place=self.watch.place)

    def _call(self, method: str, timeout: Timeout, **params: object) -> Any:
        return self.watch._call(method, timeout, event=self._number, **params)


class Watch:
    """A `with` removes it at its end."""

    def __init__(self, machine: Commands, number: int, place: str, capture: list[str]) -> None:
        self.machine, self._number, self.place, self.capture = machine, number, place, capture

    def __repr__(self) -> str:
        return f"<Watch of {self.place} on {self.machine.name}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def count(self) -> int:
        """The hits so far for which its condition has held."""
        return int(self._call("watch_count", quiet=True)["count"])

    def lost(self) -> int:
        """How many hits have no event, since they came too fast or were too many."""
        return int(self._call("watch_count", quiet=True)["lost"])

    def events(self) -> list[Event]:
        """All so far, in order."""
        return [Event(self, told) for told in self._call("watch_events", quiet=True)]

    def wait(self, timeout: Timeout = 900) -> Event:
        """The first event that no wait has given yet."""
        return wait_for_any(self, timeout=timeout)

    def remove(self) -> None:
        """Ends it, and resumes what it holds. Its count and its events can still be read."""
        self._call("unwatch", place=self.place)

    def _call(self, method: str, timeout: Timeout = 900, **params: Any) -> Any:
        return self.machine._call(method, timeout, watch=self._number, **params)


class Watching(Commands):
    def functions(self, binary: Binary, pattern: str = "*") -> Listing:
        """A binary's functions, by their names. `pattern` may have `*` and `?`."""
        return dict(self._call("functions", binary=binary, pattern=pattern))

    def variables(self, binary: Binary, pattern: str = "*") -> Listing:
        """Its global and static variables."""
        return dict(self._call("variables", binary=binary, pattern=pattern))

    def types(self, binary: Binary, pattern: str = "*") -> Listing:
        """Its named types, with their members."""
        return dict(self._call("types", binary=binary, pattern=pattern))

    def lines(self, binary: Binary, pattern: str = "*") -> dict[str, list[int]]:
        """For each of its source files, the lines that have code."""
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
        """Watches a function, or a line such as "main.c:42", in all processes from now on.

        `suspend` holds the process at each hit, or only that thread. Capturing "return" implies
        `at="return"`. With `once`, the watch ends at its first hit.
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
    """The earliest event of these watches, on any machines, that no wait has given yet."""
    return wait(watches, "any", timeout)[0]


def wait_for_all(
    *watches: Watch | Iterable[Watch], ordered: bool = False, timeout: Timeout = 900
) -> list[Event]:
    """The next event of each watch. With `ordered`, it fails unless they come in that order."""
    return wait(watches, "ordered" if ordered else "all", timeout)


def all_events(*watches: Watch | Iterable[Watch]) -> list[Event]:
    """The events of these watches so far, as one list in the order of their times."""
    return sorted((it for watch in flat(watches) for it in watch.events()), key=lambda it: it.time)


def wait(given: Iterable[Watch | Iterable[Watch]], mode: str, timeout: Timeout) -> list[Event]:
    watches = flat(given)
    names = [[watch.machine.name, watch._number] for watch in watches]
    told = watches[0].machine._connection.call(
        "wait_for_events", watches=names, mode=mode, timeout=seconds(timeout)
    )
    return [Event(watches[it["position"]], it) for it in told]


def flat(given: Iterable[Watch | Iterable[Watch]]) -> list[Watch]:
    watches = [it for some in given for it in (some if isinstance(some, Iterable) else [some])]
    if not watches or not all(isinstance(it, Watch) for it in watches):
        raise TypeError(f"this takes one or more watches, not {watches!r}")
    return watches


def decode(value: Any) -> Any:
    """What JSON cannot carry comes in a wrapper."""
    match value:
        case {"$bytes": text}:
            return base64.b64decode(text)
        case {"$float": text}:
            return float(text)
        case dict():
            return {name: decode(it) for name, it in value.items()}
        case list():
            return [decode(it) for it in value]
    return value
