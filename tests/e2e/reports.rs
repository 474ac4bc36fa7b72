//! Tests of the files that `store` writes for people and their tools: the HTML, JUnit and JSON
//! reports of `store vm`, and the Python type stubs of `store stubs`.
//!
//! A *spec* is the Nix file that defines a system test: its machines and its Python script. A *job*
//! is a background program that the spec runs on a machine.

use crate::machines::run;
use crate::support::{Project, nonce};

#[test]
fn a_failure_reports_dead_jobs_and_failed_imported_junit_tests() {
    let job = r#"defaults.jobs.web.exec = "echo '<no config>'; exit 9";"#;
    let script = "try:\n  while True: machine.wait_for_job('web')\nexcept AssertionError: pass\n\
                  with subtest('the page'): machine.wait_for_open_port(80, timeout=0.1)";
    let (project, failed) = run(job, script);
    failed.fails(1, &["did not open within 100ms\non machine, the job web ended with status 9"]);
    let junit = project.read("result/junit.xml");
    assert!(
        junit.contains("name=\"the page\"") && junit.contains("| &lt;no config&gt;"),
        "{junit}"
    );

    let xml = "<testsuite><testcase name='sums'><failure message='1 != 2'/></testcase></testsuite>";
    let script =
        format!("machine.succeed(\"echo \\\"{xml}\\\" > /x\"); machine.import_junit('/x')");
    run("", &script).1.fails(1, &["1 of the imported tests failed:\n  sums: 1 != 2"]);
}

#[test]
fn several_specs_all_run_and_get_one_summary() {
    let project = Project::with_packages();
    let nonce = nonce();
    let spec = |name: &str, script: &str| {
        format!("{{ pkgs, ... }}: {{ {name} testScript = \"{script} # {nonce}\"; }}")
    };
    project.write("good.nix", spec("", "pass"));
    project.write("bad.nix", spec("name = \"../a b\";", "assert False"));
    project.write("unbuilt.nix", spec("", "'${pkgs.runCommand \"part\" { x = 1; } \"exit 1\"}'"));
    project.write("other/default.nix", spec("name = \"good\";", "1"));
    project.write("other/store.lock", project.read("store.lock"));
    let all = ["vm", "bad.nix", "unbuilt.nix", "good.nix", "other"];
    let first =
        project.store(&all).fails(1, &["bad.nix:1: ", "unbuilt.nix:1: building part failed"]);
    let verdicts: Vec<_> =
        first.stdout.lines().map(|line| line.split(" in ").next().unwrap()).collect();
    let expected = ["-a-b: failed", "unbuilt: could not be run", "good: passed", "good-2: passed"];
    assert_eq!(verdicts, [&expected[..], &["2 of 4 tests passed; see result/index.html"]].concat());
    assert!(project.read("result/good-2/index.html").contains("passed"));
    assert!(
        project
            .read("result/junit.xml")
            .contains(r#"<testsuites tests="4" skipped="0" failures="2""#)
    );
    // The `result` link protects the result of every test from garbage collection.
    assert_eq!(project.store(&["path-info", "-r", "result"]).succeeds().stdout.lines().count(), 4);

    project.write("set.nix", "{ one = import ./good.nix { pkgs = 1; }; two.testScript = \"\"; }");
    let again = project.store(&["vm", "--json", "set.nix"]).succeeds().json();
    assert_eq!(
        (&again["tests"][0]["folder"], &again["tests"][0]["remembered"]),
        (&"one".into(), &true.into())
    );
}

#[test]
fn the_type_stubs_declare_the_machines_of_a_spec() {
    let project = Project::with_packages();
    project.write("default.nix", "{ nodes.web-1 = { }; }").store(&["stubs"]).succeeds();
    assert!(project.read("typings/store_driver/prelude.pyi").ends_with("\nweb_1: Machine\n"));
    assert!(project.read("typings/store_driver/services.py").contains("def wait_for_unit"));
}
