//! Tests the examples in `docs/guides/converge.md`. `store converge` checks that a configuration
//! script brings a machine to a state in which running any of its actions again changes nothing.
//!
//! `manual.rs` says which code blocks each function receives.

use super::blocks::Block;
use super::output::{assert_shows, assert_shows_json};
use crate::support::{Project, nonce};

pub(super) fn converge_reports_the_action_that_undoes_another(
    commands: &Block,
    spec: &Block,
    finding: &Block,
    report: &Block,
) {
    let [_, _, converge] = commands.lines();
    let project = Project::with_packages();
    project.write("default.nix", &spec.text).write("app.sh", "echo app\n");
    project.fetch_configuration(&[]);
    let run = project.run_bash(&format!("exec 2>&1; {converge}")).fails(1, &[]);
    assert_shows(&finding.text, &run.stdout);
    let written = serde_json::from_str(&project.read("result/report.json")).unwrap();
    assert_shows_json(&report.text, &written);
}

pub(super) fn converge_accepts_a_manifest_or_a_playbook(commands: &Block) {
    let [with_puppet, with_ansible, _] = commands.lines();
    let project = Project::with_packages();
    project.copy_project("converge");
    for (command, script, action) in
        [(with_puppet, "site.pp", "Exec[append]"), (with_ansible, "site.yml", "append")]
    {
        project.with_mirror(&["converge", "--plan", script]);
        let run = project.run_bash(&format!("exec 2>&1; {command}")).fails(1, &[]);
        assert_shows(&format!("idempotence: {action}…\n…/etc/appended…"), &run.stdout);
    }
}

pub(super) fn puppet_finds_modules_in_a_directory_and_in_a_package(spec: &Block) {
    let project = Project::with_packages();
    project.write("default.nix", &spec.text);
    project.write("site.pp", format!("include memcached\ninclude motd\n# {}\n", nonce()));
    project.write(
        "modules/motd/manifests/init.pp",
        "class motd { file { '/etc/motd': content => 'hi' } }",
    );
    project.fetch_configuration(&[]);
    let report = project.store(&["converge", "--json"]).succeeds().json();
    let actions = report["actions"].as_array().unwrap();
    for name in ["Package[memcached]", "Service[memcached]", "File[/etc/motd]"] {
        assert!(actions.iter().any(|action| action["name"] == name), "no {name} in {report}");
    }
}
