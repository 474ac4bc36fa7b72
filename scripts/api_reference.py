"""Prints docs/reference/api.md, from the signatures and the docstrings of the script's client."""

import inspect
import sys
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "driver/python"))

import store_driver as api

HEAD = """# The script API

[Scripts](scripts.md) and [watches](watches.md) explain these. This page is generated from
`driver/python`; `store stubs` gives an editor the same, with its types."""
SECTIONS: list[tuple[str, str, type]] = [
    ("A machine", "m.", api.Machine),
    ("The network", "net.", api.Net),
    ("A watch", "w.", api.Watch),
    ("A process that is held", "stop.", api.Event),
    ("The driver", "driver.", api.Driver),
]


def row(prefix: str, name: str, function: Callable[..., object]) -> str:
    parameters = inspect.signature(function).parameters.values()
    plain = [it.replace(annotation=it.empty) for it in parameters if it.name != "self"]
    text = " ".join((function.__doc__ or "").split())
    if name != function.__name__:
        text = f"The same as `{function.__name__}`."
    return f"| `{prefix}{name}{inspect.Signature(plain)}` | {text} |"


def table(title: str, rows: list[str]) -> str:
    return "\n".join([f"\n## {title}\n", "| Call | |", "|---|---|", *rows])


print(HEAD)
for title, prefix, kind in SECTIONS:
    methods = inspect.getmembers(kind, inspect.isfunction)
    print(table(title, [row(prefix, *it) for it in methods if not it[0].startswith("_")]))
print(table("Functions", [row("", *it) for it in inspect.getmembers(api, inspect.isfunction)]))
