//! Tests that the pytest plugin in `driver/python` works together with pytest's configuration files
//! and with other plugins. The plugin gives each pytest test its own copy of the virtual machines
//! that a Nix file (the *spec*) defines.

use crate::machines::spec;
use crate::support::{Project, Run, STORE, third_party_program};

/// Runs pytest with `args` on a file that holds the Python source `test`. `addopts` becomes
/// `PYTEST_ADDOPTS`.
///
/// pytest runs in the directory `app`, whose `pytest.ini` sets `store_args`. The spec is outside
/// that directory, at `../default.nix`.
fn pytest(test: &str, addopts: &str, args: &[&str]) -> Run {
    pytest_after("start_all()", test, addopts, args)
}

/// Like [`pytest`], with `set_up` as the spec's `testScript`.
fn pytest_after(set_up: &str, test: &str, addopts: &str, args: &[&str]) -> Run {
    let project = Project::with_packages();
    spec(&project, "", set_up);
    project.write(
        "app/pytest.ini",
        "[pytest]\nstore_args = --offline --backend qemu\npythonpath = lib",
    );
    project.write("app/lib/helper.py", "").write("app/conftest.py", "import helper");
    project.write("app/test_it.py", test);
    let mut command = project.program(third_party_program("python/bin/pytest"));
    command.current_dir(project.path("app")).env("STORE", STORE).env("PYTEST_ADDOPTS", addopts);
    command.env("PYTHONPATH", concat!(env!("CARGO_MANIFEST_DIR"), "/driver/python"));
    command.env("PYTHONDONTWRITEBYTECODE", "1");
    Run::of(command.args(["-p", "store_pytest.plugin", "--basetemp=temporary"]).args(args))
}

#[test]
fn a_path_given_to_a_plugin_option_does_not_change_the_pytest_rootdir() {
    let test = "def test_it(pytestconfig):\n  \
                assert pytestconfig.rootpath.name == 'app'\n  \
                assert pytestconfig.getini('store_args') == '--offline --backend qemu'\n  \
                assert '../default.nix' in map(pytestconfig.getoption, ['store_spec', 'store_args', 'store_command'])";
    for option in ["--store-spec", "--store-args", "--store-command"] {
        let stdout = pytest(test, "", &[option, "../default.nix"]).succeeds().stdout;
        assert_eq!(stdout.matches("1 passed").count(), 1, "{stdout}");
    }
    pytest(test, "--store-spec ../default.nix", &[]).succeeds();
    pytest("def test_it(): assert False", "", &["--store-spec", "../default.nix"]).fails(1, &[]);
}

#[test]
fn a_kernel_panic_during_a_pytest_rerun_fails_the_test() {
    let test = r#"
import contextlib

def test_it(machine, request):
    assert request.node.execution_count > 1
    with contextlib.suppress(BaseException):
        machine.succeed("echo c >/proc/sysrq-trigger")
"#;
    let run = pytest(test, "", &["--store-spec", "../default.nix", "--reruns=1"]).fails(1, &[]);
    for part in ["1 rerun", "1 error", "its kernel panicked"] {
        assert!(run.stdout.contains(part), "no `{part}` in:\n{}", run.stdout);
    }
}

#[test]
fn the_coverage_of_all_tests_is_merged_with_one_case_for_each() {
    let test = r#"
def cover(machine, line):
    machine.succeed(f"echo code > /a.c; printf 'SF:a.c\\nDA:1,0\\nDA:2,0\\nDA:3,0\\nDA:4,0\\nDA:{line},1\\nend_of_record' > /a.info")
    machine.import_lcov("/a.info")
def test_one(machine): cover(machine, 1)
def test_two(machine): cover(machine, 2)
"#;
    let set_up = r"machine.succeed('echo code > /a.c; (echo SF:a.c; echo DA:3,1; echo end_of_record) > /a.info'); machine.import_lcov('/a.info')";
    let stdout = pytest_after(set_up, test, "", &["--store-spec=../default.nix"]).succeeds().stdout;
    let row = |name| {
        stdout.lines().find(|line| line.contains(name)).unwrap_or_else(|| panic!("{stdout}"))
    };
    assert!(
        row("test_it.py::test_two").contains("50.0") && row("total").contains("75.0"),
        "{stdout}"
    );
}
