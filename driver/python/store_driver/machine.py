"""`Machine`, through which a script controls one machine.

Its methods have the names and arguments of the NixOS test driver. This file has the methods for
power, time and ports, and the base classes have the other methods.
"""

from datetime import UTC, datetime

from . import tunnel
from .connection import IN_SANDBOX
from .console import Console
from .files import Files
from .screen import Screen
from .services import Services
from .waiting import Timeout
from .watches import Watching


class Machine(Console, Files, Screen, Services, Watching):
    """One machine of a test. It boots when it is first used."""

    def __repr__(self) -> str:
        return f"<Machine '{self.name}'>"

    @property
    def booted(self) -> bool:
        return self.is_up()

    @booted.setter
    def booted(self, _: bool) -> None:
        """Does nothing. Scripts for NixOS set this attribute after a reboot, but `store` detects a
        reboot by itself.
        """

    connected = booted

    def start(self, allow_reboot: bool = False, boot_from: str | None = None) -> None:
        """Boots the machine, and returns once its services have begun to start.

        With `allow_reboot=True`, the machine may reboot itself. Otherwise, a reboot that the script
        did not request with `reboot()` fails the test. `boot_from` names an additional disk to boot
        from, such as "/dev/vdb", or "store" for the normal boot. That choice also applies to later
        boots.
        """
        self._connection.call(
            "start", machines=[self.name], allow_reboot=allow_reboot, boot_from=boot_from
        )

    def connect(self) -> None:
        """Boots the machine if it is off, and waits until it accepts commands."""
        self._call("wait_for_file", path="/", quiet=True)

    def shutdown(self, timeout: Timeout = None) -> None:
        """Shuts the machine down cleanly. The machine boots again when it is next used."""
        self._call("shutdown", timeout)

    def reboot(self) -> None:
        """Shuts the machine down cleanly, and boots it again."""
        self._call("reboot")

    def crash(self) -> None:
        """Cuts the machine's power. Data that it has not synced may be lost. The machine boots
        again when it is next used.
        """
        self._call("crash")

    release = crash

    def wait_for_shutdown(self, timeout: Timeout = None) -> None:
        """Waits until the machine has powered itself off."""
        self._call("wait_for_shutdown", timeout)

    def pause(self) -> None:
        """Freezes the machine, including its clock."""
        self._call("pause")

    def resume(self) -> None:
        """Lets a paused machine continue."""
        self._call("resume")

    def set_clock(self, when: datetime | str | float) -> None:
        """Sets the machine's clock to a `datetime`, an ISO 8601 string, or a number of seconds
        since 1970. A time without a time zone is taken as UTC.
        """
        time = datetime.fromisoformat(when) if isinstance(when, str) else when
        if isinstance(time, datetime):
            time = time.replace(tzinfo=time.tzinfo or UTC).timestamp()
        self._call("set_clock", time=time, text=str(when))

    def block(self) -> None:
        """Disconnects the machine's interface `eth1`, as if its cable were unplugged."""
        self._call("block")

    def unblock(self) -> None:
        """Reconnects the machine's interface `eth1` after `block`."""
        self._call("unblock")

    def forward_port(self, host_port: int = 8080, guest_port: int = 80) -> int:
        """Forwards a TCP port on the host's loopback interface to a port of the machine. The test
        script, which runs in a sandbox, can connect to the port on its own loopback interface too.

        Returns the port on the host. If `host_port` is 0 or already in use, a free port is chosen.
        """
        port = int(self._call("forward_port", host_port=host_port, port=guest_port))
        # The script's sandbox has its own loopback interface, so the port is forwarded there too.
        for script_port in {host_port or port, port}:
            tunnel.forward(self._connection, self.name, script_port, guest_port, None)
        return port

    def host_port(self, guest_port: int) -> int:
        """Returns the port on the host's loopback interface that leads to a TCP port of the
        machine, such as a port that a Compose service publishes. If there is none, a free port is
        forwarded.
        """
        port = int(self._call("host_port", port=guest_port, quiet=True))
        if IN_SANDBOX:
            tunnel.forward(self._connection, self.name, port, guest_port, None)
        return port
