//! Measures what it costs to fork running machines for the cases of a test: time, host memory, and
//! the size of the snapshots.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Duration;

use crate::baseline::Baseline;
use crate::support::memory::{self, mib};
use crate::support::{
    ChildGuard, Samples, bench_directory, nonce, print_figure, sample_alternately, time,
};
use crate::{new_snapshots, vm};

/// Measures the time from the end of the shared step until a fork of four machines responds and its
/// test script continues.
pub(crate) fn speed() {
    let stock = Baseline::prepare().boot();
    println!("the stock baseline {stock:.1?}");
    for systemd in [false, true] {
        // The first case keeps the original machines running, idle, while the second forks.
        let spec = format!(
            r#"{{ nodes = lib.genAttrs [ "a" "b" "c" "d" ] (_: {{ systemd.enable = {systemd}; }});
                  testScript = ''
                    import time
                    def now(): return time.clock_gettime(time.CLOCK_MONOTONIC)
                    start_all()
                    for m in machines: m.succeed("ls /usr/bin > /tmp/list")
                    end = now()
                  '';
                  cases.first = "time.sleep(4)"; cases.second = "print(now() - end)"; }}"#
        );
        let fork_time = || {
            time(&mut vm(&spec, &["--rerun", "-j", "2"]));
            let printed =
                fs::read_to_string(bench_directory().join("result/cases/second/script.log"));
            Duration::from_secs_f64(printed.unwrap().trim().parse().unwrap())
        };
        fork_time();
        let forks: Samples = (0..5).map(|_| fork_time()).collect();
        let kind = if systemd { "with" } else { "without" };
        println!("forking four machines {kind} systemd {forks}");
        print_figure("  time, as a ratio to the baseline", forks.median() / stock.as_secs_f64());
    }
}

/// Returns what each of 20 further cases adds to a test of one systemd machine, if the cases run one
/// after another and each runs one command.
pub(crate) fn time_of_further_case() -> Duration {
    let [few, many] = [2, 22].map(|count| {
        let spec = format!(
            r#"{{ nodes.machine = {{ }}; testScript = "start_all()";
                  cases = lib.genAttrs (map toString (lib.range 1 {count})) (n: "machine.succeed('true ${{n}}')"); }}"#
        );
        time(&mut vm(&spec, &["--rerun", "-j", "1"]))
    });
    many.saturating_sub(few) / 20
}

/// Times whole commands that run one new case from the stored snapshot of a machine. One machine has
/// written 2 GiB to its disk, which are also in its page cache. The other machine has done nothing.
pub(crate) fn large_machine() {
    let run_new_case = |megabytes: u64| {
        let spec = format!(
            r#"{{ nodes.machine.virtualisation = {{ memorySize = 3072; diskSize = 4096; }};
                  testScript = ''machine.succeed("""perl -e 'print pack("Q", $_) x 512 for 1..{megabytes} * 256' >/data; sync""")'';
                  cases.first = "pass"; cases.second = "machine.succeed('true {}')"; }}"#,
            nonce()
        );
        time(&mut vm(&spec, &[]))
    };
    let round = || [0, 2048].map(run_new_case);
    round();
    let [idle, large] = sample_alternately(7, round);
    println!("a new case on an idle machine {idle}\na new case on a machine with 2 GiB {large}");
    print_figure("  ratio of the times", large.median() / idle.median());
}

/// Measures the host memory and the CPU time of the whole command while all forks of one systemd
/// machine are alive and idle.
pub(crate) fn memory() {
    const RAM_MIB: u64 = 384;
    const IDLE_TIME: Duration = Duration::from_secs(10);
    for count in [1, 8, 32, 128] {
        let spec = format!(
            r#"{{ nodes.machine.virtualisation.memorySize = {RAM_MIB}; testScript = "import time; start_all()";
                  cases = lib.genAttrs (map toString (lib.range 1 {count}))
                    (n: "machine.succeed('systemctl is-active dbus # ${{n}}'); print('!'); time.sleep(999)"); }}"#
        );
        let store = run_until_marked(&spec, &["-j", "128"], count);
        let pid = store.0.id();
        let ram = memory::private_guest_ram(pid, RAM_MIB << 20);
        let all = memory::total(pid);
        println!("{count} forks: {:.0} MiB, of which guests' own RAM {:.0}", mib(all), mib(ram));
        let cpu_before = memory::cpu_seconds(pid);
        std::thread::sleep(IDLE_TIME);
        let cores = (memory::cpu_seconds(pid) - cpu_before) / IDLE_TIME.as_secs_f64();
        println!("  each idle fork uses {:.2}% of a core", 100.0 * cores / count as f64);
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
