//! A soak test. Several workers run random builds, tests and garbage collections on one store at
//! the same time, and kill some of them at random moments.
//!
//! The environment variable `SOAK_MINUTES` sets the duration, which is an hour by default.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::{self, File};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use crate::support::{Project, Server, eventually, fixture};

/// The number of commands that run at the same time.
const WORKERS: u64 = 3;
/// A chain of builds, and a system test with two VMs and three cases (scenarios that each start from a
/// snapshot of the VMs). Both depend on the argument `number`.
const SPEC: &str = r#"{ pkgs, number, ... }:
let
  source = builtins.toFile "it.c" "int puts(); int main() { puts(\"${number}\"); }";
  program = pkgs.runCommandCC "it" { } "mkdir -p $out/bin; cc -o $out/bin/it ${source}";
  check = ''b.succeed("test $(cat /run/number) = ${number}; echo spoilt >/run/number")'';
in {
  inherit program;
  chain = pkgs.lib.foldl' (below: n: pkgs.runCommand "link" { } "mkdir $out; seq ${number}${toString n} >$out/n; ln -s ${below} $out/below") program (pkgs.lib.range 1 9);
  test = {
    defaults = { systemd.enable = false; virtualisation.memorySize = 256; };
    nodes.a = { };
    nodes.b.jobs.it.exec = "${program}/bin/it >/run/number";
    testScript = ''start_all(); b.wait_until_succeeds("test -s /run/number")'';
    cases.plain = check;
    cases.crash = [ "a.crash(); a.start()" check ];
    cases.cut = [ "net.partition([a], [b])" check ];
  };
}"#;
/// The commands that the workers choose from, each with its weight. `N` is replaced by a number
/// from 1 to 40, so that some commands are cache hits.
const COMMANDS: [(usize, &str); 9] = [
    (4, "build -A chain --argstr number N"),
    (2, "run --cache -- seq N"),
    (5, "vm -A test --argstr number N"),
    (2, "vm -A test --argstr number N --rerun"),
    (1, "vm -A test --argstr number N --cold"),
    (2, "vm -A test --argstr number N --backend container"),
    (3, "gc --max-size 1700M"),
    (1, "gc --max-size 1200M"),
    (1, "verify"),
];

/// Returns the names of the files in `/dev/shm`.
fn shared_memory_files() -> BTreeSet<OsString> {
    fs::read_dir("/dev/shm").unwrap().flatten().map(|entry| entry.file_name()).collect()
}

#[test]
#[ignore = "it takes an hour; run it with scripts/test --all"]
fn a_store_verifies_and_leaks_nothing_after_concurrent_use_and_kills() {
    let minutes = std::env::var("SOAK_MINUTES").map_or(60, |value| value.parse().unwrap());
    let end = Instant::now() + Duration::from_secs(60 * minutes);
    let project = Project::with_own_base().online();
    let mirror = Server::for_directory(&fixture().mirror);
    project.write("default.nix", SPEC);
    let mirrors = fixture().mirrors(&mirror.url);
    let earlier_shared_memory = shared_memory_files();

    let work = |worker: u64| {
        let mut state = worker + 1;
        let mut tally = BTreeMap::<_, u32>::new();
        // A linear congruential generator, so that each worker makes the same choices in every run.
        let mut random_below = |limit: usize| {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (state >> 33) as usize % limit
        };
        let templates: Vec<_> =
            COMMANDS.iter().flat_map(|(weight, command)| [*command].repeat(*weight)).collect();
        while Instant::now() < end {
            let template = templates[random_below(templates.len())];
            let mut line = template.replace('N', &(1 + random_below(40)).to_string());
            if template.contains("-A") {
                line.push_str(&format!(" -o result-{worker}"));
            }
            let log = project.path(format!("log-{worker}"));
            let mut command = project.command(&line.split(' ').collect::<Vec<_>>());
            let output = File::create(&log).unwrap();
            command
                .env("STORE_MIRRORS", &mirrors)
                .stdout(output.try_clone().unwrap())
                .stderr(output);
            let mut child = command.spawn().unwrap();
            let signal = [Some(Signal::KILL), Some(Signal::INT), None, None, None][random_below(5)];
            if let Some(signal) = signal {
                // The delay is between 1 ms and about 8 s, and is as likely to be short as long.
                std::thread::sleep(Duration::from_millis(
                    (1 << random_below(14)) + random_below(50) as u64,
                ));
                kill_process(Pid::from_child(&child), signal).unwrap();
            }
            let status = child.wait().unwrap();
            assert!(
                status.success() || signal.is_some() && status.code().is_none(),
                "{line}: {status}\n{}",
                fs::read_to_string(log).unwrap()
            );
            *tally.entry((template, status.success())).or_default() += 1;
        }
        println!("worker {worker}, by the command and whether it ran to its end: {tally:#?}");
    };
    std::thread::scope(|scope| {
        for worker in 0..WORKERS {
            scope.spawn(move || work(worker));
        }
    });

    // A sandbox's mounts and a VM's RAM last only as long as a process holds them. So look for
    // processes whose mounts or environment mention this project's temporary directory.
    let unique_suffix =
        project.home().file_name().unwrap().to_str().unwrap().rsplit(' ').next().unwrap();
    eventually("no process is left", || {
        fs::read_dir("/proc").unwrap().flatten().all(|process| {
            let read = |name| fs::read(process.path().join(name)).unwrap_or_default();
            !String::from_utf8_lossy(&[read("mountinfo"), read("environ")].concat())
                .contains(unique_suffix)
        })
    });
    // Other tests create and remove files in `/dev/shm` too. A leaked file is a new file that stays.
    let mut suspects = &shared_memory_files() - &earlier_shared_memory;
    eventually(&format!("the new files {suspects:?} in /dev/shm are gone"), || {
        suspects = &suspects & &shared_memory_files();
        suspects.is_empty()
    });
    project.store(&["verify"]).succeeds();
    project.store(&["gc"]).succeeds();
    project.store(&["verify"]).succeeds();
    assert_eq!(fs::read_dir(project.store_directory.join("tmp")).unwrap().count(), 0);
}
