//! The host memory of a running `store`, with its guests.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;

/// All of it, in bytes. The page cache counts only as far as programs map it.
pub(crate) fn total(store: u32) -> u64 {
    let ram: u64 = guests_ram(store).iter().map(touched).sum();
    ram + family(store).into_iter().map(own).sum::<u64>()
}

pub(crate) fn guests_ram(store: u32) -> Vec<File> {
    let files = fs::read_dir(format!("/proc/{store}/fd")).into_iter().flatten().flatten();
    let is_ram =
        |path: &_| fs::read_link(path).is_ok_and(|it| it.to_string_lossy().contains("guest-ram"));
    let mut files: Vec<_> = files.map(|it| it.path()).filter(is_ram).flat_map(File::open).collect();
    files.sort_by_key(|file| file.metadata().unwrap().ino());
    files.dedup_by_key(|file| file.metadata().unwrap().ino());
    files
}

pub(crate) fn touched(ram: &File) -> u64 {
    ram.metadata().unwrap().blocks() * 512
}

/// A process and all below it.
fn family(top: u32) -> Vec<u32> {
    let threads = fs::read_dir(format!("/proc/{top}/task")).into_iter().flatten().flatten();
    let lists = threads.flat_map(|thread| fs::read_to_string(thread.path().join("children")));
    let children: Vec<u32> = lists
        .flat_map(|list| Vec::from_iter(list.split_whitespace().flat_map(str::parse)))
        .collect();
    [top].into_iter().chain(children.into_iter().flat_map(family)).collect()
}

/// Its share of anonymous and file pages, which leaves out the guests' RAM.
pub(crate) fn own(process: u32) -> u64 {
    let text = fs::read_to_string(format!("/proc/{process}/smaps_rollup")).unwrap_or_default();
    let lines = text.lines().filter(|it| it.starts_with("Pss_Anon") || it.starts_with("Pss_File"));
    lines.map(|line| line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() << 10).sum()
}

pub(crate) fn mib(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}
