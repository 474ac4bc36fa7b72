"""The Python side of store's test driver: a thin client of the protocol in docs/reference/protocol.md."""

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
