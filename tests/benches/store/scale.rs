//! Shows how `store` scales, by measuring the time and the peak memory of the same commands on a
//! store of 10,000 objects and on a store of 100,000. There is no peer.

use std::fs;

use crate::support::{MeasuredRun, RunSummary};
use crate::{Bench, disk_usage};

/// A Nix function that adds `size` text files to the store and returns the last. Each file refers
/// to two earlier files.
const TEXTS: &str = r#"{ size }: with builtins; let
  texts = genList (n: toFile "t${toString n}" (if n == 0 then "" else "${elemAt texts (n / 2)} ${elemAt texts (n / 3)}")) size;
in deepSeq texts (elemAt texts (size - 1))"#;

/// Fills a store of each size, queries it, and then empties it with the garbage collector.
pub(crate) fn many_objects(bench: &Bench) {
    for size in ["10000", "100000"] {
        let root = bench.work.join(size);
        let file = bench.work.join("new");
        println!("a store of {size} objects");
        let measure = |name: &str, runs: usize, args: &[&str]| {
            let run = |number: usize| {
                fs::write(&file, number.to_string()).unwrap();
                bench.sync_disk();
                MeasuredRun::of(&mut bench.ours(&root, args), &bench.work)
            };
            let mut runs: Vec<_> = (0..runs).map(run).collect();
            println!("  {name:30} {}", RunSummary::of(&runs));
            runs.remove(0).output
        };
        let last = measure("filling it", 1, &["eval", "--raw", "--arg", "size", size, "-E", TEXTS]);
        let half = (disk_usage(&root) / 2.0).round();
        println!("  it takes {:.0} MB", half * 2e-6);
        measure("add, a small file", 11, &["add", file.to_str().unwrap()]);
        measure("path-info -S, one object", 11, &["path-info", "-S", &last]);
        measure("path-info --all", 3, &["path-info", "--all"]);
        measure("verify", 1, &["verify"]);
        measure("gc, with nothing to remove", 1, &["gc", "--max-size", "1T"]);
        measure("gc, down to half", 1, &["gc", "--max-size", &half.to_string()]);
        measure("gc, of the rest", 1, &["gc"]);
    }
}
