"""Connects the user's terminal to a machine, for `shell_interact` and `console_interact`."""

import os
import select
import termios
import tty
from collections.abc import Callable
from typing import Self

from .connection import IN_SANDBOX, MachineError

# The file descriptors of the user's terminal. In the sandbox in which `store` runs a test script, 1
# and 2 lead to the test's log, so `store` passes the terminal's output and error streams as 4 and
# 5.
KEYBOARD, DISPLAY, ERRORS = (0, 4, 5) if IN_SANDBOX else (0, 1, 2)
POLL_INTERVAL = 0.02


class Terminal:
    """A context manager that puts the terminal in raw mode, so that even Ctrl-C reaches the
    machine.
    """

    def __init__(self, address: str | None) -> None:
        if address is not None:
            raise MachineError("`address` is not supported: the shell opens on your own terminal")
        if "TERM" not in os.environ or not os.isatty(KEYBOARD):
            how = "`store vm -i` or `store vm --debug`" if IN_SANDBOX else "`pytest -s`"
            raise MachineError(f"this needs a terminal, and {how}")
        self._settings = termios.tcgetattr(KEYBOARD)

    def __enter__(self) -> Self:
        tty.setraw(KEYBOARD, termios.TCSADRAIN)
        return self

    def __exit__(self, *_: object) -> None:
        termios.tcsetattr(KEYBOARD, termios.TCSADRAIN, self._settings)

    def size(self) -> dict[str, int]:
        columns, rows = os.get_terminal_size(KEYBOARD)
        return {"rows": rows, "columns": columns}

    def show(self, data: bytes) -> None:
        while data:
            data = data[os.write(DISPLAY, data) :]

    def relay(
        self,
        send_keys: Callable[[bytes], object],
        is_done: Callable[[], bool],
        resize: Callable[[dict[str, int]], object],
    ) -> None:
        """Passes keys to `send_keys`, and new window sizes to `resize`, until `is_done` returns
        true.
        """
        size = self.size()
        while not is_done():
            if size != (size := self.size()):
                resize(size)
            if select.select([KEYBOARD], [], [], POLL_INTERVAL)[0]:
                send_keys(os.read(KEYBOARD, 4096))
