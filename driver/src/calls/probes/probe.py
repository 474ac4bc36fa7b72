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
UNOPTIMISED = "`--variant debug=NAME` builds a package without optimisation"
SAVED = ["rip", "rsp", "rbp", "rbx", "r12", "r13", "r14", "r15"]
"""The registers that a caller gets back."""
FRAME_LIMIT = 1000
DEPTH_LIMIT = 16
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
    frame = next(itertools.islice(frames(request), request["frame"] or 0, None), None)
    if frame is None:
        raise gdb.error(f"there is no frame {request['frame']}")
    frame.select()
    value = gdb.parse_and_eval(request["expression"] or "")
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

    return [describe(frame) for frame in itertools.islice(frames(request), FRAME_LIMIT)]


def force_return(request: dict[str, Any]) -> Any:
    """gdb's own `return` refuses a function that starts with an inlined call."""
    text, kind = request["expression"], request["watch"][1]["result"]
    own, *older = itertools.islice(frames(request), DEPTH_LIMIT)
    if kind == "impossible":
        raise gdb.error("only a number or a pointer that the compiler has kept can be forced")
    if kind != "any" and (text is None) != (kind == "nothing"):
        raise gdb.error(f"the function returns {'nothing' if text else 'a value'}")
    own.select()
    registers = result(text, kind) if text else {}
    # At a return, and after a first `force_return`, the caller has the thread already.
    if depth(request) is not None:
        caller = next((it for it in older if it.type() != gdb.TAILCALL_FRAME), None)
        if own.type() == gdb.INLINE_FRAME or caller is None:
            raise gdb.error(
                f"this copy of the function is inlined, or has no caller; {UNOPTIMISED}"
            )
        saved = {name: caller.read_register(name) for name in SAVED}
        registers |= {name: int(it) for name, it in saved.items() if not it.is_optimized_out}
    gdb.execute("set language c")
    for name, value in registers.items():
        gdb.newest_frame().select()
        gdb.set_convenience_variable("forced", value)
        gdb.parse_and_eval(f"${name} = $forced")


def result(text: str, kind: str) -> dict[str, float]:
    """The register that a result goes into, with its value."""
    value = gdb.Value(float(text)) if text in {"inf", "-inf", "nan"} else gdb.parse_and_eval(text)
    is_float = value.type.strip_typedefs().code == gdb.TYPE_CODE_FLT
    number = float(value) if is_float else int(value)
    if kind == "float":
        return {"xmm0.v4_float[0]": float(number)}
    if kind == "double" or (kind == "any" and is_float):
        return {"xmm0.v2_double[0]": float(number)}
    if is_float:
        raise gdb.error("the function returns an integer")
    return {"rax": int(number) % (1 << 64)}


def depth(request: dict[str, Any]) -> int | None:
    """How deeply the watched code is inlined, if the thread is still there."""
    binary, stops = request["watch"]
    shifts = [file["shift"] for file in request["files"] if file["path"] == binary]
    depths = {address + shift: it for address, it in stops["depths"] for shift in shifts}
    return depths.get(gdb.newest_frame().pc())


def frames(request: dict[str, Any]) -> Iterator[gdb.Frame]:
    """From that of the watched code, without the inlined calls that are about to begin."""

    def walk() -> Iterator[gdb.Frame]:
        frame: gdb.Frame | None = gdb.newest_frame()
        while frame is not None:
            yield frame
            frame = frame.older()

    inlined = len(list(itertools.takewhile(lambda it: it.type() == gdb.INLINE_FRAME, walk())))
    watched = depth(request)
    return itertools.islice(walk(), 0 if watched is None else max(inlined - watched, 0), None)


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
    expression, first = request["expression"], problem.splitlines()[0].rstrip(".")
    if "optimized out" in problem:
        first += f"; {UNOPTIMISED}"
    elif "thread-local" in problem:
        first = (
            "a thread's own variable cannot be read; for errno, try `*(int *) __errno_location()`"
        )
    elif "No symbol" in problem and gdb.selected_frame().function() is None:
        first += "; this frame has no debug information, which `--variant debug=NAME` gives"
    elif "while in a function called from GDB" in problem:
        first = f"the call has crashed, and is undone: {first.partition(' while in')[0]}"
    return f"{request['method']}{f' `{expression}`' if expression else ''}: {first}"


METHODS = {"probe": probe, "backtrace": backtrace, "force_return": force_return}
main()
