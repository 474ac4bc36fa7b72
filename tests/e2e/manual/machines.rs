//! Tests the manual's examples of machine options, test scripts and whole specs, on real machines.
//! A *spec* is the Nix file that defines a system test. The example's other files are in
//! `projects/`.
//!
//! `manual.rs` says which code blocks each function receives.

use std::fs;

use serde_json::Value;

use super::blocks::Block;
use crate::machines::passes;
use crate::support::{Project, nonce};

/// The machines run as containers, in which systemd starts much faster than in an emulated guest.
pub(super) fn the_web_specs_reach_nginx(in_readme: &Block, in_manual: &Block) {
    for spec in [in_readme, in_manual] {
        let project = Project::with_spec(&spec.text);
        project.store(&["vm", "--rerun", "--backend", "container"]).succeeds();
        let log = project.read("result/machines/client/commands.log");
        assert!(log.contains("Welcome to nginx"), "{}: {log}", spec.id());
    }
}

pub(super) fn cases_share_their_first_step(spec: &Block) {
    let (project, run) = passes(&spec.text);
    let report: Value = serde_json::from_str(&project.read("result/report.json")).unwrap();
    let cases = report["cases"].as_array().unwrap();
    assert_eq!(cases.len(), 3);
    assert!(cases.iter().all(|case| case["outcome"] == "passed"), "{report}");
    assert_eq!(run.stderr.matches("succeed echo 1 > /srv/count").count(), 1, "{}", run.stderr);
}

/// The example's test script waits for the port that the example sets in `/etc/redis/redis.conf`.
pub(super) fn a_debian_service_is_configured_through_etc(spec: &Block) {
    let (project, _) = passes(&spec.text);
    assert!(project.read("result/machines/machine/journal.log").contains("port=6400"));
}

pub(super) fn an_api_waits_for_its_migration(jobs: &Block) {
    let project = Project::with_spec(&format!(
        r#"{{ defaults.systemd.enable = false; nodes.app = {{ {} }};
          nodes.db.jobs.listen.exec = [ "perl" "-MIO::Socket::INET" "-e" "$s = IO::Socket::INET->new(LocalPort => 5432, Listen => 9); sleep" ];
          testScript = "app.wait_for_job('api'); app.start_job('backup'); app.succeed('grep 1 /var/backups/srv/serving')"; }}"#,
        jobs.text
    ));
    project.store(&["vm", "--rerun", "--backend", "container"]).succeeds();
}

pub(super) fn a_mock_answers_for_an_outside_name(node: &Block) {
    let project = Project::with_packages();
    project.write("mock.nix", node.as_module()).write("responses/charge", "paid");
    let spec = r#"{ imports = [ ./mock.nix ]; defaults.systemd.enable = false; testScript = ''
      payments.wait_for_open_port(8080)
      get = "import sys, urllib.request as r; print(r.urlopen(sys.argv[1]).read())"
      for scheme in ("http", "https"):
          assert "paid" in payments.succeed(f"python3 -c '{get}' {scheme}://api.example.com/charge")
    ''; }"#;
    project.write("default.nix", spec).fetch();
    project.store(&["vm", "--rerun", "--backend", "container"]).succeeds();
}

pub(super) fn a_kernel_module_is_built_and_loaded(node: &Block) {
    let project = Project::with_packages();
    project.copy_project("kernel-module");
    project.write("node.nix", &node.text).fetch();
    project.store(&["vm", "--rerun"]).succeeds();
}

pub(super) fn a_nodes_backend_overrides_the_flag(command: &Block, options: &Block) {
    let project = Project::with_packages();
    project.copy_project("backends");
    project.edit("default.nix", "NONCE", &nonce().to_string());
    project.write("backends.nix", options.as_module()).fetch();
    // Each machine saves its kernel command line. Only a container has the host's command line.
    let host = fs::read_to_string("/proc/cmdline").unwrap();
    let on_the_hosts_kernel = || {
        ["client", "server", "other"].map(|node| project.read(&format!("result/{node}")) == host)
    };
    project.run_bash(&command.text).succeeds();
    assert_eq!(on_the_hosts_kernel(), [true, false, true]);
    project.store(&["vm"]).succeeds();
    assert_eq!(on_the_hosts_kernel(), [true, false, false]);
}

pub(super) fn fail_names_the_missing_package(message: &Block) {
    // The error message on the page quotes the command that has failed.
    let command = message.text.split('`').nth(1).unwrap();
    let project = Project::with_spec(&format!(
        r#"{{ nodes.client.systemd.enable = false; testScript = "client.fail('{command}')"; }}"#
    ));
    project.store(&["vm"]).fails(1, &[message.text.trim_end()]);
}

pub(super) fn watches_count_suspend_and_can_be_denied(script: &Block, deny: &Block) {
    let project = Project::with_packages();
    project.copy_project("watches");
    project.write("example.py", &script.text).write("deny.nix", deny.as_module()).fetch();
    project.store(&["vm", "--rerun"]).succeeds();
}
