"""The names that every script has. For an editor or a type checker, start a script with:

from typing import TYPE_CHECKING
if TYPE_CHECKING:
    from store_driver.prelude import *
"""

import os as os
from collections.abc import Callable
from unittest import TestCase

from . import Driver as Driver
from . import Machine as Machine
from . import MachineError as MachineError
from . import Net
from . import RequestedAssertionFailed as RequestedAssertionFailed
from . import all_events as all_events
from . import retry as retry
from . import wait_for_all as wait_for_all
from . import wait_for_any as wait_for_any
from .driver import Log, VLan

driver: Driver
log: Log
machines: list[Machine]
net: Net
t: TestCase
vlans: list[VLan]
test_script: Callable[[], None]
run_tests: Callable[[], None]

join_all = driver.join_all
polling_condition = driver.polling_condition
serial_stdout_off = driver.serial_stdout_off
serial_stdout_on = driver.serial_stdout_on
start_all = driver.start_all
subtest = driver.subtest
