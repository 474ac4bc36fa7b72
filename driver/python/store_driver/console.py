"""A machine's serial console, its monitor, and terminals on it."""

import codecs
import os
import re
import shlex
import threading
from collections.abc import Callable
from typing import Any

from .commands import Commands, text
from .waiting import Deadline, Timeout

LOOK_BACK = 1 << 16
"""How much of the console a match may reach over, in characters."""


class Console(Commands):
    _unread = ""
    """What has come since the last match."""
    _position = 0

    def send_console(self, chars: str) -> None:
        self._call("send_console", text=chars)

    def get_console_log(self) -> str:
        """All that the console and the journal have said since the boot."""
        return text(self._read_console(0, 0)[0])

    def wait_for_console_text(self, regex: str, timeout: Timeout = None) -> None:
        """Waits until the console or the journal says this, after the last match."""
        self._boot()
        pattern, deadline = re.compile(regex, re.MULTILINE), Deadline(timeout)
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        with self._step("wait_for_console_text", regex):
            is_last = False
            while not (match := pattern.search(self._unread)):
                if is_last:
                    raise self._untrue(
                        f"/{regex}/ did not appear within {deadline.length}s", self._unread
                    )
                is_last = deadline.left() == 0
                data, self._position = self._read_console(self._position, deadline.left())
                self._unread = self._unread[-LOOK_BACK:] + decoder.decode(data)
            self._unread = self._unread[match.end() :]

    def send_monitor_command(self, command: str) -> str:
        """Gives a command to QEMU's monitor, which has no network and none of your files."""
        return str(self._call("send_monitor_command", command=command))

    def wait_for_qmp_event(
        self, event_filter: Callable[[dict[str, Any]], bool], timeout: Timeout = 600
    ) -> dict[str, Any]:
        """Returns QEMU's next event that the filter takes. Those before it are dropped."""
        deadline = Deadline(timeout)
        while event := self._call("next_event", deadline.left(), quiet=True):
            if event_filter(event):
                return dict(event)
            if deadline.left() == 0:
                break
        raise TimeoutError(f"{self.name}: no such event came within {deadline.length}s")

    def shell_interact(self, address: str | None = None) -> None:
        """Opens root's shell on your terminal, until you leave that shell."""
        from .terminal import Terminal

        self._boot()
        with Terminal(address) as terminal:
            shell = f"cd; TERM={shlex.quote(os.environ.get('TERM', 'dumb'))} exec bash --login"
            call = self._connection.open(
                "terminal",
                terminal.show,
                b"",
                machine=self.name,
                command=shell,
                quiet=True,
                **terminal.size(),
            )
            terminal.relay(
                lambda keys: call.write(keys or b"\x04"),
                lambda: not call.answers.empty(),
                lambda size: self._connection.call("resize", None, call=call.number, **size),
            )
            call.result()

    def console_interact(self) -> None:
        """Joins your terminal to the serial console, until you press Ctrl-D."""
        from .terminal import Terminal

        position, done = self._read_console(0, 0)[1], threading.Event()

        def press(keys: bytes) -> None:
            self._call("send_console", text=text(keys.partition(b"\x04")[0]), quiet=True)
            if not keys or b"\x04" in keys:
                done.set()

        with Terminal(None) as terminal:

            def is_done() -> bool:
                nonlocal position
                data, position = self._read_console(position, 0)
                terminal.show(data.replace(b"\n", b"\r\n"))
                return done.is_set()

            terminal.relay(press, is_done, lambda size: None)

    def _read_console(self, position: int, timeout: Timeout) -> tuple[bytes, int]:
        pieces: list[bytes] = []
        params = {"from": position, "quiet": True}
        position = self._call("read_console", timeout, pieces.append, **params)
        return b"".join(pieces), position
