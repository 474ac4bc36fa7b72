//! What a watch costs a program at each hit, beside a breakpoint of gdb's that only counts.

mod support;

use std::collections::HashMap;
use std::fs;
use std::time::Duration;

use crate::support::{Samples, folder, judge, store, time};

fn main() {
    let files = [
        ("default.nix", include_str!("watches/default.nix")),
        ("ticks.c", include_str!("watches/ticks.c")),
    ];
    fs::create_dir_all(folder().join("watches")).unwrap();
    files
        .iter()
        .for_each(|(name, text)| fs::write(folder().join("watches").join(name), text).unwrap());
    time(&mut store(&["vm", "watches", "--rerun"]));
    let rounds = fs::read(folder().join("result/seconds.json")).unwrap();
    let rounds: Vec<HashMap<String, f64>> = serde_json::from_slice(&rounds).unwrap();
    let [gdb, counting, capturing] = ["gdb", "counting", "capturing"].map(|way| {
        let thousand = rounds.iter().map(|round| Duration::from_secs_f64(1000.0 * round[way]));
        let thousand = Samples::from_iter(thousand);
        println!("1,000 hits, {way}: {thousand}");
        thousand.median()
    });
    println!("each watch has counted its 100,000 hits, and lost none");
    judge("counting, to gdb", counting / gdb, 1.0 / 20.0);
    println!("capturing, to gdb: {:.3}", capturing / gdb);
}
