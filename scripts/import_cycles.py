#!/usr/bin/env python3
"""Lists the import cycles among the modules of each Rust crate, and fails if there is one.

A module may use its own ancestors, as is usual in Rust. Every other `crate::`, `super::` or
`self::` path is an edge to the module that defines the item. Test modules are left out.
"""

import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

# The segments of a path below the crate's root. The root itself is the empty tuple.
ItemPath = tuple[str, ...]
Graph = dict[ItemPath, set[ItemPath]]

USE_STATEMENT = re.compile(r"^\s*(?:pub\S* )?use ([\w\s:{},*]+);", re.MULTILINE)


def read_code(file: Path) -> str:
    """Returns the file's text without its comments and its test module."""
    text = re.split(r"#\[cfg\(test\)\]\s*mod \w+ \{", file.read_text())[0]
    return re.sub(r"//.*", "", text)


def expand_use_tree(tree: str) -> Iterator[ItemPath]:
    """Turns `a::{b, c::d}` into `a::b` and `a::c::d`."""
    prefixes: list[ItemPath] = [()]
    path: ItemPath = ()
    for token in re.findall(r"\w+|[{},]", re.sub(r" as \w+", "", tree) + ","):
        if token == "{":
            prefixes.append(prefixes[-1] + path)
            path = ()
        elif token in ",}":
            if path:
                yield prefixes[-1] + path
            if token == "}":
                prefixes.pop()
            path = ()
        else:
            path += (token,)


class Crate:
    def __init__(self, root_file: Path) -> None:
        self.files: dict[ItemPath, Path] = {}
        self.add_module((), root_file, root_file.parent)

    def add_module(self, module: ItemPath, file: Path, directory: Path) -> None:
        self.files[module] = file
        for name in re.findall(r"\bmod (\w+);", read_code(file)):
            for child in [directory / f"{name}.rs", directory / name / "mod.rs"]:
                if child.exists() and name != "tests":
                    self.add_module((*module, name), child, directory / name)

    def imports(self, module: ItemPath) -> Iterator[ItemPath]:
        """Yields the absolute path of each of the crate's items that the module names."""
        code = read_code(self.files[module])
        trees = USE_STATEMENT.findall(code)
        trees += re.findall(r"\b(?:crate|super)(?:::\w+)+", USE_STATEMENT.sub("", code))
        for tree in trees:
            for path in expand_use_tree(tree):
                if path[0] == "crate":
                    yield path[1:]
                elif path[0] == "super":
                    depth = path.count("super")
                    yield module[:-depth] + path[depth:]
                elif path[0] == "self":
                    yield module + path[1:]
                elif (*module, path[0]) in self.files:
                    yield module + path

    def defining_module(self, item: ItemPath) -> ItemPath:
        """Returns the module that defines the item, following re-exports."""
        module = item
        while module not in self.files:
            module = module[:-1]
        if module != item:
            for imported in self.imports(module):
                if imported[-1] == item[len(module)] and imported != item:
                    return self.defining_module(imported)
        return module

    def graph(self) -> Graph:
        graph: Graph = {}
        for module in self.files:
            used = {self.defining_module(item) for item in self.imports(module)}
            graph[module] = {other for other in used if module[: len(other)] != other}
        return graph


def reachable(graph: Graph, start: ItemPath) -> set[ItemPath]:
    found: set[ItemPath] = set()
    pending = [start]
    while pending:
        new = graph[pending.pop()] - found
        found |= new
        pending += new
    return found


def cycles(graph: Graph) -> set[frozenset[ItemPath]]:
    """Returns the graph's strongly connected components that have more than one module."""
    reach = {module: reachable(graph, module) for module in graph}
    components = {
        frozenset(other for other in reach[module] if module in reach[other]) for module in graph
    }
    return {component for component in components if component}


def main() -> int:
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard", "*.rs"]
    status = 0
    for file in map(Path, subprocess.check_output(listing, text=True).splitlines()):
        if file.name not in ["lib.rs", "main.rs"] or "tests" in file.parts or not file.exists():
            continue
        crate = Crate(file)
        graph = crate.graph()
        for cycle in cycles(graph):
            status = 1
            print("These files import each other:")
            for module in sorted(cycle):
                used = ", ".join("::".join(other) for other in sorted(graph[module] & cycle))
                print(f"  {crate.files[module]} uses {used}")
    return status


if __name__ == "__main__":
    sys.exit(main())
