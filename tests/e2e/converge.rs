//! Tests `store converge` on real machines, with plain shell actions, Puppet and Ansible.
//!
//! `store converge` checks that a configuration script converges. It divides the script into actions:
//! shell commands, Puppet resources or Ansible tasks. It runs the actions in several orders and reports
//! findings: an action that changes something when it runs again (idempotence), an action that undoes
//! another (preservation), or an action that fails. A spec is the Nix file that names the script and
//! describes the machine.
//!
//! The directory `converge/corpus` holds scripts with known faults. Each has a corrected version
//! whose name ends in `-fixed`.

mod observing;
mod tools;

use std::path::Path;
use std::process::Command;

use rustix::process::Signal;
use serde_json::Value;

use crate::support::{Project, Run, STORE};
use crate::timing::with_enough_time;

/// A fault of the corpus, which has a script for it in each [`ScriptKind`].
struct Fault {
    /// The name of the script's file, without its extension.
    name: &'static str,
    /// A text that the JSON of the findings must contain.
    evidence: &'static str,
    /// The expected result of [`findings`], for each [`ScriptKind`].
    findings: [&'static str; 3],
}

const FAULTS: [Fault; 7] = [
    Fault {
        name: "append",
        evidence: "+PATH=/opt/app",
        findings: ["idempotence path", "idempotence Exec[path]", "idempotence path"],
    },
    Fault {
        name: "rewrite",
        evidence: "rewritten",
        findings: ["idempotence config", "idempotence Exec[config]", "idempotence config"],
    },
    Fault {
        name: "second",
        evidence: "already exists",
        findings: ["idempotence user", "idempotence Exec[user]", "idempotence user"],
    },
    Fault {
        name: "conflict",
        evidence: "-green\\n+blue",
        findings: [
            "preservation blue green; preservation green blue",
            "preservation File[/etc/colour] Exec[green]; preservation Exec[green] File[/etc/colour]",
            "preservation blue green",
        ],
    },
    Fault {
        name: "cleanup",
        evidence: r#""how":"added","name":"/tmp/app.txt""#,
        findings: [
            "preservation download cleanup",
            "preservation Exec[download] File[/tmp/app.txt]",
            "preservation download cleanup",
        ],
    },
    Fault {
        name: "dependency",
        evidence: "/etc/app",
        findings: ["failure config", "failure File[/etc/app/conf]", "failure config"],
    },
    Fault {
        name: "restart",
        evidence: "memcached.service",
        findings: ["idempotence config", "idempotence Exec[config]", "idempotence config"],
    },
];

/// The language of a corpus script. The discriminant is an index into [`Fault::findings`].
#[derive(Clone, Copy)]
enum ScriptKind {
    Plain,
    Puppet,
    Ansible,
}

#[test]
fn faults_in_plain_actions_are_found_and_the_fixed_versions_pass() {
    check_corpus(ScriptKind::Plain, &FAULTS.map(|fault| fault.name));
}

#[test]
fn faults_in_puppet_manifests_are_found_and_the_fixed_versions_pass() {
    check_corpus(ScriptKind::Puppet, &["conflict", "dependency"]);
}

#[test]
#[ignore = "it takes a minute; run it with scripts/test --all"]
fn faults_in_ansible_playbooks_are_found_and_the_fixed_versions_pass() {
    check_corpus(ScriptKind::Ansible, &["rewrite", "restart"]);
}

#[test]
#[ignore = "it takes four minutes; run it with scripts/test --all"]
fn remaining_puppet_and_ansible_faults_are_found_and_the_fixed_versions_pass() {
    check_corpus(ScriptKind::Puppet, &["append", "rewrite", "second", "cleanup", "restart"]);
    check_corpus(ScriptKind::Ansible, &["append", "second", "conflict", "cleanup", "dependency"]);
}

#[test]
#[ignore = "it takes ten minutes; run it with scripts/test --all"]
fn failures_found_in_debian_puppet_modules_also_occur_under_puppet_apply() {
    let project = Project::with_packages();
    project.copy_from("modules");
    let run = |module, flags: &[&str]| {
        let flags = [&["--argstr", "file", module], flags].concat();
        project.fetch_configuration(&flags[..3]);
        project.store(&[&["converge", "--rerun", "--json"], &flags[..]].concat())
    };
    for (module, resource, message) in [
        ("ssh", "Service[sshd]", "Systemd start for sshd failed"),
        ("ntp", "Package[ntp]", "'ntp' has no installation candidate"),
    ] {
        // With `whole`, the only action is a plain `puppet apply` of the whole manifest.
        for (whole, action) in [("false", resource), ("true", "apply")] {
            let report = run(module, &["--arg", "whole", whole]).fails(1, &[]).json();
            assert_eq!(findings(&report), format!("failure {action}"));
            assert!(report["findings"].to_string().contains(message), "{report}");
        }
    }
    for module in ["chrony", "haproxy", "memcached", "postfix", "rsync", "xinetd"] {
        run(module, &[]).succeeds();
    }
}

/// Checks that the script of each named fault gives its expected findings, and that the corrected version
/// gives none.
fn check_corpus(kind: ScriptKind, fault_names: &[&str]) {
    let project = Project::with_packages();
    let (directory, extension) = match kind {
        ScriptKind::Plain => ("plain", "nix"),
        ScriptKind::Puppet => ("puppet", "pp"),
        ScriptKind::Ansible => ("ansible", "yml"),
    };
    project.copy_from("corpus");
    for name in fault_names {
        let fault = FAULTS.into_iter().find(|fault| fault.name == *name).unwrap();
        let file = |suffix: &str| format!("{directory}/{name}{suffix}.{extension}");
        project.fetch_configuration(&["--argstr", "file", &file("")]);
        let run = |suffix: &str| {
            project.store(&["converge", "--rerun", "--json", "--argstr", "file", &file(suffix)])
        };
        let report = run("").fails(1, &[]).json();
        assert_eq!(findings(&report), fault.findings[kind as usize], "{report}");
        assert!(report["findings"].to_string().contains(fault.evidence), "{report}");
        let fixed = run("-fixed").succeeds().json();
        assert_eq!(
            (findings(&fixed), &fixed["unconfirmed"]),
            (String::new(), &Value::Array(Vec::new()))
        );
    }
}

/// Summarises the findings of a JSON report. "preservation a b; failure c" means that the action `b`
/// undoes `a`, and that `c` fails.
fn findings(report: &Value) -> String {
    let entries = report["findings"].as_array().unwrap().iter();
    let summarise = |finding: &Value| {
        Vec::from_iter(["kind", "action", "by"].iter().filter_map(|key| finding[key].as_str()))
            .join(" ")
    };
    Vec::from_iter(entries.map(summarise)).join("; ")
}

impl Project {
    /// Copies the contents of a directory under `tests/e2e/converge` into the project.
    fn copy_from(&self, directory: &str) {
        let directory =
            Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/e2e/converge").join(directory);
        Run::of(Command::new("cp").arg("-RT").arg(directory).arg(&self.directory)).succeeds();
    }

    /// Downloads the packages that the project's `store converge` spec needs from the host's
    /// mirror.
    pub(crate) fn fetch_configuration(&self, flags: &[&str]) {
        let inputs = r#"{ file ? null }: let
              function = import ./default.nix;
              spec = function (builtins.intersectAttrs (lib.functionArgs function) { inherit file lib pkgs; });
            in
            (import <store/pkgs/debian.nix>).builtin "debian-package" {
              name = "inputs"; packages = ""; inherit (pkgs.runConverge spec) machines;
            }"#;
        self.with_mirror(&[&["build", "--no-link", "-E", inputs], flags].concat());
    }

    /// Creates a project whose spec has a machine without systemd, and `attributes` from line 2 on.
    fn with_actions(attributes: &str) -> Self {
        let project = Self::with_packages();
        project.write(
            "default.nix",
            format!("{{ pkgs, lib }}: {{ machine.systemd.enable = false;\n{attributes}\n}}"),
        );
        project
    }
}

/// An example script from the paper by Oliver Hanappi on which `store converge` is based. It has
/// one fault: `clean` undoes `download`. The name `<write>` checks that reports escape markup.
const PAPER_EXAMPLE: &str = r#"actions = {
    download = "test -e /tmp/zip || echo zip >/tmp/zip";
    extract = { run = "test -e /opt/app || cp /tmp/zip /opt/app"; after = [ "download" ]; };
    "<write>" = "test -e /etc/app || touch /etc/app";
    clean = { run = "rm -f /tmp/zip"; after = [ "extract" "<write>" ]; };
  };"#;

#[test]
fn plan_prints_the_cases_and_draws_the_graph_without_starting_a_machine() {
    let project = Project::with_actions(PAPER_EXAMPLE);
    let run = project.store(&["converge", "--plan"]).succeeds();
    let cases = "\
case 1:
  run download; assert download
  run extract; assert download, extract
  run <write>; assert download, extract, <write>
  run clean; assert download, extract, <write>, clean
case 2:
  run <write>
  run download; assert <write>
  run extract; assert <write>
project: 4 actions, 2 cases, 12 assertions; see result/graph.svg
";
    assert_eq!(run.stdout, cases);
    assert_eq!(project.read("result/graph.dot").matches("->").count(), 7);
    project.shell("python3 -c 'import xml.dom.minidom as m; m.parse(\"result/graph.svg\")'");
    // The paper's own graph for this script has three paths.
    assert!(
        project.store(&["converge", "--plan", "--pairwise"]).succeeds().stdout.contains("3 cases")
    );
}

#[test]
fn a_finding_appears_in_every_report_and_only_a_pass_is_cached() {
    let project = Project::with_actions(PAPER_EXAMPLE);
    for _ in 0..2 {
        let run = project.store(&["converge"]).fails(1, &["testing project"]);
        let finding = "preservation: clean undoes download\n  at default.nix:3\n  \
                       order: download, extract, <write>, clean, then download again\n  file /tmp/zip: added\n";
        assert!(run.stdout.starts_with(finding), "{}", run.stdout);
    }
    let page = project.read("result/index.html");
    assert!(page.contains("clean undoes download") && !page.contains("<write>"));
    let list_test_cases = "import xml.etree.ElementTree as E\nfor c in E.parse('result/junit.xml').iter('testcase'): print(c.get('name'), len(c))";
    let cases = Run::of(project.program("python3").args(["-c", list_test_cases])).succeeds().stdout;
    assert_eq!(cases, "download 1\nextract 0\n<write> 0\nclean 0\n");

    project.edit("default.nix", "test -e /tmp/zip", "test -e /tmp/zip -o -e /opt/app");
    let report = project.store(&["converge", "--rerun", "--json"]).succeeds().json();
    assert_eq!(
        report["counts"],
        serde_json::json!({ "runs": 7, "replays": 0, "assertions": 12, "starts": 1 })
    );
    assert!(project.store(&["converge"]).succeeds().stdout.contains("(remembered)"));
}

#[test]
fn an_invalid_spec_gets_a_clear_error() {
    let cases = [
        (
            r#"actions = { a = { run = ":"; after = [ "b" ]; }; b = { run = ":"; after = [ "a" ]; }; };"#,
            "default.nix:2: there is a cycle: a comes after b comes after a",
        ),
        (
            r#"actions = { fetch = ":"; b = { run = ":"; after = [ "fech" ]; }; };"#,
            "'fech', and there is no such action\nhint: did you mean 'fetch'?",
        ),
        (r#"actions.a = { run = ":"; afer = [ ]; };"#, "did you mean 'after'?"),
        (r#"actions.a = ":"; machine.jobz = { };"#, "default.nix:2: there is no option"),
        (
            r#"actions.a = ":"; puppet.manifest = ./default.nix;"#,
            "needs one of `actions`, `puppet.manifest` and `ansible.playbook`",
        ),
        ("puppet.manifest = ./site.pp;", "site.pp, which does not exist"),
        (r#"actions.a = ":"; downloads."ftp://a/b" = ./default.nix;"#, "not an http or https URL"),
    ];
    for (attributes, message) in cases {
        Project::with_actions(attributes).store(&["converge"]).fails(2, &[message]);
    }
    Project::with_actions("").store(&["converge", "no.pp"]).fails(2, &["cannot read no.pp"]);
}

#[test]
fn an_action_that_hangs_ends_the_run_and_keeps_the_findings() {
    let actions = r#"actions = {
        append = "echo >>/etc/x";
        hang = { run = "echo waiting; sleep infinity"; after = [ "append" ]; };
      };"#;
    let run = with_enough_time(1, |seconds| {
        let project = Project::with_actions(&format!("timeout = {seconds}; {actions}"));
        let run = project.store(&["converge"]);
        if !run.stderr.contains("| waiting") {
            return Err(run.stderr);
        }
        let message = format!("hang was run after append: it did not end within {seconds} s");
        Ok(run.fails(1, &[&message, "`timeout`"]))
    });
    assert!(run.stdout.starts_with("idempotence: append"), "{}", run.stdout);
}

#[test]
fn an_interrupt_leaves_a_report_with_the_findings_so_far() {
    let project = Project::with_actions(
        r#"actions = {
        append = "echo >>/etc/x";
        hang = { run = "sleep infinity"; after = [ "append" ]; };
      };"#,
    );
    for signal in [Signal::INT, Signal::TERM] {
        let run = project.interrupt(&["converge"], "found: idempotence of append", signal);
        assert!(run.stdout.contains("stopped with 1 finding"), "{}", run.stdout);
        let report: Value = serde_json::from_str(&project.read("result/report.json")).unwrap();
        assert_eq!(findings(&report), "idempotence append");
        assert!(report["error"].as_str().unwrap().contains("interrupted"), "{report}");
        assert!(project.read("result/junit.xml").contains(r#"failures="1" errors="1""#));
    }
}

#[test]
fn a_host_error_still_writes_a_report() {
    let project = Project::with_actions(r#"actions.a = ":";"#);
    // Lower the limit on open files until the machine cannot start.
    let mut runs = (16..48).rev().step_by(4).map(|limit| {
        let line = format!("ulimit -n {limit}; exec \"$0\" --offline converge --rerun");
        Run::of(project.program("sh").args(["-c", &line, STORE]))
    });
    let run = runs.find(|run| run.status != Some(0)).unwrap();
    run.fails(3, &["open files"]);
    let junit = project.read("result/junit.xml");
    assert!(junit.contains(r#"errors="1""#) && junit.contains(r#"skipped="1""#), "{junit}");
}
