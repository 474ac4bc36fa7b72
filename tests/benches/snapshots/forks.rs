//! Measures what it costs to fork running machines for the cases of a test: time, host memory, and
//! the size of the snapshots. The time is compared with a plain copy of the guests' RAM.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::FileExt;
use std::process::Stdio;
use std::time::{Duration, Instant};

use rustix::fs::{MemfdFlags, SeekFrom, memfd_create, seek};

use crate::support::memory::{self, guests_ram, mib, touched_bytes};
use crate::support::{ChildGuard, Samples, bench_directory, print_figure, time};
use crate::{new_snapshots, vm};

/// The measurements of one round of [`speed`].
struct ForkRound {
    fork_time: Duration,
    copy_time: Duration,
    ram_bytes: u64,
}

/// Measures the time from the end of the shared step until a fork of four machines responds and its
/// test script continues.
pub(crate) fn speed() {
    for systemd in [false, true] {
        let spec = |first: &str| {
            format!(
                r#"{{ nodes = lib.genAttrs [ "a" "b" "c" "d" ] (_: {{ systemd.enable = {systemd}; }});
                      testScript = ''
                        import time
                        def now(): return time.clock_gettime(time.CLOCK_MONOTONIC)
                        start_all()
                        for m in machines: m.succeed("ls /usr/bin > /tmp/list")
                        end = now()
                      '';
                      cases.first = "{first}"; cases.second = "print(now() - end)"; }}"#
            )
        };
        let rounds = (0..5).map(|_| {
            let store =
                run_until_marked(&spec("print('!'); time.sleep(999)"), &["--case", "first"], 1);
            let ram = guests_ram(store.0.id());
            let copy_time = time_to_copy(&ram);
            let ram_bytes = ram.iter().map(touched_bytes).sum::<u64>();
            drop(store);
            // The first case keeps the original machines running, idle, while the second forks.
            time(&mut vm(&spec("time.sleep(4)"), &["--rerun", "-j", "2"]));
            let printed =
                fs::read_to_string(bench_directory().join("result/cases/second/script.log"));
            let fork_time = Duration::from_secs_f64(printed.unwrap().trim().parse().unwrap());
            ForkRound { fork_time, copy_time, ram_bytes }
        });
        let rounds: Vec<_> = rounds.collect();
        let forks: Samples = rounds.iter().map(|round| round.fork_time).collect();
        let copies: Samples = rounds.iter().map(|round| round.copy_time).collect();
        let kind = if systemd { "with" } else { "without" };
        println!("forking four machines {kind} systemd {forks}");
        println!("copying their {:.0} MiB of touched RAM {copies}", mib(rounds[0].ram_bytes));
        print_figure("  ratio of the times", forks.median() / copies.median());
    }
}

/// Measures the host memory of the whole command while all forks of one systemd machine are alive.
pub(crate) fn memory() {
    for count in [1, 8, 32] {
        let spec = format!(
            r#"{{ nodes.machine.virtualisation.memorySize = 384; testScript = "import time; start_all()";
                  cases = lib.genAttrs (map toString (lib.range 1 {count}))
                    (n: "machine.succeed('systemctl is-active dbus # ${{n}}'); print('!'); time.sleep(999)"); }}"#
        );
        let store = run_until_marked(&spec, &["-j", "32"], count);
        let ram: u64 = guests_ram(store.0.id()).iter().map(touched_bytes).sum();
        let all = memory::total(store.0.id());
        println!("{count} forks: {:.0} MiB, of which guests' RAM {:.0}", mib(all), mib(ram));
    }
}

/// Prints the size of the snapshot after the boot and after each of several small steps.
pub(crate) fn bytes_of_steps() {
    // A case diverges after each step, so that each step gets a snapshot.
    let spec = r#"let step = n: "machine.succeed('systemctl is-active dbus > /root/${toString n}')"; in {
      nodes.machine.networking.hostName = "h${toString builtins.currentTime}"; testScript = "start_all()";
      cases = lib.listToAttrs (map (n: { name = toString n; value = lib.genList step n ++ [ "pass" ]; }) (lib.range 0 5));
    }"#;
    for snapshot in new_snapshots(|| _ = time(&mut vm(spec, &["--cold"]))) {
        println!("{}: {:.1} MiB", snapshot.path.name(), mib(snapshot.nar_size));
    }
}

/// Starts a test, and returns its running process once `count` of its steps have printed "!".
fn run_until_marked(spec: &str, flags: &[&str], count: usize) -> ChildGuard {
    let mut store = vm(spec, flags).arg("--rerun").stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(store.stderr.as_mut().unwrap()).lines().map(Result::unwrap);
    assert!(lines.by_ref().filter(|line| line.ends_with("> !")).nth(count - 1).is_some());
    ChildGuard(store)
}

/// Times a sparse copy of each RAM file into a new memory file, one after another.
fn time_to_copy(ram_files: &[File]) -> Duration {
    let start_time = Instant::now();
    let mut buffer = vec![0; 1 << 20];
    // The copies stay open until the time is taken, so that freeing them is not counted.
    let mut copies = Vec::new();
    for ram in ram_files {
        let copy = File::from(memfd_create("copy", MemfdFlags::CLOEXEC).unwrap());
        let mut offset = 0;
        while let Ok(start) = seek(ram, SeekFrom::Data(offset)) {
            offset = seek(ram, SeekFrom::Hole(start)).unwrap();
            for start in (start..offset).step_by(1 << 20) {
                let chunk = &mut buffer[..(offset - start).min(1 << 20) as usize];
                ram.read_exact_at(chunk, start).unwrap();
                copy.write_all_at(chunk, start).unwrap();
            }
        }
        copies.push(copy);
    }
    start_time.elapsed()
}
