//! The four cases of `examples/database`: as a tree, one after another, and each on its own machine.
//!
//! All three start from a booted machine, so only the steps make the difference.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use store_core::{ObjectInfo, Store};

use crate::support::memory::mib;
use crate::support::{folder, judge, time};
use crate::{new_snapshots, vm};

struct Cost {
    wall: f64,
    /// Of the whole host, since a killed guest's time is counted for no parent.
    cpu: f64,
    /// The most that the running machines' own disks took at once, in bytes.
    disks: u64,
}

pub(crate) fn compare() {
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/database");
    let spec = |body: &str| {
        format!(
            r#"let it = import {example}; alone = script: {{ inherit (it) nodes; testScript = script; }};
                   each = lib.mapAttrs (_: steps: lib.concatLines ([ it.testScript ] ++ lib.toList steps)) it.cases;
               in {body}"#
        )
    };
    let boots = new_snapshots(|| _ = time(&mut vm(&spec(r#"alone "start_all()""#), &["--cold"])));
    let serial = measure(vm(&spec("alone (lib.concatLines (lib.attrValues each))"), &["--rerun"]));
    let apart = measure(vm(&spec("lib.mapAttrs (_: alone) each"), &["--rerun", "-j", "4"]));
    let mut tree = None;
    let steps = new_snapshots(|| tree = Some(measure(vm(&spec("it"), &["--rerun"]))));
    let tree = tree.unwrap();

    let report = fs::read(folder().join("result/report.json")).unwrap();
    let report: serde_json::Value = serde_json::from_slice(&report).unwrap();
    let set_up = report["scriptSeconds"].as_f64().unwrap();
    println!(
        "the set-up takes {set_up:.1} s: {:.0}% of the cases in turn",
        400.0 * set_up / serial.wall
    );
    println!("as a tree {:.1} s, one after another {:.1} s", tree.wall, serial.wall);
    judge("  share of the time", tree.wall / serial.wall, 0.40);
    println!("as a tree {:.1} s of CPU, on separate machines {:.1} s", tree.cpu, apart.cpu);
    judge("  share of the CPU", tree.cpu / apart.cpu, 0.71);

    let image = image_bytes(&spec("(pkgs.runTest it).machines"));
    let is_last = |it: &&ObjectInfo| steps.iter().all(|other| !other.references.contains(&it.path));
    let last = steps.iter().filter(is_last).map(|it| it.nar_size).sum();
    println!("the snapshots after the cases' last steps take {:.0} MiB", mib(last));
    let [boots, steps] = [boots, steps].map(|all| all.iter().map(|it| it.nar_size).sum::<u64>());
    let (kept, separate) = (image + boots + steps, 4 * image + apart.disks);
    println!(
        "a machine's image {:.0} MiB; boot snapshots {:.0}, step snapshots {:.0}, running disks {:.0}; \
         four separate images at their ends {:.0}",
        mib(image),
        mib(boots),
        mib(steps),
        mib(tree.disks),
        mib(separate),
    );
    judge("  share of the disk, as kept", kept as f64 / separate as f64, 0.30);
    judge("  with the running disks", (kept + tree.disks) as f64 / separate as f64, 0.30);
}

fn measure(mut command: Command) -> Cost {
    let (is_done, before) = (AtomicBool::new(false), busy_seconds());
    std::thread::scope(|scope| {
        let watcher = scope.spawn(|| {
            let sizes = std::iter::from_fn(|| {
                std::thread::sleep(Duration::from_millis(200));
                (!is_done.load(Ordering::Relaxed)).then(disk_bytes)
            });
            sizes.max().unwrap_or(0)
        });
        let wall = time(&mut command).as_secs_f64();
        is_done.store(true, Ordering::Relaxed);
        Cost { wall, cpu: busy_seconds() - before, disks: watcher.join().unwrap() }
    })
}

fn busy_seconds() -> f64 {
    let text = fs::read_to_string("/proc/stat").unwrap();
    text.split_whitespace().skip(1).take(3).map(|it| it.parse::<f64>().unwrap() / 100.0).sum()
}

fn disk_bytes() -> u64 {
    let inside = |path| fs::read_dir(path).into_iter().flatten().flatten().map(|it| it.path());
    let scratches = inside(folder().join("root/tmp")).flat_map(inside);
    scratches.flat_map(|it| it.join("disk0").metadata()).map(|disk| disk.blocks() * 512).sum()
}

/// The files of the machine's root and of its kernel, which an image would hold.
fn image_bytes(machines: &str) -> u64 {
    let list = format!(r#"pkgs.writeText "machines" ({machines})"#);
    let file = crate::support::build(&list);
    let machines: serde_json::Value = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
    let store = Store::open_to_look(&folder().join("root")).unwrap();
    let parts = ["root", "bootImage"].map(|it| machines[0][it].as_str().unwrap().parse().unwrap());
    let closure = store.closure(&parts).unwrap();
    closure.iter().map(|path| store.info(path).unwrap().nar_size).sum()
}
