//! What the benchmarks share: a store under `target/`, Debian's programs as peers, and figures.

#![allow(dead_code, reason = "each benchmark uses a part of it")]

mod measure;
pub(crate) mod memory;

use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant, SystemTime};

use store_core::Store;

#[allow(unused_imports, reason = "not every benchmark measures memory")]
pub(crate) use self::measure::{Figures, Run};

/// The words after `cargo bench`, without the flags that Cargo adds.
pub(crate) fn arguments() -> Vec<String> {
    std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect()
}

/// Whether its name contains the first argument, if there is one.
pub(crate) fn is_chosen(section: &str) -> bool {
    arguments().first().is_none_or(|word| section.contains(word))
}

/// A number that no earlier run has used, for work that the store must not remember.
pub(crate) fn nonce() -> u128 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos()
}

/// The folder that benchmarks work in. Its store and lock are kept from run to run.
pub(crate) fn folder() -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("bench");
    // It makes the folder a repository, so that no lock above it is taken.
    assert!(Command::new("git").args(["init", "-q"]).arg(&folder).status().unwrap().success());
    folder
}

pub(crate) fn store(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_store"));
    command.args(args).current_dir(folder()).env("STORE_ROOT", folder().join("root"));
    command
}

/// Builds an expression that may use `debian`, the library's recipes, and returns its real path.
pub(crate) fn build(expression: &str) -> PathBuf {
    let expression = format!("let debian = import <store/pkgs/debian.nix>; in {expression}");
    let output =
        store(&["build", "--no-link", "-E", &expression]).stderr(Stdio::inherit()).output();
    let output = output.unwrap();
    assert!(output.status.success(), "cannot build {expression}");
    String::from_utf8(output.stdout).unwrap().trim_end().into()
}

/// The folder that has the files of a root, for the real path that [`build`] has given.
pub(crate) fn laid_out(root: &Path) -> PathBuf {
    let store = Store::open(&folder().join("root")).unwrap();
    store_builder::materialise(&store, &store.split_path(root).unwrap().0).unwrap()
}

/// Debian 13's packages, unpacked with their dependencies.
pub(crate) struct Peer(pub PathBuf);

impl Peer {
    pub(crate) fn new(packages: &str) -> Self {
        Self(build(&format!(r#"debian.tree {{ name = "peer"; packages = "{packages}"; }}"#)))
    }

    /// A program of theirs, by its path in the tree, that runs on Debian's own libraries.
    pub(crate) fn command(&self, program: &str) -> Command {
        let libraries = self.0.join("usr/lib/x86_64-linux-gnu");
        let mut command = Command::new(libraries.join("ld-linux-x86-64.so.2"));
        command.arg("--library-path").arg(libraries).arg(self.0.join(program));
        command
    }

    /// With its own modules and firmware.
    pub(crate) fn qemu(&self) -> Command {
        let mut qemu = self.command("usr/bin/qemu-system-x86_64");
        qemu.env("QEMU_MODULE_DIR", self.0.join("usr/lib/x86_64-linux-gnu/qemu"));
        qemu.arg("-L").arg(self.0.join("usr/share/qemu")).stdin(Stdio::null());
        qemu
    }

    pub(crate) fn virtiofsd(&self, shared: &Path, socket: &Path) -> Command {
        let mut virtiofsd = self.command("usr/libexec/virtiofsd");
        virtiofsd.args(["--sandbox=none", "--cache=always", "--log-level=error", "--shared-dir"]);
        virtiofsd.arg(shared).arg("--socket-path").arg(socket);
        virtiofsd
    }
}

/// The folder of the peers that Debian does not package, which this installs.
pub(crate) fn peers() -> PathBuf {
    let peers = Path::new(env!("CARGO_TARGET_TMPDIR")).join("peers");
    time(
        Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/peers"))
            .arg(&peers)
            .arg("python"),
    );
    peers
}

/// Ends with its owner.
pub(crate) struct Running(pub Child);

impl Running {
    /// Starts a server, and waits until it is ready.
    pub(crate) fn server(command: &mut Command, is_ready: impl Fn() -> bool) -> Self {
        let mut server = Self(command.spawn().unwrap());
        while !is_ready() {
            assert_eq!(server.0.try_wait().unwrap(), None, "{command:?} has ended");
            std::thread::sleep(Duration::from_millis(2));
        }
        server
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// The wall time of a command that has to succeed.
pub(crate) fn time(command: &mut Command) -> Duration {
    let start = Instant::now();
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}:\n{}", String::from_utf8_lossy(&output.stderr));
    start.elapsed()
}

/// Measurements of one thing, in seconds.
pub(crate) struct Samples(Vec<f64>);

impl Samples {
    pub(crate) fn median(&self) -> f64 {
        self.0[self.0.len() / 2]
    }
}

impl FromIterator<Duration> for Samples {
    fn from_iter<I: IntoIterator<Item = Duration>>(times: I) -> Self {
        let mut seconds: Vec<_> = times.into_iter().map(|time| time.as_secs_f64()).collect();
        seconds.sort_by(f64::total_cmp);
        Self(seconds)
    }
}

impl std::fmt::Display for Samples {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (count, least, most) = (self.0.len(), self.0[0], self.0[self.0.len() - 1]);
        write!(f, "{:.3} s (median of {count}; {least:.3} to {most:.3})", self.median())
    }
}

/// Each round times every side once, so that a change in the host's load reaches all alike.
pub(crate) fn in_turn<const N: usize>(
    rounds: usize,
    mut round: impl FnMut() -> [Duration; N],
) -> [Samples; N] {
    let rounds: Vec<_> = (0..rounds).map(|_| round()).collect();
    std::array::from_fn(|side| rounds.iter().map(|round| round[side]).collect())
}

/// Prints a figure beside the most that it may be.
pub(crate) fn judge(what: &str, figure: f64, target: f64) {
    let verdict = if figure <= target { "met" } else { "MISSED" };
    println!("{what}: {figure:.3}, target {target:.3}: {verdict}");
}
