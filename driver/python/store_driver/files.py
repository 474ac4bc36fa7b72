"""Files on their way into and out of a machine. Folders travel as tar streams."""

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from .commands import Commands
from .connection import IS_SCRIPT, Call, MachineError, RequestedAssertionFailed
from .waiting import Timeout

if TYPE_CHECKING:
    from tarfile import TarFile, TarInfo

AnyPath = str | os.PathLike[str]
PIECE = 1 << 20


class Files(Commands):
    @property
    def out_dir(self) -> Path:
        """What the script saves here joins the result."""
        return self._connection.out

    def wait_for_file(self, filename: AnyPath, timeout: Timeout = 900) -> None:
        """Waits until something has this path, which may be a pattern of the shell's."""
        self._call("wait_for_file", timeout, path=filename)

    def import_junit(self, path: AnyPath) -> int:
        """Has the tests in the machine's JUnit file join the report, and returns their number.

        It raises if the file has no tests.
        """
        return int(self._call("import_junit", path=path))

    def copy_from_host(self, source: AnyPath, target: AnyPath) -> None:
        """Copies a file or a folder as `cp -r` does, and creates the folders above the target."""
        import tarfile

        with self._copying("copy_from_host", f"{source} to {target}"):
            if not os.path.exists(source):
                why = ": a script sees only /tmp, $out, and the store paths that it mentions, "
                why += "such as ${./file}"
                raise MachineError(f"there is no {source}{why if IS_SCRIPT else ''}")
            name = shlex.quote(os.path.basename(os.path.abspath(source)))
            command = f"""to={shlex.quote(os.fspath(target))}
                if [[ -d $to || $to == */ ]]; then to=$to/{name}; fi
                mkdir -p -- "$(dirname -- "$to")"; near=$(mktemp -d -p "$(dirname -- "$to")")
                trap 'rm -rf -- "$near"' EXIT; tar -xm --no-same-owner -C "$near"
                if [[ -e $to ]]; then cp -RT -- "$near/it" "$to"; else mv -- "$near/it" "$to"; fi"""
            call = self._connection.open(
                "succeed", machine=self.name, command=command, input=True, quiet=True
            )
            try:
                with tarfile.open(None, "w|", Writer(call), PIECE) as archive:  # type: ignore[call-overload]
                    archive.add(os.path.realpath(source), "it", filter=writable)
            finally:
                call.write(b"")
            call.result()

    copy_from_host_via_shell = copy_from_host

    def copy_from_machine(self, source: AnyPath, target_dir: AnyPath = "") -> None:
        """Copies a file or a folder into the result, or into that folder of it."""
        import shutil
        import tarfile
        import tempfile

        path, target = PurePosixPath(source), self.out_dir / target_dir
        quoted = shlex.quote(str(path))
        with self._copying("copy_from_machine", str(path)):
            is_folder = self._peek(f"[[ ! -d {quoted} ]] || echo yes", None)
            # tar gives 1 for a file that has changed meanwhile, as logs do. It would take the size
            # of a file in /proc at its word.
            folder = f"cd -- {quoted}; tar -cS --hard-dereference . || [[ $? == 1 ]]"
            plain = f"[[ -f {quoted} || ! -e {quoted} ]] || {{ echo it is no file >&2; exit 1; }}"
            command = folder if is_folder else f"{plain}; cat -- {quoted}"
            with tempfile.TemporaryFile(dir=self.out_dir) as file:
                self._call(
                    "succeed", None, file.write, command=command, stream=True, file=True, quiet=True
                )
                file.seek(0)
                target.mkdir(parents=True, exist_ok=True)
                if not is_folder:
                    with open(target / path.name, "wb") as copy:
                        shutil.copyfileobj(file, copy)
                    return
                with tarfile.open(fileobj=file) as archive:
                    unpack(archive, target / path.name)

    copy_from_vm = copy_from_machine

    @contextmanager
    def _copying(self, call: str, subject: str) -> Iterator[None]:
        """A failure says what went wrong, without the command that was to do it."""
        with self._step(call, subject):
            try:
                yield
            except RequestedAssertionFailed as error:
                why = str(error).rpartition("its standard error ends:")[2]
                raise MachineError(f"{self.name}: cannot copy {subject}:{why}") from None


class Writer:
    """The input of a call, as a file. If the command has ended, its result says why."""

    def __init__(self, call: Call) -> None:
        self._call, self._is_open = call, True

    def write(self, data: bytes) -> None:
        self._is_open = self._is_open and (not data or self._call.write(data))


def unpack(archive: "TarFile", target: Path) -> None:
    """A guest has written it. A link could lead a reader to their own files, so none is made."""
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


def writable(member: "TarInfo") -> "TarInfo":
    """Nothing in the store is. The time is not kept, and would differ in a fork's replay."""
    member.mode, member.mtime = member.mode | 0o200, 0
    return member
