//! Measures the overhead of a build, by timing builds that do almost no work. `store build` is
//! compared with `nix-build` on the derivations of `graph.nix`, and with plain bash on one command.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use crate::Bench;
use crate::support::{
    Peer, bench_directory, build, nonce, print_figure, sample_alternately, store, time,
};

/// Each kind of derivation, with the value of the `floating` argument of `graph.nix` for it.
const KINDS: [(&str, &str); 2] = [("input-addressed", "false"), ("content-addressed", "true")];

/// Times 300 independent builds, with a new salt in each round so that none is cached.
pub(crate) fn trivial_builds(bench: &Bench) {
    let arguments = graph_arguments(300, "false");
    for (kind, floating) in KINDS {
        let [ours, theirs] = sample_alternately(3, || {
            let arguments = [
                &arguments[..],
                &to_strings(&[
                    "--arg",
                    "floating",
                    floating,
                    "--argstr",
                    "salt",
                    &nonce().to_string(),
                ]),
            ];
            time_both_builds(bench, &bench.work.join("nix"), &arguments.concat())
        });
        println!("300 trivial builds, {kind}\n  store {ours}\n  Nix   {theirs}");
        print_figure("  time, as a ratio to Nix's", ours.median() / theirs.median());
    }
}

/// Times a build of 10,000 derivations that are all built already. The first run of this benchmark
/// builds the graphs, which takes Nix some minutes.
pub(crate) fn nothing_to_do(bench: &Bench) {
    let arguments = graph_arguments(10_000, "true");
    for (kind, floating) in KINDS {
        let arguments = [&arguments[..], &to_strings(&["--arg", "floating", floating])].concat();
        let run = || time_both_builds(bench, &bench_directory().join("nix-graph"), &arguments);
        // Nix builds the graph in slices from the leaves up, because it takes far longer when it
        // is given the whole graph at once.
        for slice in (0..100).rev().map(|slice| slice.to_string()) {
            let mut nix = bench.theirs(&bench_directory().join("nix-graph"), "nix-build");
            time(nix.arg("--no-out-link").args(&arguments).args(["--arg", "slice", &slice]));
        }
        run();
        let [ours, theirs] = sample_alternately(7, run);
        println!("nothing to do on a graph of 10,000, {kind}\n  store {ours}\n  Nix   {theirs}");
        print_figure("  time, as a ratio to Nix's", ours.median() / theirs.median());
    }
}

/// Times `store build` of one uncached `runCommand`, beside a like command in plain bash.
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
    let [whole, bare] = sample_alternately(31, run);
    println!("one runCommand\n  store build {whole}\n  bash alone  {bare}");
    print_figure("  overhead in milliseconds", (whole.median() - bare.median()) * 1000.0);
}

/// Prepares the inputs of `graph.nix`, and returns the arguments that build `size` of its
/// derivations. `linked` is a Nix boolean that says whether they depend on each other. Both sides
/// run the same static shell, which is a source of the graph.
fn graph_arguments(size: usize, linked: &str) -> Vec<String> {
    let tools = bench_directory().join("tools");
    std::fs::create_dir_all(&tools).unwrap();
    if !tools.join("busybox").exists() {
        std::fs::copy(Peer::new("busybox-static").0.join("usr/bin/busybox"), tools.join("busybox"))
            .unwrap();
    }
    build(r#"debian.root "base" """#);
    let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/benches/store/graph.nix");
    let file = file.to_str().unwrap();
    let tools = tools.to_str().unwrap();
    let size = &size.to_string();
    to_strings(&[
        file, "-j2", "--argstr", "tools", tools, "--arg", "size", size, "--arg", "linked", linked,
    ])
}

/// Times `store build` and then `nix-build` with the same arguments.
fn time_both_builds(bench: &Bench, nix_root: &Path, arguments: &[String]) -> [Duration; 2] {
    let mut ours = store(&["build", "--no-link"]);
    let mut theirs = bench.theirs(nix_root, "nix-build");
    theirs.arg("--no-out-link");
    [&mut ours, &mut theirs].map(|command| {
        bench.sync_disk();
        time(command.args(arguments))
    })
}

fn to_strings(words: &[&str]) -> Vec<String> {
    words.iter().map(|word| word.to_string()).collect()
}
