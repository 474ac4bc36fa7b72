"""One machine of a test, with the names and arguments of the NixOS test driver."""

from datetime import UTC, datetime

from . import tunnel
from .console import Console
from .files import Files
from .screen import Screen
from .services import Services
from .waiting import Timeout
from .watches import Watching


class Machine(Console, Files, Screen, Services, Watching):
    """It starts on first use."""

    def __repr__(self) -> str:
        return f"<Machine '{self.name}'>"

    @property
    def booted(self) -> bool:
        return self.is_up()

    @booted.setter
    def booted(self, _: bool) -> None:
        """NixOS scripts tell their driver of a reboot so. Ours sees it for itself."""

    connected = booted

    def start(self, allow_reboot: bool = False, boot_from: str | None = None) -> None:
        """Boots the machine, and returns once its services are starting.

        With `allow_reboot` it may restart itself. `boot_from` is a further disk, such as
        "/dev/vdb", or "store"; it holds for later starts too.
        """
        self._connection.call(
            "start", machines=[self.name], allow_reboot=allow_reboot, boot_from=boot_from
        )

    def connect(self) -> None:
        """Starts the machine, and waits until it takes commands."""
        self._call("wait_for_file", path="/", quiet=True)

    def shutdown(self, timeout: Timeout = None) -> None:
        """Shuts the machine down in order. It starts again on next use."""
        self._call("shutdown", timeout)

    def reboot(self) -> None:
        """Shuts the machine down in order, and starts it again."""
        self._call("reboot")

    def crash(self) -> None:
        """Cuts the power. What it has not synced may be lost; it starts again on next use."""
        self._call("crash")

    release = crash

    def wait_for_shutdown(self, timeout: Timeout = None) -> None:
        """Waits until the machine has switched itself off."""
        self._call("wait_for_shutdown", timeout)

    def pause(self) -> None:
        """Freezes the machine, its clock too."""
        self._call("pause")

    def resume(self) -> None:
        self._call("resume")

    def set_clock(self, when: datetime | str | float) -> None:
        """Takes a time, its ISO 8601 text, or seconds since 1970. One without a zone is in UTC."""
        time = datetime.fromisoformat(when) if isinstance(when, str) else when
        if isinstance(time, datetime):
            time = time.replace(tzinfo=time.tzinfo or UTC).timestamp()
        self._call("set_clock", time=time, text=str(when))

    def block(self) -> None:
        """Unplugs eth1."""
        self._call("block")

    def unblock(self) -> None:
        self._call("unblock")

    def forward_port(self, host_port: int = 8080, guest_port: int = 80) -> int:
        """Has a TCP port of loopback lead into the machine, for the host and for the script.

        Returns the host's port, which is a free one if `host_port` is 0 or taken.
        """
        port = int(self._call("forward_port", host_port=host_port, port=guest_port))
        for own in {host_port or port, port}:
            tunnel.forward(self._connection, self.name, own, guest_port, None)
        return port
