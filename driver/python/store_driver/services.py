"""The methods of `Machine` for its systemd units, jobs, ports and sockets.

A *job* is a background program that a machine's configuration declares in the option `jobs`.
"""

import shlex

from .commands import Commands, decode_output
from .job_results import FailedJobStatus
from .waiting import Timeout


class Services(Commands):
    def wait_for_unit(self, unit: str, user: str | None = None, timeout: Timeout = 900) -> None:
        """Waits until a systemd unit is active. For a oneshot service, the wait also ends when
        the service has exited successfully.

        It raises as soon as the unit fails, or a service of any other type exits. With `user`, the
        unit belongs to that user's service manager.
        """
        self._call("wait_for_unit", timeout, unit=unit, user=user)

    def wait_for_job(self, jobname: str, timeout: Timeout = 900) -> None:
        """Waits until a job (a background program from the option `jobs`) is ready: its `ready`
        command succeeds, or it is `oneshot` and has exited with 0. Any other job is ready while it
        runs, and after it has exited successfully. It works with and without systemd.
        """
        # This call raises if the job has failed, so the script does not ignore that failure.
        self._connection.unread_failures.pop((self.name, jobname), None)
        self._call("wait_for_job", timeout, job=jobname)

    def start_job(self, jobname: str, user: str | None = None) -> tuple[int, str]:
        """Starts a job (a background program from the option `jobs`) or a systemd unit.

        Returns the exit status and the output of `systemctl start`, not those of the job. On a
        machine without systemd, it returns `(0, "")`. With `user`, the unit belongs to that user's
        service manager. For a `oneshot` job, it waits for the job's end, and returns the job's own
        status. If that is not 0 and the script never tests it, the test fails.
        """
        result = self._call("start_job", job=jobname, user=user)
        status, output = result["status"], result["output"]
        if result.get("oneshot"):
            status = FailedJobStatus.record(self._connection, self.name, jobname, status, output)
        return status, output

    def stop_job(self, jobname: str, user: str | None = None) -> tuple[int, str]:
        """Stops a job (a background program from the option `jobs`) or a systemd unit.

        Returns the exit status and the output of `systemctl stop`, not those of the job. On a
        machine without systemd, it returns `(0, "")`. With `user`, the unit belongs to that user's
        service manager.
        """
        result = self._call("stop_job", job=jobname, user=user)
        return result["status"], result["output"]

    def kill_job(self, jobname: str, signal: str | int = "TERM") -> None:
        """Sends a signal, given by name or number, to the processes of a job (a background program
        from the option `jobs`). The job has to be running. Its option `restart` decides whether it
        starts again.
        """
        self._call("kill_job", job=jobname, signal=signal)

    def systemctl(self, q: str, user: str | None = None) -> tuple[int, str]:
        """Runs `systemctl` with the arguments in the string `q`, and returns its exit status and
        output. With `user`, it runs `systemctl --user` as that user.
        """
        return self._systemctl(q, user, quiet=False)

    def get_unit_info(self, unit: str, user: str | None = None) -> dict[str, str]:
        """Returns the properties of a systemd unit, as `systemctl show` lists them. With `user`,
        the unit belongs to that user's service manager.
        """
        return self._show(unit, user, "")

    def get_unit_property(self, unit: str, property: str, user: str | None = None) -> str:
        """Returns one property of a systemd unit, such as "ActiveState". With `user`, the unit
        belongs to that user's service manager.
        """
        found = self._show(unit, user, f"--all --property={shlex.quote(property)}")
        if property not in found:
            raise self._assertion_error(f"the unit {unit} has no property {property}")
        return found[property]

    def require_unit_state(self, unit: str, require_state: str = "active") -> None:
        """Raises unless the `ActiveState` of a systemd unit is `require_state` now."""
        with self._report_step("require_unit_state", f"{unit} {require_state}"):
            if (state := self.get_unit_property(unit, "ActiveState")) != require_state:
                raise self._assertion_error(f"the unit {unit} is {state}, not {require_state}")

    def wait_for_open_port(
        self, port: int, addr: str = "localhost", timeout: Timeout = 900
    ) -> None:
        """Waits until the machine can open a TCP connection to `port` at `addr`."""
        self._call("wait_for_open_port", timeout, port=port, address=addr)

    def wait_for_closed_port(
        self, port: int, addr: str = "localhost", timeout: Timeout = 900
    ) -> None:
        """Waits until the machine can no longer open a TCP connection to `port` at `addr`."""
        self._call("wait_for_closed_port", timeout, port=port, address=addr)

    def wait_for_open_unix_socket(
        self, addr: str, is_datagram: bool = False, timeout: Timeout = 900
    ) -> None:
        """Waits until the Unix socket at the path `addr` on the machine accepts connections. Pass
        `is_datagram=True` for a datagram socket instead of a stream socket.
        """
        self._call("wait_for_open_unix_socket", timeout, path=addr, datagram=is_datagram)

    def _show(self, unit: str, user: str | None, flags: str) -> dict[str, str]:
        status, output = self._systemctl(f"show {flags} -- {shlex.quote(unit)}", user, quiet=True)
        if status != 0:
            raise self._assertion_error(f"`systemctl show {unit}` failed with status {status}")
        return dict(line.split("=", 1) for line in output.split("\n") if "=" in line)

    def _systemctl(self, words: str, user: str | None, quiet: bool) -> tuple[int, str]:
        command = f"systemctl {words}"
        if user is not None:
            inner = shlex.quote(f"XDG_RUNTIME_DIR=/run/user/$UID systemctl --user {words}")
            command = f"runuser --login --shell /bin/bash --command {inner} -- {shlex.quote(user)}"
        result, output = self._run("execute", command, 900, systemd=True, quiet=quiet)
        return result["status"], decode_output(output)
