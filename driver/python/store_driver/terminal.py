"""The terminal of the person who has asked for a prompt."""

import os
import select
import termios
import tty
from collections.abc import Callable
from typing import Self

from .connection import IS_SCRIPT, MachineError

KEYBOARD, DISPLAY, ERRORS = (0, 4, 5) if IS_SCRIPT else (0, 1, 2)
"""The descriptors that the driver gives for it."""
TICK = 0.02


class Terminal:
    """While it is entered, every key is passed on as it is, Ctrl-C too."""

    def __init__(self, address: str | None) -> None:
        if address is not None:
            raise MachineError("a shell opens on your own terminal, not at an address")
        if "TERM" not in os.environ or not os.isatty(KEYBOARD):
            how = "`store vm -i` or `store vm --debug`" if IS_SCRIPT else "`pytest -s`"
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
        press: Callable[[bytes], object],
        is_done: Callable[[], bool],
        resize: Callable[[dict[str, int]], object],
    ) -> None:
        size = self.size()
        while not is_done():
            if size != (size := self.size()):
                resize(size)
            if select.select([KEYBOARD], [], [], TICK)[0]:
                press(os.read(KEYBOARD, 4096))
