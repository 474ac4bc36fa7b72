//! Tests behaviour that is specific to the container backend of `store vm`. `contract.rs` tests the
//! behaviour that containers share with guests (QEMU virtual machines).
//!
//! A *spec* is the Nix file that defines a system test: its machines and its Python script. Its
//! *cases* are scenarios that each continue from the state that the script leaves.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use crate::machines::{descendants, is_gone, spec};
use crate::support::{Project, Run, STORE, eventually, require_root};

/// The arguments that run a test in containers, ignoring any cached result.
const VM_IN_CONTAINERS: [&str; 4] = ["vm", "--rerun", "--backend", "container"];

/// Runs `script` on one container named `machine`. `attributes` are added to the test's spec.
fn run_in_container(attributes: &str, script: &str) -> Run {
    let project = Project::with_packages();
    spec(&project, attributes, script);
    project.store(&VM_IN_CONTAINERS)
}

#[test]
fn a_guest_and_a_container_share_a_network() {
    let project = Project::with_spec(include_str!("specs/mixed.nix"));
    let report = project.store(&[&VM_IN_CONTAINERS[..], &["--json"]].concat()).succeeds().json();
    assert_eq!(report["passed"], true);
    // The capture must contain the 802.1Q tag of VLAN 7, followed by the frame's EtherType and
    // payload.
    let capture = fs::read(project.path("result/network/vlan1.pcap")).unwrap();
    assert!(capture.windows(12).any(|bytes| bytes == b"\x81\x00\x00\x07\x88\xb5tagged"));
}

#[test]
fn a_hundred_containers_reach_each_other() {
    Project::with_spec(include_str!("specs/hundred.nix")).store(&VM_IN_CONTAINERS).succeeds();
}

#[test]
fn each_case_repeats_the_shared_steps_and_is_isolated_from_other_cases() {
    let cases = r#"cases = let shared = "machine.succeed('echo shared >>/log')"; in builtins.listToAttrs (map (name: {
        inherit name;
        value = [ shared "assert machine.succeed('echo ${name} >>/log; cat /log').split() == [word, 'shared', '${name}']" ];
      }) [ "one" "two" "three" ]);"#;
    let run =
        run_in_container(cases, "word = 'first'; machine.succeed(f'echo {word} >/log')").succeeds();
    assert_eq!(run.stderr.matches("a container cannot fork").count(), 1, "{}", run.stderr);
    assert_eq!(run.stdout.matches(": passed").count(), 4, "{}", run.stdout);
}

#[test]
fn guest_only_options_and_calls_are_rejected_before_anything_is_built() {
    let options = [
        ("boot.kernelModules", r#"[ "dummy" ]"#),
        ("boot.kernelParams", r#"[ "quiet" ]"#),
        ("boot.kernelPackages", "pkgs.linuxPackages_generic"),
        (r#"boot.kernel.sysctl."vm.swappiness""#, "1"),
        ("virtualisation.emptyDiskImages", "[ 1 ]"),
        ("virtualisation.graphics", "true"),
        ("virtualisation.fileSystems", r#"{ "/mnt".device = "/dev/vdb"; }"#),
    ];
    let options = options.map(|(name, value)| {
        (
            format!("defaults.{name} = {value};"),
            String::new(),
            format!(": machine: {name} needs a guest"),
        )
    });
    let calls = ["screenshot", "set_clock", "send_monitor_command"].map(|call| {
        (
            String::new(),
            format!("machine.{call}(1)"),
            format!("the script's {call}() needs a guest"),
        )
    });
    for (attributes, script, problem) in options.into_iter().chain(calls) {
        let run = run_in_container(&attributes, &script)
            .fails(2, &[&problem, r#"virtualisation.backend = "qemu""#]);
        assert_eq!(run.work(), [""; 0]);
    }
    run_in_container(
        "",
        "machine.succeed('echo \"machine.set_clock(1)\"') # machine.screenshot('x')",
    )
    .succeeds();
    run_in_container("skipLint = true;", "machine.set_clock(1)")
        .fails(1, &["a container has the host's clock"]);
}

#[test]
fn root_in_a_container_cannot_modify_the_store_or_the_host() {
    run_in_container("", UNPRIVILEGED_ROOT_SCRIPT).succeeds();
}

/// A test script that checks that the container's root user cannot make the store writable, cannot
/// write the host kernel's settings, and sees only the container's network interfaces and uptime.
const UNPRIVILEGED_ROOT_SCRIPT: &str = r#"
note = "${builtins.toFile "note" "mine"}"
# The machine has no mount(8), so these call mount(2) with MS_REMOUNT | MS_BIND, and umount2(2).
refused = lambda call, path: machine.succeed(f"perl -e 'syscall({call}) == -1 && ($!{{EPERM}} || $!{{EINVAL}}) or die $!' {path}")
for path in [note, "/nix/store"]: refused("165, 0, $ARGV[0], 0, 4128, 0", path)
refused("166, $ARGV[0], 0", note)
machine.fail(f"chmod u+w {note}")
machine.fail("test -w /proc/sysrq-trigger", "test -w /proc/sys/kernel/core_pattern", "test -e /host")
machine.succeed("test $(ls /sys/class/net | xargs | tr ' ' ,) = eth1,lo", "test $(cut -d. -f1 /proc/uptime) -lt 300")"#;

#[test]
fn an_unprivileged_user_needs_subordinate_ids_for_more_users_and_a_cgroup_for_systemd() {
    require_root();
    let project = Project::with_packages();
    let multi_user_spec = r#"{ nodes.machine.users.users.ada.isNormalUser = true; testScript = ''
        machine.succeed("systemctl is-system-running --wait", "su ada -c 'touch ~/mine; ping -c1 machine'")
        assert machine.succeed("systemd-run --pipe --uid=nobody -p PrivateTmp=yes id -un; stat -c %U /home/ada/mine") == "nobody\nada\n"
    ''; }"#;
    project.write("default.nix", multi_user_spec).fetch();
    project.write("several.nix", multi_user_spec);
    spec(&project, "", UNPRIVILEGED_ROOT_SCRIPT);
    project.write("job.nix", r#"{ nodes.a = { systemd.enable = false; jobs.b = { exec = "true"; user = "nobody"; }; }; testScript = ""; }"#);
    let cache = format!("file://{}/cache", project.home().display());
    // The unprivileged user has a separate store, which gets the root file systems from the shared
    // store through a binary cache.
    for file in ["several.nix", "default.nix", "job.nix"] {
        project.store(&["vm", "--backend", "container", file]).succeeds();
        project.store(&["push", &cache, "result"]).succeeds();
    }
    let key = project.store(&["key"]).succeeds().stdout;
    fs::copy(STORE, project.path("store")).unwrap();
    project
        .write("subid", "nobody:200000:65536\n")
        .write("as-user", include_str!("specs/as-user.sh"));
    project.shell("rm result; chown -R nobody: ..");
    // `privileges` may contain `ids`, for subordinate user IDs, and `cgroup`, for a control group
    // that the user owns.
    let as_user = |privileges: &str, file: &str| {
        let mut command = project.program("unshare");
        command
            .args(["--mount", "sh", "as-user", privileges, "./store"])
            .args(VM_IN_CONTAINERS)
            .arg(file);
        command.args(["--offline", "--substituter", &cache, "--trusted-key", key.trim()]);
        Run::of(command.env_remove("STORE_ROOT"))
    };
    as_user("", "default.nix").succeeds();
    as_user("", "job.nix")
        .fails(3, &["a: as a container, jobs.b.user needs several users", "usermod"]);
    as_user("", "several.nix")
        .fails(3, &["systemd.enable needs several users", "systemd.enable = false"]);
    as_user("ids", "several.nix")
        .fails(3, &["systemd.enable needs a control group", "systemd-run"]);
    as_user("ids cgroup", "several.nix").succeeds();
    assert_eq!(project.shell("find .. ! -user nobody"), "");
}

#[test]
fn killing_store_leaves_no_process_and_no_control_group() {
    let project = Project::with_spec(
        r#"{ nodes.machine = { }; testScript = "machine.succeed('sleep 1000')"; }"#,
    );
    let mut store = project.command(&VM_IN_CONTAINERS).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(store.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.any(|line| line.contains("succeed sleep")));
    let processes = descendants(store.id());
    // A container's control group is named after the ID of one of these processes.
    let groups = || {
        let names =
            processes.iter().flat_map(|pid| ["-o".into(), "-name".into(), format!("store-{pid}")]);
        Run::of(Command::new("find").args(["/sys/fs/cgroup", "-false"]).args(names)).stdout
    };
    assert_eq!(groups().lines().count(), 1);
    store.kill().unwrap();
    store.wait().unwrap();
    eventually("the processes of the test are gone", || processes.iter().all(is_gone));
    assert_eq!(groups(), "");
}
