//! Helpers that all end-to-end tests share.
//!
//! A test creates a [`Project`], which is a temporary directory with a store directory and a home
//! directory. It runs the `store` binary there, and checks the resulting [`Run`].
//!
//! Installing Debian packages is slow, so most tests use one *shared store*, which [`fixture()`]
//! prepares and which also lasts from one test run to the next.

mod fixture;
mod gateway;
mod nix;
mod peers;
mod server;
mod snapshot_service;
mod terminal;
mod tracer;
mod unpacked;

use std::ffi::OsStr;
use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant, SystemTime};

use rustix::process::{Pid, Signal, kill_process};

pub(crate) use self::fixture::fixture;
pub(crate) use self::gateway::GrpcGateway;
pub(crate) use self::peers::{Daemon, free_port, third_party_program};
pub(crate) use self::server::{Server, tls_settings};
pub(crate) use self::snapshot_service::{SnapshotService, timestamp};
pub(crate) use self::terminal::Terminal;
pub(crate) use self::tracer::kill_at_syscall;
pub(crate) use self::unpacked::UnpackedPackage;

/// The path of the `store` binary under test.
pub(crate) const STORE: &str = env!("CARGO_BIN_EXE_store");
/// The user ID and group ID of the user `nobody`.
pub(crate) const NOBODY: u32 = 65534;
/// The URL of a Debian mirror that refuses every connection.
pub(crate) const DEAD_MIRROR: &str = "http://127.0.0.1:1/debian";
/// Where `store` keeps Debian's package lists, relative to a store directory.
pub(crate) const DEBIAN_CACHE: &str = "cache/debian-trixie";

/// A temporary project directory in which a test runs `store`. It is deleted on drop.
///
/// The path contains a space and an accented letter, because users' paths do too.
pub(crate) struct Project {
    /// The parent of the project directory. Commands get it as `HOME`.
    home: tempfile::TempDir,
    /// The project directory, which is the working directory of every command.
    pub directory: PathBuf,
    /// The store directory, which commands get as `STORE_ROOT`.
    pub store_directory: PathBuf,
    /// Whether `store` is run with `--offline`.
    offline: bool,
}

/// The exit status and the output of a finished command.
pub(crate) struct Run {
    /// The exit code, or `None` if a signal killed the command.
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Project {
    /// Creates a project with an empty store of its own and no reachable Debian mirror.
    pub(crate) fn empty() -> Self {
        let home = tempfile::Builder::new().prefix("store test é ").tempdir().unwrap();
        fs::set_permissions(home.path(), fs::Permissions::from_mode(0o755)).unwrap();
        let directory = home.path().canonicalize().unwrap().join("project");
        fs::create_dir(&directory).unwrap();
        Self { store_directory: directory.with_file_name("root"), home, directory, offline: false }
    }

    /// Creates an offline project that uses the shared store, which holds the Debian packages that
    /// `support/packages.nix` names. The project gets a `store.lock` that pins those packages.
    pub(crate) fn with_packages() -> Self {
        let mut project = Self::empty();
        fs::copy(&fixture().lock, project.path("store.lock")).unwrap();
        (project.store_directory, project.offline) = (fixture().store_directory.clone(), true);
        project
    }

    /// Creates an offline project with a private store that holds just enough for
    /// `pkgs.runCommand`.
    ///
    /// The store's files are hard links that other tests share, so a test may modify only the files
    /// that it has added itself.
    pub(crate) fn with_own_base() -> Self {
        let mut project = Self::with_packages();
        project.store_directory = project.directory.with_file_name("root");
        let mut copy = Command::new("cp");
        Run::of(copy.arg("-al").arg(fixture::base_store()).arg(&project.store_directory))
            .succeeds();
        // A record is the file that holds a store object's metadata. Its modification time says
        // when the object was last used, so each test needs real copies of the records.
        let records = fixture::base_store().join("records");
        let mut copy = Command::new("cp");
        Run::of(
            copy.args(["-a", "--remove-destination"]).arg(records).arg(&project.store_directory),
        )
        .succeeds();
        project
    }

    /// Stops passing `--offline`, so that `store` can reach servers on loopback. The Debian mirror
    /// stays unreachable.
    pub(crate) fn online(mut self) -> Self {
        self.offline = false;
        // Of the projects with a store of their own, only those from `with_own_base` have this
        // directory already.
        let has_used_packages = self.store_directory.join(DEBIAN_CACHE).exists();
        if has_used_packages && self.store_directory != fixture().store_directory {
            self.copy_package_names();
        }
        self
    }

    /// Gives the project's own store, which must exist, the shared store's list of Debian's package
    /// names. Without that list, every online command that evaluates `pkgs` first spends seconds
    /// on trying to download it from the unreachable mirror.
    pub(crate) fn copy_package_names(&self) {
        let directory = self.store_directory.join(DEBIAN_CACHE);
        fs::create_dir_all(&directory).unwrap();
        let names = fixture().store_directory.join(DEBIAN_CACHE).join("listing");
        fs::copy(names, directory.join("listing")).unwrap();
    }

    /// Returns the home directory, which is the parent of the project directory.
    pub(crate) fn home(&self) -> &Path {
        self.home.path()
    }

    /// Resolves `name` against the project directory.
    pub(crate) fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.directory.join(name)
    }

    /// Writes a file in the project, and creates its parent directories.
    pub(crate) fn write(&self, name: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> &Self {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
        self
    }

    /// Reads a file in the project. Invalid UTF-8 is replaced.
    pub(crate) fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(name)).expect(name)).into_owned()
    }

    /// Replaces every occurrence of `from` in a file with `to`. Panics if there is none.
    pub(crate) fn edit(&self, name: &str, from: &str, to: &str) {
        let text = self.read(name);
        assert!(text.contains(from), "{name} does not have {from}");
        self.write(name, text.replace(from, to));
    }

    /// Copies `examples/NAME` into the project, without the example's `store.lock` and `result`.
    pub(crate) fn copy_example(&self, name: &str) {
        let example = Path::new(env!("CARGO_MANIFEST_DIR")).join("examples").join(name);
        let mut copy = Command::new("cp");
        copy.arg("-R");
        for entry in fs::read_dir(example).unwrap().flatten() {
            let is_generated = entry.file_name() == "store.lock" || entry.file_name() == "result";
            if !is_generated {
                copy.arg(entry.path());
            }
        }
        assert!(copy.arg(&self.directory).status().unwrap().success());
    }

    /// Prepares to run any program in the project directory, with a minimal environment.
    pub(crate) fn program(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.directory).stdin(Stdio::null()).env_clear();
        command
            .env("PATH", "/usr/bin:/bin")
            .env("HOME", self.home())
            .env("STORE_ROOT", &self.store_directory)
            // Nothing may be evicted from the shared store, even if the disk is nearly full.
            .env("STORE_MAX_SIZE", "0")
            .env("STORE_ARCHIVE", "");
        if !self.offline {
            command.env("STORE_MIRRORS", DEAD_MIRROR);
        }
        command
    }

    /// Runs a shell script that must succeed, and returns its standard output. Git gets a fixed
    /// author and fixed dates, so that the script can make reproducible commits.
    pub(crate) fn shell(&self, script: &str) -> String {
        let mut shell = self.program("sh");
        for (role, date) in [("AUTHOR", "1600000000 +0000"), ("COMMITTER", "1700000000 +0200")] {
            shell.env(format!("GIT_{role}_NAME"), "Ada").env(format!("GIT_{role}_DATE"), date);
        }
        Run::of(shell.env("EMAIL", "ada@example.invalid").args(["-ec", script])).succeeds().stdout
    }

    /// Writes three TLS certificates into the project:
    ///
    /// `authority.pem` is a certificate authority. `server.pem` is signed by that authority for
    /// 127.0.0.1, and includes its private key. `stranger.pem` is an unrelated authority.
    pub(crate) fn make_certificates(&self) {
        self.make_certificates_for("IP:127.0.0.1");
    }

    /// Like [`Self::make_certificates`], for a server with another name, such as `DNS:localhost`.
    pub(crate) fn make_certificates_for(&self, server_name: &str) {
        self.shell(&format!(
            "new() {{ n=$1; shift; openssl req -x509 -newkey ed25519 -nodes -subj /CN=$n \
                -keyout $n.key -out $n.pem \"$@\"; }}
            new authority -addext keyUsage=keyCertSign; new stranger
            new server -CA authority.pem -CAkey authority.key -addext subjectAltName={server_name} \
                -addext basicConstraints=CA:FALSE
            cat server.key >> server.pem",
        ));
    }

    /// Prepares to run `store` with `args`.
    pub(crate) fn command(&self, args: &[&str]) -> Command {
        let mut command = self.program(STORE);
        if self.offline {
            command.arg("--offline");
        }
        command.args(args);
        command
    }

    /// Runs `store` with `args`, and waits for it to exit.
    pub(crate) fn store(&self, args: &[&str]) -> Run {
        Run::of(&mut self.command(args))
    }

    /// Runs `store`, sends it `signal` as soon as its standard error contains `cue`, and asserts
    /// that the signal kills it.
    pub(crate) fn interrupt(&self, args: &[&str], cue: &str, signal: Signal) -> Run {
        let mut command = self.command(args);
        let mut store = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut reader = BufReader::new(store.stderr.take().unwrap());
        let mut stderr = String::new();
        while !stderr.contains(cue) {
            assert!(reader.read_line(&mut stderr).unwrap() > 0, "no `{cue}` in:\n{stderr}");
        }
        kill_process(Pid::from_child(&store), signal).unwrap();
        reader.read_to_string(&mut stderr).unwrap();
        let output = store.wait_with_output().unwrap();
        assert_eq!(output.status.signal(), Some(signal.as_raw()), "{stderr}");
        Run { status: None, stdout: String::from_utf8(output.stdout).unwrap(), stderr }
    }
}

impl Drop for Project {
    fn drop(&mut self) {
        // `TempDir` cannot delete a store, because the store's directories are read-only.
        let _ = store_core::files::remove(self.home.path());
    }
}

impl Run {
    /// Runs `command` to its end, and captures its output.
    pub(crate) fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Self {
            status: output.status.code(),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }

    /// Asserts that the exit code is 0.
    #[track_caller]
    pub(crate) fn succeeds(self) -> Self {
        assert_eq!(self.status, Some(0), "{}{}", self.stdout, self.stderr);
        self
    }

    /// Asserts that the exit code is `status`, and that standard error contains each of `parts`.
    /// Tests also pass a `status` of 0, to check the warnings of a successful command.
    #[track_caller]
    pub(crate) fn fails(self, status: i32, parts: &[&str]) -> Self {
        assert_eq!(self.status, Some(status), "{}{}", self.stdout, self.stderr);
        for part in parts {
            assert!(self.stderr.contains(part), "no `{part}` in:\n{}", self.stderr);
        }
        self
    }

    /// Returns the first line of standard output as a path.
    pub(crate) fn path(&self) -> PathBuf {
        self.stdout.lines().next().expect("nothing was printed").into()
    }

    /// Returns the progress lines on standard error that announce work, such as "building greetd".
    pub(crate) fn work(&self) -> Vec<&str> {
        let verbs = [
            "downloading ",
            "fetching ",
            "pinning ",
            "unpacking ",
            "installing ",
            "building ",
            "testing ",
        ];
        self.stderr.lines().filter(|line| verbs.iter().any(|verb| line.starts_with(verb))).collect()
    }

    /// Returns the names of the objects that were fetched from binary caches. Panics if the command
    /// did any other work, apart from downloading Debian's list of packages.
    #[track_caller]
    pub(crate) fn fetched(&self) -> Vec<&str> {
        let work = self.work().into_iter().filter(|line| !line.ends_with("list of packages"));
        work.map(|line| line.strip_prefix("fetching ").expect(&self.stderr)).collect()
    }

    /// Parses standard output as JSON.
    pub(crate) fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout)
            .unwrap_or_else(|error| panic!("{error}: {}", self.stdout))
    }
}

/// Panics unless the tests run as the root user. Tests that switch to another user call this first.
#[track_caller]
pub(crate) fn require_root() {
    let is_root = rustix::process::geteuid().is_root();
    assert!(is_root, "this test acts as other users, which needs root; run it with scripts/test");
}

/// Returns a number that no earlier test run has used. A test puts it into a build or a script to
/// avoid a cache hit in the shared store.
pub(crate) fn nonce() -> u128 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos()
}

/// Polls until `condition` returns true, and panics after two minutes. `what` describes the
/// condition in the panic message. Tests poll because other processes offer no event to wait for.
#[track_caller]
pub(crate) fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(120), "timed out waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Asserts that every object in the store directory `root` passes verification.
#[track_caller]
pub(crate) fn assert_store_verifies(root: &Path) {
    let store = store_core::Store::open_unpinned(root).unwrap();
    assert_eq!(
        store_core::Verifier::new(&store).verify(&store.paths().unwrap(), || ()).unwrap(),
        []
    );
}
