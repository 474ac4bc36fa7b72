"""Makes a script's clocks and random numbers a part of its journal."""

import os
import random
import time
from collections.abc import Callable
from typing import Any

from .journal import Journal

CLOCKS = ["time", "monotonic", "perf_counter"]


class Chance:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._clocks: dict[str, Callable[[], int]] = {
            name: getattr(time, f"{name}_ns") for name in CLOCKS
        }
        self._offsets = dict.fromkeys(CLOCKS, 0)
        self._is_seeded = False
        for name in CLOCKS:
            self._replace_clock(name)
        sleep, urandom, self._seed = time.sleep, os.urandom, random.seed
        replace(time, sleep=lambda seconds: journal.value("sleep", lambda: sleep(seconds)))
        replace(os, urandom=lambda size: journal.value(f"random {size}", lambda: urandom(size)))
        replace(random, _urandom=os.urandom, seed=self._seed_by_script)
        seed = random.Random.seed

        def seed_any(generator: random.Random, a: Any = None, version: int = 2) -> None:
            seed(generator, os.urandom(32) if a is None else a, version)

        replace(random.Random, seed=seed_any)

    def begin_step(self) -> None:
        """Forks draw other numbers than each other, unless the script has chosen a seed."""
        if not self._is_seeded:
            self._seed(os.urandom(32))

    def read_clocks(self) -> dict[str, int]:
        return {name: read() + self._offsets[name] for name, read in self._clocks.items()}

    def set_clocks(self, readings: dict[str, int]) -> None:
        """They go on from there, as those of the machines do."""
        self._offsets = {name: readings[name] - read() for name, read in self._clocks.items()}

    def _seed_by_script(self, a: Any = None, version: int = 2) -> None:
        self._is_seeded = a is not None
        self._seed(os.urandom(32) if a is None else a, version)

    def _replace_clock(self, name: str) -> None:
        def now() -> int:
            return self._clocks[name]() + self._offsets[name]

        nanoseconds, seconds = f"{name}_ns", name
        replace(time, **{nanoseconds: lambda: self._journal.value(name, now)})
        replace(time, **{seconds: lambda: self._journal.value(name, now) / 1e9})


def replace(owner: object, **attributes: object) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)
