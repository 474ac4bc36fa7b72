"""A client of `store forks`."""

import json
import shutil
import socket
import subprocess
from collections.abc import Sequence
from pathlib import Path

from store_driver import Driver, Machine, MachineError, Net
from store_driver.connection import Connection


class SpecError(Exception):
    """A spec's network cannot be prepared."""


class Network(Driver):
    """One fork. Its machines are its attributes and its items."""

    def __init__(self, address: str, out: Path) -> None:
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(address)
            connection = Connection(client.detach(), out)
        description = connection.call("describe")
        super().__init__(connection, description["machines"], description["vlans"])
        self.net = Net(connection)
        self.report: Path | None = None
        """The page with its logs, once it is closed."""

    def __getitem__(self, name: str) -> Machine:
        for machine in self.machines:
            if name in (machine.name, machine.name.replace("-", "_")):
                return machine
        names = ", ".join(machine.name for machine in self.machines) or "none"
        raise KeyError(f"there is no machine {name!r}; there are: {names}")

    def __getattr__(self, name: str) -> Machine:
        if name == "machines":
            raise AttributeError(name)
        try:
            return self[name]
        except KeyError as error:
            raise AttributeError(*error.args) from None

    def close(self, failure: str | None = None) -> str | None:
        """Stops the machines, and says what has failed: `failure`, or something among them."""
        connection = self._connection
        connection.open("finish", failure=None if failure is None else {"message": failure})
        connection.wait_until_closed()
        if (folder := connection.ending.get("folder")) and Path(folder).exists():
            self.report = Path(shutil.move(folder, self.out_dir / "store-report")) / "index.html"
        if not connection.ending:
            return "`store forks` has ended"
        ending: str | None = connection.ending["failure"]
        return ending


class Spec:
    """It prepares the network, and lasts until it is closed or this process ends."""

    def __init__(self, arguments: Sequence[str], command: str = "store") -> None:
        words = [command, "forks", "--json", "--until-eof", *arguments]
        try:
            # Ctrl-C is the caller's, whose tests may still want their machines to clean up.
            self._process = subprocess.Popen(
                words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
            )
        except OSError as error:
            raise SpecError(
                f"cannot run {command}: {error.strerror}; put `store` on the PATH, or set STORE"
            ) from None
        assert self._process.stdout
        try:
            line = self._process.stdout.readline()
        except BaseException:
            self.close()
            raise
        if not line:
            self.close()
            status = self._process.returncode
            raise SpecError(f"`store forks` has ended with status {status}; its errors say why")
        self._address = json.loads(line)["socket"]

    def fork(self, out: Path) -> Network:
        """`out` is a folder for the files that are saved from its machines."""
        try:
            return Network(self._address, out)
        except OSError as error:
            raise MachineError(f"`store forks` does not answer: {error.strerror}") from None

    def close(self) -> None:
        self._process.terminate()
        self._process.communicate()
