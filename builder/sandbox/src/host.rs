//! Finds out what the host offers: whether it allows sandboxes, which user and group IDs exist, and
//! the version of its kernel.

use std::sync::atomic::{AtomicBool, Ordering};

use crate::{Sandbox, SandboxError, SandboxRootfs};

/// Set once [`check_in_container`] has found that sandboxes cannot mount their own `/proc`.
static USES_HOST_PROC: AtomicBool = AtomicBool::new(false);

/// Starts an empty sandbox, to test whether this host allows the caller to create sandboxes.
pub fn check() -> Result<(), SandboxError> {
    // The program does not exist, but executing it is the last step, so all other steps get tested.
    match Sandbox::new(SandboxRootfs::Empty, "/nothing").spawn() {
        Ok(_) | Err(SandboxError::Execute { .. }) => Ok(()),
        Err(error) => Err(error),
    }
}

/// Like [`check`], for a caller that runs alone in a container.
///
/// If a container masks parts of its `/proc`, the kernel forbids mounting a new one. So if the
/// check fails, it is repeated with the caller's `/proc` mounted read-only, and all later sandboxes
/// use the caller's `/proc` too. A command in such a sandbox can see the caller's processes in
/// `/proc`, and finds its own processes there under the PIDs that they have outside the sandbox.
pub fn check_in_container() -> Result<(), SandboxError> {
    if check().is_ok() {
        return Ok(());
    }
    USES_HOST_PROC.store(true, Ordering::Relaxed);
    check()
}

/// Whether sandboxes get the caller's `/proc` instead of their own. See [`check_in_container`].
pub(crate) fn uses_host_proc() -> bool {
    USES_HOST_PROC.load(Ordering::Relaxed)
}

/// Whether the caller's user namespace maps `count` user IDs and group IDs, starting at `first`.
pub fn has_mapped_ids(first: u32, count: u32) -> bool {
    ["/proc/self/uid_map", "/proc/self/gid_map"]
        .iter()
        .all(|file| map_covers(&std::fs::read_to_string(file).unwrap_or_default(), first, count))
}

/// Whether one line of `id_map`, which has the format of `/proc/PID/uid_map`, covers the whole range.
fn map_covers(id_map: &str, first: u32, count: u32) -> bool {
    id_map.lines().any(|line| {
        let numbers: Vec<u64> = line.split_whitespace().flat_map(str::parse).collect();
        let [start, _outside_start, length] = numbers[..] else { return false };
        start <= first.into() && u64::from(first + count) <= start + length
    })
}

/// Whether the running kernel's major and minor version are at least `minimum`.
pub fn kernel_is_at_least(minimum: (u32, u32)) -> bool {
    let uname = rustix::system::uname();
    let release = uname.release().to_string_lossy();
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(str::parse);
    let (Some(Ok(major)), Some(Ok(minor))) = (numbers.next(), numbers.next()) else { return false };
    (major, minor) >= minimum
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_range_must_lie_within_one_line_of_the_map() {
        let id_map = "0 1000 1\n1 100000 65536\n";
        assert!(map_covers(id_map, 1, 65536));
        assert!(!map_covers(id_map, 1, 65537));
        assert!(!map_covers(id_map, 0, 2));
    }
}
