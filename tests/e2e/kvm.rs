//! Tests guests under KVM.
//!
//! The hosts that run these tests have no KVM. QEMU can emulate AMD's virtualisation extensions, so
//! the test runs `store` inside an emulated guest, where KVM is available.

use crate::support::{Project, Run, STORE};

/// The test that runs under KVM. Its two cases make the guest fork.
const INNER_SPEC: &str = r#"{
  nodes.machine = { systemd.enable = false; virtualisation.memorySize = 256; };
  testScript = ''machine.succeed("echo shared >/run/word")'';
  cases.first = ''machine.succeed("grep -x shared /run/word; echo first >/run/word")'';
  cases.second = ''machine.succeed("grep -x shared /run/word; echo second >/run/word")'';
}"#;

/// The test that provides KVM. Its guest runs [`INNER_SPEC`] twice: with a cold boot, and restored
/// from a snapshot. The guest's store gets its packages from a binary cache in the project.
const OUTER_SPEC: &str = r#"{
  nodes.host = {
    systemd.enable = false;
    boot.kernelModules = [ "kvm-amd" ];
    virtualisation = { memorySize = 3072; diskSize = 8192; };
  };
  testScript = ''
    import json

    # The store wants a file system of its own, not an overlay.
    host.succeed("""mkdir /disk; perl -e '@text = qw(/dev/vda /disk ext4); syscall(165, @text, 0, 0) == 0 or die $!'""")
    store = "${./program} --root /disk/root --offline --substituter file://${./cache} --trusted-key $(cat ${./public})"
    run = lambda flag: json.loads(host.succeed(f"cd /disk; {store} vm ${./inner} --accel kvm --json {flag}"))
    for flag, start in [("--cold", "cold"), ("--rerun", "from the ready snapshot")]:
        report = run(flag)
        t.assertEqual((report["accelerator"], report["steps"][0]["subject"]), ("kvm", start))
        t.assertEqual([case["outcome"] for case in report["cases"]], ["passed", "passed"])
  '';
}"#;

#[test]
#[ignore = "it takes minutes under emulation; run it with scripts/test --all"]
fn a_test_boots_forks_and_is_restored_under_kvm() {
    let project = Project::with_packages();
    project.write("inner/default.nix", INNER_SPEC).shell("cp store.lock inner");
    project.store(&["vm", "inner"]).succeeds();
    project.write("public", project.store(&["key", "--secret-key", "key"]).succeeds().stdout);
    let cache = format!("file://{}", project.path("cache").display());
    project.store(&["push", &cache, "result", "--secret-key", "key"]).succeeds();
    Run::of(project.program("strip").args([STORE, "-o", "program"])).succeeds();

    let run = project.write("default.nix", OUTER_SPEC).store(&["vm", "--rerun"]).succeeds();
    assert!(run.stderr.contains("forked after testScript"), "{}", run.stderr);
}
