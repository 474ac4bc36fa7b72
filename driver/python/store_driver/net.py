"""The network between the machines."""

from collections.abc import Iterable
from typing import Any

from .connection import Connection
from .machine import Machine
from .waiting import Timeout, seconds

Side = Machine | Iterable[Machine]


class Net:
    """Faults add up, leave other machines alone, and act both ways, except `cut`."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def partition(self, first: Side, second: Side, *further: Side) -> None:
        """Lets nothing pass between machines of different groups."""
        self._connection.call("partition", groups=names(first, second, *further))

    def cut(self, source: Side, to: Side) -> None:
        """Lets nothing pass in this one direction."""
        self._connection.call("cut", groups=names(source, to))

    def delay(self, a: Side, b: Side, ms: float, jitter_ms: float = 0) -> None:
        """Holds each frame this long, give or take the jitter. Their order stays."""
        self._connection.call("delay", groups=names(a, b), ms=ms, jitter_ms=jitter_ms)

    def loss(self, a: Side, b: Side, share: float) -> None:
        """Drops this share of the frames, from 0 to 1."""
        self._connection.call("loss", groups=names(a, b), share=share)

    def heal(self) -> None:
        """Clears all faults."""
        self._connection.call("heal")

    def wait_for_packet(
        self,
        source: Machine | None = None,
        to: Machine | None = None,
        port: int | None = None,
        protocol: str | None = None,
        timeout: Timeout = 900,
    ) -> dict[str, Any]:
        """Waits for an IP packet to have been delivered, and describes it.

        One counts if it came since the faults last changed, and no earlier wait has matched it.
        `port` is that of either end. `protocol` is "tcp", "udp", "icmp" or "sctp".
        """
        ends = {"source": source and name(source), "to": to and name(to)}
        params = {**ends, "port": port, "protocol": protocol, "timeout": seconds(timeout)}
        return dict(self._connection.call("wait_for_packet", None, **params))

    def capture(self) -> None:
        """From now on, records each VLAN in `network/vlanN.pcap` of the result."""
        self._connection.call("capture")


def name(machine: object) -> str:
    if not isinstance(machine, Machine):
        raise TypeError(f"{machine!r} is not a machine")
    return machine.name


def names(*sides: Side) -> list[list[str]]:
    groups = ([side] if isinstance(side, Machine | str) else side for side in sides)
    return [[name(machine) for machine in group] for group in groups]
