//! What a build costs beyond its own work.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use crate::Bench;
use crate::support::{Peer, build, folder, in_turn, judge, nonce, store, time};

const KINDS: [(&str, &str); 2] = [("input-addressed", "false"), ("content-addressed", "true")];

pub(crate) fn trivial_builds(bench: &Bench) {
    let arguments = graph(300, "false");
    for (kind, floating) in KINDS {
        let [ours, theirs] = in_turn(3, || {
            let arguments = [
                &arguments[..],
                &words(&["--arg", "floating", floating, "--argstr", "salt", &nonce().to_string()]),
            ];
            both(bench, &bench.work.join("nix"), &arguments.concat())
        });
        println!("300 trivial builds, {kind}\n  store {ours}\n  Nix   {theirs}");
        judge("  time over Nix's", ours.median() / theirs.median(), 0.33);
    }
}

/// The first run builds the graphs, which takes Nix some minutes.
pub(crate) fn nothing_to_do(bench: &Bench) {
    let arguments = graph(10_000, "true");
    for (kind, floating) in KINDS {
        let arguments = [&arguments[..], &words(&["--arg", "floating", floating])].concat();
        let run = || both(bench, &folder().join("nix-graph"), &arguments);
        // From the bottom up, since Nix takes far longer with all of it to do at once.
        for slice in (0..100).rev().map(|slice| slice.to_string()) {
            let mut nix = bench.theirs(&folder().join("nix-graph"), "nix-build");
            time(nix.arg("--no-out-link").args(&arguments).args(["--arg", "slice", &slice]));
        }
        run();
        let [ours, theirs] = in_turn(7, run);
        println!("nothing to do on a graph of 10,000, {kind}\n  store {ours}\n  Nix   {theirs}");
        judge("  time over Nix's", ours.median() / theirs.median(), 0.5);
    }
}

pub(crate) fn one_command(bench: &Bench) {
    let run = || {
        let expression = format!(r#"pkgs.runCommand "one" {{ }} "echo {} > $out""#, nonce());
        let mut bare = Command::new("bash");
        [
            time(&mut store(&["build", "--no-link", "-E", &expression])),
            time(bare.args(["-c", "echo > out"]).current_dir(&bench.work)),
        ]
    };
    run();
    let [whole, bare] = in_turn(31, run);
    println!("one runCommand\n  store build {whole}\n  bash alone  {bare}");
    judge("  ms over the command", (whole.median() - bare.median()) * 1000.0, 50.0);
}

/// Both sides run the same static shell, which is a source of the graph.
fn graph(size: usize, linked: &str) -> Vec<String> {
    let tools = folder().join("tools");
    std::fs::create_dir_all(&tools).unwrap();
    if !tools.join("busybox").exists() {
        std::fs::copy(Peer::new("busybox-static").0.join("usr/bin/busybox"), tools.join("busybox"))
            .unwrap();
    }
    build(r#"debian.root "base" """#);
    let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/benches/store/graph.nix");
    let (file, tools, size) = (file.to_str().unwrap(), tools.to_str().unwrap(), &size.to_string());
    words(&[
        file, "-j2", "--argstr", "tools", tools, "--arg", "size", size, "--arg", "linked", linked,
    ])
}

fn both(bench: &Bench, nix_root: &Path, arguments: &[String]) -> [Duration; 2] {
    let (mut ours, mut theirs) =
        (store(&["build", "--no-link"]), bench.theirs(nix_root, "nix-build"));
    theirs.arg("--no-out-link");
    [&mut ours, &mut theirs].map(|command| {
        bench.settle();
        time(command.args(arguments))
    })
}

fn words(words: &[&str]) -> Vec<String> {
    words.iter().map(|word| word.to_string()).collect()
}
