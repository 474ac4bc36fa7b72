//! Measures what VM snapshots save and cost: boot time beside the stock baseline (Debian booted in
//! QEMU without `store`), the time and memory of forks, and the set-up that cases share.
//!
//! An argument selects the sections whose names contain it.

#[path = "support/baseline.rs"]
mod baseline;
#[path = "snapshots/database.rs"]
mod database;
#[path = "snapshots/forks.rs"]
mod forks;
mod support;

use std::process::Command;

use store_core::{ObjectInfo, Store};

use crate::baseline::Baseline;
use crate::support::{
    bench_directory, is_selected, nonce, print_figure, sample_alternately, store, time,
};

type Section = fn();

/// The sections of this benchmark, each with the name that selects it.
const SECTIONS: [(&str, Section); 6] = [
    ("boots", boots),
    ("forks", forks::speed),
    ("memory", forks::memory),
    ("large", forks::large_machine),
    ("steps", forks::bytes_of_steps),
    ("database", database::compare),
];

fn main() {
    for (name, section) in SECTIONS {
        if is_selected(name) {
            section();
        }
    }
}

/// Times whole `store vm` commands whose script waits until the machine has booted and its job
/// runs: for an unchanged machine, a new machine, and a machine whose program was edited. Also times
/// each further case of a test.
fn boots() {
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/greet");
    // The program differs for each `edit`. It is compiled before the timing starts.
    let program = |edit: u128| {
        format!(
            r#"(pkgs.callPackage {example}/greetd.nix {{ }}).overrideAttrs {{
                 postPatch = "sed -i 's/usage:/usage {edit}:/' main.c"; }}"#
        )
    };
    let run = |name: &str, edit, systemd: bool| {
        let booted = if systemd { "m.wait_for_unit('multi-user.target')" } else { "pass" };
        time(&mut store(&["build", "--no-link", "-E", &program(edit)]));
        let spec = format!(
            r#"{{ nodes.{name} = {{ systemd.enable = {systemd}; jobs.greetd.exec = [ "${{{}}}/bin/greetd" "80" ]; }};
                  testScript = "m = machine; {booted}; m.wait_for_job('greetd'); m.wait_for_open_port(80)"; }}"#,
            program(edit)
        );
        time(&mut vm(&spec, &["--rerun"]))
    };
    let baseline = Baseline::prepare();
    forks::time_of_further_case();
    for systemd in [false, true] {
        run("m", 0, systemd);
    }
    let [stock, rerun, new, edited, case] = sample_alternately(3, || {
        let median = |work: &dyn Fn() -> _| {
            let mut times = [(); 3].map(|()| work());
            times.sort();
            times[1]
        };
        [
            baseline.boot(),
            median(&|| run("m", 0, true)),
            median(&|| run(&format!("m{}", nonce()), 0, false)),
            median(&|| run("m", nonce(), true)),
            forks::time_of_further_case(),
        ]
    });
    println!("the stock baseline {stock}");
    for (what, times) in [
        ("a systemd machine again", rerun),
        ("a new machine without systemd", new),
        ("a systemd machine with an edited program", edited),
        ("each further case that runs one command", case),
    ] {
        println!("{what} {times}");
        print_figure("  time, as a ratio to the baseline", times.median() / stock.median());
    }
}

/// Returns a `store vm` command that runs the test `spec` with an emulated CPU.
fn vm(spec: &str, flags: &[&str]) -> Command {
    let mut command = store(&["vm", "--accel", "tcg", "-E", spec]);
    command.args(flags);
    command
}

/// Runs `work`, and returns the snapshots that it has added to the store. They are sorted by the
/// size of their closure, so a snapshot comes after those it is based on.
fn new_snapshots(work: impl FnOnce()) -> Vec<ObjectInfo> {
    let store = || Store::open_unpinned(&bench_directory().join("root")).unwrap();
    let before = store().paths().unwrap();
    work();
    let store = store();
    let is_new = |path: &_| !before.contains(path);
    let new = store.paths().unwrap().into_iter().filter(is_new);
    let new = new.filter(|path| path.name().starts_with("snapshot-"));
    let mut new: Vec<_> = new.map(|path| store.info(&path).unwrap()).collect();
    new.sort_by_key(|info| store.closure([&info.path]).unwrap().len());
    new
}
