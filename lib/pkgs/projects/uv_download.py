"""Downloads the packages that a project's `uv.lock` pins for this Python, and runs none of them.

python.sh runs this script in the project's skeleton, which has the lock file, and for each of the
project's own packages a file `dependencies.json` with some fields of its `pyproject.toml`. The
variables `extras` and `groups` name the optional dependencies to include. The script creates these
entries in the directory that the variable `out` names:

- `files` has the wheels, the source archives, and a directory for each Git dependency.
- `local-packages` lists the directories of the project's own packages.
- `build-requirements.json` lists the tools that are needed to build what is not a wheel.

Nothing is resolved here. The script only follows the dependencies that the lock file records.
"""

import hashlib
import html
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import parse_qs, quote, unquote, urljoin, urlsplit

from pip._vendor.packaging.markers import Marker
from pip._vendor.packaging.requirements import Requirement
from pip._vendor.packaging.specifiers import SpecifierSet
from pip._vendor.packaging.tags import sys_tags
from pip._vendor.packaging.utils import canonicalize_name, parse_wheel_filename
from pip._vendor.requests.api import get

if sys.version_info >= (3, 11):  # noqa: UP036
    import tomllib
else:
    from pip._vendor import tomli as tomllib

Package = dict[str, Any]
PYPI = "https://pypi.org/simple"
OUT = Path(os.environ["out"])  # noqa: SIM112
# The rank of each kind of wheel that this Python can use. The best has the lowest number.
TAG_RANKS = {tag: rank for rank, tag in enumerate(sys_tags())}


def read_fields(directory: str) -> dict[str, Any]:
    fields: dict[str, Any] = json.loads(Path(directory, "dependencies.json").read_text())
    return fields


def local_directory(package: Package) -> str | None:
    """Returns the directory of one of the project's own packages, and None for any other."""
    source = package["source"]
    directory: str | None = (
        source.get("editable") or source.get("virtual") or source.get("directory")
    )
    return directory


def check_up_to_date(package: Package, directory: str) -> None:
    """Fails if `pyproject.toml` asks for other dependencies than it did when it was locked."""
    fields = read_fields(directory)
    metadata = package.get("metadata", {})
    optional = fields.get("optional-dependencies", {}).values()
    lines = fields.get("dependencies", []) + [line for lines in optional for line in lines]
    check_all_locked(lines, metadata.get("requires-dist", []), package["name"])
    locked_groups = metadata.get("requires-dev", {})
    for name, entries in (fields["groups"] or {}).items():
        lines_of_group = [entry for entry in entries if isinstance(entry, str)]
        locked = locked_groups.get(canonicalize_name(name), [])
        check_all_locked(lines_of_group, locked, package["name"])

    # Without a static list, only the package's build backend knows its dependencies.
    if "dependencies" in fields and "optional-dependencies" not in fields.get("dynamic", []):
        wanted_names = {canonicalize_name(Requirement(line).name) for line in lines}
        for entry in metadata.get("requires-dist", []):
            if entry["name"] not in wanted_names:
                refuse_stale_lock(f"it still has '{entry['name']}'")

    for name, source in (fields["sources"] or {}).items():
        for entry in metadata.get("requires-dist", []):
            if entry["name"] == canonicalize_name(name) and isinstance(source, dict):
                query = parse_qs(urlsplit(entry.get("git", "")).query)
                for key in ("branch", "rev", "tag"):
                    if key in source and query.get(key) != [source[key]]:
                        refuse_stale_lock(f"it lacks the {key} '{source[key]}' of {name}")


def check_all_locked(lines: list[str], locked: list[dict[str, Any]], own_name: str) -> None:
    """Fails unless each requirement in `lines` has a matching entry in `locked`."""

    def matches(entry: dict[str, Any], wanted: Requirement) -> bool:
        # uv records no version for a dependency that comes from a directory or a repository.
        specifier = SpecifierSet(entry.get("specifier", str(wanted.specifier)))
        has_extras = set(map(canonicalize_name, wanted.extras)) == set(entry.get("extras", []))
        is_same_package = entry["name"] == canonicalize_name(wanted.name)
        return is_same_package and has_extras and specifier == wanted.specifier

    for wanted in map(Requirement, lines):
        is_own = canonicalize_name(wanted.name) == own_name
        if not is_own and not any(matches(entry, wanted) for entry in locked):
            refuse_stale_lock(f"it lacks '{wanted}'")


def refuse_stale_lock(problem: str) -> NoReturn:
    sys.exit(f"error: uv.lock is out of date: {problem}\nhint: run `uv lock`")


def select_packages(lock: dict[str, Any]) -> list[Package]:
    """Returns the workspace's members, and all that they depend on under this Python."""
    by_name: dict[str, list[Package]] = {}
    for package in lock.get("package", []):
        by_name.setdefault(package["name"], []).append(package)
    member_names = lock.get("manifest", {}).get("members", [])
    members = [
        package
        for package in lock.get("package", [])
        if package["name"] in member_names or local_directory(package) == "."
    ]

    pending = [{"name": member["name"]} for member in members]
    for variable, table in [("extras", "optional-dependencies"), ("groups", "dev-dependencies")]:
        for name in map(canonicalize_name, os.environ[variable].split()):
            lists = [member[table][name] for member in members if name in member.get(table, {})]
            if not lists:
                sys.exit(f"error: uv.lock has no '{name}' among its {variable}")
            pending += [edge for edges in lists for edge in edges]
    if lock.get("conflicts"):
        sys.exit("error: a uv.lock with conflicting extras or groups is not supported")

    selected: dict[str, Package] = {}
    visited: set[tuple[str, str]] = set()
    while pending:
        edge = pending.pop()
        if "marker" in edge and not Marker(edge["marker"]).evaluate():
            continue
        # An edge names a version and a source only if the lock file has several of that package.
        package = next(
            package
            for package in by_name[edge["name"]]
            if all(package.get(key) == edge[key] for key in ("version", "source") if key in edge)
        )
        selected[package["name"]] = package
        for extra in ["", *edge.get("extra", [])]:
            if (package["name"], extra) not in visited:
                visited.add((package["name"], extra))
                optional = package.get("optional-dependencies", {})
                pending += optional.get(extra, []) if extra else package.get("dependencies", [])
    return [selected[name] for name in sorted(selected)]


def file_name(file: dict[str, str]) -> str:
    return unquote(
        os.path.basename(urlsplit(file.get("url") or file.get("path") or file["filename"]).path)
    )


def best_wheel(package: Package) -> dict[str, str] | None:
    def rank(wheel: dict[str, str]) -> int:
        tags = parse_wheel_filename(file_name(wheel))[3]
        return min(TAG_RANKS.get(tag, len(TAG_RANKS)) for tag in tags)

    usable = [wheel for wheel in package.get("wheels", []) if rank(wheel) < len(TAG_RANKS)]
    return min(usable, key=rank, default=None)


def login_for(index_url: str) -> tuple[str, str] | None:
    """Returns the user and the password that uv's variables have for an index of the project."""
    for index in read_fields(".")["indexes"]:
        if index.get("url", "").rstrip("/") == index_url.rstrip("/") and "name" in index:
            prefix = "UV_INDEX_" + "".join(c if c.isalnum() else "_" for c in index["name"].upper())
            user, password = (
                os.environ.get(f"{prefix}_{key}", "") for key in ("USERNAME", "PASSWORD")
            )
            if user or password:
                return user, password
    return None


def download_wheels(index_url: str, lines: list[str]) -> None:
    """Has pip download wheels from one index. For PyPI, the user's own settings choose a mirror."""
    variables = dict(os.environ)
    if index_url.rstrip("/") != PYPI:
        login = login_for(index_url)
        user_info = ":".join(quote(part, safe="") for part in login) + "@" if login else ""
        variables["PIP_INDEX_URL"] = index_url.replace("://", f"://{user_info}", 1)
    Path("wheels.txt").write_text("\n".join(lines))
    command = [sys.executable, "-m", "pip", "download", "--requirement", "wheels.txt"]
    # pip would run the build code of a source archive, so it must not choose one.
    command += ["--only-binary=:all:", "--no-deps", "--require-hashes", "--ignore-requires-python"]
    command += ["--dest", str(OUT / "files"), "--no-cache-dir", "--no-input", "--progress-bar=off"]
    if subprocess.run(
        [*command, "--disable-pip-version-check"], env=variables, check=False
    ).returncode:
        sys.exit(1)


def find_on_mirror(project: str, name: str) -> str | None:
    """If pip's settings name a mirror of PyPI, returns the URL of the file `name` there."""
    command = [sys.executable, "-m", "pip", "config", "get", "global.index-url"]
    configured = subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
    mirror = os.environ.get("PIP_INDEX_URL") or configured
    if not mirror:
        return None
    page_url = f"{mirror.rstrip('/')}/{project}/"
    page = get(page_url, timeout=60).text  # type: ignore[no-untyped-call]
    links = [urljoin(page_url, html.unescape(link)) for link in re.findall(r'href="([^"]*)"', page)]
    return next((link for link in links if file_name({"url": link}) == name), None)


def download_file(package: Package, file: dict[str, str]) -> Path:
    """Fetches a file by its URL or its path, and checks its hash."""
    source = package["source"]
    location = file.get("url") or source.get("url") or source["path"]
    target = OUT / "files" / file_name({"url": location})
    if "://" in location:
        index_url = source.get("registry", "")
        if index_url.rstrip("/") == PYPI:
            location = find_on_mirror(package["name"], target.name) or location
        is_on_index = urlsplit(index_url).netloc == urlsplit(location).netloc
        login = login_for(index_url) if is_on_index else None
        response = get(location, auth=login, stream=True, timeout=60)  # type: ignore[no-untyped-call]
        with response:
            if not response.ok:
                sys.exit(f"error: cannot get {target.name}: status {response.status_code}")
            with target.open("wb") as output:
                output.writelines(response.iter_content(1 << 20))
    else:
        shutil.copyfile(location, target)
    algorithm, _, expected = file.get("hash", "").partition(":")
    if not expected:
        sys.exit(f"error: uv.lock has no hash for {target.name}, so that file cannot be verified")
    if hashlib.new(algorithm, target.read_bytes()).hexdigest() != expected:
        sys.exit(f"error: {target.name} does not have the hash that uv.lock records")
    return target


def check_out(package: Package) -> Path:
    """Checks out a Git dependency, and returns the package's directory within the checkout."""
    parts = urlsplit(package["source"]["git"])
    url = package["source"]["git"].split("#")[0].split("?")[0]
    target = OUT / "files" / str(canonicalize_name(package["name"]))
    subprocess.run(["git", "clone", "--quiet", "--no-checkout", "--", url, target], check=True)
    subprocess.run(
        ["git", "-C", target, "switch", "--quiet", "--detach", "--", parts.fragment], check=True
    )
    subprocess.run(
        ["git", "-C", target, "submodule", "update", "--quiet", "--init", "--recursive"], check=True
    )
    shutil.rmtree(target / ".git")
    subdirectory: str = parse_qs(parts.query).get("subdirectory", ["."])[0]
    Path(f"{target}.subdirectory").write_text(subdirectory)
    # A build backend that takes the version from Git falls back to this file of a source archive.
    if "version" in package and not (metadata := target / subdirectory / "PKG-INFO").exists():
        fields = f"Name: {package['name']}\nVersion: {package['version']}\n"
        metadata.write_text(f"Metadata-Version: 2.1\n{fields}")
    return target / subdirectory


def build_requirements(source: Path) -> list[str]:
    """Returns the tools that a directory or a source archive names in its `pyproject.toml`."""
    text = b""
    if source.is_dir():
        text = b"".join(file.read_bytes() for file in source.glob("pyproject.toml"))
    elif zipfile.is_zipfile(source):
        with zipfile.ZipFile(source) as archive:
            for name in archive.namelist():
                if name.split("/")[1:] == ["pyproject.toml"]:
                    text = archive.read(name)
    else:
        with tarfile.open(source) as tar:
            for member in tar:
                if member.name.split("/")[1:] == ["pyproject.toml"] and (
                    file := tar.extractfile(member)
                ):
                    text = file.read()
    return list(
        tomllib.loads(text.decode()).get("build-system", {}).get("requires", ["setuptools"])
    )


def download() -> None:
    if not Path("uv.lock").exists():
        (OUT / "local-packages").write_text(".\n")
        return
    directories: list[str] = []
    wheels_by_index: dict[str, list[str]] = {}
    tools: set[str] = set()
    for package in select_packages(tomllib.loads(Path("uv.lock").read_text("utf-8-sig"))):
        name, source = package["name"], package["source"]
        if directory := local_directory(package):
            check_up_to_date(package, directory)
            directories.append(directory)
        elif "git" in source:
            tools.update(build_requirements(check_out(package)))
        elif (wheel := best_wheel(package)) and "registry" in source and "hash" in wheel:
            line = f"{name}=={package['version']} --hash={wheel['hash']}"
            wheels_by_index.setdefault(source["registry"], []).append(line)
        elif wheel:
            download_file(package, wheel)
        elif "sdist" in package:
            tools.update(build_requirements(download_file(package, package["sdist"])))
        else:
            sys.exit(f"error: uv.lock has no file of {name} for Python {sys.version.split()[0]}")
    for index_url, lines in wheels_by_index.items():
        download_wheels(index_url, lines)
    (OUT / "local-packages").write_text("".join(f"{directory}\n" for directory in directories))
    (OUT / "build-requirements.json").write_text(json.dumps(sorted(tools)))


def print_unmet_version() -> None:
    """If this Python does not satisfy `requires-python`, prints one that does, and that field."""
    wanted = read_fields(".").get("requires-python", "")
    if not SpecifierSet(wanted).contains(".".join(map(str, sys.version_info[:3]))):
        fitting = [
            f"3.{minor}"
            for minor in range(6, 1000)
            if SpecifierSet(wanted).contains(f"3.{minor}.99")
        ]
        is_upper_limit = fitting and int(fitting[-1][2:]) <= sys.version_info.minor
        print(fitting[-1 if is_upper_limit else 0] if fitting else "VERSION", wanted)


{"download": download, "unmet-version": print_unmet_version}[sys.argv[1]]()
