"""Runs a test's script, or a prompt in its place, and tells the driver how that ended."""

import linecache
import os
import re
import site
import sys
import threading
from types import CodeType, FrameType, ModuleType
from typing import Any

from . import Driver, Machine, MachineError, Net, RequestedAssertionFailed, lint, retry, tunnel
from .connection import SCRIPT, Connection, describe, is_clean_exit

DESCRIPTOR = 3
CALLERS = 5
"""How many of the lines that led to a failure are shown."""
SITE = ["lib/python3/dist-packages", "lib/python3.13/site-packages"]
"""Where a package of the user's own has its modules."""

Failure = dict[str, Any]


def main() -> None:
    connection = Connection(DESCRIPTOR)
    connection.call("finish", failure=run(connection, connection.call("describe")))


def run(connection: Connection, test: dict[str, Any]) -> Failure | None:
    source, mode, options = test["script"].removeprefix("\ufeff"), test["mode"], test["options"]
    # A module of its own, so that `pickle` and its like find what the script defines.
    script = sys.modules["__main__"] = ModuleType("__main__")
    variables = vars(script)
    variables.update(script_globals(connection, test, source))
    code: CodeType
    variables["test_script"] = variables["run_tests"] = lambda: exec(code, variables)
    try:
        code = compile(source, SCRIPT, "exec")
        if options["lint"] and (problem := lint.first_problem(source, variables, options["ocr"])):
            return {"line": problem[0], "message": problem[1], "syntax": True}
    except SyntaxError as error:
        return {
            "line": error.lineno,
            "message": f"{type(error).__name__}: {error.msg}",
            "syntax": True,
        }
    linecache.cache[SCRIPT] = (len(source), None, source.splitlines(keepends=True), SCRIPT)
    for package in options["packages"]:
        for folder in SITE:
            site.addsitedir(f"{package}/{folder}")
    for forward in test["forwards"]:
        tunnel.forward(connection, *forward)

    if mode == "prompt":
        if not source.strip():
            variables["start_all"]()
        runs = "test_script() runs the script. " if source.strip() else ""
        prompt(variables, test["machines"], runs)
        return None
    if not options["exists"]:
        return {"line": None, "message": "the spec has no testScript", "syntax": True}
    raised = execute(code, variables)
    if raised is None:
        return None
    frames = script_frames(raised)
    failure = failure_of(raised, [line for _, line in frames], source.split("\n"))
    if mode == "debug":
        place = f"line {frames[-1][1]} of the script failed: " if frames else ""
        connection.open("explain", message=place + failure["message"]).result()
        variables.update(frames[-1][0].f_locals if frames else {})
        prompt(variables, test["machines"], "This is where the script failed. ")
    return failure


def script_globals(connection: Connection, test: dict[str, Any], source: str) -> dict[str, Any]:
    driver = Driver(connection, test["machines"], test["vlans"])
    machines = driver.machines
    methods = "join_all polling_condition serial_stdout_off serial_stdout_on start_all subtest"
    given = {
        "driver": driver,
        "log": driver.logger,
        "net": Net(connection),
        "os": os,
        "retry": retry,
        "vlans": driver.vlans,
        "Driver": Driver,
        "MachineError": MachineError,
        "RequestedAssertionFailed": RequestedAssertionFailed,
        **{f"vlan{vlan.nr}": vlan for vlan in driver.vlans},
        **{name: getattr(driver, name) for name in methods.split()},
    }
    # It takes as long to import as all the rest.
    if test["mode"] != "run" or re.search(r"\bt\b", source):
        from unittest import TestCase

        given["t"] = TestCase()
    return {
        **given,
        **({"machine": machines[0]} if len(machines) == 1 else {}),
        **{variable(machine.name): machine for machine in machines},
        "machines": machines,
        "start_all": driver.start_all,
        "Machine": Machine,
    }


def variable(machine: str) -> str:
    return re.sub(r"^\d|\W", "_", machine)


def execute(code: CodeType, variables: dict[str, Any]) -> BaseException | None:
    """The first exception that has ended the script, or a thread of it."""
    errors: list[BaseException | None] = []
    threading.excepthook = lambda uncaught: errors.append(uncaught.exc_value)
    try:
        exec(code, variables)
    except BaseException as error:
        errors.append(error)
    return next((error for error in errors if error and not is_clean_exit(error)), None)


def script_frames(error: BaseException) -> list[tuple[FrameType, int]]:
    frames, trace = [], error.__traceback__
    while trace is not None:
        if trace.tb_frame.f_code.co_filename == SCRIPT:
            frames.append((trace.tb_frame, trace.tb_lineno))
        trace = trace.tb_next
    return frames


def failure_of(error: BaseException, lines: list[int], script: list[str]) -> Failure:
    """The failure, at the script's innermost line."""
    message = describe(error)[: 1 << 16]
    if isinstance(error, AssertionError) and not error.args and lines:
        message += f": {script[lines[-1] - 1].strip()}"
    for caller in lines[-2::-1][:CALLERS]:
        message += f"\n  called from: {script[caller - 1].strip()}"
    return {"message": message, "line": lines[-1] if lines else None}


def prompt(variables: dict[str, Any], machines: list[str], note: str) -> None:
    from .prompt import interact

    names = ", ".join(map(variable, machines)) or "none"
    shell = f"{variable(machines[0])}.shell_interact() opens a terminal. " if machines else ""
    interact(variables, f"Machines: {names}. {note}{shell}Tab completes, and Ctrl-D leaves.")


main()
