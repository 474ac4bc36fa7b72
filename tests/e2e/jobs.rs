//! Tests how a test fails because of its *jobs*, the background programs that its machines declare. The order
//! in which jobs start is tested in `contract.rs`.

use crate::support::{Project, Run};

/// Runs a test of two containers, `a` and `b`. `nodes` has Nix definitions for them.
fn run_test(has_systemd: bool, nodes: &str, script: &str) -> Run {
    let project = Project::with_spec(&format!(
        "{{ defaults.systemd.enable = {has_systemd}; imports = [ {{ nodes = {{ a = {{ }}; b = {{ }}; }}; }} ];\n\
         nodes = {{ {nodes} }}; testScript = ''{script}''; }}"
    ));
    project.store(&["vm", "--rerun", "--backend", "container"])
}

#[test]
fn a_failed_oneshot_job_fails_a_test_that_does_not_wait_for_it() {
    let jobs = r#"a.jobs.migrate = { exec = "sleep 0.5; echo no such table; exit 3"; oneshot = true; };
        b.jobs.api = { exec = "echo started too early"; after = [ "a:migrate" ]; };"#;
    let manual = r#"a.jobs.backup = { exec = "exit 4"; oneshot = true; autostart = false; };"#;
    for has_systemd in [false, true] {
        let run = run_test(has_systemd, jobs, "b.start()")
            .fails(1, &["a: the oneshot job migrate has failed", "no such table"]);
        assert!(!run.stderr.contains("the job api ended"), "{}", run.stderr);
        run_test(has_systemd, &jobs.replace("0.5", "inf"), "a.start(); a.shutdown()")
            .fails(1, &["a: it was shut down before its oneshot job migrate had finished"]);
        run_test(has_systemd, manual, r#"_, output = a.start_job("backup"); print(_, output)"#)
            .fails(1, &["the script ignored the status of start_job('backup')", "status 4"]);
    }
}

#[test]
fn a_wait_that_times_out_says_what_the_job_lacks() {
    let jobs = r#"a.jobs.api = { exec = "sleep inf"; ready = "echo still loading; false"; };
        b.jobs.client = { exec = "true"; after = [ "a:api" ]; };"#;
    run_test(false, jobs, r#"a.wait_for_job("api", timeout=2)"#)
        .fails(1, &["api did not become ready", "still loading"]);
    run_test(false, jobs, r#"b.wait_for_job("client", timeout=2)"#)
        .fails(1, &["it is waiting for a:api", "on a, the job api is not ready"]);
}

#[test]
fn a_cycle_or_an_unknown_dependency_is_refused_before_any_boot() {
    let project = Project::with_packages();
    for (after, message) in [
        ("b:two", "these jobs wait for each other: b:two one"),
        ("one", "these jobs wait for each other: one"),
        ("b:80", "the job one waits for b:80, but these jobs can never start"),
        ("b:tw", "b has no such job"),
        ("c:80", "there is no such node"),
    ] {
        let spec = format!(
            r#"{{ nodes.a.jobs.one = {{ exec = "true"; after = [ "{after}" ]; }};
            nodes.b.jobs.two = {{ exec = "true"; after = [ "a:one" ]; }}; nodes.b.systemd.enable = false; testScript = "start_all()"; }}"#
        );
        project.write("default.nix", spec).store(&["vm"]).fails(2, &["default.nix:1", message]);
    }
}
