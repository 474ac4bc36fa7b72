//! Whole runs of `store eval`, beside Debian 13's Nix 2.26.
//!
//! `NIXPKGS_LIB` names a checkout of nix-community/nixpkgs.lib, which two workloads need. An
//! argument selects the rows whose names contain it.

#[path = "eval/source.rs"]
mod source;
mod support;

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::{Figures, Peer, Run, folder, is_chosen, judge, store};

const TIME_TARGET: f64 = 0.7;
const MEMORY_TARGET: f64 = 1.25;
const START_TARGET_MS: f64 = 5.0;
const RUNS: usize = 5;

#[derive(Clone, Copy, PartialEq)]
enum Input {
    /// A file of `tests/benches/eval` that takes `size`.
    File(&'static str),
    /// Likewise, but what it makes is written to a store that starts empty.
    Writing(&'static str),
    /// Likewise, and it takes `lib`.
    WithLibrary(&'static str),
    /// The tests of nixpkgs.lib, which have one size.
    LibraryTests,
    /// So many bytes of source text.
    Source,
}

/// The name, the input and the size of each workload.
const WORKLOADS: [(&str, Input, usize); 9] = [
    ("misc.nix", Input::LibraryTests, 1),
    ("module system", Input::WithLibrary("modules.nix"), 4_000),
    ("derivations, read-only", Input::File("derivations.nix"), 10_000),
    ("derivations, written", Input::Writing("derivations.nix"), 10_000),
    ("parsing", Input::Source, 20_000_000),
    ("recursion", Input::File("recursion.nix"), 100),
    ("attribute sets", Input::File("sets.nix"), 50_000),
    ("strings", Input::File("strings.nix"), 50_000),
    ("lists", Input::File("lists.nix"), 200_000),
];

struct Bench {
    nix: Peer,
    library: Option<PathBuf>,
    /// Holds the stores of both sides.
    work: PathBuf,
}

fn main() {
    let library = std::env::var_os("NIXPKGS_LIB").map(|checkout| {
        Path::new(&checkout).join("lib").canonicalize().expect("NIXPKGS_LIB must hold lib/")
    });
    let bench = Bench { nix: Peer::new("nix-bin"), library, work: folder().join("eval") };
    store_core::files::remove(&bench.work).unwrap();
    store_core::files::create_folder(&bench.work).unwrap();
    if is_chosen("start") {
        bench.start();
    }
    if is_chosen("loop") {
        bench.long_loop();
    }
    for (name, input, size) in WORKLOADS.into_iter().filter(|(name, ..)| is_chosen(name)) {
        bench.workload(name, input, size);
    }
    store_core::files::remove(&bench.work).unwrap();
}

impl Bench {
    fn start(&self) {
        let [ours, _] = self.compare("start", &["-E".into(), "1".into()], false, 51);
        judge("  time in ms", ours.time.median() * 1000.0, START_TARGET_MS);
    }

    /// The loop keeps nothing, so ten times the steps should take no more memory.
    fn long_loop(&self) {
        let [short, long] = [1_000_000, 10_000_000].map(|steps| {
            let arguments = self.arguments(Input::File("loop.nix"), steps).unwrap();
            let [ours, _] = self.compare(&format!("loop, {steps}"), &arguments, false, 1);
            ours.memory
        });
        judge("  memory at ten times the steps, as a ratio", long / short, MEMORY_TARGET);

        let arguments = self.arguments(Input::File("countdown.nix"), 10_000_000).unwrap();
        let run = Run::of(self.ours(&self.work.join("store"), false).args(arguments), &self.work);
        assert_eq!(run.output.trim_end(), (1..=10_000_000).sum::<u64>().to_string());
        println!("loop by recursion, 10000000\n  store {}", Figures::of(&[run]));
    }

    fn workload(&self, name: &str, input: Input, size: usize) {
        let writes = matches!(input, Input::Writing(_));
        let measure = |size, runs| {
            let arguments = self.arguments(input, size)?;
            let [ours, theirs] = self.compare(&format!("{name}, {size}"), &arguments, writes, runs);
            judge("  time over Nix's", ours.time.median() / theirs.time.median(), TIME_TARGET);
            judge("  memory over Nix's", ours.memory / theirs.memory, MEMORY_TARGET);
            Some([ours, theirs])
        };
        let Some(small) = measure(size, if writes { 3 } else { RUNS }) else {
            return println!("{name}: NOT RUN, since NIXPKGS_LIB names no checkout of nixpkgs.lib");
        };
        // A single run would also time how a virtual machine's host first provides the memory.
        if input != Input::LibraryTests
            && let Some(large) = measure(10 * size, if writes { 1 } else { RUNS })
        {
            for (side, (small, large)) in ["store", "Nix"].iter().zip(small.iter().zip(large)) {
                let (time, memory) =
                    (large.time.median() / small.time.median(), large.memory / small.memory);
                println!("  {side} grows {time:.1} times in time and {memory:.1} times in memory");
            }
        }
    }

    /// `None` if the input needs the library, and there is none.
    fn arguments(&self, input: Input, size: usize) -> Option<Vec<String>> {
        let text = |path: PathBuf| path.to_str().unwrap().to_owned();
        let sized = |file| {
            let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/benches/eval").join(file);
            vec![text(file), "--arg".into(), "size".into(), size.to_string()]
        };
        Some(match input {
            Input::File(file) | Input::Writing(file) => sized(file),
            Input::WithLibrary(file) => {
                let library = ["--argstr".into(), "library".into(), text(self.library.clone()?)];
                [sized(file), library.into()].concat()
            }
            Input::LibraryTests => vec![text(self.library.as_ref()?.join("tests/misc.nix"))],
            Input::Source => vec![text(source::write(&self.work.join("source"), size))],
        })
    }

    /// Runs the two in turn, and checks that they print the same.
    fn compare(&self, name: &str, arguments: &[String], writes: bool, runs: usize) -> [Figures; 2] {
        let pairs = (0..runs).map(|_| {
            let (ours, theirs) = (self.work.join("store"), self.work.join("nix"));
            let [ours, theirs] =
                [(self.ours(&ours, writes), ours), (self.theirs(&theirs, writes), theirs)].map(
                    |(mut command, root)| {
                        if writes {
                            store_core::files::remove(&root).unwrap();
                            store_core::files::sync_file_system(&self.work).unwrap();
                        }
                        Run::of(command.args(arguments), &self.work)
                    },
                );
            assert_eq!(ours.output, theirs.output, "{name}");
            (ours, theirs)
        });
        let (ours, theirs): (Vec<_>, Vec<_>) = pairs.unzip();
        let [ours, theirs] = [ours, theirs].map(|runs| Figures::of(&runs));
        println!("{name}\n  store {ours}\n  Nix   {theirs}");
        [ours, theirs]
    }

    fn ours(&self, root: &Path, writes: bool) -> Command {
        let mut command = store(&["eval"]);
        command.args((!writes).then_some("--read-only")).env("STORE_ROOT", root);
        command
    }

    fn theirs(&self, root: &Path, writes: bool) -> Command {
        let mut command = self.nix.command("usr/bin/nix-instantiate");
        command.args(["--eval", "--strict", "--store"]).arg(root);
        command.args(writes.then_some("--read-write-mode"));
        command.env("NIX_CONF_DIR", &self.work).env("NIX_CONFIG", "build-users-group =");
        command.env("NIX_STATE_DIR", self.work.join("state")).env("HOME", &self.work);
        command
    }
}
