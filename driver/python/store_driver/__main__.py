"""Runs a test's script, or a prompt in its place, and tells the driver how that ended."""

import os
import re
import site
import sys
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from . import Driver, Machine, MachineError, Net, RequestedAssertionFailed, lint, retry, tunnel
from .connection import Connection
from .steps import Failure, Steps, script_frames
from .watches import all_events, wait_for_all, wait_for_any

DESCRIPTOR = 3
SITE = ["lib/python3/dist-packages", "lib/python3.13/site-packages"]
"""Where a package of the user's own has its modules."""


def main() -> None:
    connection = Connection(DESCRIPTOR, Path(os.environ["out"]))  # noqa: SIM112
    connection.call("finish", failure=run(connection, connection.call("describe")))


def run(connection: Connection, test: dict[str, Any]) -> Failure | None:
    source, mode, options = test["script"], test["mode"], test["options"]
    # A module of its own, so that `pickle` and its like find what the script defines.
    script = sys.modules["__main__"] = ModuleType("__main__")
    variables, steps = vars(script), Steps(vars(script))
    variables.update(script_globals(connection, test))
    variables["test_script"] = variables["run_tests"] = lambda: Steps(variables).add(source)()
    for number, texts in enumerate(test["check"]):
        if problem := first_problem(texts, variables, options):
            return {"line": problem[0], "message": problem[1], "syntax": True, "case": number}
    if mode == "check":
        return None
    for package in options["packages"]:
        for folder in SITE:
            site.addsitedir(f"{package}/{folder}")
    for forward in test["forwards"]:
        tunnel.forward(connection, *forward)

    if mode == "prompt":
        if not source.strip():
            variables["start_all"]()
        note = "test_script() runs the script. " if source.strip() else ""
        if cases := test["cases"]:
            variables["run_case"] = lambda name: Steps(variables).add("\n".join(cases[name]))()
            note += f"run_case({next(iter(cases))!r}) runs a case's steps. "
        prompt(variables, test["machines"], note)
        return None
    if not options["exists"] and not source:
        return {"line": None, "message": "the spec has no testScript", "syntax": True}
    return run_steps(connection, test, variables, steps)


def run_steps(
    connection: Connection, test: dict[str, Any], variables: dict[str, Any], steps: Steps
) -> Failure | None:
    """Runs `testScript`, or replays the steps so far, and then runs those that the driver gives."""
    forks = None
    if test["cases"]:
        from .forks import Forks

        forks = Forks(connection, variables)
        for depth, text in enumerate(test["replay"]):
            forks.replay(depth, partial(steps.run, text))
    depth = len(test["replay"])
    step = connection.open("next").result() if depth else {"text": test["script"]}
    while step is not None:
        if "prompt" in step:
            variables["run_step"] = steps.add(step["text"])
            prompt(variables, test["machines"], f"{step['prompt']} run_step() runs it. ")
            return None
        if forks:
            forks.begin(depth)
        if raised := steps.run(step["text"]):
            failure, frames = steps.failure(raised), script_frames(raised)
            if test["mode"] == "debug" and depth == 0:
                place = f"line {frames[-1][1]} of the script failed: " if frames else ""
                connection.open("explain", message=place + failure["message"]).result()
                variables.update(frames[-1][0].f_locals if frames else {})
                prompt(variables, test["machines"], "This is where the script failed. ")
            return failure
        step = connection.open("next", obstacle=forks.end() if forks else None).result()
        depth += 1
    return None


def first_problem(
    texts: list[str], variables: dict[str, Any], options: dict[str, Any]
) -> lint.Problem | None:
    """In the steps of one case."""
    steps = Steps(variables)
    try:
        for text in texts:
            steps.add(text)
        if options["lint"]:
            return lint.first_problem("".join(steps.lines), variables, options["ocr"])
    except SyntaxError as error:
        return error.lineno or 1, f"{type(error).__name__}: {error.msg}"
    return None


def script_globals(connection: Connection, test: dict[str, Any]) -> dict[str, Any]:
    driver = Driver(connection, test["machines"], test["vlans"])
    machines = driver.machines
    methods = "join_all polling_condition serial_stdout_off serial_stdout_on start_all subtest"
    given = {
        "driver": driver,
        "log": driver.logger,
        "net": Net(connection),
        "os": os,
        "retry": retry,
        "all_events": all_events,
        "wait_for_all": wait_for_all,
        "wait_for_any": wait_for_any,
        "vlans": driver.vlans,
        "Driver": Driver,
        "MachineError": MachineError,
        "RequestedAssertionFailed": RequestedAssertionFailed,
        **{f"vlan{vlan.nr}": vlan for vlan in driver.vlans},
        **{name: getattr(driver, name) for name in methods.split()},
    }
    # It takes as long to import as all the rest.
    texts = [test["script"], *(text for steps in test["cases"].values() for text in steps)]
    if test["mode"] in {"debug", "prompt"} or re.search(r"\bt\b", "\n".join(texts)):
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


def prompt(variables: dict[str, Any], machines: list[str], note: str) -> None:
    from .prompt import interact

    names = ", ".join(map(variable, machines)) or "none"
    shell = f"{variable(machines[0])}.shell_interact() opens a terminal. " if machines else ""
    interact(variables, f"Machines: {names}. {note}{shell}Tab completes, and Ctrl-D leaves.")


main()
