"""Records a script's clocks and random numbers, so that a replay of a step sees the same values.

A *step* is one piece of a test's Python. When a test continues from a snapshot (*forks*), a new
Python process *replays* the earlier steps, which means that it runs them again with the answers
that recorder.py has recorded. This module patches `time`, `random` and `os.urandom` so that their
results pass through the recorder.
"""

import os
import random
import time
from collections.abc import Callable
from typing import Any

from .recorder import Recorder

CLOCKS = ["time", "monotonic", "perf_counter"]


class Nondeterminism:
    """Creating this object patches the standard library for the rest of the process."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._real_clocks: dict[str, Callable[[], int]] = {
            name: getattr(time, f"{name}_ns") for name in CLOCKS
        }
        self._offsets = dict.fromkeys(CLOCKS, 0)
        self._script_chose_seed = False
        for name in CLOCKS:
            self._patch_clock(name)

        real_sleep = time.sleep
        real_urandom = os.urandom
        real_generator_seed = random.Random.seed
        self._real_seed = random.seed

        def sleep(seconds: float) -> None:
            recorder.value("sleep", lambda: real_sleep(seconds))

        def urandom(size: int) -> bytes:
            return recorder.value(f"random {size}", lambda: real_urandom(size))

        def seed_generator(generator: random.Random, a: Any = None, version: int = 2) -> None:
            real_generator_seed(generator, os.urandom(32) if a is None else a, version)

        patch(time, sleep=sleep)
        patch(os, urandom=urandom)
        patch(random, _urandom=urandom, seed=self._seed_from_script)
        patch(random.Random, seed=seed_generator)

    def begin_step(self) -> None:
        """Reseeds `random`, so that forks from the same snapshot get different numbers. This does
        nothing if the script has set a seed.
        """
        if not self._script_chose_seed:
            self._real_seed(os.urandom(32))

    def read_clocks(self) -> dict[str, int]:
        return {name: read() + self._offsets[name] for name, read in self._real_clocks.items()}

    def set_clocks(self, readings: dict[str, int]) -> None:
        """Makes the clocks continue from these readings, as the clocks of restored machines do."""
        self._offsets = {name: readings[name] - read() for name, read in self._real_clocks.items()}

    def _seed_from_script(self, a: Any = None, version: int = 2) -> None:
        self._script_chose_seed = a is not None
        self._real_seed(os.urandom(32) if a is None else a, version)

    def _patch_clock(self, name: str) -> None:
        def now() -> int:
            return self._real_clocks[name]() + self._offsets[name]

        patch(time, **{f"{name}_ns": lambda: self._recorder.value(name, now)})
        patch(time, **{name: lambda: self._recorder.value(name, now) / 1e9})


def patch(owner: object, **attributes: object) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)
