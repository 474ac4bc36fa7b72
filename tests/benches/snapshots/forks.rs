//! What a fork costs: its time, its memory, and the bytes of its snapshot.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::FileExt;
use std::process::Stdio;
use std::time::{Duration, Instant};

use rustix::fs::{MemfdFlags, SeekFrom, memfd_create, seek};

use crate::support::memory::{self, guests_ram, mib, touched};
use crate::support::{Running, Samples, folder, judge, time};
use crate::{new_snapshots, vm};

/// From the end of the shared step until a copy of the network answers, and its script goes on.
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
            let store = hold(&spec("print('!'); time.sleep(999)"), &["--case", "first"], 1);
            let ram = guests_ram(store.0.id());
            let (copy, bytes) = (time_to_copy(&ram), ram.iter().map(touched).sum::<u64>());
            drop(store);
            // The parent goes on meanwhile, and idles.
            time(&mut vm(&spec("time.sleep(4)"), &["--rerun", "-j", "2"]));
            let printed = fs::read_to_string(folder().join("result/cases/second/script.log"));
            (Duration::from_secs_f64(printed.unwrap().trim().parse().unwrap()), copy, bytes)
        });
        let rounds: Vec<_> = rounds.collect();
        let forks: Samples = rounds.iter().map(|round| round.0).collect();
        let copies: Samples = rounds.iter().map(|round| round.1).collect();
        let kind = if systemd { "with" } else { "without" };
        println!("forking four machines {kind} systemd {forks}");
        println!("copying their {:.0} MiB of touched RAM {copies}", mib(rounds[0].2));
        judge("  in seconds", forks.median(), 4.0 * copies.median() + 0.2);
    }
}

/// Of the whole command, while all forks of one systemd machine are alive.
pub(crate) fn memory() {
    for count in [1, 8, 32] {
        let spec = format!(
            r#"{{ nodes.machine.virtualisation.memorySize = 384; testScript = "import time; start_all()";
                  cases = lib.genAttrs (map toString (lib.range 1 {count}))
                    (n: "machine.succeed('systemctl is-active dbus # ${{n}}'); print('!'); time.sleep(999)"); }}"#
        );
        let store = hold(&spec, &["-j", "32"], count);
        let ram: u64 = guests_ram(store.0.id()).iter().map(touched).sum();
        let all = memory::total(store.0.id());
        println!("{count} forks: {:.0} MiB, of which guests' RAM {:.0}", mib(all), mib(ram));
    }
}

pub(crate) fn bytes_of_steps() {
    // Another case parts at each step, so that each gets a snapshot.
    let spec = r#"let step = n: "machine.succeed('systemctl is-active dbus > /root/${toString n}')"; in {
      nodes.machine.networking.hostName = "h${toString builtins.currentTime}"; testScript = "start_all()";
      cases = lib.listToAttrs (map (n: { name = toString n; value = lib.genList step n ++ [ "pass" ]; }) (lib.range 0 5));
    }"#;
    for snapshot in new_snapshots(|| _ = time(&mut vm(spec, &["--cold"]))) {
        println!("{}: {:.1} MiB", snapshot.path.name(), mib(snapshot.nar_size));
    }
}

/// Runs a test until so many of its steps have printed "!".
fn hold(spec: &str, flags: &[&str], count: usize) -> Running {
    let mut store = vm(spec, flags).arg("--rerun").stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(store.stderr.as_mut().unwrap()).lines().map(Result::unwrap);
    assert!(lines.by_ref().filter(|line| line.ends_with("> !")).nth(count - 1).is_some());
    Running(store)
}

/// A sparse copy of each into new RAM, one after another.
fn time_to_copy(all: &[File]) -> Duration {
    let (began, mut buffer) = (Instant::now(), vec![0; 1 << 20]);
    let copies = all.iter().map(|ram| {
        let (copy, mut at) = (File::from(memfd_create("copy", MemfdFlags::CLOEXEC).unwrap()), 0);
        while let Ok(start) = seek(ram, SeekFrom::Data(at)) {
            at = seek(ram, SeekFrom::Hole(start)).unwrap();
            for start in (start..at).step_by(1 << 20) {
                let piece = &mut buffer[..(at - start).min(1 << 20) as usize];
                ram.read_exact_at(piece, start)
                    .and_then(|()| copy.write_all_at(piece, start))
                    .unwrap();
            }
        }
        copy
    });
    let _copies: Vec<_> = copies.collect();
    began.elapsed()
}
