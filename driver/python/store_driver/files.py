"""The methods of `Machine` that copy files to and from it. Directories are sent as tar streams.

A *call* is a request from the test script to the driver, the part of `store` that runs the
machines. The test's *result* is its output directory, `$out`.
"""

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from .commands import Commands
from .connection import IN_SANDBOX, Call, MachineError, RequestedAssertionFailed
from .waiting import Timeout

if TYPE_CHECKING:
    from tarfile import TarFile, TarInfo

AnyPath = str | os.PathLike[str]
CHUNK_SIZE = 1 << 20
# The error for a failed copy quotes at most this many lines of the standard error.
MAX_QUOTED_LINES = 20
# On a machine that runs a container image, this makes a command use the programs of our BusyBox,
# whose directory is in the variable `_store_tools`. The image's own programs could be anything.
OWN_TOOLS = "PATH=${_store_tools:-$PATH}"


class Files(Commands):
    @property
    def out_dir(self) -> Path:
        """The directory whose files become part of the test's result."""
        return self._connection.out

    def wait_for_file(self, filename: AnyPath, timeout: Timeout = 900) -> None:
        """Waits until a path exists on the machine. The path may contain shell wildcards."""
        self._call("wait_for_file", timeout, path=filename)

    def import_junit(self, path: AnyPath) -> int:
        """Adds the tests in a JUnit XML file on the machine to the report, and returns their
        number.

        It raises if the file has no tests.
        """
        return int(self._call("import_junit", path=path))

    def import_lcov(self, path: AnyPath, source: AnyPath | None = None) -> None:
        """Adds an lcov tracefile on the machine to the test's coverage report.

        `source` is the machine's directory with the source files, from which the paths in the
        report then start. Without it, a relative path is looked for in the directories above the
        tracefile.
        """
        self._call("import_lcov", path=path, source=source)

    def copy_from_host(self, source: AnyPath, target: AnyPath) -> None:
        """Copies a file or directory to the machine as `cp -r` does, and creates the target's
        parent directories.
        """
        import tarfile

        with self._copying("copy_from_host", f"{source} to {target}"):
            if not os.path.exists(source):
                why = ": a script sees only /tmp, $out, and the store paths that it mentions, "
                why += "such as ${./file}"
                raise MachineError(f"there is no {source}{why if IN_SANDBOX else ''}")
            name = shlex.quote(os.path.basename(os.path.abspath(source)))
            # The archive holds one entry, called "it". The command unpacks that next to the target,
            # and then moves it into place.
            command = f"""{OWN_TOOLS}; to={shlex.quote(os.fspath(target))}
                if [[ -d $to || $to == */ ]]; then to=$to/{name}; fi
                mkdir -p -- "$(dirname -- "$to")"; near=$(mktemp -d -p "$(dirname -- "$to")")
                trap 'rm -rf -- "$near"' EXIT; tar -xm --no-same-owner -C "$near"
                if [[ -e $to ]]; then cp -RT -- "$near/it" "$to"; else mv -- "$near/it" "$to"; fi"""
            call = self._connection.open(
                "succeed", machine=self.name, command=command, input=True, quiet=True
            )
            try:
                with tarfile.open(None, "w|", CallInput(call), CHUNK_SIZE) as archive:  # type: ignore[call-overload]
                    archive.add(os.path.realpath(source), "it", filter=make_writable)
            finally:
                call.write(b"")
            call.result()

    copy_from_host_via_shell = copy_from_host

    def copy_from_machine(self, source: AnyPath, target_dir: AnyPath = "") -> None:
        """Copies a file or directory from the machine into the test's result directory, or into its
        subdirectory `target_dir`.
        """
        import shutil
        import tarfile
        import tempfile

        path = PurePosixPath(source)
        target = self.out_dir / target_dir
        quoted = shlex.quote(str(path))
        with self._copying("copy_from_machine", str(path)):
            is_directory = self._run_quietly(f"[[ ! -d {quoted} ]] || echo yes", None)
            # tar exits with 1 if a file changes while it is read, which is normal for logs. A
            # single file is read with cat, because tar would trust the size 0 that files in /proc
            # report.
            # BusyBox's tar has neither of the two flags. `unpack` copes with its hard links.
            send_directory = (
                f"cd -- {quoted}; if [[ ${{_store_tools-}} ]]; then tar -c .; "
                "else tar -cS --hard-dereference . || [[ $? == 1 ]]; fi"
            )
            check_is_file = (
                f"[[ -f {quoted} || ! -e {quoted} ]] || {{ echo it is no file >&2; exit 1; }}"
            )
            command = send_directory if is_directory else f"{check_is_file}; cat -- {quoted}"
            command = f"{OWN_TOOLS}; {command}"
            with tempfile.TemporaryFile(dir=self.out_dir) as file:
                self._call(
                    "succeed", None, file.write, command=command, stream=True, file=True, quiet=True
                )
                file.seek(0)
                target.mkdir(parents=True, exist_ok=True)
                if not is_directory:
                    with open(target / path.name, "wb") as copy:
                        shutil.copyfileobj(file, copy)
                    return
                with tarfile.open(fileobj=file) as archive:
                    unpack(archive, target / path.name)

    copy_from_vm = copy_from_machine

    @contextmanager
    def _copying(self, call: str, subject: str) -> Iterator[None]:
        """Shows a copy as one entry in the report, and rewords its failure to leave out the shell
        command.
        """
        with self._report_step(call, subject):
            try:
                yield
            except RequestedAssertionFailed as error:
                lines = error.stderr.rstrip().splitlines()[-MAX_QUOTED_LINES:]
                why = "".join(f"\n  | {line.rstrip()}" for line in lines) or f" {error}"
                raise MachineError(f"{self.name}: cannot copy {subject}:{why}") from None


class CallInput:
    """A file object that sends what is written to it as the input of a call.

    If the command exits early, further data is dropped, and the call's result reports the error.
    """

    def __init__(self, call: Call) -> None:
        self._call = call
        self._is_open = True

    def write(self, data: bytes) -> None:
        if self._is_open and data:
            self._is_open = self._call.write(data)


def unpack(archive: "TarFile", target: Path) -> None:
    """Extracts the directories and regular files of an archive that a machine has sent.

    A machine is not trusted. Symbolic links are skipped, because they could point at the files of
    whoever reads the result. A hard link becomes a copy of an earlier file of the archive.
    """
    import shutil

    extracted: set[PurePosixPath] = set()
    archive.extraction_filter = lambda member, _: member
    for member in archive:
        name = PurePosixPath(member.name)
        if name.is_absolute() or ".." in name.parts:
            raise MachineError(f"the machine has sent {member.name!r}, which leads out of {target}")
        if member.isdir():
            (target / name).mkdir(parents=True, exist_ok=True)
        elif member.isfile():
            archive.extract(member, target, set_attrs=False)
            (target / name).chmod(0o755 if member.mode & 0o100 else 0o644)
            extracted.add(name)
        elif member.islnk() and PurePosixPath(member.linkname) in extracted:
            shutil.copy(target / member.linkname, target / name)


def make_writable(member: "TarInfo") -> "TarInfo":
    """Makes a file writable, because files in the store are read-only.

    The modification time is cleared too. When a test continues from a snapshot, the script's
    earlier code runs again and must send the same bytes, but the time could differ.
    """
    member.mode |= 0o200
    member.mtime = 0
    return member
