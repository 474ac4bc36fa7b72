//! Getting files in and out.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use store_core::files;

use crate::support::{Figures, Run, Samples, in_turn, judge, time};
use crate::{Bench, disk_usage};

const MB: f64 = 1e6;

/// No two files are equal. Of each hundred, one is large and nine are middling, as in `/usr`.
pub(crate) fn large_tree(bench: &Bench) {
    let tree = bench.work.join("tree");
    let size = |number| match number % 100 {
        0 => 1_900_000,
        1..10 => 110_000,
        _ => 6_500,
    };
    write_tree(&tree, 13_000, size);
    let (ours, theirs, path) =
        (bench.work.join("store"), bench.work.join("nix"), tree.to_str().unwrap());
    let add = || {
        let mut nix = bench.theirs(&theirs, "nix-store");
        nix.args(["--option", "fsync-store-paths", "true", "--add", path]);
        [bench.ours(&ours, &["add", path]), nix].map(|mut command| {
            bench.settle();
            time(&mut command)
        })
    };
    let [first, nix] = in_turn(3, || {
        [&ours, &theirs].into_iter().for_each(|root| files::remove(root).unwrap());
        add()
    });
    let bytes = (0..13_000).map(size).sum::<usize>() as f64 / MB;
    println!("adding {bytes:.0} MB in 13,000 files\n  store {first}\n  Nix   {nix}");
    judge("  time over Nix's", first.median() / nix.median(), 0.5);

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

pub(crate) fn large_file(bench: &Bench) {
    for megabytes in [50, 2000] {
        let [file, archive, first, second] =
            ["file", "archive", "first", "second"].map(|name| bench.work.join(name));
        write_random(&file, 0, megabytes * MB as usize);
        let run = |root: &Path, args: &[&str]| {
            bench.settle();
            Run::of(&mut bench.ours(root, args), &bench.work)
        };
        let added = run(&first, &["add", file.to_str().unwrap()]);
        let exported =
            run(&first, &["export", added.output.trim_end(), "-o", archive.to_str().unwrap()]);
        let (imported, verified) =
            (run(&second, &["import", archive.to_str().unwrap()]), run(&second, &["verify"]));
        println!("one file of {megabytes} MB");
        for (name, run) in
            [("add", added), ("export", exported), ("import", imported), ("verify", verified)]
        {
            println!("  {name:6} {}", Figures::of(&[run]));
        }
        [first, second].iter().for_each(|root| files::remove(root).unwrap());
    }
}

pub(crate) fn unchanged_source(bench: &Bench) {
    let (tree, expression) = (bench.work.join("source"), bench.work.join("source.nix"));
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
    let [ours, theirs] = in_turn(5, || [run(), nix()]);
    println!("a source of 50,000 files, 400 MB\n  store, the first time {first}");
    println!("  store, unchanged {ours}\n  Nix, unchanged   {theirs}");
}

/// Forty files to a folder.
fn write_tree(top: &Path, count: usize, size: impl Fn(usize) -> usize) {
    for number in 0..count {
        let folder = top.join(format!("{}/{}", number / 1000, number % 1000 / 40));
        fs::create_dir_all(&folder).unwrap();
        write_random(&folder.join(number.to_string()), number, size(number));
    }
}

/// Seeded, with four bits of chance in each byte, so that it compresses about as programs do.
fn write_random(file: &Path, seed: usize, size: usize) {
    let mut stream = blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof();
    let (mut file, mut chunk) = (File::create(file).unwrap(), vec![0; size.min(1 << 20)]);
    for start in (0..size).step_by(chunk.len()) {
        stream.fill(&mut chunk);
        chunk.iter_mut().for_each(|byte| *byte &= 15);
        file.write_all(&chunk[..chunk.len().min(size - start)]).unwrap();
    }
}
