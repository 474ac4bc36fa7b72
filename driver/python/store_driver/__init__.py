"""The Python side of store's test driver: a thin client of the protocol in docs/scripts.md."""

from .connection import MachineError, RequestedAssertionFailed
from .machine import Machine

__all__ = ["Machine", "MachineError", "RequestedAssertionFailed"]
