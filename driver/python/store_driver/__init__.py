"""The Python API that test scripts use to control their machines.

The package is a thin client of the driver: the part of `store`, written in Rust, that runs the
machines and carries out the script's calls. docs/reference/protocol.md describes the protocol
between this package and the driver. The docstrings of the public functions become
docs/reference/api.md.
"""

from .connection import MachineError, RequestedAssertionFailed
from .driver import Driver, PollingConditionError
from .machine import Machine
from .net import Net
from .waiting import Timeout, retry
from .watches import Event, Watch, all_events, wait_for_all, wait_for_any

__all__ = [
    "Driver",
    "Event",
    "Machine",
    "MachineError",
    "Net",
    "PollingConditionError",
    "RequestedAssertionFailed",
    "Timeout",
    "Watch",
    "all_events",
    "retry",
    "wait_for_all",
    "wait_for_any",
]
