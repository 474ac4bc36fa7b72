//! Measures the host memory that a running `store` process and its guests use, by reading `/proc`.

use std::fs;

/// Returns the bytes used by the process `store_pid` and its descendants, including their page tables.
/// The page cache counts only as far as the processes map it.
pub(crate) fn total(store_pid: u32) -> u64 {
    let bytes =
        |pid| sum_fields(pid, "smaps_rollup", &["Pss:"]) + sum_fields(pid, "status", &["VmPTE:"]);
    process_tree(store_pid).into_iter().map(bytes).sum()
}

/// Returns the bytes of RAM that the restored guests of the process `store_pid` have changed, and so do
/// not share. `ram_size` is the size in bytes of each guest's RAM.
pub(crate) fn private_guest_ram(store_pid: u32, ram_size: u64) -> u64 {
    let mut bytes = 0;
    for pid in process_tree(store_pid) {
        let mut ram_start = None;
        let mut is_in_ram = false;
        for line in fs::read_to_string(format!("/proc/{pid}/smaps")).unwrap_or_default().lines() {
            if let Some(Ok(start)) =
                line.split_once('-').map(|(start, _)| u64::from_str_radix(start, 16))
            {
                // A guest's first page is in use, so its RAM starts with a mapping of a snapshot's file.
                if line.contains("/layers/") {
                    ram_start.get_or_insert(start);
                }
                is_in_ram = ram_start.is_some_and(|ram_start| start < ram_start + ram_size);
            } else if is_in_ram && line.starts_with("Anonymous:") {
                bytes += field_bytes(line);
            }
        }
    }
    bytes
}

/// Returns the CPU time in seconds that the process `store_pid` and its running descendants have used.
pub(crate) fn cpu_seconds(store_pid: u32) -> f64 {
    let threads = process_tree(store_pid)
        .into_iter()
        .flat_map(|pid| fs::read_dir(format!("/proc/{pid}/task")));
    let statistics = threads
        .flatten()
        .flatten()
        .flat_map(|thread| fs::read_to_string(thread.path().join("schedstat")));
    statistics.map(|text| text.split(' ').next().unwrap().parse::<f64>().unwrap() / 1e9).sum()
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
/// out shared memory, such as the RAM of a guest that virtiofsd serves.
pub(crate) fn process_bytes(process: u32) -> u64 {
    sum_fields(process, "smaps_rollup", &["Pss_Anon:", "Pss_File:"])
}

/// Adds up the sizes on the lines with these `names` in a process's `file` under `/proc`.
fn sum_fields(process: u32, file: &str, names: &[&str]) -> u64 {
    let text = fs::read_to_string(format!("/proc/{process}/{file}")).unwrap_or_default();
    text.lines()
        .filter(|line| names.iter().any(|name| line.starts_with(name)))
        .map(field_bytes)
        .sum()
}

/// Returns the bytes on a line such as "Pss: 12 kB".
fn field_bytes(line: &str) -> u64 {
    line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() << 10
}

/// Converts bytes to MiB.
pub(crate) fn mib(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}
