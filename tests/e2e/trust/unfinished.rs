//! Tests that a system test under `store vm` leaves a report when a signal or a fault of the host cuts it
//! short. A case is one of several scenarios that a system test runs after its test script.

use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::cases::script_only;
use crate::support::{Daemon, Project};
use crate::timing::Gate;

/// Starts `store` in the background, and waits until the test script prints `!started`.
///
/// The `!` only makes the word easy to find. `store` shows each line of a script's output after `> `.
fn start_test(project: &Project, args: &[&str]) -> Daemon {
    let mut store = Daemon::start(&mut project.command(args), project.path("log"));
    store.wait_until("the script runs", |store| store.output().contains("> !started"));
    store
}

/// Creates a project whose test script prints `!started` and then sleeps.
fn endless_spec() -> Project {
    script_only("print('!started'); __import__('time').sleep(1000)", "")
}

#[test]
fn a_signal_that_arrives_twice_leaves_the_whole_report() {
    // A second SIGINT ends `store` at once, unless it follows the first within 500 ms. This is half
    // of that time.
    const MAX_GAP: Duration = Duration::from_millis(250);
    let project = endless_spec();
    for signal in [Signal::TERM, Signal::INT] {
        // Start again if the host has held up this thread between the two signals.
        let mut store = loop {
            let store = start_test(&project, &["vm"]);
            let start = Instant::now();
            store.signal(signal);
            // Pause, because the kernel merges two pending signals of the same kind into one.
            std::thread::sleep(Duration::from_millis(2));
            store.signal(signal);
            if start.elapsed() < MAX_GAP {
                break store;
            }
        };
        assert_eq!(store.status(), None);
        assert_eq!(project.read("result/script.log"), "!started\n");
        assert!(project.read("result/junit.xml").contains("it was interrupted"));
    }
}

#[test]
fn sigkill_leaves_a_report_marked_as_unfinished() {
    let project = endless_spec();
    let mut store = start_test(&project, &["vm"]);
    store.signal(Signal::KILL);
    assert_eq!(store.status(), None);
    let report: serde_json::Value =
        serde_json::from_str(&project.read("result/report.json")).unwrap();
    assert_eq!((&report["passed"], &report["unfinished"]), (&false.into(), &true.into()));
    let junit = project.read("result/junit.xml");
    assert!(junit.contains("failures=\"1\"") && junit.contains("or was killed"), "{junit}");
}

#[test]
fn a_host_fault_in_one_case_leaves_a_report_and_invalidates_nothing() {
    let gate = Gate::new();
    let cases = format!(
        r#"cases = {{ a = "print('!a')"; b = "print('!started'); {}"; c = "print('!c')"; }};"#,
        gate.python()
    );
    let project = script_only("pass", &cases);
    gate.open_during(|| project.store(&["vm"])).succeeds();

    // Delete the log directory of the running case, which is a fault of the host and not of the
    // test. The directory is found through the log files that `store` has open, of which the
    // next case may have one too.
    let mut store = start_test(&project, &["vm", "--rerun", "-j", "1"]);
    project.shell(&format!(
        "for log in $(readlink /proc/{}/fd/* | grep 'script.log$'); do if grep -q started \"$log\"; then rm -r \"${{log%/*}}\"; fi; done",
        store.id()
    ));
    let status = gate.open_during(|| store.status());
    assert_eq!(status, Some(3), "{}", store.output());
    assert!(store.output().contains("t/a: passed"), "{}", store.output());
    assert_eq!(project.read("result/cases/a/script.log"), "!a\n");
    assert!(project.read("result/junit.xml").contains(r#"skipped="2" errors="0" failures="1""#));
    assert!(project.store(&["vm"]).succeeds().stdout.contains("t: passed (remembered)"));
}
