"""Measures the coverage of a Python project with coverage.py.

In an environment that was built for `--coverage`, Python imports this module when it starts. What
has run is written as an lcov tracefile, at exit and whenever something connects to this process's
socket. machine/agent/src/guest/instrumentation/interpreters.rs collects those files.
"""

import _thread
import atexit
import contextlib
import json
import os
import socket
from typing import Any, NoReturn

DIRECTORY = "/dev/shm/.store"
# A jump from one line to another. A negative number stands for entering or leaving the function
# that starts at that line.
Arc = tuple[int, int]


def format_record(file: dict[str, Any], raw_arcs: set[Arc]) -> str:
    """Returns the lcov record of `file`, from instrument.py, in which `raw_arcs` have run."""

    def first_line(number: int) -> int:
        first: int = file["first_lines"].get(str(abs(number)), abs(number))
        return first if number > 0 else -first

    arcs = {(first_line(start), first_line(end)) for start, end in raw_arcs}
    lines = {number for arc in arcs for number in arc}
    record = [f"SF:{file['name']}"]
    record += [f"DA:{number},{int(number in lines)}" for number in file["statements"]]
    for start, end in file["branches"]:
        is_taken = (start, end) in arcs or (start in file["unchecked"] and start in lines)
        record.append(f"BRDA:{start},0,{end},{int(is_taken)}")
    return "\n".join([*record, "end_of_record\n"])


class Recorder:
    """Runs coverage.py in this process, and writes what is new each time that it is asked to."""

    def __init__(self) -> None:
        from coverage import Coverage

        with open(os.path.join(os.path.dirname(__file__), "files.json")) as file:
            self._files: dict[str, dict[str, Any]] = json.load(file)
        prefix = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
        include = [f"{prefix}/app/*", f"{prefix}/lib/python*/*"]
        self._coverage = Coverage(data_file=None, config_file=False, branch=True, include=include)
        self._written: dict[str, set[Any]] = {}
        # A library such as gevent may replace these later with versions that need its event loop.
        self._socket_type = socket.socket
        self._start_thread = _thread.start_new_thread
        self._allocate_lock = _thread.allocate_lock
        self._listener: socket.socket | None = None

    def start(self) -> None:
        self._begin_process()
        os.register_at_fork(after_in_child=self._begin_process)
        atexit.register(self._write)
        exit_at_once = os._exit

        # The children of `multiprocessing` end this way, and run no exit handlers.
        def write_and_exit(status: int) -> NoReturn:
            try:
                self._write()
            finally:
                exit_at_once(status)

        os._exit = write_and_exit
        self._coverage.start()

    def _begin_process(self) -> None:
        """Starts the thread that waits for requests. A forked child needs its own."""
        self._lock = self._allocate_lock()
        if self._listener is not None:
            self._listener.close()
        # There is no such directory under `store run`, which collects only at the end.
        with contextlib.suppress(OSError):
            self._listener = self._socket_type(socket.AF_UNIX)
            self._listener.bind(f"{DIRECTORY}/interpreters/{unique_name()}")
            self._listener.listen()
            self._start_thread(self._serve, (self._listener,))

    def _serve(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0]:
                    self._write()

    def _write(self) -> None:
        # coverage.py's public `get_data` empties these sets, which loses what another thread adds
        # at that moment. This relies on the version of coverage.py in Debian's release.
        collector = self._coverage._collector
        with self._lock:
            records = []
            for path, seen in collector.data.copy().items():
                new = seen.copy() - self._written.setdefault(path, set())
                if new and path in self._files:
                    self._written[path] |= new
                    arcs = set(map(unpack_arc, new)) if collector.packed_arcs else new
                    records.append(format_record(self._files[path], arcs))
            if records:
                # The agent skips a file whose name starts with "tmp.", so it reads only whole ones.
                name = unique_name()
                with open(f"{DIRECTORY}/exits/tmp.{name}", "w") as file:
                    file.write("".join(records))
                os.rename(file.name, f"{DIRECTORY}/exits/{name}")


def unpack_arc(packed: int) -> Arc:
    """Decodes an arc of coverage.py's tracer in C: two line numbers of 20 bits, and their signs."""
    start, end = packed & 0xFFFFF, packed >> 20 & 0xFFFFF
    return (-start if packed >> 40 & 1 else start), (-end if packed >> 41 & 1 else end)


def unique_name() -> str:
    return f"python-{os.urandom(8).hex()}"


if os.path.isdir(f"{DIRECTORY}/exits"):
    Recorder().start()
