//! Measures the time and the peak memory of whole runs of `store eval`, beside `nix-instantiate` of
//! Debian 13's Nix 2.26. The two run alternately and must print the same value.
//!
//! `NIXPKGS_LIB` names a checkout of nix-community/nixpkgs.lib, which two workloads need. An
//! argument selects the workloads whose names contain it.

#[path = "eval/source.rs"]
mod source;
mod support;

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::{
    MeasuredRun, Peer, RunSummary, bench_directory, is_selected, print_figure, store,
};

const RUNS: usize = 5;

/// What a workload evaluates.
#[derive(Clone, Copy, PartialEq)]
enum Input {
    /// A file of `tests/benches/eval` that takes `size`.
    File(&'static str),
    /// A file as for `File`, whose derivations are written to a store that starts empty.
    Writing(&'static str),
    /// A file as for `File`, which also takes the path of nixpkgs.lib as `library`.
    WithLibrary(&'static str),
    /// The tests of nixpkgs.lib, which have one size.
    LibraryTests,
    /// Generated source text, whose length in bytes is the size of the workload.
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

/// What every workload needs.
struct Bench {
    nix: Peer,
    /// The `lib` directory of nixpkgs.lib, if `NIXPKGS_LIB` is set.
    library: Option<PathBuf>,
    /// The scratch directory, which holds the stores of both sides.
    work: PathBuf,
}

fn main() {
    let library = std::env::var_os("NIXPKGS_LIB").map(|checkout| {
        Path::new(&checkout).join("lib").canonicalize().expect("NIXPKGS_LIB must hold lib/")
    });
    let bench = Bench { nix: Peer::new("nix-bin"), library, work: bench_directory().join("eval") };
    store_core::files::remove(&bench.work).unwrap();
    store_core::files::create_directory(&bench.work).unwrap();
    if is_selected("start") {
        bench.start();
    }
    if is_selected("loop") {
        bench.long_loop();
    }
    for (name, input, size) in WORKLOADS.into_iter().filter(|(name, ..)| is_selected(name)) {
        bench.workload(name, input, size);
    }
    store_core::files::remove(&bench.work).unwrap();
}

impl Bench {
    /// Measures the start-up time, by evaluating `1`.
    fn start(&self) {
        self.compare("start", &["-E".into(), "1".into()], false, 51);
    }

    /// Checks that garbage is freed. The loop keeps no values, so ten times the steps should take
    /// no more memory.
    fn long_loop(&self) {
        let [short, long] = [1_000_000, 10_000_000].map(|steps| {
            let arguments = self.arguments(Input::File("loop.nix"), steps).unwrap();
            let [ours, _] = self.compare(&format!("loop, {steps}"), &arguments, false, 1);
            ours.memory
        });
        print_figure("  memory at ten times the steps, as a ratio", long / short);

        let arguments = self.arguments(Input::File("countdown.nix"), 10_000_000).unwrap();
        let run =
            MeasuredRun::of(self.ours(&self.work.join("store"), false).args(arguments), &self.work);
        assert_eq!(run.output.trim_end(), (1..=10_000_000).sum::<u64>().to_string());
        println!("loop by recursion, 10000000\n  store {}", RunSummary::of(&[run]));
    }

    /// Compares both sides on a workload at `size`, and at ten times `size` if its size can vary.
    fn workload(&self, name: &str, input: Input, size: usize) {
        let writes = matches!(input, Input::Writing(_));
        let measure = |size, runs| {
            let arguments = self.arguments(input, size)?;
            let [ours, theirs] = self.compare(&format!("{name}, {size}"), &arguments, writes, runs);
            print_figure("  time, as a ratio to Nix's", ours.time.median() / theirs.time.median());
            print_figure("  memory, as a ratio to Nix's", ours.memory / theirs.memory);
            Some([ours, theirs])
        };
        let Some(small) = measure(size, if writes { 3 } else { RUNS }) else {
            println!("{name}: NOT RUN, since NIXPKGS_LIB names no checkout of nixpkgs.lib");
            return;
        };
        // The large size is run repeatedly too, because in a virtual machine the first run also
        // pays for the hypervisor providing the memory.
        if input != Input::LibraryTests
            && let Some(large) = measure(10 * size, if writes { 1 } else { RUNS })
        {
            for (side, (small, large)) in ["store", "Nix"].iter().zip(small.iter().zip(large)) {
                let time = large.time.median() / small.time.median();
                let memory = large.memory / small.memory;
                println!("  {side} grows {time:.1} times in time and {memory:.1} times in memory");
            }
        }
    }

    /// Returns the arguments that make either side evaluate `input` at `size`, or `None` if the
    /// input needs nixpkgs.lib and there is no checkout.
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

    /// Runs `store` and Nix alternately, checks that they print the same, and prints and returns
    /// their figures. With `writes`, each run writes its derivations to an empty store.
    fn compare(
        &self,
        name: &str,
        arguments: &[String],
        writes: bool,
        runs: usize,
    ) -> [RunSummary; 2] {
        let measure = |mut command: Command, root: &Path| {
            if writes {
                store_core::files::remove(root).unwrap();
                store_core::files::sync_file_system(&self.work).unwrap();
            }
            MeasuredRun::of(command.args(arguments), &self.work)
        };
        let our_root = self.work.join("store");
        let their_root = self.work.join("nix");
        let mut ours = Vec::new();
        let mut theirs = Vec::new();
        for _ in 0..runs {
            let our_command = self.ours(&our_root, writes);
            let their_command = self.theirs(&their_root, writes);
            let our_run = measure(our_command, &our_root);
            let their_run = measure(their_command, &their_root);
            assert_eq!(our_run.output, their_run.output, "{name}");
            ours.push(our_run);
            theirs.push(their_run);
        }
        let [ours, theirs] = [ours, theirs].map(|runs| RunSummary::of(&runs));
        println!("{name}\n  store {ours}\n  Nix   {theirs}");
        [ours, theirs]
    }

    /// Returns a `store eval` command that uses the store directory `root`.
    fn ours(&self, root: &Path, writes: bool) -> Command {
        let mut command = store(&["eval"]);
        if !writes {
            command.arg("--read-only");
        }
        command.env("STORE_ROOT", root);
        command
    }

    /// Returns a `nix-instantiate` command that uses the store directory `root`.
    fn theirs(&self, root: &Path, writes: bool) -> Command {
        let mut command = self.nix.command("usr/bin/nix-instantiate");
        command.args(["--eval", "--strict", "--store"]).arg(root);
        if writes {
            command.arg("--read-write-mode");
        }
        command.env("NIX_CONF_DIR", &self.work).env("NIX_CONFIG", "build-users-group =");
        command.env("NIX_STATE_DIR", self.work.join("state")).env("HOME", &self.work);
        command
    }
}
