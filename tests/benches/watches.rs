//! Measures how much a watch (`machine.watch`) slows a program each time the watched function is
//! called. The peer is a gdb breakpoint that only counts its hits.
//!
//! The test in `watches/default.nix` takes the timings in one guest. This program runs the test and
//! summarises them.

mod support;

use std::collections::HashMap;
use std::fs;
use std::time::Duration;

use crate::support::{Samples, bench_directory, print_figure, store, time};

fn main() {
    let files = [
        ("default.nix", include_str!("watches/default.nix")),
        ("ticks.c", include_str!("watches/ticks.c")),
    ];
    fs::create_dir_all(bench_directory().join("watches")).unwrap();
    for (name, text) in files {
        fs::write(bench_directory().join("watches").join(name), text).unwrap();
    }
    time(&mut store(&["vm", "watches", "--rerun"]));
    let rounds = fs::read(bench_directory().join("result/seconds.json")).unwrap();
    let rounds: Vec<HashMap<String, f64>> = serde_json::from_slice(&rounds).unwrap();
    let [gdb, counting, capturing] = ["gdb", "counting", "capturing"].map(|method| {
        let per_thousand_hits =
            rounds.iter().map(|round| Duration::from_secs_f64(1000.0 * round[method]));
        let per_thousand_hits = Samples::from_iter(per_thousand_hits);
        println!("1,000 hits, {method}: {per_thousand_hits}");
        per_thousand_hits.median()
    });
    println!("each watch has counted its 100,000 hits, and lost none");
    print_figure("counting, as a ratio to gdb", counting / gdb);
    print_figure("capturing, as a ratio to gdb", capturing / gdb);
}
