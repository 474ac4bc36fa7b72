"""The methods of `Machine` for its keyboard, screen and virtual terminals."""

import itertools
import os
import re
import shlex
from collections.abc import Callable, Iterable

from .commands import Commands
from .connection import IN_SANDBOX, MachineError
from .waiting import Deadline, Timeout

# A function that takes a timeout in seconds, and returns the texts that are visible now.
Look = Callable[[float | None], Iterable[str]]

# Matches a window's title in the output of xwininfo.
WINDOW_TITLE = re.compile(r'^\s*0x[0-9a-f]+ "(.*)": \(', re.MULTILINE)


class Screen(Commands):
    def send_key(self, key: str, delay: float | None = 0.01, log: bool | None = True) -> None:
        """Presses a key. `key` is a character, or a combination of QEMU's key names, such as
        "ctrl-alt-f2" or "ret".

        `delay` is the number of seconds to wait after the key. With `log=False`, the call appears
        in neither the log nor the report.
        """
        self._call("send_key", key=key, delay=delay, quiet=not log)

    def send_chars(self, chars: str, delay: float | None = 0.01) -> None:
        """Types a string, as on a keyboard with the US layout. `delay` is the number of seconds to
        wait after each character.
        """
        self._call("send_chars", text=chars, delay=delay)

    def screenshot(self, filename: str) -> None:
        """Saves the machine's screen as a PNG file in the test's result directory. If `filename`
        has no extension, ".png" is added.
        """
        name = filename if "." in os.path.basename(filename) else f"{filename}.png"
        path = self._connection.out / name
        with self._report_step("screenshot", filename):
            picture = self._picture()
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(picture)

    def get_screen_text(self) -> str:
        """Returns the text on the screen, as read by OCR. The spec (the test's Nix file) needs
        `enableOCR`.
        """
        with self._report_step("get_screen_text", ""):
            return next(iter(self._readings(None)))

    def get_screen_text_variants(self) -> list[str]:
        """Returns several OCR readings of the screen, each of a differently prepared picture. The
        spec (the test's Nix file) needs `enableOCR`.
        """
        with self._report_step("get_screen_text_variants", ""):
            return list(self._readings(None))

    def wait_for_text(self, regex: str, timeout: Timeout = 900) -> None:
        """Waits until OCR finds text on the screen that matches a regular expression. The spec (the
        test's Nix file) needs `enableOCR`.
        """
        self._wait_for("wait_for_text", regex, timeout, self._readings)

    def get_tty_text(self, tty: str | int) -> str:
        """Returns the text on the virtual terminal with the number `tty`."""
        return self._tty_text(tty, 900)

    def wait_until_tty_matches(self, tty: str | int, regexp: str, timeout: Timeout = 900) -> None:
        """Waits until the text on a virtual terminal matches a regular expression."""
        self._wait_for(
            "wait_until_tty_matches", regexp, timeout, lambda left: [self._tty_text(tty, left)]
        )

    def dump_tty_contents(self, tty: str | int) -> None:
        """Prints the text on a virtual terminal to the test's log."""
        self.log(self.get_tty_text(tty))

    def wait_for_x(self, timeout: Timeout = 900) -> None:
        """Waits until the X session of `services.xserver` has started its window manager."""
        self._boot()
        with self._report_step("wait_for_x", ""):
            self._call("wait_for_unit", timeout, unit="display-manager.service", quiet=True)

    def get_window_names(self) -> list[str]:
        """Returns the titles of all X windows."""
        return WINDOW_TITLE.findall(
            self._run("succeed", "xwininfo -root -tree", None, quiet=True)[1].decode(
                errors="replace"
            )
        )

    def wait_for_window(self, regexp: str, timeout: Timeout = 900) -> None:
        """Waits until the title of an X window matches a regular expression."""

        def look(left: float | None) -> list[str]:
            return WINDOW_TITLE.findall(self._run_quietly("xwininfo -root -tree", left))

        self._wait_for("wait_for_window", regexp, timeout, look, show="\n".join)

    def _wait_for(
        self,
        call: str,
        regex: str,
        timeout: Timeout,
        look: Look,
        show: Callable[[list[str]], str] = lambda seen: seen[0],
    ) -> None:
        """Repeats `look` until one of its texts matches. `show` formats the last texts for the
        error.
        """
        self._boot()
        pattern = re.compile(regex)
        deadline = Deadline(timeout)
        seen = [""]

        def matches() -> bool:
            texts = []
            for text in look(deadline.left()):
                if pattern.search(text):
                    return True
                texts.append(text)
            if any(texts):
                seen[:] = texts
            return False

        with self._report_step(call, pattern.pattern):
            if not deadline.repeat(matches):
                raise self._assertion_error(
                    f"/{pattern.pattern}/ did not appear within {deadline.length}s", show(seen)
                )

    def _picture(self) -> bytes:
        pieces: list[bytes] = []
        self._call("screenshot", None, pieces.append, quiet=True)
        return b"".join(pieces)

    def _readings(self, timeout: float | None) -> Iterable[str]:
        if not IN_SANDBOX:
            return self._ask_for_readings(self._picture(), Deadline(timeout))
        if not os.path.exists("/usr/bin/tesseract"):
            raise MachineError("reading the screen needs `enableOCR = true` in the spec")
        from .ocr import readings

        # OCR takes seconds, so each reading is recorded for the new Python process that runs this
        # code again when the test continues from a snapshot.
        texts = readings(self._picture(), Deadline(timeout))
        return iter(lambda: self._connection.observer.value("ocr", lambda: next(texts, None)), None)

    def _ask_for_readings(self, png: bytes, deadline: Deadline) -> Iterable[str]:
        """Has `store` run the OCR. This is for a program such as pytest that imports this package
        outside the test script's sandbox, where Tesseract may not be installed.
        """
        for number in itertools.count():
            call = self._connection.open(
                "read_picture", data=png, reading=number, timeout=deadline.left()
            )
            if (text := call.result()) is None:
                return
            yield text

    def _tty_text(self, tty: str | int, timeout: Timeout) -> str:
        """Reads /dev/vcsaN, which holds four bytes for the terminal's size and cursor, and then two
        bytes for each character cell.
        """
        command = f"cat {shlex.quote(f'/dev/vcsa{tty}')}"
        cells = self._run("execute", command, timeout, quiet=True)[1]
        if len(cells) < 4 or not cells[1]:
            return ""
        text = cells[4::2].decode("cp437")
        width = cells[1]
        return "\n".join(text[start : start + width] for start in range(0, len(text), width))
