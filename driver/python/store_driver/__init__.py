"""The Python side of store's test driver: a thin client of the protocol in docs/protocol.md."""

from .connection import MachineError, RequestedAssertionFailed
from .driver import Driver, PollingConditionError
from .machine import Machine
from .net import Net
from .waiting import Timeout, retry

__all__ = [
    "Driver",
    "Machine",
    "MachineError",
    "Net",
    "PollingConditionError",
    "RequestedAssertionFailed",
    "Timeout",
    "retry",
]
