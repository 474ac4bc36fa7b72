"""Prepares a Python project for `--coverage`, by having coverage.py analyse the project's files.

Usage: instrument.py SOURCES LIST_FILE NOTES_FILE INSTALLED_DIRECTORY...

LIST_FILE tells coverage_hook.py which statements and branches each installed file has, so that a
machine does not have to parse any source. NOTES_FILE is an lcov tracefile in which nothing has run.
The script runs in the project's directory, whose settings for coverage.py say what to leave out.
"""

import hashlib
import json
import os
import sys
from itertools import takewhile
from pathlib import Path
from typing import Any

from _store_coverage import format_record
from coverage import Coverage
from coverage.exceptions import NotPython
from coverage.files import GlobMatcher, prep_patterns
from coverage.python import PythonFileReporter


def find_original(installed: Path, candidates: list[Path]) -> Path | None:
    """Returns the source file with equal contents whose path ends most like the installed one."""
    contents = installed.read_bytes()

    def common_suffix(candidate: Path) -> int:
        pairs = zip(reversed(candidate.parts), reversed(installed.parts), strict=False)
        return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))

    equal = [candidate for candidate in candidates if candidate.read_bytes() == contents]
    return max(equal, key=common_suffix, default=None)


def analyse(original: Path, settings: Coverage) -> dict[str, Any]:
    """Describes one file, in the way in which coverage.py's reports count."""
    reporter = PythonFileReporter(str(original), settings)
    excluded, exits = reporter.excluded_lines(), reporter.exit_counts()
    branches = [
        (start, end)
        for start, end in reporter.arcs()
        if exits.get(start, 0) > 1 and not {start, end} & excluded
    ]
    numbers = range(1, reporter.source().count("\n") + 2)
    first_lines = {number: min(reporter.translate_lines([number])) for number in numbers}
    # ../../variants/pack-notes.sh explains this form of name.
    digest = hashlib.sha1(os.environ["name"].encode() + original.read_bytes()).hexdigest()  # noqa: SIM112
    return {
        "name": f"/{digest}/..{original}",
        "statements": sorted(reporter.lines()),
        "branches": sorted(branches),
        # The lines whose branches count as taken, because of `# pragma: no branch`.
        "unchecked": sorted(reporter.no_branch_lines()),
        # For each later line of a statement, the statement's first line.
        "first_lines": {number: first for number, first in first_lines.items() if first != number},
    }


def main(sources: str, list_file: str, notes_file: str, *installed_directories: str) -> None:
    settings = Coverage(data_file=None)
    patterns = settings.config.run_omit + (settings.config.report_omit or [])
    omitted = GlobMatcher(prep_patterns(patterns))
    sources_by_name: dict[str, list[Path]] = {}
    for file in sorted(Path(sources).rglob("*.py")):
        # setuptools leaves a copy of the sources in `build/lib`.
        if file.is_file() and "/build/lib" not in str(file).removeprefix(sources):
            sources_by_name.setdefault(file.name, []).append(file)

    files = {}
    for directory in installed_directories:
        for installed in sorted(Path(directory).rglob("*.py")):
            original = find_original(installed, sources_by_name.get(installed.name, []))
            if original is None or (patterns and omitted.match(str(original))):
                continue
            try:
                files[str(installed)] = analyse(original, settings)
            except NotPython as error:
                print(f"warning: {error}", file=sys.stderr)
    Path(list_file).write_text(json.dumps(files))
    Path(notes_file).write_text("".join(format_record(file, set()) for file in files.values()))


main(*sys.argv[1:])
