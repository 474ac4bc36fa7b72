"""Runs a test's script, and tells the driver how it ended."""

import re
import sys
import threading
from types import ModuleType
from typing import Any

from . import Machine, MachineError, RequestedAssertionFailed
from .connection import SCRIPT, Connection

DESCRIPTOR = 3
CALLERS = 5
"""How many of the lines that led to a failure are shown."""


def main() -> None:
    connection = Connection(DESCRIPTOR)
    test = connection.call("describe")
    try:
        code = compile(test["script"], SCRIPT, "exec")
    except SyntaxError as error:
        message = f"{type(error).__name__}: {error.msg}"
        connection.call(
            "finish", failure={"message": message, "line": error.lineno, "syntax": True}
        )
        return
    # A module of its own, so that `pickle` and its like find what the script defines.
    script = sys.modules["__main__"] = ModuleType("__main__")
    vars(script).update(script_globals(connection, test["machines"]))
    errors: list[BaseException | None] = []
    threading.excepthook = lambda uncaught: errors.append(uncaught.exc_value)
    try:
        exec(code, vars(script))
    except BaseException as error:
        errors.append(error)
    source = test["script"].split("\n")
    failures = [describe(error, source) for error in errors if error and not is_clean_exit(error)]
    connection.call("finish", failure=failures[0] if failures else None)


def script_globals(connection: Connection, names: list[str]) -> dict[str, Any]:
    machines = [Machine(connection, name) for name in names]

    def start_all() -> None:
        connection.call("start", machines=names)

    return {
        **({"machine": machines[0]} if len(machines) == 1 else {}),
        **{re.sub(r"^\d|\W", "_", machine.name): machine for machine in machines},
        "machines": machines,
        "start_all": start_all,
        "Machine": Machine,
    }


def is_clean_exit(error: BaseException) -> bool:
    return isinstance(error, SystemExit) and not error.code


def describe(error: BaseException, script: list[str]) -> dict[str, Any]:
    """The failure, at the script's innermost line."""
    lines: list[int] = []
    trace = error.__traceback__
    while trace is not None:
        if trace.tb_frame.f_code.co_filename == SCRIPT:
            lines.append(trace.tb_lineno)
        trace = trace.tb_next
    if isinstance(error, MachineError | RequestedAssertionFailed):
        message = str(error)
    else:
        message = f"{type(error).__name__}: {error}".removesuffix(": ")
    for caller in lines[-2::-1][:CALLERS]:
        message += f"\n  called from: {script[caller - 1].strip()}"
    line = lines[-1] if lines else None
    # A lone surrogate is not JSON's to carry.
    return {"message": message.encode(errors="replace").decode(), "line": line}


main()
