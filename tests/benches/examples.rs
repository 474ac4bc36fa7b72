//! The table of docs/getting-started/examples.md. Every run has to pass.
//!
//! Arguments name the examples to run; by default, all. With `busy`, a thread keeps one core busy,
//! and only the runs with `--rerun` are made.

mod support;

use std::fs::{self, File};
use std::process::Command;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::thread;
use std::time::{Duration, Instant};

use crate::support::{Figures, Run, Samples, arguments, folder, memory, store, time};

const RERUNS: usize = 5;
const SAMPLING: Duration = Duration::from_millis(250);

fn main() {
    let mut names = arguments();
    let is_busy = names.extract_if(.., |name| name == "busy").count() > 0;
    // In a copy, they share the benchmarks' lock.
    let examples = concat!(env!("CARGO_MANIFEST_DIR"), "/examples");
    store_core::files::remove(&folder().join("examples")).unwrap();
    let mut copy = Command::new("bash");
    let script =
        r#"mkdir "$1"; tar -c -C "$0" --exclude=store.lock --exclude=result . | tar -x -C "$1""#;
    time(copy.args(["-ec", script, examples]).arg(folder().join("examples")));
    if names.is_empty() {
        let all = store(&["eval", "--json", "builtins.attrNames (import ./examples)"]).output();
        names = serde_json::from_slice(&all.unwrap().stdout).unwrap();
    }
    if is_busy {
        thread::spawn(|| {
            loop {
                std::hint::spin_loop()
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
        let outlook = String::from_utf8(vm(&["--dry-run"]).output().unwrap().stdout).unwrap();
        if outlook.lines().any(|it| it.starts_with("would") && !it.starts_with("would test")) {
            time(&mut vm(&[]));
        }
        println!("{name}");
        if !is_busy {
            let (time, peak) = watch(&mut vm(&["--cold"]));
            println!("  cold        {:.1} s, {peak} MiB", time.as_secs_f64());
        }
        let (times, peaks): (Vec<_>, Vec<_>) =
            (0..RERUNS).map(|_| watch(&mut vm(&["--rerun"]))).unzip();
        let peak = peaks.into_iter().max().unwrap();
        println!("  --rerun     {}, {peak} MiB", Samples::from_iter(times));
        if !is_busy {
            let runs: Vec<_> = (0..RERUNS).map(|_| Run::of(&mut vm(&[]), &folder())).collect();
            println!("  remembered  {}", Figures::of(&runs));
        }
    }
}

/// The wall time of a test, and the most MiB of host memory that it was seen to hold.
fn watch(command: &mut Command) -> (Duration, u64) {
    let path = folder().join("stderr");
    let log = File::create(&path).unwrap();
    let began = Instant::now();
    let mut child = command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();
    let (id, (running, ended)) = (child.id(), channel::<()>());
    let sampler = thread::spawn(move || {
        let ticks = std::iter::repeat_with(|| ended.recv_timeout(SAMPLING));
        let ticks = ticks.take_while(|tick| *tick == Err(RecvTimeoutError::Timeout));
        ticks.map(|_| memory::total(id)).max().unwrap_or(0)
    });
    let (status, time) = (child.wait().unwrap(), began.elapsed());
    drop(running);
    assert!(status.success(), "{command:?}:\n{}", fs::read_to_string(path).unwrap());
    (time, sampler.join().unwrap() >> 20)
}
