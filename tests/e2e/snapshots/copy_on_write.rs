//! Tests that forks, which are running copies of a machine, share what they have not changed, and
//! never see each other's changes. Each scenario (*case*) of a test runs in a fork, and consists of
//! pieces of Python (*steps*). Cases that begin with the same steps share those steps.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::process::Stdio;

use store_core::{Store, files};

use super::find_snapshots;
use crate::machines::{descendants, proc_file, spec};
use crate::support::{Project, nonce};

/// A test in which each step has `patterns.c` write pseudo-random data from the step's seed to the
/// guest's RAM and disks, and then check the data of all steps so far.
const PATTERN_SPEC: &str = r#"{ pkgs, ... }:
let
  patterns = pkgs.mkDerivation {
    name = "patterns";
    buildCommand = "mkdir $out; cc -O2 -o $out/run ${./patterns.c}; $out/run generate >$out/data";
  };
in {
  nodes.machine = { systemd.enable = false; virtualisation.emptyDiskImages = [ 8 ]; };
  testScript = ''
    machine.succeed("echo @MARKER@ >/dev/console; mkfifo /run/request /run/reply")
    machine.succeed("${patterns}/run serve ${patterns}/data >/dev/console 2>&1 &")
    seeds = []
    def ask(request):
        reply = machine.succeed(f"echo {request} >/run/request; read -r reply </run/reply; echo $reply")
        assert reply == "ok\n", f"the {reply.strip()} is wrong after {seeds}"
    def step(seed):
        seeds.append(str(seed))
        ask(f"write {seed}")
        ask("check " + " ".join(seeds))
    step(1)
  '';
  cases = builtins.fromJSON (builtins.readFile ./cases.json);
}"#;

/// Adds a case that begins with some steps of a random earlier case, and ends with two new steps.
fn add_random_case(cases: &mut Vec<Vec<String>>, rng: &mut fastrand::Rng) {
    let mut steps = rng.choice(&*cases).cloned().unwrap_or_default();
    steps.truncate(rng.usize(steps.len() / 2..=steps.len().saturating_sub(1)));
    steps.extend([(); 2].map(|()| format!("step({})", rng.u32(2..))));
    cases.push(steps);
}

#[test]
fn every_fork_in_a_tree_sees_exactly_the_writes_of_its_ancestors() {
    let project = Project::with_packages();
    let marker = nonce().to_string();
    project.write("patterns.c", include_str!("patterns.c"));
    project.write("default.nix", PATTERN_SPEC.replace("@MARKER@", &marker));
    let mut rng = fastrand::Rng::with_seed(1);
    let mut cases = Vec::new();
    let mut run_more_cases = |count| {
        for _ in 0..count {
            add_random_case(&mut cases, &mut rng);
        }
        let named = cases
            .iter()
            .enumerate()
            .map(|(number, steps)| (format!("c{number}"), steps.clone().into()));
        project.write("cases.json", serde_json::Value::Object(named.collect()).to_string());
        project.store(&["vm", "-j", "4"]).succeeds().stderr
    };
    let first = run_more_cases(7);
    assert!(first.contains("forked after step 3"), "{first}");

    // A restart of the host invalidates the uncompressed copies of snapshots, and removing them
    // imitates that. A later process unpacks the snapshots again and goes on from them.
    let store = Store::open_unpinned(&project.store_directory).unwrap();
    let snapshots = find_snapshots(&project, "step", &marker);
    assert!(snapshots.len() > 2);
    for snapshot in snapshots {
        files::remove(&store.unpacked_snapshot_path(&snapshot)).unwrap();
    }
    let second = run_more_cases(3);
    assert!(second.contains("resuming from the snapshot after step"), "{second}");
    assert!(!first.contains("dropped") && !second.contains("dropped"), "{first}{second}");
}

#[test]
fn a_machine_and_its_forks_share_their_ram_and_their_disk() {
    let project = Project::with_packages();
    let wait = |name| {
        format!(
            r#"cases.{name} = "machine.succeed('cat /run/big >/dev/null # {name}'); print('!'); time.sleep(999)";"#
        )
    };
    let fill = r#"import time
machine.succeed("""perl -e 'print pack("Q", $_) x 512 for 1..25600' | tee /big >/run/big; sync""")"#;
    spec(&project, &[wait("a"), wait("b")].concat(), fill);
    let mut store = project.command(&["vm", "-j", "2"]).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(store.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.by_ref().filter(|line| line.ends_with("> !")).nth(1).is_some());

    let is_qemu = |pid: &u32| proc_file(*pid, "comm").starts_with("qemu");
    let mut private_mib = Vec::new();
    for qemu in descendants(store.id()).into_iter().filter(is_qemu) {
        let status = proc_file(qemu, "status");
        let kib = status.split("RssAnon:").nth(1).unwrap().split_whitespace().next().unwrap();
        private_mib.push(kib.parse::<u64>().unwrap() >> 10);
    }
    let mut overlay_mib = Vec::new();
    for descriptor in fs::read_dir(format!("/proc/{}/fd", store.id())).unwrap().flatten() {
        if fs::read_link(descriptor.path()).is_ok_and(|file| file.ends_with("disk0")) {
            let metadata = fs::metadata(descriptor.path()).unwrap();
            overlay_mib.push(metadata.blocks() >> 11);
        }
    }
    store.kill().and_then(|()| store.wait()).unwrap();
    // The guest has 200 MiB of data in its RAM: `/run/big`, and the page cache of `/big`, which also
    // takes 100 MiB on its disk.
    assert!(private_mib.len() >= 2 && private_mib.iter().all(|mib| *mib < 120), "{private_mib:?}");
    assert!(overlay_mib.len() == 2 && overlay_mib.iter().all(|mib| *mib < 10), "{overlay_mib:?}");
}
