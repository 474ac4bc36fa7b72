//! Tests guests under KVM.
//!
//! The hosts that run these tests may have no working KVM. QEMU can emulate AMD's virtualisation
//! extensions, so the tests run `store` inside an emulated guest, where KVM is available. That
//! takes two specs, which are Nix files that describe machines and a script to run on them.
//!
//! Before `store` first uses KVM, it boots a trial guest and gives it 30 seconds to answer. Under
//! emulation on a busy host, the trial can take longer. So one test bypasses the trial, and the
//! other repeats the trial until it succeeds.

use crate::support::{Project, Run, STORE};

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
/// that runs [`INNER_SPEC`] under KVM. The guest gets its packages from a binary cache.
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
store = "cd /disk; ${./program} --root /disk/root"
vm = f"{store} --offline --substituter file://${./cache} --trusted-key $(cat ${./public}) vm ${./inner} --accel kvm --json"
@SCRIPT@
  '';
}"#;

#[test]
fn a_test_boots_forks_and_is_restored_under_kvm() {
    let run = run_on_host_with_kvm(
        r#"
# `gc` creates the store. A file kvm-trial that holds only the boot ID records a successful trial.
host.succeed(f"{store} gc; mkdir -p root/cache; cat /proc/sys/kernel/random/boot_id >root/cache/kvm-trial")
for flag, start in [("--cold", "cold"), ("--rerun", "from the ready snapshot")]:
    report = json.loads(host.succeed(f"{vm} {flag}"))
    t.assertEqual((report["accelerator"], report["steps"][0]["subject"]), ("kvm", start))
    t.assertEqual([case["outcome"] for case in report["cases"]], ["passed", "passed"])"#,
    );
    assert!(run.stderr.contains("forked after testScript"), "{}", run.stderr);
}

#[test]
#[ignore = "it takes minutes under emulation; run it with scripts/test --all"]
fn the_trial_guest_shows_that_kvm_works() {
    run_on_host_with_kvm(
        r#"
# With `--accel kvm`, every run repeats a trial that has failed.
host.wait_until_succeeds(f"{vm} --rerun", timeout=1800)
host.succeed("cat /proc/sys/kernel/random/boot_id | cmp - /disk/root/cache/kvm-trial")"#,
    );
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

    project.write("default.nix", OUTER_SPEC.replace("@SCRIPT@", script));
    project.store(&["vm", "--rerun"]).succeeds()
}
