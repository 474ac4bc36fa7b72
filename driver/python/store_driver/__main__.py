"""The program that runs a test's script, or an interactive prompt, in a sandbox.

The *driver* is the part of `store`, written in Rust, that runs a test's machines and carries out
its script's calls. This program asks the driver for the script, checks the script for mistakes,
runs it, and reports the result to the driver.

A test runs its Python setup script, `testScript`, and then its *cases*. A case is one scenario,
written as a list of *steps*, each of which is a piece of Python.

Cases that begin with the same steps share them. Where those cases continue differently, the driver
*forks* the test: it restores the machines from a snapshot, and starts this program again. The new
process first *replays* the earlier steps, which means that it runs them with the recorded answers
to their calls.
"""

import os
import re
import site
import sys
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from . import Driver, Machine, MachineError, Net, RequestedAssertionFailed, lint, retry, tunnel
from .connection import Connection
from .steps import Failure, Steps, script_frames
from .watches import all_events, wait_for_all, wait_for_any

# The driver passes its socket as this file descriptor.
DRIVER_SOCKET = 3
# The directories in which a package from the test's option `extraPythonPackages` may have its
# modules.
SITE_DIRECTORIES = ["lib/python3/dist-packages", "lib/python3.13/site-packages"]
# The methods of `Driver` that a script can also call as plain functions.
DRIVER_FUNCTIONS = [
    "join_all",
    "polling_condition",
    "serial_stdout_off",
    "serial_stdout_on",
    "start_all",
    "subtest",
]


def main() -> None:
    connection = Connection(DRIVER_SOCKET, Path(os.environ["out"]))  # noqa: SIM112
    if os.environ.pop("STORE_HAS_CASES", None):
        # This process may have been started ahead of need, and then has time to spare now.
        import_module(".forks", __package__)
    test = connection.call("describe")
    connection.call("finish", failure=run_test(connection, test))


def run_test(connection: Connection, test: dict[str, Any]) -> Failure | None:
    """Does what the driver's description of the test asks for, and returns the failure, if any."""
    source = test["script"]
    options = test["options"]
    # The script gets a module of its own, so that `pickle` can find the classes that it defines.
    script_module = sys.modules["__main__"] = ModuleType("__main__")
    variables = vars(script_module)
    variables.update(script_globals(connection, test))
    variables["test_script"] = variables["run_tests"] = lambda: Steps(variables).compile(source)()

    for case_index, step_texts in enumerate(test["check"]):
        if problem := check_case(step_texts, variables, options):
            line, message = problem
            return {"line": line, "message": message, "syntax": True, "case": case_index}
    if test["mode"] == "check":
        return None

    for package in options["packages"]:
        for directory in SITE_DIRECTORIES:
            site.addsitedir(f"{package}/{directory}")
    for forward in test["forwards"]:
        tunnel.forward(connection, *forward)

    if test["mode"] == "prompt":
        prompt_instead_of_script(test, variables)
        return None
    # "exists" says whether the spec, the test's Nix file, has a `testScript` or cases.
    if not options["exists"] and not source:
        return {"line": None, "message": "the spec has no testScript", "syntax": True}
    return run_steps(connection, test, variables)


def run_steps(
    connection: Connection, test: dict[str, Any], variables: dict[str, Any]
) -> Failure | None:
    """Runs the steps that the driver hands out, until one fails or there are no more.

    The first step is `testScript`. In a fork, the steps that ran before the fork are replayed
    first, to give the script its variables back.
    """
    steps = Steps(variables)
    forks = None
    if test["cases"]:
        from .forks import ForkSupport

        forks = ForkSupport(connection, variables)
        for depth, text in enumerate(test["replay"]):
            forks.replay_step(depth, partial(steps.run, text))

    depth = len(test["replay"])
    step = connection.open("next").result() if depth else {"text": test["script"]}
    while step is not None:
        if "prompt" in step:
            variables["run_step"] = steps.compile(step["text"])
            prompt(variables, test["machines"], f"{step['prompt']} run_step() runs it. ")
            return None
        if forks:
            forks.begin_step(depth)
        if error := steps.run(step["text"]):
            failure = steps.describe_failure(error)
            if test["mode"] == "debug" and depth == 0:
                prompt_at_failure(connection, test, variables, error, failure)
            return failure
        if connection.unread_failures:
            return {"line": None, "message": next(iter(connection.unread_failures.values()))}
        # `obstacle` is the reason why no fork can start after this step, or None.
        step = connection.open("next", obstacle=forks.end_step() if forks else None).result()
        depth += 1
    return None


def check_case(
    step_texts: list[str], variables: dict[str, Any], options: dict[str, Any]
) -> lint.Problem | None:
    """Returns the first syntax error or unknown name in the steps of one case."""
    steps = Steps(variables)
    try:
        for text in step_texts:
            steps.compile(text)
        if options["lint"]:
            return lint.first_problem("".join(steps.lines), variables, options["ocr"])
    except SyntaxError as error:
        return error.lineno or 1, f"{type(error).__name__}: {error.msg}"
    return None


def script_globals(connection: Connection, test: dict[str, Any]) -> dict[str, Any]:
    """Returns the names that a script can use without importing anything."""
    driver = Driver(connection, test["machines"], test["vlans"])
    machines = driver.machines
    names = {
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
        **{name: getattr(driver, name) for name in DRIVER_FUNCTIONS},
    }
    # Importing unittest doubles the start-up time, so the variable `t`, which has unittest's
    # assertions, exists only if the script may use it.
    texts = [test["script"], *(text for steps in test["cases"].values() for text in steps)]
    if test["mode"] in {"debug", "prompt"} or re.search(r"\bt\b", "\n".join(texts)):
        from unittest import TestCase

        names["t"] = TestCase()
    if len(machines) == 1:
        names["machine"] = machines[0]
    # A machine's name may hide one of the names above, but not one of the names below.
    names.update({variable_name(machine.name): machine for machine in machines})
    names.update(machines=machines, start_all=driver.start_all, Machine=Machine)
    return names


def variable_name(machine_name: str) -> str:
    return re.sub(r"^\d|\W", "_", machine_name)


def prompt_instead_of_script(test: dict[str, Any], variables: dict[str, Any]) -> None:
    """Opens the prompt of `store vm -i`, at which the user can run the script and the cases."""
    help_text = ""
    if test["script"].strip():
        help_text += "test_script() runs the script. "
    else:
        variables["start_all"]()
    if cases := test["cases"]:
        variables["run_case"] = lambda name: Steps(variables).compile("\n".join(cases[name]))()
        help_text += f"run_case({next(iter(cases))!r}) runs a case's steps. "
    prompt(variables, test["machines"], help_text)


def prompt_at_failure(
    connection: Connection,
    test: dict[str, Any],
    variables: dict[str, Any],
    error: BaseException,
    failure: Failure,
) -> None:
    """Opens the prompt of `store vm --debug`, with the local variables of the failed line."""
    if frames := script_frames(error):
        variables.update(frames[-1][0].f_locals)
    connection.open("explain", message=failure["message"], failed_line=failure["line"]).result()
    prompt(variables, test["machines"], "This is where the script failed. ")


def prompt(variables: dict[str, Any], machines: list[str], help_text: str) -> None:
    from .prompt import interact

    names = ", ".join(map(variable_name, machines)) or "none"
    if machines:
        help_text += f"{variable_name(machines[0])}.shell_interact() opens a terminal. "
    interact(variables, f"Machines: {names}. {help_text}Tab completes, and Ctrl-D leaves.")


main()
