//! Tests `pkgs.pythonEnv` with a project, and the coverage of Python.

use super::{
    assert_only_built, commit_repository, missed_lines, project_with, run_program, sha256, store,
};
use crate::support::Run;

/// Debian's setuptools builds these packages, so that no test needs a public index.
const BUILD_SYSTEM: &str =
    "[build-system]\nrequires = []\nbuild-backend = 'setuptools.build_meta'\n";
const EXTENSION: &str = r#"#include <Python.h>
static struct PyModuleDef module = { PyModuleDef_HEAD_INIT, "native", "42" };
PyMODINIT_FUNC PyInit_native(void) { return PyModule_Create(&module); }"#;
const SERVER: &str = r#"import socket


def answer(word):
    if word == "early":
        return "1"
    elif word in (
        "late",
        "later",
    ):
        return "2"
    raise SystemExit


with socket.create_server(("", 8080)) as server:
    while True:
        with server.accept()[0] as client:
            client.send(answer(client.recv(9).decode()).encode())
"#;

fn manifest(name: &str, rest: &str) -> String {
    format!("{BUILD_SYSTEM}[project]\nname = '{name}'\nversion = '1'\n{rest}")
}

#[test]
fn a_uv_workspace_builds_from_a_private_index_and_git_and_an_edit_installs_no_dependency() {
    let (project, registry) = project_with("pkgs.pythonEnv { project = ./app; }");
    let url = &registry.url;
    let wheel = "pure-1-py3-none-any.whl";
    project
        .write("../wheel/pure.py", "WORD = 'wheel'")
        .write("../wheel/pure-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: pure\nVersion: 1\n")
        .write("../wheel/pure-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        .write("../wheel/pure-1.dist-info/RECORD", "")
        .write("../registry/simple/pure/index.html", format!("<a href='/{wheel}'>{wheel}</a>"))
        .write("../native-1/pyproject.toml", manifest("native", ""))
        .write("../native-1/native.c", EXTENSION)
        .write("../native-1/setup.py", "from setuptools import *\nsetup(ext_modules=[Extension('native', ['native.c'])])")
        .write("../repository/part/pyproject.toml", manifest("cloned", ""))
        .write("../repository/part/cloned.py", "WORD = 'git'")
        .shell(&format!("cd ../wheel; python3 -m zipfile -c ../registry/{wheel} *; tar -czf ../registry/native-1.tar.gz -C .. native-1"));
    let (repository, commit) = commit_repository(&project);
    let file = |name: &str| {
        format!(
            "{{ url = '{url}/{name}', hash = 'sha256:{}' }}",
            sha256(&project, &format!("../registry/{name}"))
        )
    };
    let lock = format!(
        r#"version = 1
        manifest.members = ["own", "worker"]
        [[package]]
        name = "worker"
        source.editable = "."
        dependencies = [{{ name = "pure", extra = ["fast"] }}, {{ name = "cloned" }}, {{ name = "absent", marker = "os_name == 'nt'" }}]
        metadata.requires-dist = [{{ name = "pure", specifier = ">=1" }}]
        [[package]]
        name = "own"
        source.virtual = "own"
        [[package]]
        name = "pure"
        version = "1"
        source.registry = "{url}/simple"
        optional-dependencies.fast = [{{ name = "native" }}]
        wheels = [{{ url = "{url}/pure-1-cp313-cp313-win_amd64.whl", hash = "sha256:0" }}, {}]
        [[package]]
        name = "native"
        version = "1"
        source.registry = "{url}/simple"
        sdist = {}
        [[package]]
        name = "cloned"
        source.git = "{repository}?subdirectory=part#{commit}"
        "#,
        file(wheel),
        file("native-1.tar.gz"),
    );
    let settings = format!(
        "dependencies = ['pure>=1']\nscripts.worker = 'worker:main'\n[[tool.uv.index]]\nname = 'our-team'\nurl = '{url}/simple'"
    );
    project
        .write("app/uv.lock", lock)
        .write("app/pyproject.toml", manifest("worker", &settings))
        .write("app/src/worker.py", "import cloned, native, own, pure\ndef main(): print(native.__doc__, cloned.WORD, pure.WORD, own.WORD)")
        .write("app/own/pyproject.toml", "project = { name = 'own', version = '1' }")
        .write("app/own/own.py", "WORD = 'first'");
    let build = || {
        let mut command = store(&project, &["build"]);
        Run::of(
            command
                .env("UV_INDEX_OUR_TEAM_USERNAME", "ada")
                .env("UV_INDEX_OUR_TEAM_PASSWORD", &registry.token),
        )
    };

    build().succeeds();
    assert_eq!(run_program(&project, &["worker"]).stdout, "42 git wheel first\n");
    registry.take_request_count();
    project.edit("app/own/own.py", "first", "second");
    let run = run_program(&project, &["worker"]);
    assert_eq!(run.stdout, "42 git wheel second\n");
    assert_only_built(&run, "worker");
    assert_eq!(registry.take_request_count(), 0);
    registry.assert_token_is_not_stored(&project);

    project.edit("app/pyproject.toml", "pure>=1", "pure>=2");
    build().fails(1, &["uv.lock is out of date: it lacks 'pure>=2'"]);
    project.edit("app/pyproject.toml", "'pure>=2'", "");
    build().fails(1, &["uv.lock is out of date: it still has 'pure'"]);
    project.edit("app/pyproject.toml", "dependencies = []", "requires-python = '>=3.999'");
    build()
        .fails(1, &["asks for Python >=3.999, but Debian has", r#"buildImage = "python:3.999""#]);
}

#[test]
fn store_init_starts_a_server_whose_coverage_equals_that_of_coverage_py() {
    let (project, _) = project_with("null");
    project
        .write("app/pyproject.toml", "project = { name = 'worker', version = '1' }")
        .write("app/main.py", SERVER);
    project.store(&["init", "app"]).succeeds();
    let cases = r#"
      imports = [ { defaults.virtualisation.backend = "container"; } ];
      testScript = ''
        def ask(word): machine.wait_until_succeeds(f"exec 3<>/dev/tcp/127.0.0.1/8080; printf {word} >&3; cat <&3")
        ask("early")
      '';
      cases.running = ''ask("late")'';
      cases.killed = ''machine.succeed("kill -9 $(grep -l ma[i]n /proc/[0-9]*/cmdline | cut -d/ -f3)")'';
      cases.peer = ''
        machine.stop_job("app")
        machine.succeed("cp -r ${./.} /tmp/peer; cd /tmp/peer; /usr/bin/python3 -m coverage run --branch main.py >&2 &")
        for word in ["early", "late", "quit"]: ask(word)
        machine.wait_until_succeeds("cd /tmp/peer; /usr/bin/python3 -m coverage json")
        machine.copy_from_vm("/tmp/peer/coverage.json")
      '';
      cases.exited = ''ask("late"); ask("quit"); machine.wait_for_closed_port(8080); machine.wait_until_succeeds("! grep ma[i]n /proc/[0-9]*/cmdline")'';
    }"#;
    let spec = project.read("app/default.nix").replace("pkgs.curl", "pkgs.python3-coverage");
    project.write("app/default.nix", spec.split("  testScript").next().unwrap().to_owned() + cases);
    project.shell("git init -q");
    let run = Run::of(&mut store(&project, &["vm", "app", "--coverage", "worker"])).succeeds();

    for (case, expected) in [("running", "12"), ("killed", "7 11 12"), ("exited", "")] {
        assert_eq!(
            missed_lines(&project, &format!("cases/{case}.info"), "app/main.py"),
            expected,
            "{case}: {}",
            run.stdout
        );
    }
    let parse = |name| serde_json::from_str::<serde_json::Value>(&project.read(name)).unwrap();
    let (ours, theirs) =
        (parse("result/coverage/coverage.json"), parse("result/cases/peer/coverage.json"));
    let (ours, theirs) = (&ours["total"], &theirs["totals"]);
    assert_eq!(
        [
            &ours["lines"]["hit"],
            &ours["lines"]["found"],
            &ours["branches"]["hit"],
            &ours["branches"]["found"]
        ],
        ["covered_lines", "num_statements", "covered_branches", "num_branches"]
            .map(|key| &theirs[key])
    );
}
