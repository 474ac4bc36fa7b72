//! Compares the time, the CPU time and the disk space of three ways to run the four cases of
//! `examples/database`: as a tree that forks after the shared set-up, one after another on one
//! machine, and each on its own machine.
//!
//! All three start from the snapshot of a booted machine, so only the steps make the difference.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use store_core::{ObjectInfo, Store};

use crate::support::memory::mib;
use crate::support::{bench_directory, print_figure, time};
use crate::{new_snapshots, vm};

/// What one run of `store vm` has used.
struct ResourceUsage {
    wall_seconds: f64,
    /// The CPU time of the whole host, because a killed guest's time is added to no parent process.
    cpu_seconds: f64,
    /// The peak of the bytes that the running machines' own disks took together.
    disks: u64,
}

/// Runs the cases in all three ways, and prints how the tree compares with the other two.
pub(crate) fn compare() {
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/database");
    let spec = |body: &str| {
        format!(
            r#"let example = import {example}; alone = script: {{ inherit (example) nodes; testScript = script; }};
                   each = lib.mapAttrs (_: steps: lib.concatLines ([ example.testScript ] ++ lib.toList steps)) example.cases;
               in {body}"#
        )
    };
    let boots = new_snapshots(|| _ = time(&mut vm(&spec(r#"alone "start_all()""#), &["--cold"])));
    let serial = measure(vm(&spec("alone (lib.concatLines (lib.attrValues each))"), &["--rerun"]));
    let parallel = measure(vm(&spec("lib.mapAttrs (_: alone) each"), &["--rerun", "-j", "4"]));
    let mut tree = None;
    let steps = new_snapshots(|| tree = Some(measure(vm(&spec("example"), &["--rerun"]))));
    let tree = tree.unwrap();

    let report = fs::read(bench_directory().join("result/report.json")).unwrap();
    let report: serde_json::Value = serde_json::from_slice(&report).unwrap();
    let set_up = report["scriptSeconds"].as_f64().unwrap();
    println!(
        "the set-up takes {set_up:.1} s: {:.0}% of the cases in turn",
        400.0 * set_up / serial.wall_seconds
    );
    println!(
        "as a tree {:.1} s, one after another {:.1} s",
        tree.wall_seconds, serial.wall_seconds
    );
    print_figure("  share of the time", tree.wall_seconds / serial.wall_seconds);
    println!(
        "as a tree {:.1} s of CPU, on separate machines {:.1} s",
        tree.cpu_seconds, parallel.cpu_seconds
    );
    print_figure("  share of the CPU", tree.cpu_seconds / parallel.cpu_seconds);

    let image = image_bytes(&spec("(pkgs.runTest example).machines"));
    let unpacked = unpacked_bytes(boots.iter().chain(&steps));
    let [boots, steps] =
        [boots, steps].map(|all| all.iter().map(|info| info.nar_size).sum::<u64>());
    let kept = image + boots + steps;
    let separate = 4 * image + parallel.disks;
    println!(
        "a machine's image {:.0} MiB; boot snapshots {:.0}, step snapshots {:.0}, running disks {:.0}; \
         four separate images at their ends {:.0}",
        mib(image),
        mib(boots),
        mib(steps),
        mib(tree.disks),
        mib(separate),
    );
    print_figure("  share of the disk, as kept", kept as f64 / separate as f64);
    print_figure(
        "  with the unpacked snapshots in the cache",
        (kept + unpacked) as f64 / separate as f64,
    );
    print_figure("  with the running disks", (kept + tree.disks) as f64 / separate as f64);
}

/// Runs a command, and polls the size of its disks meanwhile, since their growth sends no event.
fn measure(mut command: Command) -> ResourceUsage {
    let is_done = AtomicBool::new(false);
    let before = busy_seconds();
    std::thread::scope(|scope| {
        let watcher = scope.spawn(|| {
            let mut peak = 0_u64;
            loop {
                std::thread::sleep(Duration::from_millis(200));
                if is_done.load(Ordering::Relaxed) {
                    return peak;
                }
                peak = peak.max(disk_bytes());
            }
        });
        let wall_seconds = time(&mut command).as_secs_f64();
        is_done.store(true, Ordering::Relaxed);
        ResourceUsage {
            wall_seconds,
            cpu_seconds: busy_seconds() - before,
            disks: watcher.join().unwrap(),
        }
    })
}

/// Returns the host's user, nice and system CPU time since it booted.
fn busy_seconds() -> f64 {
    let text = fs::read_to_string("/proc/stat").unwrap();
    text.split_whitespace().skip(1).take(3).map(|ticks| ticks.parse::<f64>().unwrap() / 100.0).sum()
}

/// Returns the bytes that are allocated to the disks of all running machines.
fn disk_bytes() -> u64 {
    let scratches = entries(bench_directory().join("root/tmp")).flat_map(entries);
    scratches
        .flat_map(|scratch| scratch.join("disk0").metadata())
        .map(|disk| disk.blocks() * 512)
        .sum()
}

/// Returns the disk space that the unpacked copies of `snapshots` take in the store's cache.
fn unpacked_bytes<'a>(snapshots: impl Iterator<Item = &'a ObjectInfo>) -> u64 {
    let store = Store::open_unpinned(&bench_directory().join("root")).unwrap();
    let directories = snapshots.map(|info| store.unpacked_snapshot_path(&info.path));
    let files = directories.flat_map(entries).flat_map(entries);
    files.flat_map(|file| file.metadata()).map(|file| file.blocks() * 512).sum()
}

fn entries(directory: PathBuf) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Returns the size of the first machine's root file system and kernel, which a conventional disk
/// image would hold. `machines` is a Nix expression for a test's JSON list of machines.
fn image_bytes(machines: &str) -> u64 {
    let list = format!(r#"pkgs.writeText "machines" ({machines})"#);
    let file = crate::support::build(&list);
    let machines: serde_json::Value = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
    let store = Store::open_unpinned(&bench_directory().join("root")).unwrap();
    let parts =
        ["root", "bootImage"].map(|key| machines[0][key].as_str().unwrap().parse().unwrap());
    let closure = store.closure(&parts).unwrap();
    closure.iter().map(|path| store.info(path).unwrap().nar_size).sum()
}
