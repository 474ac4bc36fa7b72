//! Machines that are restored instead of booted.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use store_core::{Store, StorePath};

use crate::machines::spec;
use crate::support::{Project, Run, nonce};

/// How each machine was started, from the report.
pub(crate) fn starts(run: &Run) -> Vec<String> {
    let steps = run.json()["steps"].as_array().unwrap().clone();
    let starts = steps.iter().filter(|step| step["call"] == "start");
    starts.map(|step| step["subject"].as_str().unwrap().to_owned()).collect()
}

fn run(project: &Project, flag: &str) -> Run {
    project.store(&["vm", "--json", flag]).succeeds()
}

/// The snapshots of this kind that have a machine with this text in its logs.
fn snapshots(project: &Project, kind: &str, word: &str) -> Vec<(StorePath, PathBuf)> {
    let store = Store::open_to_look(&project.root).unwrap();
    let all =
        store.paths().unwrap().into_iter().filter(|it| it.name() == format!("snapshot-{kind}"));
    let all = all.map(|path| (path.clone(), store.real_path(&path)));
    let has_word = |(_, folder): &(_, PathBuf)| {
        let files = ["heard", "network"].map(|name| fs::File::open(folder.join(name)));
        let mut texts = files.into_iter().flatten().flat_map(zstd::decode_all);
        texts.any(|text| String::from_utf8_lossy(&text).contains(word))
    };
    all.filter(has_word).collect()
}

/// Changes one bit, in a copy: the file's inode may be other objects' too.
fn damage(file: PathBuf) -> impl Drop {
    struct Mend(PathBuf, Vec<u8>);
    impl Drop for Mend {
        fn drop(&mut self) {
            replace(&self.0, &self.1);
        }
    }
    fn replace(file: &PathBuf, bytes: &[u8]) {
        let folder = file.parent().unwrap();
        fs::set_permissions(folder, PermissionsExt::from_mode(0o755)).unwrap();
        fs::remove_file(file).and_then(|()| fs::write(file, bytes)).unwrap();
    }
    let sound = fs::read(&file).unwrap();
    let mut bytes = sound.clone();
    bytes[sound.len() / 2] ^= 1;
    replace(&file, &bytes);
    Mend(file, sound)
}

#[test]
fn a_machine_starts_from_the_latest_layer_that_fits_and_is_whole() {
    let (project, word) = (Project::with_packages(), nonce().to_string());
    // No other test has this much memory, and so none has this kernel snapshot.
    let machine = format!(
        r#"nodes.machine = {{ virtualisation.memorySize = 333; jobs.job.exec = "echo first > /run/job";
             boot.postBootCommands = "echo {word} > /dev/console; date -s 2001-02-03"; }};"#
    );
    let script = r#"machine.wait_for_file("/run/job")
assert machine.succeed("date +%F") == "2001-02-03\n" and "Linux" in machine.succeed("uname")
print(machine.succeed("cat /proc/sys/kernel/random/uuid"))"#;
    spec(&project, &machine, script);
    assert_eq!(starts(&run(&project, "--cold")), ["cold"]);
    let mut drawn = vec![project.read("result/script.log")];
    for edit in [("", ""), ("echo first", "echo second")] {
        project.edit("default.nix", edit.0, edit.1);
        assert_eq!(starts(&run(&project, "--rerun")), ["from the ready snapshot"]);
        assert!(project.read("result/machines/machine/console.log").contains(&word));
        assert!(!drawn.contains(&project.read("result/script.log")), "{drawn:?}");
        drawn.push(project.read("result/script.log"));
    }

    for file in ["machine.pages", "machine.devices"] {
        let all = snapshots(&project, "ready", &word).into_iter();
        let _damage: Vec<_> = all.map(|(_, folder)| damage(folder.join(file))).collect();
        let mended = run(&project, "--rerun");
        assert_eq!(starts(&mended), ["from the kernel snapshot"]);
        assert!(mended.stderr.contains("the ready snapshot is dropped: "), "{}", mended.stderr);
    }
    assert_eq!(starts(&run(&project, "--rerun")), ["from the ready snapshot"]);

    // Nothing keeps a snapshot from the collector.
    let garbage = project.store(&["gc", "--dry-run", "--json"]).succeeds().stdout;
    let kept = snapshots(&project, "ready", &word).into_iter().map(|(path, _)| path.to_basename());
    assert_eq!(kept.filter(|name| garbage.contains(name)).count(), 3, "{garbage}");

    project.edit("default.nix", "machine = {", "machine = { environment.etc.new.text = \"\";");
    assert_eq!(starts(&run(&project, "--rerun")), ["from the kernel snapshot"]);
}

#[test]
fn a_damaged_step_snapshot_is_made_again() {
    let (project, word) = (Project::with_packages(), nonce().to_string());
    let cases = r#"cases.a = "machine.succeed('test -e /run/x') # 1"; cases.b = "pass";"#;
    spec(&project, cases, &format!("machine.succeed('echo {word} > /dev/console; touch /run/x')"));
    project.store(&["vm"]).succeeds();
    let [(_, folder)] = &snapshots(&project, "step", &word)[..] else { panic!("not one") };
    let _damage = damage(folder.join("machine-machine.pages"));
    project.edit("default.nix", "# 1", "# 2");
    let mended = project.store(&["vm"]).succeeds().stderr;
    assert!(mended.contains("the snapshot after testScript is dropped: "), "{mended}");
    project.edit("default.nix", "# 2", "# 3");
    let resumed = project.store(&["vm"]).succeeds();
    assert!(resumed.stdout.contains("resumed after testScript"), "{}", resumed.stderr);
}

#[test]
fn a_machine_that_talks_while_it_boots_is_not_saved_with_its_peers_answer() {
    let project = Project::with_packages();
    let ask = "until timeout 2 bash -c 'cat < /dev/tcp/peer/7' > /run/answer; do :; done";
    let answer = "perl -MIO::Socket::INET -e '$s = IO::Socket::INET->new(LocalPort => 7, Listen => 9); while ($c = $s->accept) { print $c qq(WORD); close $c }'";
    let nodes = format!(
        r#"nodes.machine.boot.postBootCommands = "{ask}";
           nodes.peer = {{ systemd.enable = false; jobs.answer.exec = "{answer}"; }};"#
    );
    for word in ["old", "new"] {
        let script = format!("start_all(); machine.succeed('grep {word} /run/answer')");
        spec(&project, &nodes.replace("WORD", word), &script);
        let said = run(&project, "--rerun").stderr;
        assert!(
            said.contains("machine: no ready snapshot is kept: it has used the network"),
            "{said}"
        );
    }
}

#[test]
fn a_systemd_machine_gets_its_edits_without_a_boot_and_its_timers_stay_quiet() {
    let [first, second] = [format!("a{}", nonce()), format!("bb{}", nonce())];
    let project = Project::with_spec(&include_str!("specs/late.nix").replace("@WORD@", &first));
    run(&project, "--rerun");
    project.edit("default.nix", &first, &second);
    assert_eq!(starts(&run(&project, "--rerun")), ["from the system snapshot"]);
    let booted = Instant::now();
    // By then the timer is overdue.
    std::thread::sleep(Duration::from_secs(20).saturating_sub(booted.elapsed()));
    assert_eq!(starts(&run(&project, "--rerun")), ["from the ready snapshot"]);
}
