"""Prints docs/reference/api.md, from the signatures and docstrings of the package
`store_driver`.
"""

import inspect
import sys
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "driver/python"))

import store_driver as api

INTRODUCTION = """# The script API

This page lists the calls of a test script, which is the Python code that controls a test's
machines. It is generated from `driver/python`. In the tables, `m` is a machine, `w` is the result
of `m.watch`, and `event` is a call at which a watch has suspended a process. `net` and `driver`
are global variables of the script.
The guides to [scripts](../guides/scripts.md) and [watches](../guides/watches.md) show how to use
these calls, and `store stubs` writes type hints for your editor.

A `timeout` is a number of seconds or a `timedelta`.
With `None`, only the test's `globalTimeout` applies."""
# Each section has a title, the variable that its calls are shown on, and a class.
SECTIONS: list[tuple[str, str, type]] = [
    ("A machine", "m.", api.Machine),
    ("The network", "net.", api.Net),
    ("A watch", "w.", api.Watch),
    ("A suspended process", "event.", api.Event),
    ("The driver", "driver.", api.Driver),
]


def row(prefix: str, name: str, function: Callable[..., object]) -> str:
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    description = " ".join((function.__doc__ or "").split())
    if name != function.__name__:
        description = f"Another name for `{function.__name__}`."
    if not description:
        sys.exit(f"{prefix}{name} has no docstring")
    return f"| `{prefix}{name}{inspect.Signature(parameters)}` | {description} |"


def section(title: str, prefix: str, owner: object) -> str:
    rows = [
        row(prefix, name, function)
        for name, function in inspect.getmembers(owner, inspect.isfunction)
        if not name.startswith("_")
    ]
    return "\n".join([f"\n## {title}\n", "| Call | Description |", "|---|---|", *rows])


print(INTRODUCTION)
for title, prefix, owner in SECTIONS:
    print(section(title, prefix, owner))
print(section("Functions", "", api))
