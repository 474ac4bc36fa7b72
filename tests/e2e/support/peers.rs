//! Other people's clients and servers, and servers that end with a test.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::net::{TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::Mutex;

use rustix::process::{Pid, Signal, kill_process_group};

use super::{Project, Run, eventually};

/// A server and all that it has started, until this is dropped.
pub(crate) struct Daemon {
    child: Child,
    log: PathBuf,
}

/// Returns the path of a third-party program, and installs the program first if necessary.
///
/// `path` starts with `python` or `conda`, which are the two sources that `scripts/peers` has.
pub(crate) fn peer(path: &str) -> PathBuf {
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join("peers");
    let source = path.split('/').next().unwrap();
    let mut install = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/peers"));
    Run::of(install.arg(&directory).arg(source)).succeeds();
    directory.join(path)
}

/// For a server that cannot choose one itself.
pub(crate) fn free_port() -> u16 {
    static GIVEN: Mutex<BTreeSet<u16>> = Mutex::new(BTreeSet::new());
    // The kernel gives none below 32768 to the clients and servers of other tests.
    let start = 10_000 + (std::process::id() % 100) as u16 * 200;
    let is_free = |port: &u16| TcpListener::bind(("127.0.0.1", *port)).is_ok();
    (start..).filter(|port| GIVEN.lock().unwrap().insert(*port)).find(is_free).unwrap()
}

impl Daemon {
    /// All that it prints goes to the new file `log`.
    pub(crate) fn start(command: &mut Command, log: PathBuf) -> Self {
        let file = File::create(&log).unwrap();
        command.stdout(file.try_clone().unwrap()).stderr(file).process_group(0);
        Self { child: command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}")), log }
    }

    pub(crate) fn id(&self) -> u32 {
        self.child.id()
    }

    pub(crate) fn said(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap()).into_owned()
    }

    #[track_caller]
    pub(crate) fn until(&mut self, what: &str, mut holds: impl FnMut(&Self) -> bool) {
        eventually(what, || {
            let has_ended = self.child.try_wait().unwrap().is_some();
            holds(self) || has_ended && panic!("it has ended before {what}:\n{}", self.said())
        });
    }

    pub(crate) fn listening(mut self, port: u16) -> Self {
        self.until("it listens", |_| TcpStream::connect(("127.0.0.1", port)).is_ok());
        self
    }

    pub(crate) fn signal(&self, signal: Signal) {
        let _ = kill_process_group(Pid::from_child(&self.child), signal);
    }

    pub(crate) fn status(&mut self) -> Option<i32> {
        eventually("it ends", || self.child.try_wait().unwrap().is_some());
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
                "{} ends:{}",
                self.log.display(),
                store_builder::tail(self.said().as_bytes())
            );
        }
    }
}

impl Project {
    /// Runs `store serve` on this project's store, and returns its URL. Unless `flags` name a token
    /// file, anybody may read, and the token `w` may write.
    pub(crate) fn serve(&self, flags: &[&str]) -> (Daemon, String) {
        let tokens = self.home().join("serve-tokens");
        let mut flags = [&["--root", self.root.to_str().unwrap()], flags].concat();
        if !flags.contains(&"--token-file") {
            fs::write(&tokens, "write w\nread r\n").unwrap();
            flags.extend(["--token-file", tokens.to_str().unwrap(), "--public-reads"]);
        }
        self.serve_with_only(&flags)
    }

    /// Runs `store serve` on a free port with no other flags than these, and returns its URL.
    pub(crate) fn serve_with_only(&self, flags: &[&str]) -> (Daemon, String) {
        let mut command = self.command(&[&["serve", "--listen", "127.0.0.1:0"], flags].concat());
        let mut daemon = Daemon::start(&mut command, self.home().join("serve.log"));
        let url = |it: &Daemon| {
            it.said()
                .split_inclusive('\n')
                .find(|it| it.starts_with("http://") && it.ends_with('\n'))
                .map(|it| it.trim().to_owned())
        };
        daemon.until("it serves", |it| url(it).is_some());
        let url = url(&daemon).unwrap();
        (daemon, url)
    }

    /// The public key of this project's store.
    pub(crate) fn key(&self) -> String {
        self.store(&["key"]).succeeds().stdout.trim().to_owned()
    }
}
