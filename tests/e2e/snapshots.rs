//! Tests of the snapshots from which `store vm` restores a virtual machine instead of booting it.
//!
//! A boot leaves up to four snapshots: `kernel` when the kernel has booted, `system` after systemd's
//! early boot, `services` before the machine's jobs start, and `ready` when the boot has finished. A machine starts from the latest snapshot that
//! still matches its configuration. A `step` snapshot holds all of a test's machines after a step,
//! which is one piece of the test's Python code.

mod copy_on_write;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::Duration;

use store_core::{Store, StorePath, files};

use crate::machines::spec;
use crate::support::{Project, Run, nonce};
use crate::timing::with_enough_time;

/// Returns how each machine was started, such as "cold", from the output of `store vm --json`.
pub(crate) fn start_methods(run: &Run) -> Vec<String> {
    let steps = run.json()["steps"].as_array().unwrap().clone();
    let starts = steps.iter().filter(|step| step["call"] == "start");
    starts.map(|step| step["subject"].as_str().unwrap().to_owned()).collect()
}

/// Runs `store vm --json` with one more flag, and asserts that the test passes.
fn run_vm(project: &Project, flag: &str) -> Run {
    project.store(&["vm", "--json", flag]).succeeds()
}

/// Finds the snapshots of one `kind` whose machine logs contain `marker`.
fn find_snapshots(project: &Project, kind: &str, marker: &str) -> Vec<StorePath> {
    let store = Store::open_unpinned(&project.store_directory).unwrap();
    let all =
        store.paths().unwrap().into_iter().filter(|path| path.name() == format!("snapshot-{kind}"));
    let has_marker = |path: &StorePath| {
        let directory = store.real_path(path);
        // A snapshot of a boot keeps the logs in `heard`, and a step snapshot in `network`.
        let files = ["heard", "network"].map(|name| fs::File::open(directory.join(name)));
        let mut texts = files.into_iter().flatten().flat_map(zstd::decode_all);
        texts.any(|text| String::from_utf8_lossy(&text).contains(marker))
    };
    all.filter(has_marker).collect()
}

/// Flips one bit of the file `name` in a snapshot, and removes the snapshot's unpacked copy, as a restart
/// of the host would. Returns a guard that restores the contents. The file is replaced with a copy,
/// because other store objects may share its inode.
fn damage(project: &Project, snapshot: &StorePath, name: &str) -> impl Drop + use<> {
    struct RestoreOnDrop {
        file: PathBuf,
        original: Vec<u8>,
    }
    impl Drop for RestoreOnDrop {
        fn drop(&mut self) {
            replace(&self.file, &self.original);
        }
    }
    fn replace(file: &PathBuf, bytes: &[u8]) {
        let directory = file.parent().unwrap();
        fs::set_permissions(directory, PermissionsExt::from_mode(0o755)).unwrap();
        fs::remove_file(file).and_then(|()| fs::write(file, bytes)).unwrap();
    }
    let store = Store::open_unpinned(&project.store_directory).unwrap();
    files::remove(&store.unpacked_snapshot_path(snapshot)).unwrap();
    let file = store.real_path(snapshot).join(name);
    let original = fs::read(&file).unwrap();
    let mut bytes = original.clone();
    bytes[original.len() / 2] ^= 1;
    replace(&file, &bytes);
    RestoreOnDrop { file, original }
}

#[test]
fn a_machine_is_restored_from_the_latest_matching_undamaged_snapshot() {
    let project = Project::with_packages();
    let marker = nonce().to_string();
    // No other test uses this memory size, so no other test shares this kernel snapshot.
    let machine = format!(
        r#"nodes.machine = {{ virtualisation.memorySize = 333; jobs.job.exec = "echo first > /run/job";
             boot.postBootCommands = "echo {marker} > /dev/console; date -s 2001-02-03"; }};"#
    );
    let script = r#"machine.wait_for_file("/run/job")
assert machine.succeed("date +%F") == "2001-02-03\n" and "Linux" in machine.succeed("uname")
print(machine.succeed("cat /proc/sys/kernel/random/uuid"))"#;
    spec(&project, &machine, script);
    assert_eq!(start_methods(&run_vm(&project, "--cold")), ["cold"]);
    // Each restore must reseed the guest's random numbers, so the script never prints the same UUID.
    let mut uuids = vec![project.read("result/script.log")];
    let mut assert_restored_from_ready = || {
        assert_eq!(start_methods(&run_vm(&project, "--rerun")), ["from the ready snapshot"]);
        assert!(project.read("result/machines/machine/console.log").contains(&marker));
        let uuid = project.read("result/script.log");
        assert!(!uuids.contains(&uuid), "{uuids:?}");
        uuids.push(uuid);
    };
    // Without systemd, a job (a declared background program) starts after the ready snapshot.
    project.edit("default.nix", "echo first", "echo second");
    assert_restored_from_ready();

    for file in ["machine.pages", "machine.devices"] {
        let all = find_snapshots(&project, "ready", &marker).into_iter();
        let _damage: Vec<_> = all.map(|snapshot| damage(&project, &snapshot, file)).collect();
        let recovered = run_vm(&project, "--rerun");
        assert_eq!(start_methods(&recovered), ["from the kernel snapshot"]);
        assert!(
            recovered.stderr.contains("the ready snapshot is dropped: "),
            "{}",
            recovered.stderr
        );
    }
    assert_restored_from_ready();

    // Snapshots have no GC root, so garbage collection may delete them. There are three ready
    // snapshots: the first, and the replacement that was taken after each damage.
    let garbage = project.store(&["gc", "--dry-run", "--json"]).succeeds().stdout;
    let names =
        find_snapshots(&project, "ready", &marker).into_iter().map(|path| path.to_basename());
    assert_eq!(names.filter(|name| garbage.contains(name)).count(), 3, "{garbage}");

    project.edit("default.nix", "machine = {", "machine = { environment.etc.new.text = \"\";");
    assert_eq!(start_methods(&run_vm(&project, "--rerun")), ["from the kernel snapshot"]);
}

#[test]
fn a_damaged_step_snapshot_is_recreated() {
    let project = Project::with_packages();
    let marker = nonce().to_string();
    let cases = r#"cases.a = "machine.succeed('test -e /run/x') # 1"; cases.b = "pass";"#;
    spec(
        &project,
        cases,
        &format!("machine.succeed('echo {marker} > /dev/console; touch /run/x')"),
    );
    project.store(&["vm"]).succeeds();
    let [snapshot] = &find_snapshots(&project, "step", &marker)[..] else {
        panic!("there is not exactly one step snapshot")
    };
    let _damage = damage(&project, snapshot, "machine-machine.pages");
    project.edit("default.nix", "# 1", "# 2");
    let recovered = project.store(&["vm"]).succeeds().stderr;
    assert!(recovered.contains("the snapshot after testScript is dropped: "), "{recovered}");
    project.edit("default.nix", "# 2", "# 3");
    let resumed = project.store(&["vm"]).succeeds();
    assert!(resumed.stdout.contains("resumed after testScript"), "{}", resumed.stderr);
}

#[test]
fn a_machine_that_uses_the_network_during_boot_gets_no_ready_snapshot() {
    let project = Project::with_packages();
    // `machine` finishes booting only when `peer` has sent it a word. A ready snapshot would keep the
    // old word after `peer` has changed.
    let ask = "until timeout 10 bash -c 'cat < /dev/tcp/peer/7' > /run/answer; do :; done";
    let answer = "perl -MIO::Socket::INET -e '$s = IO::Socket::INET->new(LocalPort => 7, Listen => 9); while ($c = $s->accept) { print $c qq(WORD); close $c }'";
    let nodes = format!(
        r#"nodes.machine.boot.postBootCommands = "{ask}";
           nodes.peer = {{ systemd.enable = false; jobs.answer.exec = "{answer}"; }};"#
    );
    for word in ["old", "new"] {
        let script = format!("start_all(); machine.succeed('grep {word} /run/answer')");
        spec(&project, &nodes.replace("WORD", word), &script);
        let stderr = run_vm(&project, "--rerun").stderr;
        assert!(
            stderr.contains("machine: no ready snapshot is kept: it has used the network"),
            "{stderr}"
        );
    }
}

#[test]
fn a_restored_systemd_machine_gets_config_edits_and_fires_no_overdue_timer() {
    let spec_with = |word_prefix: &str, timer_seconds: u64| {
        include_str!("snapshots/systemd.nix")
            .replace("@WORD@", &format!("{word_prefix}{}", nonce()))
            .replace("@TIMER_SECONDS@", &timer_seconds.to_string())
    };
    let project = Project::with_spec(&spec_with("a", 12));
    run_vm(&project, "--rerun");

    // This run takes a ready snapshot, in which the timer must not be due yet.
    let seconds_until_due = with_enough_time(12, |timer_seconds| {
        project.write("default.nix", spec_with("bb", timer_seconds));
        assert_eq!(start_methods(&run_vm(&project, "--rerun")), ["from the system snapshot"]);
        let log = project.read("result/script.log");
        log.trim().parse::<u64>().ok().filter(|seconds| *seconds > 0).ok_or(log)
    });

    // A restore advances the guest's clock by the snapshot's age. Wait until that jump passes the
    // timer, and is longer than the 2 s up to which a timer may fire.
    std::thread::sleep(Duration::from_secs(seconds_until_due + 2));
    project.edit("default.nix", "isLastRun = false", "isLastRun = true");
    assert_eq!(start_methods(&run_vm(&project, "--rerun")), ["from the ready snapshot"]);
}

#[test]
fn after_an_edit_to_a_job_only_the_jobs_start_again() {
    let spec = r#"{
      nodes.machine = {
        environment.etc.marker.text = "@MARKER@";
        jobs.api = { exec = "echo first >/run/word; exec sleep infinity"; after = [ "queue" ]; };
        jobs.queue.exec = [ "/bin/sleep" "infinity" ];
      };
      testScript = ''
        machine.wait_until_succeeds("grep -x first /run/word")
        units = "queue.service api.service multi-user.target"
        times = machine.succeed(f"systemctl show -P ActiveEnterTimestampMonotonic {units}").split()
        assert 0 < int(times[0]) < int(times[1]) < int(times[2]), times
        machine.succeed("systemctl is-system-running; systemctl show -P WantedBy api | grep multi-user.target")
      '';
    }"#;
    let spec = spec.replace("@MARKER@", &nonce().to_string());
    let project = Project::with_spec(&spec);
    run_vm(&project, "--rerun");
    project.write("default.nix", spec.replace("first", "second"));
    assert_eq!(start_methods(&run_vm(&project, "--rerun")), ["from the services snapshot"]);
}
