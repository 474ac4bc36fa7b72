"""A client of the command `store forks`, which prepares a spec's machines once and then serves
forks of them.

A *spec* is a Nix file that describes machines, and may have a `testScript` that prepares them. A
*fork* is a running copy of the prepared machines, restored from a snapshot.
"""

import json
import shutil
import socket
import subprocess
from collections.abc import Sequence
from pathlib import Path

from store_driver import Driver, Machine, MachineError, Net
from store_driver.connection import Connection


class SpecError(Exception):
    """The machines of a spec could not be prepared."""


class Network(Driver):
    """One fork of a spec's machines. Each machine is available as `network.NAME` and as
    `network[NAME]`.
    """

    def __init__(self, address: str, out: Path, name: str | None = None) -> None:
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(address)
            connection = Connection(client.detach(), out)
        description = connection.call("describe")
        if name is not None:
            connection.call("name_fork", name=name)
        super().__init__(connection, description["machines"], description["vlans"])
        self.net = Net(connection)
        # After `close`, this is the HTML report with the machines' logs, if there is one.
        self.report: Path | None = None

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
        """Stops the machines. `failure` is the message of the caller's own failure, if it had one.

        Returns the message with which the fork has failed, or None. That may be the caller's
        failure with logs added, or the failure of a machine, such as a kernel panic.
        """
        connection = self._connection
        if failure is None:
            failure = next(iter(connection.unread_failures.values()), None)
        connection.open("finish", failure=None if failure is None else {"message": failure})
        connection.wait_until_closed()
        if (directory := connection.ending.get("folder")) and Path(directory).exists():
            self.report = Path(shutil.move(directory, self.out_dir / "store-report")) / "index.html"
        if not connection.ending:
            return "`store forks` has ended"
        ending: str | None = connection.ending["failure"]
        return ending


class Spec:
    """Runs `store forks` for one spec, until `close` is called or this process exits."""

    def __init__(self, arguments: Sequence[str], command: str = "store") -> None:
        words = [command, "forks", "--json", "--until-eof", *arguments]
        try:
            # A new session keeps Ctrl-C away from `store forks`, so that the tests can still use
            # their machines to clean up.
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
            raise SpecError(f"`store forks` has ended with status {status}; see its error output")
        self._address = json.loads(line)["socket"]

    def fork(self, out: Path, name: str | None = None) -> Network:
        """Starts a new fork. Files that are copied from its machines are saved in the directory
        `out`. Coverage reports list the fork under `name`.
        """
        try:
            return Network(self._address, out, name)
        except OSError as error:
            raise MachineError(f"`store forks` does not answer: {error.strerror}") from None

    def close(self) -> None:
        self._process.terminate()
        self._process.communicate()
