"""The pytest plugin, with its options and the fixtures `network` and `machine`.

A *spec* is a Nix file that describes machines, and may have a `testScript` that prepares them. Each
pytest test gets a *fork*, which is a running copy of the prepared machines. The command `store
forks` provides the forks.
"""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Generator, Iterator
from pathlib import Path

import pytest

from store_driver import Machine

from .arguments import join_values, needs_restart
from .network import Network, Spec, SpecError

# The message of the test's own failure, which the fixture `network` passes to the fork's report.
FAILURE = pytest.StashKey[str | None]()
# The directory with the coverage data of the test's fork.
COVERAGE = pytest.StashKey[str]()
Prepare = Callable[[tuple[str, ...]], Spec]


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("store", "networks of virtual machines")
    settings = [
        ("spec", "SPEC", "the spec of tests that have no store_spec mark (default: default.nix)"),
        ("args", "WORDS", "further arguments of `store forks`, such as --rerun"),
        ("command", "PATH", "the program (default: $STORE, or store)"),
    ]
    for name, value, text in settings:
        group.addoption(f"--store-{name}", metavar=value, help=text)
        parser.addini(f"store_{name}", text)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config, args: list[str]) -> Generator[None]:
    """Loads no `conftest.py` if pytest is about to be started again, because this first run may
    have chosen the wrong root directory. arguments.py explains why.
    """
    if needs_restart(early_config):
        args.clear()
        early_config.known_args_namespace.noconftest = True
        early_config.known_args_namespace.capture = "no"
    yield


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> int | None:
    """Starts pytest again with `--store-spec=PATH` in the place of `--store-spec PATH`."""
    if not needs_restart(config):
        return None
    invocation = config.invocation_params
    with pytest.MonkeyPatch.context() as patch:
        if words := os.environ.get("PYTEST_ADDOPTS"):
            patch.setenv("PYTEST_ADDOPTS", shlex.join(join_values(shlex.split(words))))
        return pytest.main(join_values(invocation.args), invocation.plugins)


def pytest_configure(config: pytest.Config) -> None:
    # Hide the frames of store_driver, so that a failure's traceback ends at the test's own line.
    for name, module in list(sys.modules.items()):
        if name.startswith("store_driver."):
            vars(module)["__tracebackhide__"] = True
    config.addinivalue_line(
        "markers",
        "store_spec(path, *arguments): the spec whose network this test forks, relative to the "
        "directory of the test's file, and further arguments of `store forks`",
    )
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(CoverageMerger())


class CoverageMerger:
    """Makes one report, `result-coverage`, from the coverage data of all tests' forks."""

    def __init__(self) -> None:
        self._directories: list[str] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if directory := vars(report).get("store_coverage"):
            self._directories.append(directory)

    def pytest_terminal_summary(
        self, terminalreporter: "pytest.TerminalReporter", config: pytest.Config
    ) -> None:
        if self._directories:
            command = [store_command(config), "coverage", *self._directories]
            run = subprocess.run(
                command,
                cwd=config.invocation_params.dir,
                capture_output=True,
                text=True,
                check=False,
            )
            terminalreporter.section("coverage of the machines")
            terminalreporter.write(run.stderr + run.stdout)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if call.when == "setup":
        # A plugin that reruns a test uses the same item for each attempt.
        item.stash[FAILURE] = None
    if call.excinfo and (report.failed or hasattr(report, "wasxfail")):
        item.stash[FAILURE] = call.excinfo.exconly()[: 1 << 16]
    if call.when == "teardown" and COVERAGE in item.stash:
        # Under pytest-xdist, only a report's attributes reach the process that merges the data.
        vars(report)["store_coverage"] = item.stash[COVERAGE]
    return report


@pytest.fixture(scope="session")
def store_prepare(pytestconfig: pytest.Config) -> Iterator[Prepare]:
    """Gives a function that prepares a spec's machines, at most once per session.

    If that fails, every test that needs the spec fails with the same message.
    """
    command = store_command(pytestconfig)
    further = shlex.split(setting(pytestconfig, "args"))
    specs: dict[tuple[str, ...], Spec | str] = {}

    def prepare(arguments: tuple[str, ...]) -> Spec:
        if arguments not in specs:
            try:
                specs[arguments] = Spec([*arguments, *further], command)
            except SpecError as error:
                specs[arguments] = f"cannot prepare {arguments[0]}: {error}"
        if isinstance(spec := specs[arguments], str):
            pytest.fail(spec, pytrace=False)
        return spec

    yield prepare
    for spec in specs.values():
        if isinstance(spec, Spec):
            spec.close()


@pytest.fixture
def network(
    request: pytest.FixtureRequest,
    store_prepare: Prepare,
    tmp_path: Path,
    tmp_path_factory: pytest.TempPathFactory,
) -> Iterator[Network]:
    """This test's own fork of the machines, in the state in which the spec's testScript
    left them.
    """
    fork = store_prepare(spec_of(request)).fork(tmp_path, request.node.nodeid)
    yield fork
    test_failure = request.node.stash.get(FAILURE, None)
    failure = fork.close(test_failure)
    if fork.report and (data := fork.report.with_name("coverage")).exists():
        # pytest may delete `tmp_path` as soon as the test has passed.
        kept = tmp_path_factory.mktemp("store-coverage") / "coverage"
        request.node.stash[COVERAGE] = str(shutil.move(data, kept))
    where = f"\nits machines' logs are in {fork.report}" if fork.report else ""
    if test_failure is not None:
        # pytest shows the test's own message already, so only what `store` has added is printed.
        print(((failure or "").removeprefix(test_failure) + where).strip())
    elif failure is not None:
        pytest.fail(failure + where, pytrace=False)


@pytest.fixture
def machine(network: Network) -> Machine:
    """The only machine of the fixture `network`."""
    if len(network.machines) != 1:
        problem = f"the spec has {len(network.machines)} machines; take the fixture `network`"
        pytest.fail(problem, pytrace=False)
    return network.machines[0]


def spec_of(request: pytest.FixtureRequest) -> tuple[str, ...]:
    """Returns the spec's path and the further arguments of `store forks` for one test."""
    config = request.config
    if mark := request.node.get_closest_marker("store_spec"):
        if not mark.args or mark.kwargs:
            pytest.fail('write store_spec("file.nix", "-A", "name")', pytrace=False)
        return (str(request.path.parent / mark.args[0]), *map(str, mark.args[1:]))
    if given := config.getoption("store_spec"):
        return (str(config.invocation_params.dir / given),)
    return (str(config.rootpath / (config.getini("store_spec") or "default.nix")),)


def store_command(config: pytest.Config) -> str:
    return setting(config, "command") or os.environ.get("STORE") or "store"


def setting(config: pytest.Config, name: str) -> str:
    return str(config.getoption(f"store_{name}") or config.getini(f"store_{name}"))
