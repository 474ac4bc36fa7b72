//! Installs third-party programs for the tests, and runs background processes such as `store
//! serve`.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::net::{TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::Mutex;

use rustix::process::{Pid, Signal, kill_process_group};

use super::{Project, Run, eventually};

/// A background process whose output goes to a log file. Dropping it kills its process group.
pub(crate) struct Daemon {
    child: Child,
    log: PathBuf,
}

/// Returns the path of a third-party program, and installs the program first if necessary.
///
/// `path` starts with `python` or `conda`, for a program that `scripts/peers` installs from
/// PyPI or from conda-forge.
pub(crate) fn third_party_program(path: &str) -> PathBuf {
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join("peers");
    let source = path.split('/').next().unwrap();
    let mut install = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/peers"));
    Run::of(install.arg(&directory).arg(source)).succeeds();
    directory.join(path)
}

/// Returns an unused TCP port, for a server that cannot pick one itself. No port is returned twice.
pub(crate) fn free_port() -> u16 {
    static RETURNED_PORTS: Mutex<BTreeSet<u16>> = Mutex::new(BTreeSet::new());
    // The kernel's ephemeral ports start at 32768, so other tests' sockets cannot take these.
    // Each test process starts in one of 100 ranges of 200 ports, chosen by its process ID.
    let start = 10_000 + (std::process::id() % 100) as u16 * 200;
    let is_free = |port: &u16| TcpListener::bind(("127.0.0.1", *port)).is_ok();
    (start..).filter(|port| RETURNED_PORTS.lock().unwrap().insert(*port)).find(is_free).unwrap()
}

impl Daemon {
    /// Starts `command` in a new process group. Both output streams go to the new file `log`.
    pub(crate) fn start(command: &mut Command, log: PathBuf) -> Self {
        let file = File::create(&log).unwrap();
        command.stdout(file.try_clone().unwrap()).stderr(file).process_group(0);
        Self { child: command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}")), log }
    }

    /// Returns the process ID.
    pub(crate) fn id(&self) -> u32 {
        self.child.id()
    }

    /// Returns everything that the process has printed so far.
    pub(crate) fn output(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap()).into_owned()
    }

    /// Waits until `condition` returns true. Panics if the process exits first. `what` describes
    /// the condition in the panic message.
    #[track_caller]
    pub(crate) fn wait_until(&mut self, what: &str, mut condition: impl FnMut(&Self) -> bool) {
        eventually(what, || {
            let has_ended = self.child.try_wait().unwrap().is_some();
            if condition(self) {
                return true;
            }
            assert!(!has_ended, "the process exited before {what}:\n{}", self.output());
            false
        });
    }

    /// Waits until `port` on loopback accepts connections.
    pub(crate) fn listening(mut self, port: u16) -> Self {
        self.wait_until("the server listens", |_| TcpStream::connect(("127.0.0.1", port)).is_ok());
        self
    }

    /// Sends `signal` to the whole process group.
    pub(crate) fn signal(&self, signal: Signal) {
        let _ = kill_process_group(Pid::from_child(&self.child), signal);
    }

    /// Waits for the process to exit. Returns its exit code, or `None` if a signal killed it.
    pub(crate) fn status(&mut self) -> Option<i32> {
        eventually("the process exits", || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap().code()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if self.child.try_wait().is_ok_and(|status| status.is_none()) {
            self.signal(Signal::KILL);
            let _ = self.child.wait();
        }
        if std::thread::panicking() {
            eprintln!(
                "the end of {}:{}",
                self.log.display(),
                store_builder::log_tail(self.output().as_bytes())
            );
        }
    }
}

impl Project {
    /// Runs `store serve` on this project's store, and returns the process and its URL. Unless
    /// `flags` name a token file, anybody may read, and the token `w` may write.
    pub(crate) fn serve(&self, flags: &[&str]) -> (Daemon, String) {
        let tokens = self.home().join("serve-tokens");
        let mut flags = [&["--root", self.store_directory.to_str().unwrap()], flags].concat();
        if !flags.contains(&"--token-file") {
            fs::write(&tokens, "write w\nread r\n").unwrap();
            flags.extend(["--token-file", tokens.to_str().unwrap(), "--public-reads"]);
        }
        self.serve_with_only(&flags)
    }

    /// Runs `store serve` on a free port with only the given flags, and returns the process and its
    /// URL.
    pub(crate) fn serve_with_only(&self, flags: &[&str]) -> (Daemon, String) {
        let mut command = self.command(&[&["serve", "--listen", "127.0.0.1:0"], flags].concat());
        let mut daemon = Daemon::start(&mut command, self.home().join("serve.log"));
        let printed_url = |server: &Daemon| {
            server
                .output()
                .split_inclusive('\n')
                .find(|line| line.starts_with("http://") && line.ends_with('\n'))
                .map(|line| line.trim().to_owned())
        };
        daemon.wait_until("the server prints its URL", |server| printed_url(server).is_some());
        let url = printed_url(&daemon).unwrap();
        (daemon, url)
    }

    /// Returns the public signing key of this project's store.
    pub(crate) fn key(&self) -> String {
        self.store(&["key"]).succeeds().stdout.trim().to_owned()
    }
}
