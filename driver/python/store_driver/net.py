"""The script's variable `net`, which injects faults into the network between the machines."""

from collections.abc import Iterable
from typing import Any

from .connection import Connection
from .machine import Machine
from .waiting import Timeout, seconds

# One side of a fault: a machine, or a group of machines.
Side = Machine | Iterable[Machine]


class Net:
    """Faults are cumulative, and affect only the machines that they name. All except `cut` apply in
    both directions.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def partition(self, first: Side, second: Side, *further: Side) -> None:
        """Blocks all traffic between machines in different groups. Each argument is a machine or a
        list of machines.
        """
        self._connection.call("partition", groups=names(first, second, *further))

    def cut(self, source: Side, to: Side) -> None:
        """Blocks the traffic from `source` to `to`, but not the traffic in the other direction.
        Each argument is a machine or a list of machines.
        """
        self._connection.call("cut", groups=names(source, to))

    def delay(self, a: Side, b: Side, ms: float, jitter_ms: float = 0) -> None:
        """Delays each frame between `a` and `b` by `ms` milliseconds, plus or minus up to
        `jitter_ms`. Frames stay in order. The delay applies in both directions, and `a` and `b` are
        each a machine or a list of machines.
        """
        self._connection.call("delay", groups=names(a, b), ms=ms, jitter_ms=jitter_ms)

    def loss(self, a: Side, b: Side, share: float) -> None:
        """Drops a fraction of the frames between `a` and `b`, in both directions. `share` is the
        fraction, from 0 to 1. `a` and `b` are each a machine or a list of machines.
        """
        self._connection.call("loss", groups=names(a, b), share=share)

    def heal(self) -> None:
        """Removes all partitions, cuts, delays and losses."""
        self._connection.call("heal")

    def wait_for_packet(
        self,
        source: Machine | None = None,
        to: Machine | None = None,
        port: int | None = None,
        protocol: str | None = None,
        timeout: Timeout = 900,
    ) -> dict[str, Any]:
        """Waits until an IP packet from the machine `source` has been delivered to the machine
        `to`.

        `port` matches the source or the destination port. `protocol` is "tcp", "udp", "icmp" or
        "sctp". An argument that is None matches every packet. A packet counts if it arrived after
        the last change to the partitions, cuts, delays and losses, and no earlier wait has matched
        it.

        Returns a dictionary. "source" and "to" are the names of the machines, and "protocol" is the
        protocol's name, or else its number as a string. "source_address" and "source_port" are the
        sender's IP address and port, and "address" and "port" are the receiver's. The ports are
        None if the packet has none.
        """
        ends = {"source": source and name(source), "to": to and name(to)}
        params = {**ends, "port": port, "protocol": protocol, "timeout": seconds(timeout)}
        return dict(self._connection.call("wait_for_packet", None, **params))

    def capture(self) -> None:
        """Records the traffic of each VLAN from now on, in the file `network/vlanN.pcap` of the
        test's result directory.
        """
        self._connection.call("capture")


def name(machine: object) -> str:
    if not isinstance(machine, Machine):
        raise TypeError(f"{machine!r} is not a machine")
    return machine.name


def names(*sides: Side) -> list[list[str]]:
    groups = ([side] if isinstance(side, Machine | str) else side for side in sides)
    return [[name(machine) for machine in group] for group in groups]
