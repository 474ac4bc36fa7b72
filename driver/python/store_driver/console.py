"""The methods of `Machine` for its serial console, QEMU's monitor, and interactive terminals."""

import codecs
import os
import re
import shlex
import threading
from collections.abc import Callable
from typing import Any

from .commands import Commands, decode_output
from .waiting import Deadline, Timeout

# A match in the console's output may be at most this many characters long.
MAX_MATCH_LENGTH = 1 << 16


class Console(Commands):
    # The console's output since the last match of `wait_for_console_text`, and the byte offset up
    # to which that output has been fetched.
    _unread = ""
    _position = 0

    def send_console(self, chars: str) -> None:
        """Types characters on the machine's serial console."""
        self._call("send_console", text=chars)

    def get_console_log(self) -> str:
        """Returns everything that the machine's console and journal have printed since
        it booted.
        """
        return decode_output(self._read_console(0, 0)[0])

    def wait_for_console_text(self, regex: str, timeout: Timeout = None) -> None:
        """Waits until the machine's console or journal prints text that matches a regular
        expression. The search starts after the previous match.
        """
        self._boot()
        pattern = re.compile(regex, re.MULTILINE)
        deadline = Deadline(timeout)
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        with self._report_step("wait_for_console_text", regex):
            has_timed_out = False
            while not (match := pattern.search(self._unread)):
                if has_timed_out:
                    raise self._assertion_error(
                        f"/{regex}/ did not appear within {deadline.length}s", self._unread
                    )
                has_timed_out = deadline.left() == 0
                data, self._position = self._read_console(self._position, deadline.left())
                self._unread = self._unread[-MAX_MATCH_LENGTH:] + decoder.decode(data)
            self._unread = self._unread[match.end() :]

    def send_monitor_command(self, command: str) -> str:
        """Sends a command to QEMU's monitor, and returns the answer. QEMU runs in a sandbox, so the
        command can reach neither the network nor your files.
        """
        return str(self._call("send_monitor_command", command=command))

    def wait_for_qmp_event(
        self, event_filter: Callable[[dict[str, Any]], bool], timeout: Timeout = 600
    ) -> dict[str, Any]:
        """Waits for a QEMU event for which `event_filter` returns true, and returns it. Events are
        queued, so an event from before this call counts too. Events that the filter rejects are
        discarded. `event_filter` receives each event of QMP, QEMU's control protocol, as a
        dictionary.
        """
        deadline = Deadline(timeout)
        while event := self._call("next_event", deadline.left(), quiet=True):
            if event_filter(event):
                return dict(event)
            if deadline.left() == 0:
                break
        raise TimeoutError(f"{self.name}: no such event came within {deadline.length}s")

    def shell_interact(self, address: str | None = None) -> None:
        """Opens a root shell on the machine in your terminal, and returns when you leave the shell.

        `address` exists for scripts that were written for NixOS. Any value but None raises an
        error.
        """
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
        """Connects your terminal to the machine's serial console until you press Ctrl-D."""
        from .terminal import Terminal

        _, position = self._read_console(0, 0)
        done = threading.Event()

        def send_keys(keys: bytes) -> None:
            self._call("send_console", text=decode_output(keys.partition(b"\x04")[0]), quiet=True)
            if not keys or b"\x04" in keys:
                done.set()

        with Terminal(None) as terminal:

            def is_done() -> bool:
                nonlocal position
                data, position = self._read_console(position, 0)
                terminal.show(data.replace(b"\n", b"\r\n"))
                return done.is_set()

            terminal.relay(send_keys, is_done, lambda size: None)

    def _read_console(self, position: int, timeout: Timeout) -> tuple[bytes, int]:
        """Returns the console's output from the offset `position` on, and the offset of its end."""
        pieces: list[bytes] = []
        params = {"from": position, "quiet": True}
        position = self._call("read_console", timeout, pieces.append, **params)
        return b"".join(pieces), position
