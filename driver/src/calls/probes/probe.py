"""Runs within gdb: does one request on the thread behind the socket, and writes the answer."""

import itertools
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gdb

SETTINGS = [
    "auto-load python-scripts off",
    "architecture i386:x86-64",
    "osabi GNU/Linux",
    "confirm off",
    "debug-file-directory /debug",
    "remotetimeout 100000",
    "max-value-size 16777216",
    "trust-readonly-sections on",
    "unwind-on-signal on",
]
FRAME_LIMIT = 1000
ELEMENT_LIMIT = 100_000
RECORDS = {gdb.TYPE_CODE_STRUCT, gdb.TYPE_CODE_UNION}
LENGTHS = {"length", "len", "_M_string_length", "_M_len"}
TEXTS = (
    "&str",
    "alloc::string::String",
    "std::__cxx11::basic_string<char,",
    "std::basic_string_view<char,",
)


def main() -> None:
    request = json.loads(Path("/request").read_text())
    for setting in SETTINGS:
        gdb.execute(f"set {setting}")
    for number, file in enumerate(request["files"]):
        command = "add-symbol-file" if number else "symbol-file"
        gdb.execute(f"{command} {file['file']} -o {file['shift']}")
    gdb.execute("target remote /line/socket")
    try:
        answer = {"result": METHODS[request["method"]](request)}
    except gdb.error as error:
        answer = {"error": explain(str(error), request)}
    Path("/line/answer").write_text(json.dumps(answer))
    gdb.execute("disconnect")


def probe(request: dict[str, Any]) -> Any:
    number = request["params"].get("frame") or 0
    frame = next(itertools.islice(frames(), max(number, 0), None), None)
    if frame is None or number < 0:
        raise gdb.error(f"there is no frame {number}")
    frame.select()
    value = gdb.parse_and_eval(request["params"]["expression"])
    if value.is_optimized_out and value.type.strip_typedefs().code not in RECORDS:
        raise gdb.error("value has been optimized out")
    return plain(value)


def backtrace(request: dict[str, Any]) -> Any:
    def describe(frame: gdb.Frame) -> dict[str, Any]:
        place = frame.find_sal()
        below = [file["path"] for file in request["files"] if file["start"] <= frame.pc()]
        return {
            "function": frame.name(),
            "file": place.symtab.filename if place.symtab else None,
            "line": place.line or None,
            "binary": below[-1] if below else None,
        }

    return [describe(frame) for frame in itertools.islice(frames(), FRAME_LIMIT)]


def force_return(request: dict[str, Any]) -> Any:
    value, function = request["params"].get("expression"), gdb.newest_frame().function()
    if register := request["result"]:
        # The function has returned already.
        if value is not None:
            result = gdb.parse_and_eval(value)
            gdb.set_convenience_variable("forced", result)
            gdb.execute("set language c")
            gdb.parse_and_eval(f"{register} = {'(long) ' if register == '$rax' else ''}$forced")
    elif value is None:
        gdb.execute("return")
    else:
        result = gdb.parse_and_eval(value)
        gdb.set_convenience_variable("forced", result)
        # Without debug information, gdb wants to be told the type.
        kind = "double" if result.type.code == gdb.TYPE_CODE_FLT else "long"
        gdb.execute("set language c")
        gdb.execute(f"return {'' if function else f'({kind}) '}$forced")


def frames() -> Iterator[gdb.Frame]:
    frame: gdb.Frame | None = gdb.newest_frame()
    while frame is not None:
        yield frame
        frame = frame.older()


def plain(value: gdb.Value) -> Any:
    """As JSON has it."""
    kind = value.type.strip_typedefs().unqualified()
    match kind.code:
        case gdb.TYPE_CODE_VOID:
            return None
        case gdb.TYPE_CODE_REF | gdb.TYPE_CODE_RVALUE_REF:
            return plain(value.referenced_value())
        case code if code in RECORDS:
            return counted_text(value) if str(kind).startswith(TEXTS) else members(value)
        case gdb.TYPE_CODE_ARRAY if is_char(kind.target()):
            return value.bytes.partition(b"\0")[0].decode(errors="replace")
        case gdb.TYPE_CODE_ARRAY:
            first, last = kind.range()
            return [plain(value[at]) for at in range(first, min(last + 1, first + ELEMENT_LIMIT))]
        case _ if value.is_optimized_out:
            return None
        case gdb.TYPE_CODE_PTR if is_char(kind.target()):
            return value.string("utf-8", "replace") if int(value) else None
        case gdb.TYPE_CODE_BOOL:
            return bool(value)
        case gdb.TYPE_CODE_FLT:
            return float(value) if math.isfinite(float(value)) else {"$float": str(float(value))}
        case gdb.TYPE_CODE_INT | gdb.TYPE_CODE_CHAR | gdb.TYPE_CODE_ENUM | gdb.TYPE_CODE_PTR:
            return int(value)
        case _:
            return str(value)


def members(record: gdb.Value) -> dict[str, Any]:
    """With those of its bases, and of its members that have no name."""
    found = {}
    for field, value in fields(record):
        try:
            content = plain(value)
        except gdb.MemoryError:
            content = None
        if field.name and not field.is_base_class:
            found[field.name] = content
        elif isinstance(content, dict):
            found.update(content)
    return found


def fields(record: gdb.Value) -> Iterator[tuple[gdb.Field, gdb.Value]]:
    for field in record.type.strip_typedefs().fields():
        if hasattr(field, "bitpos") and not field.artificial:
            yield field, record[field]


def counted_text(record: gdb.Value) -> str:
    def leaves(value: gdb.Value) -> Iterator[tuple[str | None, gdb.Value]]:
        for field, part in fields(value):
            is_record = part.type.strip_typedefs().code in RECORDS
            yield from leaves(part) if is_record else [(field.name, part)]

    parts = list(leaves(record))
    start = next(it for _, it in parts if it.type.strip_typedefs().code == gdb.TYPE_CODE_PTR)
    length = next(int(it) for name, it in parts if name in LENGTHS)
    if not 0 <= length <= 1 << 24:
        raise gdb.MemoryError(f"a string claims to have {length} bytes")
    text = gdb.selected_inferior().read_memory(int(start), length) if length else b""
    return bytes(text).decode(errors="replace")


def is_char(kind: gdb.Type) -> bool:
    return kind.strip_typedefs().unqualified().name == "char" and kind.sizeof == 1


def explain(problem: str, request: dict[str, Any]) -> str:
    expression, first = request["params"].get("expression"), problem.splitlines()[0].rstrip(".")
    if "optimized out" in problem:
        first += "; `--variant debug=NAME` builds a package without optimisation"
    elif "No symbol" in problem and gdb.selected_frame().function() is None:
        first += "; this frame has no debug information, which `--variant debug=NAME` gives"
    elif "while in a function called from GDB" in problem:
        first = f"the call has crashed, and is undone: {first.partition(' while in')[0]}"
    return f"{request['method']}{f' `{expression}`' if expression else ''}: {first}"


METHODS = {"probe": probe, "backtrace": backtrace, "force_return": force_return}
main()
