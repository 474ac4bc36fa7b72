"""The interactive Python prompt of `store vm -i` and `store vm --debug`."""

import code
import os
import sys
from typing import Any

from .connection import Fatal, MachineError, RequestedAssertionFailed
from .terminal import DISPLAY, ERRORS, KEYBOARD


class Prompt(code.InteractiveConsole):
    def showtraceback(self) -> None:
        """Omits the traceback of an error that `store` has reported, because the traceback would
        list only this package's own code.
        """
        if isinstance(error := sys.exception(), MachineError | RequestedAssertionFailed | Fatal):
            print(f"{type(error).__name__}: {error}", file=sys.stderr)
        else:
            super().showtraceback()


def interact(variables: dict[str, Any], banner: str) -> None:
    os.dup2(DISPLAY, 1)
    os.dup2(ERRORS, 2)
    if os.isatty(KEYBOARD):
        import readline
        import rlcompleter

        readline.set_completer(rlcompleter.Completer(variables).complete)
        readline.parse_and_bind("tab: complete")
    else:
        sys.ps1 = sys.ps2 = ""
    Prompt(variables, local_exit=True).interact(banner, exitmsg="")
