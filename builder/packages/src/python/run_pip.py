"""Uses pip on the host without letting it run any package's code. pip.rs starts this script.

The arguments are those of `pip download`. The first line of standard input is JSON, which may have
the text of the `requirements`. If it also has a `file`, only that file is fetched. Otherwise the
requirements are resolved. Whenever pip then needs the metadata of a source archive, this script
prints the archive's name and path. `store` extracts the metadata in a sandbox, and sends it back
on standard input.

pip has no public interface for either job, so this relies on the pip version in Debian's release.
"""

import json
import os
import shutil
import sys
from email.message import Message
from optparse import Values
from typing import Any, NoReturn

from pip._internal.cli.req_command import with_cleanup
from pip._internal.commands.download import DownloadCommand
from pip._internal.distributions.wheel import WheelDistribution
from pip._internal.exceptions import (
    HashError,
    HashErrors,
    InstallationError,
    NetworkConnectionError,
)
from pip._internal.metadata import BaseDistribution, get_metadata_distribution
from pip._internal.network.download import Downloader
from pip._internal.operations import prepare
from pip._internal.req import req_install
from pip._internal.req.req_install import InstallRequirement
from pip._vendor.packaging.requirements import Requirement

METADATA_FIELDS = ["Name", "Version", "Requires-Python", "Requires-Dist", "Provides-Extra"]

# Standard output is reserved for the requests for metadata, so pip's own output is discarded.
questions = os.fdopen(os.dup(1), "w")
os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


class FetchCommand(DownloadCommand):
    """Downloads the file named `file` for the last requirement, and checks its hash."""

    file: str

    @with_cleanup
    def run(self, options: Values, args: list[str]) -> int:
        options.editables = []
        # The lock file has already chosen between a wheel and a source archive.
        options.format_control.no_binary.clear()
        options.format_control.only_binary.clear()
        session = self.get_default_session(options)
        finder = self._build_package_finder(options, session, ignore_requires_python=True)
        wanted = self.get_requirements(args, options, finder, session)[-1]
        if wanted.link:
            links = [wanted.link]
        else:
            candidates = finder.find_all_candidates(str(wanted.name))
            links = [match.link for match in candidates if match.link.filename == self.file]

        hashes = wanted.hashes(trust_internet=False)
        downloader = Downloader(session, "off", options.resume_retries)
        problem: Exception = InstallationError(f"no index has {self.file}")
        for link in links:
            try:
                if link.is_file:
                    found = prepare.get_file_url(link, hashes=hashes)
                else:
                    found = prepare.get_http_url(link, downloader, hashes=hashes)
            except HashError as error:
                error.req = wanted
                problem = mismatches = HashErrors()
                mismatches.append(error)
            except (NetworkConnectionError, OSError) as error:
                problem = InstallationError(f"cannot get {self.file}: {error}")
            else:
                shutil.copyfile(found.path, os.path.join(options.download_dir, self.file))
                return 0
        raise problem


def read_distribution(requirement: InstallRequirement, *_: object) -> BaseDistribution:
    """Replaces the step in which pip runs a source archive's build backend."""
    link = requirement.link
    if link is None or link.is_existing_dir() or requirement.local_file_path is None:
        refuse_project()
    if requirement.is_wheel:
        return WheelDistribution(requirement).get_metadata_distribution()

    name = link.filename
    path = os.path.abspath(requirement.local_file_path)
    print(json.dumps([name, path]), file=questions, flush=True)
    answer = sys.stdin.readline()
    if not answer:
        raise InstallationError(f"there is no metadata for {name}")
    metadata = json.loads(answer)
    message = Message()
    message["Metadata-Version"] = "2.1"
    for field in METADATA_FIELDS:
        value = metadata.get(field.lower().replace("-", "_"), [])
        for item in value if isinstance(value, list) else [value]:
            message[field] = item
    if requirement.req is None:
        requirement.req = Requirement(f"{metadata['name']}=={metadata['version']}")
    return get_metadata_distribution(message.as_string().encode(), name, metadata["name"])


def refuse_project(*_: object, **__: object) -> NoReturn:
    raise InstallationError("a directory or a repository cannot be pinned by its hash")


def leave_packed(*_: object) -> None:
    """Replaces the unpacking of a source archive, which happens only in the sandbox."""


def replace(owner: object, name: str, replacement: object) -> None:
    """Replaces one of pip's functions. Fails if it is missing, as pip could then run a package."""
    getattr(owner, name)
    setattr(owner, name, replacement)


def main() -> int:
    replace(prepare, "_get_prepared_distribution", read_distribution)
    replace(prepare, "unpack_vcs_link", refuse_project)
    replace(prepare.RequirementPreparer, "prepare_editable_requirement", refuse_project)
    replace(prepare, "unpack_file", leave_packed)
    replace(req_install, "unpack_file", leave_packed)

    request: dict[str, Any] = json.loads(sys.stdin.readline())
    arguments = sys.argv[1:]
    if request["requirements"] is not None:
        # The text may hold credentials, so it is kept in memory and not in a file on disk.
        memory = os.memfd_create("requirements")
        with open(memory, "w", encoding="utf-8-sig", closefd=False) as file:
            file.write(request["requirements"])
        arguments += ["--requirement", f"/proc/self/fd/{memory}"]
    if request["file"] is None:
        return DownloadCommand("download", "").main(arguments)
    command = FetchCommand("download", "")
    command.file = request["file"]
    return command.main(arguments)


sys.exit(main())
