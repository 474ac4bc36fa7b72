"""Records a script's steps for its forks, and replays them in a fork."""

import os
import sys
from collections.abc import Callable
from typing import Any

from . import plain
from .chance import Chance
from .connection import Connection, describe
from .journal import Journal


class Forks:
    def __init__(self, connection: Connection, variables: dict[str, Any]) -> None:
        self._journal, self._variables = Journal(connection), variables
        self._chance = Chance(self._journal)
        self._obstacle: str | None = None

    def begin(self, depth: int) -> None:
        self._journal.begin(depth, replay=False)
        self._chance.begin_step()

    def end(self) -> str | None:
        """Says why no fork can start from here, if that is so."""
        if self._obstacle is None:
            ending = plain.save(self._variables), self._chance.read_clocks()
            self._obstacle = self._journal.save(ending)
        return self._obstacle

    def replay(self, depth: int, run: Callable[[], BaseException | None]) -> None:
        """What the step prints is in the log already."""
        outputs = {number: os.dup(number) for number in (1, 2)}
        with open(os.devnull, "wb") as nothing:
            for number in outputs:
                os.dup2(nothing.fileno(), number)
        self._journal.begin(depth, replay=True)
        self._chance.begin_step()
        if error := run():
            self._journal.diverge(f"it raised {describe(error)[:200]}")
        variables, clocks = self._journal.check()
        plain.restore(self._variables, variables)
        self._chance.set_clocks(clocks)
        self._journal.begin(depth + 1, replay=False)
        sys.stdout.flush()
        for number, saved in outputs.items():
            os.dup2(saved, number)
            os.close(saved)
