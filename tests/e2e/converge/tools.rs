//! What Puppet and Ansible have beyond single resources and tasks.

use super::findings;
use crate::support::Project;

fn project(folder: &str) -> Project {
    let project = Project::with_packages();
    project.copy_from(folder);
    project.fetch_configuration(&[]);
    project
}

#[test]
fn a_manifest_has_its_modules_its_generated_resources_and_its_refreshes() {
    let project = project("manifest");
    let report = project.store(&["converge", "--rerun", "--json"]).succeeds().json();
    let actions = report["actions"].as_array().unwrap();
    let after =
        |name: &str| actions.iter().find(|it| it["name"] == name).unwrap()["after"].to_string();
    assert_eq!(after("File[/etc/app/kept]"), r#"["File[/etc/app]"]"#);
    assert_eq!(after("Exec[reload]"), r#"["File[/etc/app]","File[/etc/app/kept]"]"#);
    assert_eq!(actions[0]["place"], "modules/app/manifests/init.pp:2");

    let wrong = [
        ("file { '/a':\r\n  ensure => }\r\n", "site.pp, line: 2"),
        ("include nosuch", "Could not find class ::nosuch"),
        (
            "notify { 'a': } -> notify { 'b': } -> Notify['a']",
            "Notify[a] => Notify[b] => Notify[a]",
        ),
        ("notify { 'a': require => File['/b'] }", "File[/b]"),
    ];
    for (manifest, message) in wrong {
        project
            .write("site.pp", manifest)
            .store(&["converge"])
            .fails(2, &["Puppet does not take the script", message]);
    }
    project.write("SITE.PP", "}").store(&["converge", "SITE.PP"]).fails(2, &["SITE.PP, line: 1"]);
}

#[test]
fn a_playbook_has_its_roles_its_variables_and_its_handlers() {
    let project = project("playbook");
    let report = project.store(&["converge", "--rerun", "--json"]).fails(1, &[]).json();
    assert_eq!(findings(&report), "idempotence check (2)", "{report}");
    assert_eq!(report["findings"][0]["changes"][0]["detail"], "+blue Debian 42 handled rescued");

    for (playbook, message) in
        [("- hosts: all\n  tasks:\n    - nosuch: a", "nosuch"), ("- hosts: [", "site.yml:2")]
    {
        project
            .write("site.yml", playbook)
            .store(&["converge"])
            .fails(2, &["Ansible does not take the script", message]);
    }
}
