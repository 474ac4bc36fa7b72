//! Tests the manual's examples of `store forks`, which gives each client its own copy of a running
//! network of virtual machines. One test speaks the JSON protocol directly, and the other uses the
//! pytest plugin. Both run on `examples/greet`.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use rustix::process::Signal;

use super::blocks::{Block, substitute};
use super::output::{assert_shows, assert_shows_json};
use crate::support::{Daemon, Project, Run, third_party_program};

pub(super) fn a_fork_answers_as_the_transcripts_show(messages: &Block, transcript: &Block) {
    let project = Project::with_packages();
    project.copy_example("greet");
    // Run the test once first, because a cold start could exceed the timeout of `wait_until`.
    project.store(&["vm"]).succeeds();
    let mut forks = Daemon::start(&mut project.command(&["forks"]), project.path("forks.log"));
    let socket = |forks: &Daemon| {
        let log = forks.output();
        let line =
            log.split_inclusive('\n').find(|line| line.starts_with('/') && line.ends_with('\n'));
        line.map(|line| line.trim_end().to_owned())
    };
    forks.wait_until("the command prints its socket", |forks| socket(forks).is_some());
    let connection = UnixStream::connect(socket(&forks).unwrap()).unwrap();
    let mut answers = BufReader::new(&connection).lines();
    let mut check = |request: &str, shown: &str| {
        writeln!(&connection, "{request}").unwrap();
        assert_shows_json(shown, &serde_json::from_str(&answers.next().unwrap().unwrap()).unwrap());
    };

    let [request, result, error] = messages.lines();
    check(request, result);
    check(&substitute(request, &[("true", "false")]), error);

    let lines: Vec<_> = transcript.text.lines().collect();
    for pair in lines.chunks(2) {
        check(pair[0].strip_prefix("→ ").unwrap(), pair[1].strip_prefix("← ").unwrap());
    }
    forks.signal(Signal::INT);
    forks.status();
}

pub(super) fn the_pytest_plugin_installs_and_runs_the_tests(install: &Block, tests: &Block) {
    let project = Project::with_packages();
    project.copy_example("greet");
    project.copy_from_checkout("driver/python", "driver/python");
    project.write("test_greet.py", &tests.text);

    // pip installs into a new virtual environment. To work offline, that environment imports pip,
    // hatchling and pytest from the Python that `scripts/peers` has installed.
    let create = r#"python3 -m venv --without-pip ~/venv
        packages=(~/venv/lib/*/site-packages)
        echo "$PEERS"/lib/*/site-packages >"$packages/peers.pth""#;
    Run::of(project.bash(create).env("PEERS", third_party_program("python"))).succeeds();
    let pip =
        r#"pip() { ~/venv/bin/python -m pip --isolated "$@" --no-index --no-build-isolation; }"#;
    project.run_bash(&format!("{pip}\n{}", install.text)).succeeds();

    let run = project.run_bash("~/venv/bin/python -m pytest test_greet.py").succeeds();
    let count = tests.text.matches("def test_").count();
    assert_shows(&format!("…= {count} passed in …"), &run.stdout);
}
