"""Finds names that a script uses and nothing defines, before any machine boots."""

import ast
import builtins
import symtable
from collections.abc import Iterable, Iterator
from types import FunctionType, MethodType
from typing import Any

from .connection import SCRIPT

DYNAMIC = {"exec", "globals", "locals", "vars", "NameError"}
"""A script that uses one of these may know more than can be seen."""
IMPLICIT = {"__annotations__", "__builtins__", "__file__"}
OCR = {"get_screen_text", "get_screen_text_variants", "wait_for_text"}

Problem = tuple[int, str]


def first_problem(source: str, given: dict[str, Any], has_ocr: bool) -> Problem | None:
    """`given` has the names that the script starts with."""
    nodes = list(ast.walk(ast.parse(source, SCRIPT)))
    tables = list(all_tables(symtable.symtable(source, SCRIPT, "exec")))
    symbols = [(it, table is tables[0]) for table in tables for it in table.get_symbols()]
    bound = {
        it.get_name()
        for it, is_top in symbols
        if (is_top or it.is_declared_global()) and (it.is_assigned() or it.is_imported())
    }
    used = {it.get_name() for it, _ in symbols if it.is_global() and it.is_referenced()}
    known = bound | IMPLICIT | given.keys() | vars(builtins).keys()
    unknown = set() if used & DYNAMIC or any(map(imports_all, nodes)) else used - known
    # Only what no scope binds is sure to be the object that was given.
    own = {it.get_name() for it, is_top in symbols if it.is_local() and not is_top} | bound
    objects = {name: it for name, it in given.items() if name not in own and is_ours(it)}
    if "machines" not in own and given["machines"]:
        objects |= dict.fromkeys(each_machine(nodes), given["machines"][0])
    added = {
        it.attr for it in nodes if isinstance(it, ast.Attribute) and isinstance(it.ctx, ast.Store)
    }
    checks_attributes = not used & {"setattr", "hasattr", "AttributeError"}

    problems: list[Problem] = []
    for node in nodes:
        match node:
            case ast.Name(name) if name in unknown:
                problems.append(
                    (node.lineno, f"NameError: '{name}' is not defined{near(name, known)}")
                )
            case ast.Attribute(ast.Name(name), attribute) if (
                name in objects and attribute not in added
            ):
                if attribute in OCR and not has_ocr:
                    problems.append(
                        (node.lineno, f"{attribute} needs `enableOCR = true` in the spec")
                    )
                if attribute not in (names := dir(objects[name])) and checks_attributes:
                    hint = near(attribute, names)
                    problems.append(
                        (node.lineno, f"AttributeError: {name} has no '{attribute}'{hint}")
                    )
            case ast.Call(ast.Attribute(ast.Name(name), attribute), _, keywords) if name in objects:
                method = (
                    None if attribute in added else getattr(type(objects[name]), attribute, None)
                )
                problems += wrong_keywords(method, attribute, keywords)
    return min(problems, default=None)


def each_machine(nodes: list[ast.AST]) -> set[str]:
    """The names that nothing but a `for NAME in machines` binds."""
    loops = [it for it in nodes if isinstance(it, ast.For | ast.comprehension)]
    targets = [it.target for it in loops if getattr(it.iter, "id", None) == "machines"]
    stores = [it for it in nodes if isinstance(it, ast.Name) and isinstance(it.ctx, ast.Store)]
    others = {it.id for it in stores if it not in targets}
    others |= {getattr(it, key, None) or "" for it in nodes for key in ["arg", "name", "asname"]}
    return {it.id for it in stores} - others


def wrong_keywords(method: object, name: str, keywords: list[ast.keyword]) -> Iterator[Problem]:
    if isinstance(method, FunctionType | MethodType):
        code = method.__code__
        takes = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]
        for keyword in keywords:
            if keyword.arg and keyword.arg not in takes:
                yield (
                    keyword.lineno,
                    f"TypeError: {name} takes no '{keyword.arg}'{near(keyword.arg, takes)}",
                )


def all_tables(table: symtable.SymbolTable) -> Iterator[symtable.SymbolTable]:
    yield table
    for child in table.get_children():
        yield from all_tables(child)


def imports_all(node: ast.AST) -> bool:
    is_star = isinstance(node, ast.ImportFrom) and node.names[0].name == "*"
    return is_star and getattr(node, "module", "") != f"{__package__}.prelude"


def is_ours(value: object) -> bool:
    return type(value).__module__.startswith(f"{__package__}.")


def near(wrong: str, names: Iterable[str]) -> str:
    from difflib import get_close_matches

    found = get_close_matches(wrong, [name for name in names if not name.startswith("_")], 1, 0.7)
    return f"; did you mean '{found[0]}'?" if found else ""
