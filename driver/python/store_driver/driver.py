"""The parts of the script API that are not about one machine: `driver`, `log` and polling
conditions.

The *driver* is the part of `store`, written in Rust, that runs a test's machines and carries out
its script's calls. The class `Driver` is the script's handle on the test as a whole.
"""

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
    """A polling condition has become false."""


class VLan(NamedTuple):
    # The VLAN's number. The field is called `nr`, as in the NixOS test driver.
    nr: int


class Log:
    """The script's variable `log`, which has the methods of the NixOS test driver's logger."""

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
        return self._connection.report_step("nested", message)


class PollingCondition:
    """A condition that has to stay true during the body of a `with` statement.

    It is checked before calls to the driver and while they wait, at most once per interval.
    """

    def __init__(
        self, driver: "Driver", check: Check, interval: float, description: str | None
    ) -> None:
        self._driver = driver
        self._check = check
        self._interval = interval
        self.description = description or check.__doc__ or getattr(check, "__name__", "it")
        self._last_check_time = -math.inf
        self._checking = threading.Lock()
        self._error_suffix = ""

    def __enter__(self) -> None:
        self._driver.polling_conditions.append(self)

    def __exit__(self, *_: object) -> None:
        self._driver.polling_conditions.remove(self)

    def wait(self, timeout: Timeout = 900) -> None:
        """Waits until the condition is true."""
        deadline = Deadline(timeout)
        with self._checking:
            if not deadline.repeat(self._holds):
                raise PollingConditionError(
                    f"{self.description} did not hold within {deadline.length}s{self._error_suffix}"
                )

    def check_if_due(self) -> None:
        is_due = time.monotonic() >= self._last_check_time + self._interval
        # The check makes calls to the driver. The lock keeps those calls from starting the check
        # again.
        if is_due and self._checking.acquire(blocking=False):
            try:
                if not self._holds():
                    raise PollingConditionError(
                        f"the polling condition failed: {self.description}{self._error_suffix}"
                    )
            finally:
                self._checking.release()

    def _holds(self) -> bool:
        """Runs the check. It passes if it returns None or a true value, and does not raise."""
        try:
            result = self._check()
            self._error_suffix = ""
        except Exception as error:
            result = False
            self._error_suffix = f": {error}"
        self._last_check_time = time.monotonic()
        return result is None or bool(result)


class Driver:
    """The script's variable `driver`. Most of its methods are also available as plain functions."""

    def __init__(self, connection: Connection, names: list[str], vlans: list[int]) -> None:
        self._connection = connection
        # Files that the script saves in this directory become part of the test's result.
        self.out_dir = connection.out
        self.machines = [Machine(connection, name) for name in names]
        self.vlans = [VLan(number) for number in sorted(set(vlans))]
        self.logger = Log(connection)
        self.polling_conditions: list[PollingCondition] = []
        connection.check_polling_conditions = self.check_polling_conditions

    def start_all(self) -> None:
        """Boots all machines in parallel."""
        self._connection.call("start", machines=[machine.name for machine in self.machines])

    def join_all(self) -> None:
        """Waits until every machine has powered itself off."""
        for machine in self.machines:
            machine.wait_for_shutdown()

    def subtest(self, name: str) -> AbstractContextManager[None]:
        """Returns a context manager whose body appears in the reports as a separate, named test."""
        return self._connection.report_step("subtest", str(name))

    def serial_stdout_on(self) -> None:
        """Prints the output of all machines' consoles and journals from now on."""
        self._connection.call("show_consoles", shown=True)

    def serial_stdout_off(self) -> None:
        """Stops printing the output of the machines' consoles and journals."""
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
        """Turns the function `fun_` into a polling condition: a context manager that checks the
        function while its `with` block runs. `polling_condition` can be used as a decorator.

        The function is called every `seconds_interval` seconds, and fails the test if it raises or
        returns a false value other than None. `description` names the condition in the error, and
        defaults to the function's docstring or name.
        """

        def make(check: Check) -> PollingCondition:
            return PollingCondition(self, check, seconds(seconds_interval) or 0, description)

        return make if fun_ is None else make(fun_)

    def check_polling_conditions(self) -> None:
        """Checks each `polling_condition` whose `with` block is running and whose interval has
        passed. The other functions of this API do that automatically.
        """
        # After a snapshot is restored, the script's earlier code runs again with recorded answers
        # to its calls. The number of checks depends on timing, so they take no part in that replay.
        if self.polling_conditions and not self._connection.observer.is_replaying:
            with self._connection.unrecorded():
                for condition in list(self.polling_conditions):
                    condition.check_if_due()
