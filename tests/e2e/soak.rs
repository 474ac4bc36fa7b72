//! Builds, tests, forks, collections and kills, side by side on one store. `SOAK_MINUTES` says for
//! how long; by default it is an hour.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use crate::support::{Project, Server, eventually, fixture};

const WORKERS: u64 = 3;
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
/// Each with its share of the turns. `N` is one of a few numbers, so that some work is remembered.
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

#[test]
#[ignore = "it takes an hour; run it with scripts/test --all"]
fn a_store_that_has_been_through_everything_verifies_and_nothing_is_left() {
    let minutes = std::env::var("SOAK_MINUTES").map_or(60, |it| it.parse().unwrap());
    let end = Instant::now() + Duration::from_secs(60 * minutes);
    let (project, mirror) =
        (Project::with_own_base().online(), Server::of_folder(&fixture().mirror));
    project.write("default.nix", SPEC);
    let (mirrors, shared) =
        (fixture().mirrors(&mirror.url), fs::read_dir("/dev/shm").unwrap().count());

    let work = |worker: u64| {
        let (mut state, mut tally) = (worker + 1, BTreeMap::<_, u32>::new());
        let mut below = |limit: usize| {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (state >> 33) as usize % limit
        };
        let turns: Vec<_> = COMMANDS.iter().flat_map(|(share, it)| [*it].repeat(*share)).collect();
        while Instant::now() < end {
            let turn = turns[below(turns.len())];
            let mut line = turn.replace('N', &(1 + below(40)).to_string());
            line.extend(turn.contains("-A").then(|| format!(" -o result-{worker}")));
            let log = project.path(format!("log-{worker}"));
            let mut command = project.command(&line.split(' ').collect::<Vec<_>>());
            let output = File::create(&log).unwrap();
            command
                .env("STORE_MIRRORS", &mirrors)
                .stdout(output.try_clone().unwrap())
                .stderr(output);
            let mut child = command.spawn().unwrap();
            let signal = [Some(Signal::KILL), Some(Signal::INT), None, None, None][below(5)];
            if let Some(signal) = signal {
                std::thread::sleep(Duration::from_millis((1 << below(14)) + below(50) as u64));
                kill_process(Pid::from_child(&child), signal).unwrap();
            }
            let status = child.wait().unwrap();
            assert!(
                status.success() || signal.is_some() && status.code().is_none(),
                "{line}: {status}\n{}",
                fs::read_to_string(log).unwrap()
            );
            *tally.entry((turn, status.success())).or_default() += 1;
        }
        println!("worker {worker}, by the command and whether it ran to its end: {tally:#?}");
    };
    std::thread::scope(|scope| (0..WORKERS).for_each(|it| drop(scope.spawn(move || work(it)))));

    // A sandbox's mounts, and the RAM of a guest, last only as long as some process has them.
    let top = project.home().file_name().unwrap().to_str().unwrap().rsplit(' ').next().unwrap();
    eventually("no process is left", || {
        fs::read_dir("/proc").unwrap().flatten().all(|process| {
            let read = |name| fs::read(process.path().join(name)).unwrap_or_default();
            !String::from_utf8_lossy(&[read("mountinfo"), read("environ")].concat()).contains(top)
        })
    });
    assert_eq!(fs::read_dir("/dev/shm").unwrap().count(), shared);
    project.store(&["verify"]).succeeds();
    project.store(&["gc"]).succeeds();
    project.store(&["verify"]).succeeds();
    assert_eq!(fs::read_dir(project.root.join("tmp")).unwrap().count(), 0);
}
