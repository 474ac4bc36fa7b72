//! What the host offers: whether it allows sandboxes, which IDs it has, and its kernel's version.

use std::sync::atomic::{AtomicBool, Ordering};

use crate::{Error, Root, Sandbox};

static BORROWS_PROC: AtomicBool = AtomicBool::new(false);

/// Tries whether this host lets the caller make a sandbox.
pub fn check() -> Result<(), Error> {
    // An empty sandbox has nothing to execute, but that is found only after all else has worked.
    match Sandbox::new(Root::Empty, "/nothing").spawn() {
        Ok(_) | Err(Error::Execute { .. }) => Ok(()),
        Err(error) => Err(error),
    }
}

/// Like [`check`], for a caller that has a container to itself.
///
/// A container that hides parts of its `/proc` forbids mounting another. From then on, sandboxes get
/// the caller's, read-only. They see its processes there, and their own by other numbers.
pub fn check_in_container() -> Result<(), Error> {
    check().or_else(|_| {
        BORROWS_PROC.store(true, Ordering::Relaxed);
        check()
    })
}

/// Whether [`check_in_container`] has found that sandboxes cannot mount a `/proc`.
pub(crate) fn borrows_proc() -> bool {
    BORROWS_PROC.load(Ordering::Relaxed)
}

/// Whether the caller's own namespace has these users and groups.
pub fn has_ids(first: u32, count: u32) -> bool {
    ["/proc/self/uid_map", "/proc/self/gid_map"].iter().all(|file| {
        std::fs::read_to_string(file).unwrap_or_default().lines().any(|line| {
            let numbers = Vec::from_iter(line.split_whitespace().flat_map(str::parse::<u64>));
            matches!(numbers[..], [start, _, length]
                if start <= first.into() && u64::from(first + count) <= start + length)
        })
    })
}

/// Whether the running kernel has at least this version.
pub fn kernel_is(least: (u32, u32)) -> bool {
    let name = rustix::system::uname();
    let release = name.release().to_string_lossy();
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(str::parse);
    matches!((numbers.next(), numbers.next()), (Some(Ok(a)), Some(Ok(b))) if (a, b) >= least)
}
