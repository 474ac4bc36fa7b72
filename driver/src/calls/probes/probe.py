"""Runs inside gdb, and carries out one of a test script's calls on a stopped thread.

The thread runs in a virtual machine. It has stopped at a *watch*, which is a breakpoint that the
script has set on a function or a source line.

The calls are `probe`, `backtrace` and `force_return`. `store` (in `../probes.rs`) writes the call
to /request as JSON, and serves gdb's remote protocol on /exchange/socket. This program writes
{"result": ...} or {"error": ...} to /exchange/answer.

The request has these keys:

- "method", "expression" and "frame": the script's call.
- "files": the binaries that the process has mapped, in the order of their addresses.
- "binary": the machine's path of the watched binary.
- "stops": an object with the keys "depths" and "result". "depths" lists the addresses at which
  the watch can stop a thread, each with the number of inlined calls that enclose the watched code
  there. "result" is the kind of value that the function returns: "nothing", "integer", "float",
  "double", "any" (not known) or "impossible" (cannot be forced).
"""

import itertools
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gdb

Request = dict[str, Any]

GDB_SETTINGS = [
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
OPTIMISATION_HINT = "`--variant debug=NAME` builds a package without optimisation"
CALLER_REGISTERS = ["rip", "rsp", "rbp", "rbx", "r12", "r13", "r14", "r15"]
"""The registers that have their caller's values again when a function returns."""
MAX_BACKTRACE_FRAMES = 1000
MAX_CALLER_SEARCH_FRAMES = 16
MAX_ARRAY_ELEMENTS = 100_000
MAX_STRING_BYTES = 1 << 24
RECORD_TYPE_CODES = {gdb.TYPE_CODE_STRUCT, gdb.TYPE_CODE_UNION}
STRING_TYPE_PREFIXES = (
    "&str",
    "alloc::string::String",
    "std::__cxx11::basic_string<char,",
    "std::basic_string_view<char,",
)
"""The Rust and C++ types that hold a string as a pointer and a length."""
STRING_LENGTH_FIELDS = {"length", "len", "_M_string_length", "_M_len"}
"""The names that the length has in those types."""


class ProbeError(Exception):
    """A problem that this program has found itself. Its message is ready for the test script."""


def main() -> None:
    request = json.loads(Path("/request").read_text())
    for setting in GDB_SETTINGS:
        gdb.execute(f"set {setting}")
    for number, file in enumerate(request["files"]):
        command = "add-symbol-file" if number else "symbol-file"
        gdb.execute(f"{command} {file['sandbox_path']} -o {file['load_offset']}")
    gdb.execute("target remote /exchange/socket")
    methods = {"probe": probe, "backtrace": backtrace, "force_return": force_return}
    try:
        answer = {"result": methods[request["method"]](request)}
    except ProbeError as error:
        answer = {"error": f"{describe_call(request)}: {error}"}
    except gdb.error as error:
        answer = {"error": f"{describe_call(request)}: {explain_gdb_error(str(error))}"}
    Path("/exchange/answer").write_text(json.dumps(answer))
    gdb.execute("disconnect")


def probe(request: Request) -> Any:
    """Evaluates an expression in one of the thread's frames."""
    frame = next(itertools.islice(visible_frames(request), request["frame"] or 0, None), None)
    if frame is None:
        raise ProbeError(f"there is no frame {request['frame']}")
    frame.select()
    value = gdb.parse_and_eval(request["expression"] or "")
    # A struct of which only some members are optimised out is still worth returning.
    if value.is_optimized_out and type_code(value) not in RECORD_TYPE_CODES:
        raise ProbeError(f"value has been optimized out; {OPTIMISATION_HINT}")
    return to_json(value)


def backtrace(request: Request) -> Any:
    """Describes the thread's frames, from the watched function outwards."""

    def describe(frame: gdb.Frame) -> dict[str, Any]:
        location = frame.find_sal()
        files_below = [file for file in request["files"] if file["start"] <= frame.pc()]
        return {
            "function": frame.name(),
            "file": location.symtab.filename if location.symtab else None,
            "line": location.line or None,
            "binary": files_below[-1]["machine_path"] if files_below else None,
        }

    frames = itertools.islice(visible_frames(request), MAX_BACKTRACE_FRAMES)
    return [describe(frame) for frame in frames]


def force_return(request: Request) -> Any:
    """Makes the watched function return at once, with the expression's value as its result.

    This sets the registers itself, because gdb's own `return` command refuses a function that
    starts with an inlined call.
    """
    expression = request["expression"]
    result_kind = request["stops"]["result"]
    watched, *outer = itertools.islice(visible_frames(request), MAX_CALLER_SEARCH_FRAMES)
    if result_kind == "impossible":
        raise ProbeError("only a number or a pointer that the compiler has kept can be forced")
    if result_kind != "any" and (expression is None) != (result_kind == "nothing"):
        raise ProbeError(f"the function returns {'nothing' if expression else 'a value'}")
    watched.select()
    registers = result_register(expression, result_kind) if expression else {}
    # If the watch is at the function's return, or after an earlier `force_return`, the thread is
    # in the caller already, and only the result has to be set.
    if inline_depth(request) is not None:
        caller = next((frame for frame in outer if frame.type() != gdb.TAILCALL_FRAME), None)
        if watched.type() == gdb.INLINE_FRAME or caller is None:
            raise ProbeError(
                f"this copy of the function is inlined, or has no caller; {OPTIMISATION_HINT}"
            )
        for name in CALLER_REGISTERS:
            saved = caller.read_register(name)
            if not saved.is_optimized_out:
                registers[name] = int(saved)
    gdb.execute("set language c")
    for name, value in registers.items():
        gdb.newest_frame().select()
        gdb.set_convenience_variable("forced", value)
        gdb.parse_and_eval(f"${name} = $forced")


def result_register(expression: str, result_kind: str) -> dict[str, float]:
    """Returns the register in which the function returns its result, with the value to force."""
    if expression in {"inf", "-inf", "nan"}:
        value = gdb.Value(float(expression))
    else:
        value = gdb.parse_and_eval(expression)
    is_float = type_code(value) == gdb.TYPE_CODE_FLT
    number = float(value) if is_float else int(value)
    if result_kind == "float":
        return {"xmm0.v4_float[0]": float(number)}
    if result_kind == "double" or (result_kind == "any" and is_float):
        return {"xmm0.v2_double[0]": float(number)}
    if is_float:
        raise ProbeError("the function returns an integer")
    return {"rax": int(number) % (1 << 64)}


def inline_depth(request: Request) -> int | None:
    """Returns how deeply the watched code is inlined, or None if the thread is not at that code."""
    depths = {}
    for file in request["files"]:
        if file["machine_path"] == request["binary"]:
            for address, depth in request["stops"]["depths"]:
                depths[address + file["load_offset"]] = depth
    return depths.get(gdb.newest_frame().pc())


def all_frames() -> Iterator[gdb.Frame]:
    frame: gdb.Frame | None = gdb.newest_frame()
    while frame is not None:
        yield frame
        frame = frame.older()


def visible_frames(request: Request) -> Iterator[gdb.Frame]:
    """Returns the frames from that of the watched code outwards.

    gdb also has a frame for each inlined call that begins at the thread's address. Those calls
    have not started from the script's point of view, so their frames are skipped.
    """
    inlined = itertools.takewhile(lambda frame: frame.type() == gdb.INLINE_FRAME, all_frames())
    inlined_count = len(list(inlined))
    watched_depth = inline_depth(request)
    skipped = 0 if watched_depth is None else max(inlined_count - watched_depth, 0)
    return itertools.islice(all_frames(), skipped, None)


def to_json(value: gdb.Value) -> Any:
    """Converts a value of the debugged program to what the script gets."""
    value_type = value.type.strip_typedefs().unqualified()
    match value_type.code:
        case gdb.TYPE_CODE_VOID:
            return None
        case gdb.TYPE_CODE_REF | gdb.TYPE_CODE_RVALUE_REF:
            return to_json(value.referenced_value())
        case code if code in RECORD_TYPE_CODES:
            is_string = str(value_type).startswith(STRING_TYPE_PREFIXES)
            return read_string_object(value) if is_string else record_to_json(value)
        case gdb.TYPE_CODE_ARRAY if is_char(value_type.target()):
            return value.bytes.partition(b"\0")[0].decode(errors="replace")
        case gdb.TYPE_CODE_ARRAY:
            first, last = value_type.range()
            end = min(last + 1, first + MAX_ARRAY_ELEMENTS)
            return [to_json(value[index]) for index in range(first, end)]
        case _ if value.is_optimized_out:
            return None
        case gdb.TYPE_CODE_PTR if is_char(value_type.target()):
            return value.string("utf-8", "replace") if int(value) else None
        case gdb.TYPE_CODE_BOOL:
            return bool(value)
        case gdb.TYPE_CODE_FLT:
            return float(value) if math.isfinite(float(value)) else {"$float": str(float(value))}
        case gdb.TYPE_CODE_INT | gdb.TYPE_CODE_CHAR | gdb.TYPE_CODE_ENUM | gdb.TYPE_CODE_PTR:
            return int(value)
        case _:
            return str(value)


def record_to_json(record: gdb.Value) -> dict[str, Any]:
    """Converts a struct or a union. Base classes and anonymous members are flattened into it."""
    members = {}
    for field, value in data_fields(record):
        try:
            content = to_json(value)
        except gdb.MemoryError:
            content = None
        if field.name and not field.is_base_class:
            members[field.name] = content
        elif isinstance(content, dict):
            members.update(content)
    return members


def data_fields(record: gdb.Value) -> Iterator[tuple[gdb.Field, gdb.Value]]:
    """Yields a record's fields, except static ones and those that the compiler has added."""
    for field in record.type.strip_typedefs().fields():
        if hasattr(field, "bitpos") and not field.artificial:
            yield field, record[field]


def read_string_object(record: gdb.Value) -> str:
    """Reads a Rust or C++ string, whose pointer and length may be nested in further structs."""

    def scalar_fields(parent: gdb.Value) -> Iterator[tuple[str | None, gdb.Value]]:
        for field, value in data_fields(parent):
            if type_code(value) in RECORD_TYPE_CODES:
                yield from scalar_fields(value)
            else:
                yield field.name, value

    fields = list(scalar_fields(record))
    pointer = next(value for _, value in fields if type_code(value) == gdb.TYPE_CODE_PTR)
    length = next(int(value) for name, value in fields if name in STRING_LENGTH_FIELDS)
    if not 0 <= length <= MAX_STRING_BYTES:
        raise gdb.MemoryError(f"a string claims to have {length} bytes")
    text = gdb.selected_inferior().read_memory(int(pointer), length) if length else b""
    return bytes(text).decode(errors="replace")


def type_code(value: gdb.Value) -> int:
    return value.type.strip_typedefs().code


def is_char(value_type: gdb.Type) -> bool:
    return value_type.strip_typedefs().unqualified().name == "char" and value_type.sizeof == 1


def explain_gdb_error(gdb_message: str) -> str:
    """Turns one of gdb's errors into a message for the script, with a hint where one helps."""
    message = gdb_message.splitlines()[0].rstrip(".")
    if "optimized out" in gdb_message:
        message += f"; {OPTIMISATION_HINT}"
    elif "thread-local" in gdb_message:
        message = (
            "a thread's own variable cannot be read; for errno, try `*(int *) __errno_location()`"
        )
    elif "No symbol" in gdb_message and gdb.selected_frame().function() is None:
        message += "; this frame has no debug information, which `--variant debug=NAME` gives"
    elif "while in a function called from GDB" in gdb_message:
        message = f"the call has crashed, and is undone: {message.partition(' while in')[0]}"
    return message


def describe_call(request: Request) -> str:
    """Names the script's call for an error message, such as "probe `size`"."""
    call: str = request["method"]
    if request["expression"]:
        call += f" `{request['expression']}`"
    return call


main()
