"""A machine's keyboard, screen and virtual terminals."""

import itertools
import os
import re
import shlex
from collections.abc import Callable, Iterable

from .commands import Commands
from .connection import IS_SCRIPT, MachineError
from .waiting import Deadline, Timeout

Look = Callable[[float | None], Iterable[str]]
"""Gives what can be seen, within so many seconds."""

WINDOW = re.compile(r'^\s*0x[0-9a-f]+ "(.*)": \(', re.MULTILINE)


class Screen(Commands):
    def send_key(self, key: str, delay: float | None = 0.01, log: bool | None = True) -> None:
        """Presses a character's key, or keys by QEMU's names, such as "ctrl-alt-f2" and "ret"."""
        self._call("send_key", key=key, delay=delay, quiet=not log)

    def send_chars(self, chars: str, delay: float | None = 0.01) -> None:
        """Types on a US keyboard."""
        self._call("send_chars", text=chars, delay=delay)

    def screenshot(self, filename: str) -> None:
        """Saves a PNG file in the result."""
        name = filename if "." in os.path.basename(filename) else f"{filename}.png"
        path = self._connection.out / name
        with self._step("screenshot", filename):
            picture = self._picture()
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(picture)

    def get_screen_text(self) -> str:
        """What OCR reads on the screen. It needs `enableOCR`."""
        with self._step("get_screen_text", ""):
            return next(iter(self._readings(None)))

    def get_screen_text_variants(self) -> list[str]:
        """Several readings, each of the picture prepared in another way."""
        with self._step("get_screen_text_variants", ""):
            return list(self._readings(None))

    def wait_for_text(self, regex: str, timeout: Timeout = 900) -> None:
        self._wait_for("wait_for_text", regex, timeout, self._readings)

    def get_tty_text(self, tty: str | int) -> str:
        return self._tty_text(tty, 900)

    def wait_until_tty_matches(self, tty: str | int, regexp: str, timeout: Timeout = 900) -> None:
        self._wait_for(
            "wait_until_tty_matches", regexp, timeout, lambda left: [self._tty_text(tty, left)]
        )

    def dump_tty_contents(self, tty: str | int) -> None:
        self.log(self.get_tty_text(tty))

    def wait_for_x(self, timeout: Timeout = 900) -> None:
        """Waits until the session of `services.xserver` has its window manager."""
        self._boot()
        with self._step("wait_for_x", ""):
            self._call("wait_for_unit", timeout, unit="display-manager.service", quiet=True)

    def get_window_names(self) -> list[str]:
        return WINDOW.findall(
            self._run("succeed", "xwininfo -root -tree", None, quiet=True)[1].decode(
                errors="replace"
            )
        )

    def wait_for_window(self, regexp: str, timeout: Timeout = 900) -> None:
        def look(left: float | None) -> list[str]:
            return WINDOW.findall(self._peek("xwininfo -root -tree", left))

        self._wait_for("wait_for_window", regexp, timeout, look, show="\n".join)

    def _wait_for(
        self,
        call: str,
        regex: str,
        timeout: Timeout,
        look: Look,
        show: Callable[[list[str]], str] = lambda seen: seen[0],
    ) -> None:
        self._boot()
        pattern, deadline, seen = re.compile(regex), Deadline(timeout), [""]

        def matches() -> bool:
            texts = []
            for text in look(deadline.left()):
                if pattern.search(text):
                    return True
                texts.append(text)
            seen[:] = texts if any(texts) else seen
            return False

        with self._step(call, pattern.pattern):
            if not deadline.repeat(matches):
                raise self._untrue(
                    f"/{pattern.pattern}/ did not appear within {deadline.length}s", show(seen)
                )

    def _picture(self) -> bytes:
        pieces: list[bytes] = []
        self._call("screenshot", None, pieces.append, quiet=True)
        return b"".join(pieces)

    def _readings(self, timeout: float | None) -> Iterable[str]:
        if not IS_SCRIPT:
            return self._ask_for_readings(self._picture(), Deadline(timeout))
        if not os.path.exists("/usr/bin/tesseract"):
            raise MachineError("reading the screen needs `enableOCR = true` in the spec")
        from .ocr import readings

        # A fork is told what was read, since reading takes seconds.
        texts = readings(self._picture(), Deadline(timeout))
        return iter(lambda: self._connection.observer.value("ocr", lambda: next(texts, None)), None)

    def _ask_for_readings(self, png: bytes, deadline: Deadline) -> Iterable[str]:
        for number in itertools.count():
            call = self._connection.open(
                "read_picture", data=png, reading=number, timeout=deadline.left()
            )
            if (text := call.result()) is None:
                return
            yield text

    def _tty_text(self, tty: str | int, timeout: Timeout) -> str:
        """The device has the rows and the columns, the cursor, and two bytes for each cell."""
        command = f"cat {shlex.quote(f'/dev/vcsa{tty}')}"
        cells = self._run("execute", command, timeout, quiet=True)[1]
        if len(cells) < 4 or not cells[1]:
            return ""
        text, width = cells[4::2].decode("cp437"), cells[1]
        return "\n".join(text[start : start + width] for start in range(0, len(text), width))
