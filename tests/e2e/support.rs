//! A folder to run `store` in, and what it printed.

mod fixture;
mod gateway;
mod nix;
mod peers;
mod server;
mod terminal;
mod tracer;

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
pub(crate) use self::peers::{Daemon, free_port, peer};
pub(crate) use self::server::{Server, tls_settings};
pub(crate) use self::terminal::Terminal;
pub(crate) use self::tracer::run_until;

pub(crate) const STORE: &str = env!("CARGO_BIN_EXE_store");
/// The user ID and group ID of the user `nobody`.
pub(crate) const NOBODY: u32 = 65534;
/// A mirror on which nothing listens.
pub(crate) const DEAD_MIRROR: &str = "http://127.0.0.1:1/debian";

/// A user's project. Its path has a space and an accent, as people's do.
pub(crate) struct Project {
    top: tempfile::TempDir,
    pub folder: PathBuf,
    pub root: PathBuf,
    offline: bool,
}

pub(crate) struct Run {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Project {
    /// With an empty store of its own, and no mirror that answers.
    pub(crate) fn empty() -> Self {
        let top = tempfile::Builder::new().prefix("store test é ").tempdir().unwrap();
        fs::set_permissions(top.path(), fs::Permissions::from_mode(0o755)).unwrap();
        let folder = top.path().canonicalize().unwrap().join("project");
        fs::create_dir(&folder).unwrap();
        Self { root: folder.with_file_name("root"), top, folder, offline: false }
    }

    /// Offline, with the store that all such projects share, and a lock for its packages.
    pub(crate) fn with_packages() -> Self {
        let mut project = Self::empty();
        fs::copy(&fixture().lock, project.path("store.lock")).unwrap();
        (project.root, project.offline) = (fixture().root.clone(), true);
        project
    }

    /// Offline, with a store of its own that holds just enough for `pkgs.runCommand`. Its files are
    /// hard links to the shared store's, so only what a test has added may be written to.
    pub(crate) fn with_own_base() -> Self {
        let mut project = Self::with_packages();
        project.root = project.folder.with_file_name("root");
        let mut copy = Command::new("cp");
        Run::of(copy.arg("-al").arg(fixture::base_store()).arg(&project.root)).succeeds();
        // A record's time says when its object was last used, so other tests must not share the file.
        let records = fixture::base_store().join("records");
        let mut copy = Command::new("cp");
        Run::of(copy.args(["-a", "--remove-destination"]).arg(records).arg(&project.root))
            .succeeds();
        project
    }

    /// May use loopback. No mirror answers.
    pub(crate) fn online(mut self) -> Self {
        self.offline = false;
        self
    }

    /// The folder above the project, which is also the user's home.
    pub(crate) fn home(&self) -> &Path {
        self.top.path()
    }

    pub(crate) fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.join(name)
    }

    pub(crate) fn write(&self, name: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> &Self {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
        self
    }

    pub(crate) fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(name)).expect(name)).into_owned()
    }

    pub(crate) fn edit(&self, name: &str, from: &str, to: &str) {
        let text = self.read(name);
        assert!(text.contains(from), "{name} does not have {from}");
        self.write(name, text.replace(from, to));
    }

    pub(crate) fn copy_example(&self, name: &str) {
        let example = Path::new(env!("CARGO_MANIFEST_DIR")).join("examples").join(name);
        let mut copy = Command::new("cp");
        copy.arg("-R").args(fs::read_dir(example).unwrap().flatten().filter_map(|entry| {
            ["store.lock", "result"]
                .iter()
                .all(|own| entry.file_name() != *own)
                .then(|| entry.path())
        }));
        assert!(copy.arg(&self.folder).status().unwrap().success());
    }

    /// Any program, in the project and in a cleared environment.
    pub(crate) fn program(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.folder).stdin(Stdio::null()).env_clear();
        command.env("PATH", "/usr/bin:/bin").env("HOME", self.home()).env("STORE_ROOT", &self.root);
        if !self.offline {
            command.env("STORE_MIRRORS", DEAD_MIRROR);
        }
        command
    }

    /// Runs a script that has to succeed, in which Git can commit, and returns what it printed.
    pub(crate) fn shell(&self, script: &str) -> String {
        let mut shell = self.program("sh");
        for (role, date) in [("AUTHOR", "1600000000 +0000"), ("COMMITTER", "1700000000 +0200")] {
            shell.env(format!("GIT_{role}_NAME"), "Ada").env(format!("GIT_{role}_DATE"), date);
        }
        Run::of(shell.env("EMAIL", "ada@example.invalid").args(["-ec", script])).succeeds().stdout
    }

    /// Writes `authority.pem`, which has signed `server.pem` for loopback, and `stranger.pem`.
    pub(crate) fn make_certificates(&self) {
        self.shell(
            "new() { n=$1; shift; openssl req -x509 -newkey ed25519 -nodes -subj /CN=$n \
                -keyout $n.key -out $n.pem \"$@\"; }
            new authority; new stranger
            new server -CA authority.pem -CAkey authority.key -addext subjectAltName=IP:127.0.0.1 \
                -addext basicConstraints=CA:FALSE
            cat server.key >> server.pem",
        );
    }

    pub(crate) fn command(&self, args: &[&str]) -> Command {
        let mut command = self.program(STORE);
        command.args(self.offline.then_some("--offline")).args(args);
        command
    }

    pub(crate) fn store(&self, args: &[&str]) -> Run {
        Run::of(&mut self.command(args))
    }

    /// Sends `signal` once standard error has a line with `cue`, and checks that `store` dies of it.
    pub(crate) fn interrupt(&self, args: &[&str], cue: &str, signal: Signal) -> Run {
        let mut command = self.command(args);
        let mut store = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let (mut said, mut stderr) = (BufReader::new(store.stderr.take().unwrap()), String::new());
        while !stderr.contains(cue) {
            assert!(said.read_line(&mut stderr).unwrap() > 0, "no `{cue}` in:\n{stderr}");
        }
        kill_process(Pid::from_child(&store), signal).unwrap();
        said.read_to_string(&mut stderr).unwrap();
        let output = store.wait_with_output().unwrap();
        assert_eq!(output.status.signal(), Some(signal.as_raw()), "{stderr}");
        Run { status: None, stdout: String::from_utf8(output.stdout).unwrap(), stderr }
    }
}

impl Drop for Project {
    fn drop(&mut self) {
        // A store's folders are read-only.
        let _ = store_core::files::remove(self.top.path());
    }
}

impl Run {
    pub(crate) fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Self {
            status: output.status.code(),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }

    #[track_caller]
    pub(crate) fn succeeds(self) -> Self {
        assert_eq!(self.status, Some(0), "{}{}", self.stdout, self.stderr);
        self
    }

    /// Checks the status, and that standard error has each of `parts`.
    #[track_caller]
    pub(crate) fn fails(self, status: i32, parts: &[&str]) -> Self {
        assert_eq!(self.status, Some(status), "{}{}", self.stdout, self.stderr);
        for part in parts {
            assert!(self.stderr.contains(part), "no `{part}` in:\n{}", self.stderr);
        }
        self
    }

    /// The first line of the result, as a path.
    pub(crate) fn path(&self) -> PathBuf {
        self.stdout.lines().next().expect("nothing was printed").into()
    }

    /// The work that it announced, such as "building greetd".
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

    /// What it has got from caches, having made nothing itself.
    #[track_caller]
    pub(crate) fn fetched(&self) -> Vec<&str> {
        let work = self.work().into_iter().filter(|line| !line.ends_with("list of packages"));
        work.map(|line| line.strip_prefix("fetching ").expect(&self.stderr)).collect()
    }

    pub(crate) fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout)
            .unwrap_or_else(|error| panic!("{error}: {}", self.stdout))
    }
}

/// Fails a test that acts as other users, unless it runs as root.
#[track_caller]
pub(crate) fn require_root() {
    let is_root = rustix::process::geteuid().is_root();
    assert!(is_root, "this test acts as other users, which needs root; run it with scripts/test");
}

/// A number that no earlier run has used, for work that the shared store must not remember.
pub(crate) fn nonce() -> u128 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos()
}

#[track_caller]
pub(crate) fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(120), "it never came true that {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Checks that every object of a store verifies.
#[track_caller]
pub(crate) fn assert_sound(root: &Path) {
    let store = store_core::Store::open_to_look(root).unwrap();
    assert_eq!(store.verify(&store.paths().unwrap(), || ()).unwrap(), []);
}
