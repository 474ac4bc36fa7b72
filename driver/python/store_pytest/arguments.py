"""Finds the options of our pytest plugin whose values pytest would take for paths of tests.

pytest chooses its root directory and its settings file before it loads plugins. At that point it
does not know that `--store-spec` takes a value, so `--store-spec PATH` makes it look for settings
near PATH.
"""

import os
import shlex
from collections.abc import Sequence

import pytest

OPTIONS = ("--store-spec", "--store-args", "--store-command")


def needs_restart(config: pytest.Config) -> bool:
    """Whether pytest may have chosen its root directory by the value of one of the plugin's
    options. If so, the plugin starts pytest again with the arguments from `join_values`.
    """
    sources = [
        list(config.invocation_params.args),
        shlex.split(os.environ.get("PYTEST_ADDOPTS", "")),
    ]
    return any(join_values(words) != words for words in sources)


def join_values(words: Sequence[str]) -> list[str]:
    """Rewrites `OPTION VALUE` as `OPTION=VALUE`, for the plugin's options."""
    joined: list[str] = []
    for word in words:
        if joined and joined[-1] in OPTIONS and "--" not in joined:
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined
