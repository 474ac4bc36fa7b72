//! Measures the host memory that a running `store` process and its guests use, by reading `/proc`.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;

/// Returns the bytes used by the process `store_pid`, its descendants and its guests' RAM. The page
/// cache counts only as far as the processes map it.
pub(crate) fn total(store_pid: u32) -> u64 {
    let ram: u64 = guests_ram(store_pid).iter().map(touched_bytes).sum();
    ram + process_tree(store_pid).into_iter().map(process_bytes).sum::<u64>()
}

/// Opens the memory files that back the RAM of the guests of the process `store_pid`, each once.
pub(crate) fn guests_ram(store_pid: u32) -> Vec<File> {
    let files = fs::read_dir(format!("/proc/{store_pid}/fd")).into_iter().flatten().flatten();
    let is_ram = |path: &_| {
        fs::read_link(path).is_ok_and(|target| target.to_string_lossy().contains("guest-ram"))
    };
    let mut files: Vec<_> =
        files.map(|entry| entry.path()).filter(is_ram).flat_map(File::open).collect();
    files.sort_by_key(|file| file.metadata().unwrap().ino());
    files.dedup_by_key(|file| file.metadata().unwrap().ino());
    files
}

/// Returns how many bytes of a guest's RAM file are allocated, which are those it has touched.
pub(crate) fn touched_bytes(ram: &File) -> u64 {
    ram.metadata().unwrap().blocks() * 512
}

/// Returns the process ID `pid` and the IDs of all its descendants.
fn process_tree(pid: u32) -> Vec<u32> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let lists = threads.flat_map(|thread| fs::read_to_string(thread.path().join("children")));
    let children: Vec<u32> = lists
        .flat_map(|list| Vec::from_iter(list.split_whitespace().flat_map(str::parse)))
        .collect();
    [pid].into_iter().chain(children.into_iter().flat_map(process_tree)).collect()
}

/// Returns a process's proportional share (PSS) of anonymous and file pages, in bytes. This leaves
/// out the guests' RAM, which is shared memory.
pub(crate) fn process_bytes(process: u32) -> u64 {
    let text = fs::read_to_string(format!("/proc/{process}/smaps_rollup")).unwrap_or_default();
    let lines =
        text.lines().filter(|line| line.starts_with("Pss_Anon") || line.starts_with("Pss_File"));
    lines.map(|line| line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() << 10).sum()
}

/// Converts bytes to MiB.
pub(crate) fn mib(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}
