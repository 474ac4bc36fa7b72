//! Measures the table of docs/getting-started/examples.md: the time and the host memory of each
//! example when run cold, with `--rerun`, and as a cache hit. There is no peer. Every run has to
//! pass.
//!
//! Arguments name the examples to run; by default, all run. With the argument `busy`, a thread
//! keeps one core busy, and only the runs with `--rerun` are made.

mod support;

use std::fs::{self, File};
use std::process::Command;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::thread;
use std::time::{Duration, Instant};

use crate::support::{
    MeasuredRun, RunSummary, Samples, arguments, bench_directory, memory, store, time,
};

const RERUNS: usize = 5;
const SAMPLING_INTERVAL: Duration = Duration::from_millis(250);

fn main() {
    let mut names = arguments();
    let is_busy = names.extract_if(.., |name| name == "busy").count() > 0;
    // The examples run in a copy without their lock files, so they use the benchmarks' `store.lock`.
    let examples = concat!(env!("CARGO_MANIFEST_DIR"), "/examples");
    store_core::files::remove(&bench_directory().join("examples")).unwrap();
    let mut copy = Command::new("bash");
    let script =
        r#"mkdir "$1"; tar -c -C "$0" --exclude=store.lock --exclude=result . | tar -x -C "$1""#;
    time(copy.args(["-ec", script, examples]).arg(bench_directory().join("examples")));
    if names.is_empty() {
        let all = store(&["eval", "--json", "builtins.attrNames (import ./examples)"]).output();
        names = serde_json::from_slice(&all.unwrap().stdout).unwrap();
    }
    if is_busy {
        thread::spawn(|| {
            loop {
                std::hint::spin_loop();
            }
        });
    }
    for name in names {
        let vm = |flags: &[&str]| {
            let mut command = store(&["vm", "examples", "-A", &name]);
            command.args(flags);
            command
        };
        // Downloads and builds are not counted.
        let dry_run = String::from_utf8(vm(&["--dry-run"]).output().unwrap().stdout).unwrap();
        if dry_run.lines().any(|line| line.starts_with("would") && !line.starts_with("would test"))
        {
            time(&mut vm(&[]));
        }
        println!("{name}");
        if !is_busy {
            let (time, peak) = measure_test(&mut vm(&["--cold"]));
            println!("  cold        {:.1} s, {peak} MiB", time.as_secs_f64());
        }
        let (times, peaks): (Vec<_>, Vec<_>) =
            (0..RERUNS).map(|_| measure_test(&mut vm(&["--rerun"]))).unzip();
        let peak = peaks.into_iter().max().unwrap();
        println!("  --rerun     {}, {peak} MiB", Samples::from_iter(times));
        if !is_busy {
            let runs: Vec<_> =
                (0..RERUNS).map(|_| MeasuredRun::of(&mut vm(&[]), &bench_directory())).collect();
            println!("  cached      {}", RunSummary::of(&runs));
        }
    }
}

/// Runs a test, and returns its wall time and the highest sample of its host memory, in MiB.
fn measure_test(command: &mut Command) -> (Duration, u64) {
    let path = bench_directory().join("stderr");
    let log = File::create(&path).unwrap();
    let start = Instant::now();
    let mut child = command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();
    let pid = child.id();
    // Dropping `running` stops the sampler.
    let (running, ended) = channel::<()>();
    let sampler = thread::spawn(move || {
        let mut peak = 0_u64;
        while ended.recv_timeout(SAMPLING_INTERVAL) == Err(RecvTimeoutError::Timeout) {
            peak = peak.max(memory::total(pid));
        }
        peak
    });
    let status = child.wait().unwrap();
    let time = start.elapsed();
    drop(running);
    assert!(status.success(), "{command:?}:\n{}", fs::read_to_string(path).unwrap());
    (time, sampler.join().unwrap() >> 20)
}
