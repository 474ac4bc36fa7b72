//! Tests of which files are copied for an Ansible playbook or for Puppet's Hiera.
//!
//! Each test creates a home directory that also has private files, and checks that exactly the needed files
//! are selected.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use super::{hiera_files, playbook_files};

/// These files exist in every test, and must never be selected.
const PRIVATE_FILES: [&str; 6] =
    [".ssh/id_rsa", ".netrc", "Documents/tax.txt", "notes.txt", "secrets.yml", "work/files/key"];

/// Creates `files` from their names and contents, and checks that `select` returns exactly those. Contents
/// of the form `-> TARGET` create a symbolic link.
fn check(files: &[(&str, &str)], select: impl Fn(&Path) -> BTreeSet<PathBuf>) {
    let home = tempfile::tempdir().unwrap();
    let all =
        Vec::from_iter(files.iter().copied().chain(PRIVATE_FILES.map(|name| (name, "private"))));
    for (name, text) in &all {
        let path = home.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        match text.strip_prefix("-> ") {
            Some(target) => symlink(target, path).unwrap(),
            None => fs::write(path, text).unwrap(),
        }
    }
    let selected = select(home.path());
    let is_copied =
        |name: &&str| home.path().join(name).ancestors().any(|path| selected.contains(path));
    let copied = Vec::from_iter(all.iter().map(|(name, _)| *name).filter(is_copied));
    assert_eq!(copied, Vec::from_iter(files.iter().map(|(name, _)| *name)));
}

/// Like [`check`], for the playbook that is the first of `files`.
fn check_playbook(files: &[(&str, &str)]) {
    check(files, |home| {
        playbook_files(home, &home.join(files[0].0), None, r#"{"given":"given.txt"}"#)
    });
}

#[test]
fn the_files_that_a_playbook_names_are_selected() {
    let playbook = r#"
- import_playbook: other/more.yml
- hosts: all
  vars_files: [ settings.yml ]
  vars: { pages: [ { from: a.html, to: notes.txt } ] }
  roles: [ web, { role: db } ]
  tasks:
    - copy: src="my file.conf" dest=/etc/a
    - ansible.builtin.template: { src: "{{ playbook_dir }}/conf/{{ unknown }}.j2", dest: notes.txt }
    - copy: { src: "{{ item }}", dest: /root }
      loop: [ .bashrc, tree ]
    - copy: { src: "{{ item.from }}", dest: "{{ item.to }}" }
      with_items: "{{ pages }}"
    - copy: { src: "{{ later }}", content: "{{ lookup('file', 'keys/' + user + '.pub') }}" }
    - copy: src={{ given }}
    - script: run.sh notes.txt
"#;
    check_playbook(&[
        ("site.yml", playbook),
        ("other/more.yml", "- hosts: all"),
        ("other/group_vars/all.yml", ""),
        ("settings.yml", "later: later.txt"),
        ("later.txt", ""),
        ("web/tasks/main.yml", ""),
        ("db/tasks/main.yml", ""),
        ("my file.conf", ""),
        ("conf/a.j2", "{% include 'part.inc' ignore missing %}"),
        ("part.inc", ""),
        (".bashrc", ""),
        ("tree/deep/file", ""),
        ("a.html", ""),
        ("keys/ann.pub", ""),
        ("given.txt", ""),
        ("run.sh", ""),
        ("filter_plugins/mine.py", ""),
    ]);
}

#[test]
fn paths_in_the_machine_select_nothing() {
    let playbook = r#"
- hosts: all
  tasks:
    - name: Documents
      file: { path: "{{ home }}/{{ item }}", state: directory }
      loop: [ .ssh, Documents ]
    - copy: { src: "{{ item }}", dest: .netrc }
      loop: "{{ unknown }}"
    - copy: { src: "{{ home }}/files", dest: . }
    - copy: { src: "{{ playbook_dir }}/{{ unknown }}" }
    - find: { paths: . }
    - shell: cat notes.txt .ssh/id_rsa *.txt
"#;
    let role = r#"- include_vars: "{{ ansible_os_family }}.yml""#;
    check_playbook(&[("site.yml", playbook), ("roles/a/tasks/main.yml", role)]);
}

#[test]
fn above_the_playbook_only_named_or_linked_files_are_selected() {
    check_playbook(&[
        ("playbooks/site.yml", "- hosts: all\n  vars_files: [ ../common.yml, ../group/a.yml ]"),
        ("playbooks/templates", "-> ../all-templates"),
        ("all-templates/a.j2", ""),
        ("common.yml", ""),
        ("group", "-> real"),
        ("real/a.yml", ""),
        (
            "ansible.cfg",
            "[defaults]\ninventory = prod/hosts\nroles_path = .:galaxy ; ours\nlog_path = notes.txt",
        ),
        ("prod/hosts", ""),
        ("prod/host_vars/a", ""),
        ("galaxy/a/tasks/main.yml", ""),
    ]);
}

#[test]
fn a_broken_or_circular_playbook_is_still_copied() {
    check_playbook(&[("site.yml", "- hosts: [")]);
    check_playbook(&[("site.yml", &"[".repeat(10_000))]);
    check_playbook(&[(
        "site.yml",
        "- { vars: { a: '{{ a }}' }, src: '{{ a }}', include: site.yml }",
    )]);
}

#[test]
fn only_the_data_of_hiera_is_selected() {
    let select = |home: &Path| hiera_files(&home.join("hiera.yaml"));
    check(
        &[("hiera.yaml", "hierarchy: [ { path: common.yaml } ]"), ("data/common.yaml", "")],
        select,
    );
    let config = r#"
defaults: { datadir: . }
hierarchy:
  - paths: [ "nodes/%{trusted.certname}.yaml", common.yaml ]
  - { datadir: other, glob: "*.yaml" }
"#;
    let files =
        [("hiera.yaml", config), ("nodes/a.yaml", ""), ("common.yaml", ""), ("other/a.yaml", "")];
    check(&files, select);
}
