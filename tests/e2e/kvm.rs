//! Tests guests under KVM.
//!
//! The hosts that run these tests may have no working KVM. QEMU can emulate AMD's virtualisation
//! extensions, so the tests run `store` inside an emulated guest, where KVM is available. That
//! takes two specs, which are Nix files that describe machines and a script to run on them.
//!
//! Before `store` first uses KVM, it runs a *trial*, in which a small guest gets 30 seconds for each
//! step. With nested KVM on a busy host, a step can take longer. So one test bypasses the trial, and
//! another repeats the trial until it succeeds. A quick test runs the trial's steps without KVM.

use std::path::Path;
use std::sync::Arc;

use store_core::Store;
use store_driver::{Accelerator, Trial};

use crate::support::{DEAD_MIRROR, Project, Run, STORE};

/// The spec that runs under KVM. Both of its cases continue from the state that `testScript`
/// leaves, so `store` has to fork the guest.
const INNER_SPEC: &str = r#"{
  nodes.machine = { systemd.enable = false; virtualisation.memorySize = 256; };
  testScript = ''machine.succeed("echo shared >/run/word")'';
  cases.first = ''machine.succeed("grep -x shared /run/word; echo first >/run/word")'';
  cases.second = ''machine.succeed("grep -x shared /run/word; echo second >/run/word")'';
}"#;

/// The spec whose guest provides KVM. Each test puts its own Python code at `@SCRIPT@`. In that
/// code, `store` is the shell command that runs `store` in the guest, and `vm` is the shell command
/// that runs [`INNER_SPEC`] under KVM. `success` is the text of a cached verdict that KVM works. The
/// guest gets its packages from a binary cache.
const OUTER_SPEC: &str = r#"{
  nodes.host = {
    systemd.enable = false;
    boot.kernelModules = [ "kvm-amd" ];
    virtualisation = { memorySize = 3072; diskSize = 8192; };
  };
  testScript = ''
import json

# The store needs a real file system, and the guest's root is an overlay. The guest has no mount(8),
# so Perl calls mount(2).
host.succeed("""mkdir /disk; perl -e '@text = qw(/dev/vda /disk ext4); syscall(165, @text, 0, 0) == 0 or die $!'""")
# As on Ubuntu, `store` runs as an ordinary user who may debug only their own child processes.
host.succeed("echo 1 >/proc/sys/kernel/yama/ptrace_scope; chmod 666 /dev/kvm; chown nobody /disk")
store = "cd /disk; HOME=/disk setpriv --reuid=nobody --regid=nogroup --clear-groups ${./program} --root /disk/root"
vm = f"{store} --offline --substituter file://${./cache} --trusted-key $(cat ${./public}) vm ${./inner} --accel kvm --json"
boot_id = host.succeed("cat /proc/sys/kernel/random/boot_id").strip()
success = json.dumps({"boot_id": boot_id, "errors": {"@VERDICT_KEY@": None}})
@SCRIPT@
  '';
}"#;

#[test]
fn the_trial_passes_under_emulation_and_names_a_step_that_fails() {
    let project = Project::with_packages();
    let run = build_qemu_and_kernel(&project);
    let store = Arc::new(Store::open(&project.store_directory).unwrap());
    let paths: Vec<_> = run.stdout.lines().map(Path::new).collect();
    let run_trial = |boot_image: &Path| {
        let (boot_image, _) = store.split_path(boot_image).unwrap();
        let trial = Trial { store: &store, tools: paths[0], boot_image: &boot_image };
        trial.run(Accelerator::Tcg).unwrap()
    };
    run_trial(paths[1]).unwrap();

    // QEMU's own directory contains no kernel.
    let failure = run_trial(paths[0]).unwrap_err();
    assert_eq!(failure.step, "boot");
    assert!(failure.cause.contains("vmlinux"), "{failure:?}");
}

#[test]
fn an_ordinary_user_boots_forks_and_restores_a_guest_under_kvm_and_yama() {
    let run = run_on_host_with_kvm(
        r#"
# `gc` creates the store. The file kvm-trial records a successful trial.
host.succeed(f"{store} gc; mkdir -p root/cache; echo '{success}' >root/cache/kvm-trial")
for flag, start in [("--cold", "cold"), ("--rerun", "from the ready snapshot")]:
    report = json.loads(host.succeed(f"{vm} {flag}"))
    t.assertEqual((report["accelerator"], report["steps"][0]["subject"]), ("kvm", start))
    t.assertEqual([case["outcome"] for case in report["cases"]], ["passed", "passed"])"#,
    );
    assert!(run.stderr.contains("forked after testScript"), "{}", run.stderr);
}

#[test]
#[ignore = "it takes minutes under emulation; run it with scripts/test --all"]
fn the_trial_shows_that_kvm_works_and_doctor_renews_its_verdict() {
    let script = r#"
# With `--accel kvm`, every run repeats a trial that has failed.
host.wait_until_succeeds(f"{vm} --rerun", timeout=1800)
verdicts = lambda: json.loads(host.succeed("cat /disk/root/cache/kvm-trial"))
t.assertEqual(verdicts(), json.loads(success))

# The guest has no mirror, so other checks fail. The inner spec's store.lock pins QEMU and the kernel.
host.succeed("""sed -i 's/:null/:"an earlier failure"/' /disk/root/cache/kvm-trial""")
doctor = store.replace("cd /disk", "cd ${./inner}") + " --archive= --mirrors @MIRROR@ doctor"
host.wait_until_succeeds(f"({doctor} || true) | grep '^kvm  *ok'", timeout=1800)
t.assertEqual(verdicts(), json.loads(success))"#;
    run_on_host_with_kvm(&script.replace("@MIRROR@", DEAD_MIRROR));
}

/// Builds the QEMU and the kernel with which every test runs the trial. The run prints their paths.
fn build_qemu_and_kernel(project: &Project) -> Run {
    let test = r#"pkgs.runTest { nodes.machine = { }; testScript = ""; }"#;
    project.store(&["build", "-E", test, "-A", "qemu", "-A", "bootImage"]).succeeds()
}

/// Runs [`OUTER_SPEC`] with the Python code `script`, and asserts that it passes.
fn run_on_host_with_kvm(script: &str) -> Run {
    // Run the inner spec on this host first, so that everything it needs can be pushed to a cache.
    let project = Project::with_packages();
    project.write("inner/default.nix", INNER_SPEC).shell("cp store.lock inner");
    project.store(&["vm", "inner"]).succeeds();
    project.write("public", project.store(&["key", "--secret-key", "key"]).succeeds().stdout);
    let cache = format!("file://{}", project.path("cache").display());
    project.store(&["push", &cache, "result", "--secret-key", "key"]).succeeds();
    Run::of(project.program("strip").args([STORE, "-o", "program"])).succeeds();

    let paths = build_qemu_and_kernel(&project).stdout;
    let names: Vec<_> = paths.lines().filter_map(|path| path.rsplit('/').next()).collect();
    let spec = OUTER_SPEC.replace("@VERDICT_KEY@", &names.join(" "));
    project.write("default.nix", spec.replace("@SCRIPT@", script));
    project.store(&["vm", "--rerun"]).succeeds()
}
