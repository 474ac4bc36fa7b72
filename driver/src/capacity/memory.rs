//! Decides when the host has enough memory for another *branch*, which is one running copy of a test's
//! machines and of its Python script. A *fork* is a branch that starts from a snapshot of another
//! branch.
//!
//! The memory that running branches use is already missing from what the kernel reports as available.
//! But those branches may still grow. So each branch *reserves* the amount by which it is expected to
//! grow, and a new branch starts only if its own reservation fits beside all the others.
//!
//! Each reservation is a small file in the store's cache directory. The process that owns the file
//! keeps it locked. So all processes that use the store share one budget, and the reservations of a
//! killed process stop counting.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use store_core::{Context, Result, Store, files};

/// The name of the reservations' directory in the store's cache directory, and of the lock on it.
const RESERVATIONS: &str = "memory-reservations";
/// How often the memory of a branch is measured.
const MEASUREMENT_INTERVAL: Duration = Duration::from_millis(250);
/// A fork has *settled* once its memory has grown by at most a tenth in this time.
const SETTLING_TIME: Duration = Duration::from_secs(2);

/// Predicts how much memory the forks of one test will use, from what its other forks have used.
#[derive(Default)]
pub(crate) struct ForkHistory {
    /// The most MiB that a fork has used. It is 0 until a fork has settled or ended.
    peak_mib: AtomicU64,
}

/// Predicts how much memory one branch will use.
pub(crate) struct MemoryForecast {
    /// What the branch uses if each of its machines writes to all of its RAM.
    limit_mib: u64,
    /// `None` for a branch that boots its machines. Such a branch is expected to reach `limit_mib`.
    history: Option<Arc<ForkHistory>>,
    used_mib: u64,
    peak_mib: u64,
    /// When the branch was last seen to grow by more than a tenth, and how much it used then.
    last_growth: Option<(Instant, u64)>,
    has_settled: bool,
}

/// The memory that is reserved for one branch, until this value is dropped.
pub(crate) struct MemoryReservation {
    forecast: MemoryForecast,
    path: PathBuf,
    file: File,
    reserved_mib: u64,
    measured_at: Instant,
}

impl MemoryForecast {
    pub(crate) fn new(limit_mib: u64, history: Option<Arc<ForkHistory>>) -> Self {
        Self { limit_mib, history, used_mib: 0, peak_mib: 0, last_growth: None, has_settled: false }
    }

    /// Returns by how many MiB the branch is expected to grow.
    pub(super) fn expected_growth_mib(&self) -> u64 {
        let peak =
            self.history.as_ref().map_or(0, |history| history.peak_mib.load(Ordering::Relaxed));
        let expected = if peak == 0 || self.used_mib > 2 * peak {
            self.limit_mib
        } else if self.has_settled {
            peak + peak / 4
        } else {
            2 * peak
        };
        expected.min(self.limit_mib).saturating_sub(self.used_mib)
    }

    fn record_measurement(&mut self, used_mib: u64, now: Instant) {
        self.used_mib = used_mib;
        self.peak_mib = self.peak_mib.max(used_mib);
        match self.last_growth {
            Some((time, earlier_mib)) if used_mib <= earlier_mib + earlier_mib / 10 => {
                self.has_settled = now - time >= SETTLING_TIME;
            }
            _ => {
                self.last_growth = Some((now, used_mib));
                self.has_settled = false;
            }
        }
        if self.has_settled {
            self.add_to_history();
        }
    }

    fn add_to_history(&self) {
        if let Some(history) = &self.history {
            history.peak_mib.fetch_max(self.peak_mib, Ordering::Relaxed);
        }
    }
}

impl MemoryReservation {
    /// Reserves the growth that `forecast` expects, if the host can spare that much. Otherwise the
    /// forecast is handed back. A branch that is too large for the host is let in once no other runs,
    /// because it would otherwise wait for ever.
    pub(super) fn try_new(
        store: &Store,
        forecast: MemoryForecast,
        available_mib: impl FnOnce() -> u64,
    ) -> Result<Result<Self, MemoryForecast>> {
        let directory = store.cache_path(RESERVATIONS);
        let _lock = store.lock(RESERVATIONS)?;
        files::create_directory(&directory)?;
        let others = read_reservations(&directory)?;
        let reserved_mib = forecast.expected_growth_mib();
        if !others.is_empty() && others.iter().sum::<u64>() + reserved_mib > available_mib() {
            return Ok(Err(forecast));
        }
        let temporary =
            tempfile::NamedTempFile::new_in(&directory).path_context("write in", &directory)?;
        let (file, path) = temporary.keep().path_context("write in", &directory)?;
        file.lock().path_context("lock", &path)?;
        file.write_all_at(&reserved_mib.to_le_bytes(), 0).path_context("write", &path)?;
        Ok(Ok(Self { forecast, path, file, reserved_mib, measured_at: Instant::now() }))
    }

    /// Gives up the reservation. The memory that this branch really uses still counts as unavailable.
    pub(crate) fn release(&self) {
        let _ = fs::remove_file(&self.path);
    }

    /// Calls [`Self::update`], unless the branch has been measured very recently.
    pub(crate) fn update_if_due(&mut self, measure_mib: impl FnOnce() -> u64) {
        if self.measured_at.elapsed() >= MEASUREMENT_INTERVAL {
            self.update(measure_mib());
        }
    }

    /// Adjusts the reservation to the memory that the branch uses now.
    pub(crate) fn update(&mut self, used_mib: u64) {
        self.measured_at = Instant::now();
        self.forecast.record_measurement(used_mib, self.measured_at);
        let growth_mib = self.forecast.expected_growth_mib();
        if growth_mib != self.reserved_mib
            && self.file.write_all_at(&growth_mib.to_le_bytes(), 0).is_ok()
        {
            self.reserved_mib = growth_mib;
        }
    }
}

impl Drop for MemoryReservation {
    fn drop(&mut self) {
        self.forecast.add_to_history();
        self.release();
    }
}

/// Returns the MiB of each reservation in `directory`, and removes the files whose owners have died.
fn read_reservations(directory: &Path) -> Result<Vec<u64>> {
    let mut reservations = Vec::new();
    for entry in fs::read_dir(directory).path_context("read", directory)?.flatten() {
        // The owner may have removed the file just now.
        let Ok(file) = File::open(entry.path()) else { continue };
        let mut bytes = [0; 8];
        if file.try_lock().is_ok() {
            let _ = fs::remove_file(entry.path());
        } else if file.read_exact_at(&mut bytes, 0).is_ok() {
            reservations.push(u64::from_le_bytes(bytes));
        }
    }
    Ok(reservations)
}

/// Returns the MiB that the kernel could provide now.
pub(super) fn available_memory_mib() -> u64 {
    available_memory_from(|path| fs::read_to_string(path).unwrap_or_default())
}

/// Returns the MiB that the kernel could provide, within the limits of this process's control group
/// and of all its ancestors. `read_file` returns an empty text for a missing file.
fn available_memory_from(read_file: impl Fn(&str) -> String) -> u64 {
    let available_kib = find_number(&read_file("/proc/meminfo"), "MemAvailable:");
    let mut available_mib = available_kib.map_or(u64::MAX, |kib| kib >> 10);

    let cgroups = read_file("/proc/self/cgroup");
    let own_cgroup = cgroups.lines().find_map(|line| line.strip_prefix("0::")).unwrap_or("/");
    for cgroup in Path::new(own_cgroup).ancestors() {
        let read = |name| read_file(&format!("/sys/fs/cgroup{}/{name}", cgroup.display()));
        let Ok(limit) = read("memory.max").trim().parse::<u64>() else { continue };
        // The group's usage includes cached files, which the kernel can drop.
        let statistics = read("memory.stat");
        let cached = ["active_file", "inactive_file"].map(|name| find_number(&statistics, name));
        let used = read("memory.current").trim().parse::<u64>().unwrap_or(0);
        let used = used.saturating_sub(cached.into_iter().flatten().sum());
        available_mib = available_mib.min(limit.saturating_sub(used) >> 20);
    }
    available_mib
}

/// Returns the number that follows `name` on a line of `text`.
fn find_number(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        if words.next()? == name { words.next()?.parse().ok() } else { None }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fork_reserves_its_limit_until_a_fork_has_shown_how_much_it_uses() {
        let history = Arc::new(ForkHistory::default());
        let new_fork = || MemoryForecast::new(1000, Some(history.clone()));
        let start = Instant::now();
        let mut first = new_fork();
        first.record_measurement(60, start);
        first.record_measurement(80, start + SETTLING_TIME);
        assert_eq!((first.expected_growth_mib(), new_fork().expected_growth_mib()), (920, 1000));
        first.record_measurement(80, start + 2 * SETTLING_TIME);
        assert_eq!((first.expected_growth_mib(), new_fork().expected_growth_mib()), (20, 160));

        // A fork that outgrows the others may go on to its limit.
        first.record_measurement(200, start + 3 * SETTLING_TIME);
        assert_eq!(first.expected_growth_mib(), 800);
        first.record_measurement(200, start + 4 * SETTLING_TIME);
        assert_eq!((first.expected_growth_mib(), new_fork().expected_growth_mib()), (50, 400));
    }

    #[test]
    fn a_branch_that_boots_its_machines_always_reserves_its_limit() {
        let mut forecast = MemoryForecast::new(1000, None);
        let start = Instant::now();
        forecast.record_measurement(100, start);
        forecast.record_measurement(100, start + 2 * SETTLING_TIME);
        assert_eq!(forecast.expected_growth_mib(), 900);
    }

    #[test]
    fn all_users_of_a_store_share_one_budget() {
        let directory = tempfile::tempdir().unwrap();
        let reserve = |limit_mib| {
            let store = Store::open(directory.path()).unwrap();
            let forecast = MemoryForecast::new(limit_mib, None);
            MemoryReservation::try_new(&store, forecast, || 1000).unwrap().ok()
        };
        let mut first = reserve(600).unwrap();
        assert!(reserve(500).is_none());
        first.update(100);
        let second = reserve(500).unwrap();
        assert!(reserve(1).is_none());

        // The file of a process that has been killed stays behind, but is no longer locked.
        second.file.unlock().unwrap();
        assert!(reserve(500).is_some() && !second.path.exists());
        assert!(reserve(5000).is_none());
        drop(first);
        assert!(reserve(5000).is_some());
    }

    #[test]
    fn the_limit_of_a_parent_cgroup_counts() {
        let read_file = |path: &str| match path {
            "/proc/meminfo" => "MemTotal: 9999999 kB\nMemAvailable:   4194304 kB\n".to_owned(),
            "/proc/self/cgroup" => "0::/outer/inner\n".to_owned(),
            "/sys/fs/cgroup/outer/inner/memory.max" => "max\n".to_owned(),
            "/sys/fs/cgroup/outer/memory.max" => format!("{}\n", 1024 << 20),
            "/sys/fs/cgroup/outer/memory.current" => format!("{}\n", 500 << 20),
            "/sys/fs/cgroup/outer/memory.stat" => {
                format!("inactive_file {}\nactive_file {}\n", 300 << 20, 100 << 20)
            }
            _ => String::new(),
        };
        assert_eq!(available_memory_from(read_file), 924);
        assert_eq!(available_memory_from(|_| String::new()), u64::MAX);
    }
}
