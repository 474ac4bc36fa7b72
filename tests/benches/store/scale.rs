//! The same commands on a store of 10,000 objects and on one of 100,000.

use std::fs;

use crate::support::{Figures, Run};
use crate::{Bench, disk_usage};

/// Each text refers to two earlier ones.
const TEXTS: &str = r#"{ size }: with builtins; let
  texts = genList (n: toFile "t${toString n}" (if n == 0 then "" else "${elemAt texts (n / 2)} ${elemAt texts (n / 3)}")) size;
in deepSeq texts (elemAt texts (size - 1))"#;

pub(crate) fn many_objects(bench: &Bench) {
    for size in ["10000", "100000"] {
        let (root, file) = (bench.work.join(size), bench.work.join("new"));
        println!("a store of {size} objects");
        let measure = |name: &str, runs: usize, args: &[&str]| {
            let run = |number: usize| {
                fs::write(&file, number.to_string()).unwrap();
                bench.settle();
                Run::of(&mut bench.ours(&root, args), &bench.work)
            };
            let mut runs: Vec<_> = (0..runs).map(run).collect();
            println!("  {name:30} {}", Figures::of(&runs));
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
