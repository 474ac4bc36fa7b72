"""Checks a test script for misspelt names, attributes and keyword arguments before any machine
boots.

The check must never reject a correct script. So it reports only what is certain to fail, and skips
whatever the script could define in a way that cannot be seen in its text.
"""

import ast
import builtins
import symtable
from collections.abc import Iterable, Iterator
from types import FunctionType, MethodType
from typing import Any

from .connection import SCRIPT_FILE_NAME

# A script that uses one of these may define or probe names at run time, so its names are not
# checked.
DYNAMIC_NAMES = {"exec", "globals", "locals", "vars", "NameError"}
# Likewise, a script that uses one of these has its attributes left unchecked.
DYNAMIC_ATTRIBUTES = {"setattr", "hasattr", "AttributeError"}
# Python defines these in every module.
IMPLICIT_NAMES = {"__annotations__", "__builtins__", "__file__"}
# These methods work only if the test's Nix file (its spec) sets `enableOCR`.
OCR_METHODS = {"get_screen_text", "get_screen_text_variants", "wait_for_text"}

# A line number and a message.
Problem = tuple[int, str]


def first_problem(source: str, predefined: dict[str, Any], has_ocr: bool) -> Problem | None:
    """Returns the problem on the lowest line. `predefined` holds the script's initial globals."""
    nodes = list(ast.walk(ast.parse(source, SCRIPT_FILE_NAME)))
    names = ScriptNames(source)
    problems = list(undefined_names(nodes, names, predefined))
    problems += wrong_attributes(nodes, names, predefined, has_ocr)
    return min(problems, default=None)


class ScriptNames:
    """The names that a script uses and defines, according to Python's symbol table."""

    def __init__(self, source: str) -> None:
        self.used_globals: set[str] = set()
        self.defined_globals: set[str] = set()
        self.function_locals: set[str] = set()
        module = symtable.symtable(source, SCRIPT_FILE_NAME, "exec")
        for scope in all_scopes(module):
            for symbol in scope.get_symbols():
                name = symbol.get_name()
                is_defined = symbol.is_assigned() or symbol.is_imported()
                if is_defined and (scope is module or symbol.is_declared_global()):
                    self.defined_globals.add(name)
                if symbol.is_global() and symbol.is_referenced():
                    self.used_globals.add(name)
                if symbol.is_local() and scope is not module:
                    self.function_locals.add(name)


def undefined_names(
    nodes: list[ast.AST], names: ScriptNames, predefined: dict[str, Any]
) -> Iterator[Problem]:
    if names.used_globals & DYNAMIC_NAMES or any(map(is_unknown_star_import, nodes)):
        return
    known = names.defined_globals | IMPLICIT_NAMES | predefined.keys() | vars(builtins).keys()
    unknown = names.used_globals - known
    for node in nodes:
        if isinstance(node, ast.Name) and node.id in unknown:
            hint = did_you_mean(node.id, known)
            yield node.lineno, f"NameError: '{node.id}' is not defined{hint}"


def wrong_attributes(
    nodes: list[ast.AST], names: ScriptNames, predefined: dict[str, Any], has_ocr: bool
) -> Iterator[Problem]:
    """Checks the attributes and keyword arguments that are used on this package's objects among the
    script's initial globals, such as the machines and the network, `net`.
    """
    # A name is sure to mean the predefined object only if no scope of the script assigns to it.
    shadowed = names.function_locals | names.defined_globals
    objects = {
        name: value
        for name, value in predefined.items()
        if name not in shadowed and is_driver_object(value)
    }
    if "machines" not in shadowed and predefined["machines"]:
        objects |= dict.fromkeys(machine_loop_variables(nodes), predefined["machines"][0])
    assigned_attributes = {
        node.attr
        for node in nodes
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    }
    may_add_attributes = bool(names.used_globals & DYNAMIC_ATTRIBUTES)

    for node in nodes:
        match node:
            case ast.Attribute(ast.Name(name), attribute) if name in objects:
                if attribute in assigned_attributes:
                    continue
                if attribute in OCR_METHODS and not has_ocr:
                    yield node.lineno, f"{attribute} needs `enableOCR = true` in the spec"
                existing = dir(objects[name])
                if attribute not in existing and not may_add_attributes:
                    hint = did_you_mean(attribute, existing)
                    yield node.lineno, f"AttributeError: {name} has no '{attribute}'{hint}"
            case ast.Call(ast.Attribute(ast.Name(name), attribute), _, keywords) if name in objects:
                if attribute not in assigned_attributes:
                    method = getattr(type(objects[name]), attribute, None)
                    yield from wrong_keywords(method, attribute, keywords)


def machine_loop_variables(nodes: list[ast.AST]) -> set[str]:
    """Returns the names that only a `for NAME in machines` assigns, and so always hold
    a machine.
    """
    loop_targets = [
        node.target
        for node in nodes
        if isinstance(node, ast.For | ast.comprehension)
        and getattr(node.iter, "id", None) == "machines"
    ]
    assigned = [
        node for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    ]
    assigned_elsewhere = {node.id for node in assigned if node not in loop_targets}
    # Parameters, definitions and imports bind a name through one of these fields.
    assigned_elsewhere |= {
        getattr(node, field, None) or "" for node in nodes for field in ["arg", "name", "asname"]
    }
    return {node.id for node in assigned} - assigned_elsewhere


def wrong_keywords(method: object, name: str, keywords: list[ast.keyword]) -> Iterator[Problem]:
    if not isinstance(method, FunctionType | MethodType):
        return
    code = method.__code__
    parameters = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]
    for keyword in keywords:
        if keyword.arg and keyword.arg not in parameters:
            hint = did_you_mean(keyword.arg, parameters)
            yield keyword.lineno, f"TypeError: {name} takes no '{keyword.arg}'{hint}"


def all_scopes(scope: symtable.SymbolTable) -> Iterator[symtable.SymbolTable]:
    yield scope
    for child in scope.get_children():
        yield from all_scopes(child)


def is_unknown_star_import(node: ast.AST) -> bool:
    """A star import may define any name. The module `store_driver.prelude` is the exception,
    because it has only type hints.
    """
    is_star = isinstance(node, ast.ImportFrom) and node.names[0].name == "*"
    return is_star and getattr(node, "module", "") != f"{__package__}.prelude"


def is_driver_object(value: object) -> bool:
    return type(value).__module__.startswith(f"{__package__}.")


def did_you_mean(wrong: str, names: Iterable[str]) -> str:
    from difflib import get_close_matches

    public_names = [name for name in names if not name.startswith("_")]
    matches = get_close_matches(wrong, public_names, n=1, cutoff=0.7)
    return f"; did you mean '{matches[0]}'?" if matches else ""
