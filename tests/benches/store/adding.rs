//! Times adding generated files to the store, and exporting, importing and verifying them. Trees
//! are compared with `nix-store --add` and with Nix's `builtins.filterSource`.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use store_core::files;

use crate::support::{MeasuredRun, RunSummary, Samples, print_figure, sample_alternately, time};
use crate::{Bench, disk_usage};

const MB: f64 = 1e6;

/// Adds a tree of 13,000 files to an empty store, and again after one file has changed. No two
/// files are equal. Of each hundred, one is large and nine are of medium size, as in `/usr`.
pub(crate) fn large_tree(bench: &Bench) {
    let tree = bench.work.join("tree");
    let size = |number| match number % 100 {
        0 => 1_900_000,
        1..10 => 110_000,
        _ => 6_500,
    };
    write_tree(&tree, 13_000, size);
    let ours = bench.work.join("store");
    let theirs = bench.work.join("nix");
    let path = tree.to_str().unwrap();
    let add = || {
        let mut nix = bench.theirs(&theirs, "nix-store");
        nix.args(["--option", "fsync-store-paths", "true", "--add", path]);
        [bench.ours(&ours, &["add", path]), nix].map(|mut command| {
            bench.sync_disk();
            time(&mut command)
        })
    };
    let [first, nix] = sample_alternately(3, || {
        for root in [&ours, &theirs] {
            files::remove(root).unwrap();
        }
        add()
    });
    let bytes = (0..13_000).map(size).sum::<usize>() as f64 / MB;
    println!("adding {bytes:.0} MB in 13,000 files\n  store {first}\n  Nix   {nix}");
    print_figure("  time, as a ratio to Nix's", first.median() / nix.median());

    let before = [&ours, &theirs].map(|root| disk_usage(root));
    write_random(&tree.join("0/0/0"), usize::MAX, size(0));
    let [again, nix] = add().map(|time| time.as_secs_f64());
    let grown = [0, 1].map(|side| (disk_usage([&ours, &theirs][side]) - before[side]) / MB);
    println!("the same with one file of {:.1} MB changed", size(0) as f64 / MB);
    println!(
        "  store {again:.3} s, {:.1} MB more\n  Nix   {nix:.3} s, {:.1} MB more",
        grown[0], grown[1]
    );
}

/// Measures the time and the peak memory of four commands on one file, at two file sizes.
pub(crate) fn large_file(bench: &Bench) {
    for megabytes in [50, 2000] {
        let [file, archive, first, second] =
            ["file", "archive", "first", "second"].map(|name| bench.work.join(name));
        write_random(&file, 0, megabytes * MB as usize);
        let run = |root: &Path, args: &[&str]| {
            bench.sync_disk();
            MeasuredRun::of(&mut bench.ours(root, args), &bench.work)
        };
        let added = run(&first, &["add", file.to_str().unwrap()]);
        let exported =
            run(&first, &["export", added.output.trim_end(), "-o", archive.to_str().unwrap()]);
        let imported = run(&second, &["import", archive.to_str().unwrap()]);
        let verified = run(&second, &["verify"]);
        println!("one file of {megabytes} MB");
        for (name, run) in
            [("add", added), ("export", exported), ("import", imported), ("verify", verified)]
        {
            println!("  {name:6} {}", RunSummary::of(&[run]));
        }
        for root in [&first, &second] {
            files::remove(root).unwrap();
        }
    }
}

/// Times evaluating an expression whose source tree has not changed since the last evaluation.
pub(crate) fn unchanged_source(bench: &Bench) {
    let tree = bench.work.join("source");
    let expression = bench.work.join("source.nix");
    write_tree(&tree, 50_000, |_| 8_000);
    fs::write(&expression, r#"{ lib }: "${lib.cleanSource ./source}""#).unwrap();
    std::thread::sleep(Duration::from_millis(50));
    let run = || {
        time(&mut bench.ours(&bench.work.join("store"), &["eval", expression.to_str().unwrap()]))
    };
    let nix = || {
        let mut nix = bench.theirs(&bench.work.join("nix"), "nix-instantiate");
        let expression = r#""${builtins.filterSource (_: _: true) ./source}""#;
        time(nix.args(["--eval", "--read-write-mode", "-E", expression]).current_dir(&bench.work))
    };
    let first: Samples = [run()].into_iter().collect();
    nix();
    let [ours, theirs] = sample_alternately(5, || [run(), nix()]);
    println!("a source of 50,000 files, 400 MB\n  store, the first time {first}");
    println!("  store, unchanged {ours}\n  Nix, unchanged   {theirs}");
}

/// Writes `count` files below `top`, forty to a directory. `size` maps the number of a file to its
/// size in bytes.
fn write_tree(top: &Path, count: usize, size: impl Fn(usize) -> usize) {
    for number in 0..count {
        let directory = top.join(format!("{}/{}", number / 1000, number % 1000 / 40));
        fs::create_dir_all(&directory).unwrap();
        write_random(&directory.join(number.to_string()), number, size(number));
    }
}

/// Writes `size` pseudo-random bytes that depend on `seed`. Each byte has four random bits, so that
/// the file compresses about as well as programs do.
fn write_random(file: &Path, seed: usize, size: usize) {
    let mut stream = blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof();
    let mut file = File::create(file).unwrap();
    let mut chunk = vec![0; size.min(1 << 20)];
    for start in (0..size).step_by(chunk.len()) {
        stream.fill(&mut chunk);
        for byte in &mut chunk {
            *byte &= 15;
        }
        file.write_all(&chunk[..chunk.len().min(size - start)]).unwrap();
    }
}
