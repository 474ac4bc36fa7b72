"""What a script has beside its machines."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple, overload

from .connection import Connection, RequestedAssertionFailed
from .machine import Machine
from .waiting import Deadline, Timeout, seconds

Check = Callable[[], object]


class PollingConditionError(RequestedAssertionFailed):
    """What had to hold all along has stopped holding."""


class VLan(NamedTuple):
    nr: int


class Log:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def log(self, message: str, attributes: object = None) -> None:
        print(message)

    debug = info = log

    def warning(self, message: str) -> None:
        print(f"warning: {message}")

    def error(self, message: str) -> None:
        print(f"error: {message}")

    def nested(self, message: str, attributes: object = None) -> AbstractContextManager[None]:
        return self._connection.step("nested", message)


class PollingCondition:
    """Within its `with`, it is checked at every call and during every wait, at its interval."""

    def __init__(
        self, driver: "Driver", check: Check, interval: float, description: str | None
    ) -> None:
        self._driver, self._check, self._interval = driver, check, interval
        self.description = description or check.__doc__ or getattr(check, "__name__", "it")
        self._last, self._checking, self._why = -math.inf, threading.Lock(), ""

    def __enter__(self) -> None:
        self._driver.polling_conditions.append(self)

    def __exit__(self, *_: object) -> None:
        self._driver.polling_conditions.remove(self)

    def wait(self, timeout: Timeout = 900) -> None:
        deadline = Deadline(timeout)
        with self._checking:
            if not deadline.repeat(self._holds):
                raise PollingConditionError(
                    f"{self.description} did not hold within {deadline.length}s{self._why}"
                )

    def check_if_due(self) -> None:
        # The check makes calls of its own, which must not start it again.
        if time.monotonic() >= self._last + self._interval and self._checking.acquire(
            blocking=False
        ):
            try:
                if not self._holds():
                    raise PollingConditionError(
                        f"the polling condition failed: {self.description}{self._why}"
                    )
            finally:
                self._checking.release()

    def _holds(self) -> bool:
        """It does unless it raises, or returns something false other than None."""
        try:
            result, self._why = self._check(), ""
        except Exception as error:
            result, self._why = False, f": {error}"
        self._last = time.monotonic()
        return result is None or bool(result)


class Driver:
    def __init__(self, connection: Connection, names: list[str], vlans: list[int]) -> None:
        self._connection = connection
        self.out_dir = connection.out
        """What the script saves here joins the result."""
        self.machines = [Machine(connection, name) for name in names]
        self.vlans = [VLan(number) for number in sorted(set(vlans))]
        self.logger = Log(connection)
        self.polling_conditions: list[PollingCondition] = []
        connection.check_conditions = self.check_polling_conditions

    def start_all(self) -> None:
        """Boots the machines side by side."""
        self._connection.call("start", machines=[machine.name for machine in self.machines])

    def join_all(self) -> None:
        """Waits until every machine has switched itself off."""
        for machine in self.machines:
            machine.wait_for_shutdown()

    def subtest(self, name: str) -> AbstractContextManager[None]:
        """Makes what is done within a test of its own in the reports."""
        return self._connection.step("subtest", str(name))

    def serial_stdout_on(self) -> None:
        """Shows the consoles and the journals as they are written."""
        self._connection.call("show_consoles", shown=True)

    def serial_stdout_off(self) -> None:
        self._connection.call("show_consoles", shown=False)

    @overload
    def polling_condition(
        self, fun_: Check, *, seconds_interval: Timeout = 2.0, description: str | None = None
    ) -> PollingCondition: ...
    @overload
    def polling_condition(
        self, *, seconds_interval: Timeout = 2.0, description: str | None = None
    ) -> Callable[[Check], PollingCondition]: ...
    def polling_condition(
        self,
        fun_: Check | None = None,
        *,
        seconds_interval: Timeout = 2.0,
        description: str | None = None,
    ) -> PollingCondition | Callable[[Check], PollingCondition]:
        """Makes a condition of a function, also as a decorator."""

        def make(check: Check) -> PollingCondition:
            return PollingCondition(self, check, seconds(seconds_interval) or 0, description)

        return make if fun_ is None else make(fun_)

    def check_polling_conditions(self) -> None:
        if self.polling_conditions and not self._connection.observer.is_replaying:
            with self._connection.aside():
                for condition in list(self.polling_conditions):
                    condition.check_if_due()
