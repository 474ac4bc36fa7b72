"""Runs a test's script, and tells the driver how it ended."""

import re
from typing import Any

from . import Machine, MachineError, RequestedAssertionFailed
from .connection import SCRIPT, Connection

DESCRIPTOR = 3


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
    failure = None
    try:
        exec(code, script_globals(connection, test["machines"]))
    except SystemExit as error:
        failure = describe(error) if error.code else None
    except BaseException as error:
        failure = describe(error)
    connection.call("finish", failure=failure)


def script_globals(connection: Connection, names: list[str]) -> dict[str, Any]:
    machines = [Machine(connection, name) for name in names]

    def start_all() -> None:
        connection.call("start", machines=names)

    return {
        "__name__": "__main__",
        **({"machine": machines[0]} if len(machines) == 1 else {}),
        **{re.sub(r"^\d|\W", "_", machine.name): machine for machine in machines},
        "machines": machines,
        "start_all": start_all,
        "Machine": Machine,
    }


def describe(error: BaseException) -> dict[str, Any]:
    """The failure, at the script's innermost line."""
    line = None
    trace = error.__traceback__
    while trace is not None:
        if trace.tb_frame.f_code.co_filename == SCRIPT:
            line = trace.tb_lineno
        trace = trace.tb_next
    if isinstance(error, MachineError | RequestedAssertionFailed):
        message = str(error)
    else:
        message = f"{type(error).__name__}: {error}".removesuffix(": ")
    # A lone surrogate is not JSON's to carry.
    return {"message": message.encode(errors="replace").decode(), "line": line}


main()
