//! A stand-in on loopback for Debian's snapshot service, which keeps every past state of Debian's
//! archives. Tests never contact the real service.
//!
//! The service calls a copy of an archive at one time an *import*. Like the real service, the stand-in
//! behaves as follows:
//!
//! - `archive/ARCHIVE/TIMESTAMP/PATH` is looked up in the last import at or before `TIMESTAMP`, which
//!   may be in the future. The answer is 404 if there is no such import, or if it lacks `PATH`.
//! - A file is redirected to `file/HASH/NAME`. A directory is redirected to its import's timestamp.
//! - An archive is imported some hours after the date in its release file.
//! - A client that asks too often gets the status 429, with the header `Retry-After`.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, mem, thread};

use parking_lot::Mutex;

use super::server::Response;
use super::{Run, Server, fixture};

/// The time from the date of a release file to its import, as `date` reads it.
const IMPORT_DELAY: &str = "5 hours";

/// A running stand-in.
pub(crate) struct SnapshotService {
    /// The value for `STORE_ARCHIVE`.
    pub url: String,
    state: Arc<Mutex<State>>,
}

/// A request that the stand-in has answered.
pub(crate) struct LoggedRequest {
    /// The decoded path, without the leading slash.
    pub path: String,
    pub status: u16,
    pub time: Instant,
}

#[derive(Default)]
struct State {
    /// For each archive, the directories of its imports by their timestamps.
    imports: HashMap<String, BTreeMap<String, PathBuf>>,
    /// The files that clients have been redirected to, by the hash in the redirect.
    files: HashMap<String, PathBuf>,
    /// How long each answer takes.
    latency: Duration,
    /// The number of seconds for which the next request is told to wait.
    retry_after: Option<u64>,
    log: Vec<LoggedRequest>,
    requests_in_flight: usize,
    peak_requests: usize,
}

impl SnapshotService {
    /// Starts an HTTP server that has no imports yet.
    pub(crate) fn new() -> Self {
        Self::start(None)
    }

    /// Like [`Self::new`], for HTTPS. `identity` is a PEM file with a certificate and its private key.
    pub(crate) fn with_tls(identity: &Path) -> Self {
        Self::start(Some(identity))
    }

    fn start(identity: Option<&Path>) -> Self {
        let state = Arc::new(Mutex::new(State::default()));
        let shared = state.clone();
        let server =
            Server::custom(identity, move |request| serve(&shared, request.decoded_path()));
        Self { url: server.url, state }
    }

    /// Imports `directory`, which holds `dists` and `pool`, and is named after its archive. A release
    /// file that is only a few hours old is imported now, so that every import is available at once.
    pub(crate) fn import(&self, directory: &Path) {
        let archive = directory.file_name().unwrap().to_str().unwrap();
        let suite = archive.replace("debian", "trixie");
        let release = fs::read_to_string(directory.join(format!("dists/{suite}/InRelease")));
        let release = release.unwrap();
        let date = release.lines().find_map(|line| line.strip_prefix("Date: ")).unwrap();
        let time = timestamp(&format!("{date} {IMPORT_DELAY}")).min(timestamp("now"));
        let mut state = self.state.lock();
        state.imports.entry(archive.to_owned()).or_default().insert(time, directory.to_owned());
    }

    /// Imports the copy of Debian's real archives that all tests share.
    pub(crate) fn import_fixture(&self) {
        self.import_mirror(&fixture().mirror);
    }

    /// Imports each archive in a copy of a mirror.
    pub(crate) fn import_mirror(&self, mirror: &Path) {
        for archive in ["debian", "debian-security"] {
            let directory = mirror.join(archive);
            if directory.exists() {
                self.import(&directory);
            }
        }
    }

    /// Refuses the next request, and tells the client to wait for `seconds`. From now on the stand-in
    /// also answers slowly, so that requests overlap if the client lets them.
    pub(crate) fn limit_rate(&self, seconds: u64) {
        let mut state = self.state.lock();
        state.retry_after = Some(seconds);
        state.latency = Duration::from_millis(20);
    }

    /// Returns the requests since the previous call, in the order in which they were answered.
    pub(crate) fn take_requests(&self) -> Vec<LoggedRequest> {
        mem::take(&mut self.state.lock().log)
    }

    /// Returns the largest number of requests that have been in flight at once.
    pub(crate) fn peak_requests(&self) -> usize {
        self.state.lock().peak_requests
    }
}

/// Converts anything that `date -d` understands to a timestamp such as `20250809T093000Z`. Timestamps
/// sort in the order of time.
pub(crate) fn timestamp(time: &str) -> String {
    let run = Run::of(Command::new("date").args(["-u", "-d", time, "+%Y%m%dT%H%M%SZ"]));
    run.succeeds().stdout.trim_end().to_owned()
}

/// Answers one request, and records it.
fn serve(shared: &Mutex<State>, path: String) -> Response {
    let latency = {
        let mut state = shared.lock();
        state.requests_in_flight += 1;
        state.peak_requests = state.peak_requests.max(state.requests_in_flight);
        state.latency
    };
    thread::sleep(latency);

    let mut state = shared.lock();
    let (head, body) = match state.retry_after.take() {
        Some(seconds) => (format!("429 Too Many Requests\r\nRetry-After: {seconds}"), Vec::new()),
        None => state.look_up(&path).unwrap_or_else(|| ("404 Not Found".into(), Vec::new())),
    };
    let status = head[..3].parse().unwrap();
    state.log.push(LoggedRequest { path, status, time: Instant::now() });
    state.requests_in_flight -= 1;
    (head, body)
}

impl State {
    /// Returns the response for `path`, or `None` for a 404.
    fn look_up(&mut self, path: &str) -> Option<Response> {
        match path.splitn(4, '/').collect::<Vec<_>>()[..] {
            ["archive", archive, time, path] => self.redirect(archive, time, path),
            ["file", hash] | ["file", hash, _] => {
                Some(("200 OK".into(), fs::read(self.files.get(hash)?).ok()?))
            }
            _ => None,
        }
    }

    fn redirect(&mut self, archive: &str, time: &str, path: &str) -> Option<Response> {
        if time.replace(|c: char| c.is_ascii_digit(), "0") != "00000000T000000Z" {
            return None;
        }
        let (import_time, directory) =
            self.imports.get(archive)?.range(..=time.to_owned()).next_back()?;
        let file = directory.join(path);
        if file.metadata().ok()?.is_dir() {
            if import_time == time {
                return Some(("200 OK".into(), b"<html>A list of files</html>".to_vec()));
            }
            let location = format!("/archive/{archive}/{import_time}/{path}");
            return Some((format!("301 Moved Permanently\r\nLocation: {location}"), Vec::new()));
        }
        // The real hash is the SHA-1 of the contents. No client computes it, and hashing the path is faster.
        let hash = blake3::hash(file.as_os_str().as_encoded_bytes()).to_hex()[..40].to_owned();
        let name = path.rsplit('/').next()?.replace('+', "%2B");
        let head = format!("302 Found\r\nLocation: /file/{hash}/{name}");
        self.files.insert(hash, file);
        Some((head, Vec::new()))
    }
}
