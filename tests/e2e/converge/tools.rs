//! Tests `store converge`, which checks that a second run of a configuration script changes nothing. This
//! file covers the features of Puppet and Ansible that go beyond single resources and tasks: modules,
//! roles, handlers, and the files that a script refers to. A report calls each resource or task an action.

use super::findings;
use crate::support::{Project, Run};

/// Creates a project from a directory under `tests/e2e/converge`, and downloads its packages.
fn project_from(directory: &str) -> Project {
    let project = Project::with_packages();
    project.copy_from(directory);
    project.fetch_configuration(&[]);
    project
}

#[test]
fn puppet_modules_generated_resources_and_refreshes_are_supported() {
    let project = project_from("manifest");
    let report = project.store(&["converge", "--rerun", "--json"]).succeeds().json();
    let actions = report["actions"].as_array().unwrap();
    let after = |name: &str| {
        actions.iter().find(|action| action["name"] == name).unwrap()["after"].to_string()
    };
    assert_eq!(after("File[/etc/app/kept]"), r#"["File[/etc/app]"]"#);
    assert_eq!(after("Exec[reload]"), r#"["File[/etc/app]","File[/etc/app/kept]"]"#);
    assert_eq!(actions[0]["place"], "modules/app/manifests/init.pp:2");

    let invalid_manifests = [
        ("include nosuch", "Could not find class ::nosuch"),
        (
            "notify { 'a': } -> notify { 'b': } -> Notify['a']",
            "Notify[a] => Notify[b] => Notify[a]",
        ),
        ("notify { 'a': require => File['/b'] }", "File[/b]"),
    ];
    for (manifest, message) in invalid_manifests {
        project
            .write("site.pp", manifest)
            .store(&["converge"])
            .fails(2, &["Puppet does not take the script", message]);
    }
    // A manifest can also be given without a spec, whatever the case of its extension.
    project.write("SITE.PP", "file { '/a':\r\n  ensure => }\r\n");
    project
        .store(&["converge", "SITE.PP"])
        .fails(2, &["Puppet does not take the script", "SITE.PP, line: 2"]);
}

#[test]
fn ansible_roles_variables_and_handlers_are_supported() {
    let project = project_from("playbook");
    let report = project.store(&["converge", "--rerun", "--json"]).fails(1, &[]).json();
    // The playbook's one fault is in the second task called `check`. That task appends a line which shows
    // the effects of all the earlier tasks.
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

#[test]
fn a_packaged_puppet_module_is_installed_and_a_catalog_that_varies_is_reported() {
    let project = Project::with_packages();
    let spec = "{ pkgs }: { puppet = { manifest = ./site.pp; modules = [ pkgs.puppet-module-puppetlabs-stdlib ]; };
      machine.systemd.enable = false; }";
    let manifest = "file { '/etc/same': content => stdlib::to_json([1]) }
      -> file { '/etc/stamp': content => inline_template('<%= Time.now.to_i %>') }";
    project.write("default.nix", spec).write("site.pp", manifest).fetch_configuration(&[]);
    let report = project.store(&["converge", "--rerun", "--json"]).fails(1, &[]).json();
    assert_eq!(findings(&report), "idempotence File[/etc/stamp]", "{report}");
}

#[test]
fn only_the_files_that_a_script_uses_enter_the_store() {
    let project = Project::with_own_base();
    let files = [
        ("site.yml", "- { hosts: all, tasks: [ copy: src=beside.conf dest=/a ] }"),
        ("beside.conf", ""),
        ("playbooks/site.yml", "- { hosts: all, vars_files: [ ../conf/above.yml ] }"),
        ("conf/above.yml", ""),
        ("hiera.yaml", "version: 5"),
        ("data/common.yaml", ""),
        ("site.pp", ""),
        ("modules/app/manifests/init.pp", ""),
    ];
    for (name, text) in files {
        project.write(name, text);
    }
    for name in [".ssh/private", "private", "conf/private", "modules/kernel/private"] {
        project.write(name, "key");
    }
    // Lists the files in the store objects that the spec's `script` attribute mentions.
    let copied_files = |spec: &str| {
        let expression = format!("(pkgs.runConverge {{ {spec} }}).script");
        let script = project.store(&["eval", "-E", &expression]).succeeds().stdout;
        let objects = std::fs::read_dir(project.store_directory.join("store")).unwrap().flatten();
        let mut names = std::collections::BTreeSet::new();
        for object in objects.filter(|entry| script.contains(entry.file_name().to_str().unwrap())) {
            let mut find = project.program("find");
            find.arg(object.path()).args(["-mindepth", "1", "-type", "f", "-printf", "%P\n"]);
            names.extend(Run::of(&mut find).succeeds().stdout.lines().map(String::from));
        }
        Vec::from_iter(names).join(" ")
    };
    assert_eq!(copied_files("ansible.playbook = ./site.yml;"), "beside.conf site.yml");
    assert_eq!(
        copied_files("ansible.playbook = ./playbooks/site.yml;"),
        "conf/above.yml playbooks/site.yml"
    );
    assert_eq!(
        copied_files("puppet = { manifest = ./site.pp; hiera = ./hiera.yaml; };"),
        "app/manifests/init.pp data/common.yaml hiera.yaml"
    );
    assert!(!copied_files("puppet.manifest = ./.;").contains("private"));
}
