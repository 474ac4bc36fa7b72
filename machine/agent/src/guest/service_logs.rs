//! Sends the host what services append to their log files, such as `/var/log/postgresql/*.log`, so that the
//! test's report has those logs even if the machine crashes.
//!
//! This module is part of the *agent*, our program that runs inside each machine of a test. It follows the
//! files in the subdirectories that `/var/log` has when the machine boots.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use store_agent::{Event, MAX_CHUNK_SIZE};

use crate::Agent;

const LOG_DIRECTORY: &str = "/var/log";
/// These subdirectories belong to no service, or hold no text.
const IGNORED_DIRECTORIES: [&str; 5] = ["apt", "fsck", "journal", "private", "runit"];
/// The endings of the names of text logs.
const SUFFIXES: [&str; 3] = [".log", "_log", ".err"];
/// After a change, the next is handled only after this pause, so that a busy log costs the machine little.
const BATCH_INTERVAL: Duration = Duration::from_millis(20);

/// Starts following the logs, if there is any directory for them. Nothing that a test checks depends on the
/// logs, so an error only ends the following.
pub(crate) fn follow(agent: &'static Agent) {
    let is_for_service = |entry: &fs::DirEntry| {
        entry.file_type().is_ok_and(|kind| kind.is_dir())
            && !IGNORED_DIRECTORIES.iter().any(|name| entry.file_name() == *name)
    };
    let entries = fs::read_dir(LOG_DIRECTORY).into_iter().flatten().flatten();
    let directories: Vec<_> = entries.filter(is_for_service).map(|entry| entry.path()).collect();
    if !directories.is_empty()
        && let Ok(follower) = LogFollower::new(directories)
    {
        let _ = thread::Builder::new().spawn(move || follower.run(agent));
    }
}

struct LogFollower {
    inotify: rustix::fd::OwnedFd,
    /// The watched directories, by inotify's watch descriptors.
    directories: HashMap<i32, PathBuf>,
    /// How much of each file has been sent, or was there before this boot.
    offsets: HashMap<PathBuf, u64>,
}

impl LogFollower {
    fn new(paths: Vec<PathBuf>) -> io::Result<Self> {
        let inotify = inotify::init(CreateFlags::CLOEXEC)?;
        let mut directories = HashMap::new();
        let mut offsets = HashMap::new();
        for path in paths {
            for file in fs::read_dir(&path)?.flatten() {
                offsets.insert(file.path(), file.metadata()?.len());
            }
            directories.insert(inotify::add_watch(&inotify, &path, WatchFlags::MODIFY)?, path);
        }
        Ok(Self { inotify, directories, offsets })
    }

    fn run(mut self, agent: &Agent) -> io::Result<()> {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut events = inotify::Reader::new(&self.inotify, &mut buffer);
        loop {
            let event = events.next()?;
            if let Some(directory) = self.directories.get(&event.wd())
                && let Some(name) = event.file_name().map(|name| name.to_bytes())
                && SUFFIXES.iter().any(|suffix| name.ends_with(suffix.as_bytes()))
            {
                let path = directory.join(OsStr::from_bytes(name));
                // The file may be gone already.
                let _ = send_new_bytes(agent, &path, self.offsets.entry(path.clone()).or_default());
            }
            if events.is_buffer_empty() {
                thread::sleep(BATCH_INTERVAL);
            }
        }
    }
}

fn send_new_bytes(agent: &Agent, path: &Path, offset: &mut u64) -> io::Result<()> {
    // Opening a FIFO or a device could block, or take data away from its real reader.
    let metadata = fs::symlink_metadata(path)?;
    if !metadata.is_file() {
        return Ok(());
    }
    // A file that has become shorter was truncated or rotated.
    if metadata.len() < *offset {
        *offset = 0;
    }
    let mut file = File::open(path)?;
    file.seek(SeekFrom::Start(*offset))?;
    let name = path.strip_prefix(LOG_DIRECTORY).unwrap_or(path).display().to_string();
    loop {
        let mut bytes = Vec::new();
        if (&file).take(MAX_CHUNK_SIZE as u64).read_to_end(&mut bytes)? == 0 {
            return Ok(());
        }
        *offset += bytes.len() as u64;
        agent.host.send(&Event::ServiceLog { file: name.clone(), bytes });
    }
}
