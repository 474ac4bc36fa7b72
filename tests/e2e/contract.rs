//! Tests the behaviour that every machine of a system test must have, on both backends: as a QEMU
//! guest and as a container.
//!
//! Each test runs once on each backend. Most assertions are in the specs under `specs/`. A *spec*
//! is the Nix file that defines a system test: its machines and its Python script.

use std::fs;

use serde_json::Value;

use crate::support::{Project, Run};

/// Defines the tests `NAME::qemu` and `NAME::container` for each function `NAME(backend)`.
macro_rules! test_on_both_backends {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[test]
            fn qemu() {
                super::$test("qemu");
            }

            #[test]
            fn container() {
                super::$test("container");
            }
        }
    )*};
}

test_on_both_backends!(
    the_root_file_system_is_laid_out_as_on_debian,
    commands_and_jobs_behave_as_documented,
    jobs_wait_for_each_other_across_machines,
    images_run_as_in_docker,
    script_calls_work_and_appear_in_the_reports,
    machines_see_only_their_own_network_and_closure,
    networks_support_routing_filtering_and_fault_injection,
    units_users_and_services_are_as_declared,
    a_service_runs_as_the_user_that_its_package_creates,
);

/// Runs the test `spec`, and checks that it passes and that it really ran on `backend`.
fn run_passing_spec(backend: &str, spec: &str) -> (Project, Run) {
    let project = Project::with_spec(spec);
    let run = project.store(&["vm", "--rerun", "--backend", backend]).succeeds();
    let is_container = project.read("result/report.json").contains("as a container");
    assert_eq!(is_container, backend == "container");
    (project, run)
}

fn the_root_file_system_is_laid_out_as_on_debian(backend: &str) {
    run_passing_spec(backend, include_str!("specs/root.nix"));
}

fn commands_and_jobs_behave_as_documented(backend: &str) {
    let (project, run) = run_passing_spec(backend, include_str!("specs/commands.nix"));
    assert!(
        run.stderr
            .contains("machine: the job doomed ended with status 3; its output ends:\n  | alas")
    );
    assert!(!run.stderr.contains('\x1b'), "{}", run.stderr);
    assert_eq!(project.read("result/script.log"), "\x1b[31mprinted\n");
}

fn jobs_wait_for_each_other_across_machines(backend: &str) {
    let (project, _) = run_passing_spec(backend, include_str!("specs/jobs.nix"));
    let log = project.read("result/merged.log");
    let lines: Vec<_> = log.lines().map(|line| Vec::from_iter(line.split_whitespace())).collect();
    assert!(lines.iter().map(|words| words[0]).is_sorted() || log.contains("\n00:00:"), "{log}");
    let position = |text: String| {
        lines
            .iter()
            .position(|words| words[1..].join(" ") == text)
            .unwrap_or_else(|| panic!("no `{text}` in:\n{log}"))
    };
    for (own, other) in [("plain", "full"), ("full", "plain")] {
        let order = [
            format!("{own}/migrate | [waiting for {other}:5432]"),
            format!("{own}/migrate | [ready]"),
            format!("{own}/api | [ready]"),
            format!("{other}/client | calling"),
            format!("(script) | {other}: start_job manual"),
        ];
        assert!(order.map(position).is_sorted(), "{log}");
    }
}

fn images_run_as_in_docker(backend: &str) {
    let project = Project::with_packages();
    project
        .write("images.nix", include_str!("images/assembled.nix"))
        .write("config/name", "mounted\n");
    project.write("default.nix", include_str!("specs/images.nix")).fetch();
    project.store(&["vm", "--rerun", "--backend", backend]).succeeds();
    assert!(project.read("result/machines/custom/jobs/main.log").contains(" stopped by USR1\n"));
}

fn script_calls_work_and_appear_in_the_reports(backend: &str) {
    let (project, _) = run_passing_spec(backend, include_str!("specs/api.nix"));
    assert_eq!(project.read("result/saved/index.html"), "mine\n");
    assert_eq!(project.read("result/copies/new/a"), "one\n");
    let report: Value = serde_json::from_str(&project.read("result/report.json")).unwrap();
    let tests = report["tests"].as_array().unwrap();
    // The script has eight subtests, and imports one passed JUnit test. A guest runs one more
    // subtest.
    assert_eq!(
        tests.iter().filter(|test| test["outcome"] == "passed").count(),
        9 + usize::from(backend == "qemu")
    );
    assert_eq!(report["network"][0]["addresses"][0], "192.168.1.1/24");

    let list_test_cases = "import sys, xml.etree.ElementTree as E\n\
                for c in E.parse('result/junit.xml').iter('testcase'): print(c.get('name'), float(c.get('time')) > 0)";
    let cases = Run::of(project.program("python3").args(["-c", list_test_cases])).succeeds().stdout;
    let guest_only = if backend == "qemu" { "a guest's hardware True\n" } else { "" };
    assert!(
        cases.contains(&format!("\npower True\n{guest_only}good <b> True\nlater False\n")),
        "{cases}"
    );
}

fn machines_see_only_their_own_network_and_closure(backend: &str) {
    run_passing_spec(backend, include_str!("specs/network.nix"));
}

fn networks_support_routing_filtering_and_fault_injection(backend: &str) {
    let (project, _) = run_passing_spec(backend, include_str!("specs/routing.nix"));
    let capture = fs::read(project.path("result/network/vlan2.pcap")).unwrap();
    // A pcap file starts with this magic number.
    assert!(capture.starts_with(b"\xd4\xc3\xb2\xa1"));
    // The capture must contain the server's reply to the connection that went through NAT. That
    // reply is the client's address as the server saw it, which is the router's.
    assert!(capture.windows(12).any(|bytes| bytes == b"192.168.2.3\n"));
}

fn units_users_and_services_are_as_declared(backend: &str) {
    let (project, _) = run_passing_spec(backend, include_str!("specs/systemd.nix"));
    let job_log = project.read("result/machines/machine/jobs/ticker.log");
    let without_times = job_log.lines().map(|line| line.split_once(' ').unwrap().1);
    assert!(without_times.take(2).eq(["100% blue", "svc"]), "{job_log}");
    assert!(
        project.read("result/machines/machine/journal.log").contains("Reached target poweroff")
    );
}

fn a_service_runs_as_the_user_that_its_package_creates(backend: &str) {
    let script = r#"
assert machine.succeed("find /var/lib/postgresql /run/postgresql ! -user postgres") == ""
machine.succeed("service postgresql start")
assert machine.wait_until_succeeds("su postgres -c 'psql -Atc \"select 6 * 7\"'") == "42\n""#;
    let node = "{ systemd.enable = false; environment.systemPackages = [ pkgs.postgresql ]; }";
    run_passing_spec(
        backend,
        &format!("{{ pkgs }}: {{ nodes.machine = {node}; testScript = ''{script}\n''; }}"),
    );
}
