//! Makes sure that every run that has started a test leaves a report.
//!
//! When the first test starts, the link `result` is pointed at a placeholder: a small report which
//! says that the run has not finished. At the end of the run, the link is pointed at the real
//! report. So even SIGKILL or a full disk leaves a report behind.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use store_core::{GcRoots, Result, Store};
use store_driver::{CombinedReport, TestReport};

use crate::terminal;

const UNFINISHED_MESSAGE: &str =
    "the test has not finished: store is still running it, or was killed";

static HAS_ANY_TEST_STARTED: AtomicBool = AtomicBool::new(false);
static PLACEHOLDER: OnceLock<PlaceholderReport> = OnceLock::new();

/// Describes the report to link when the first test starts.
pub(crate) struct PlaceholderReport {
    pub store: Arc<Store>,
    /// The path of the result link.
    pub link: PathBuf,
    pub test_names: Vec<String>,
}

impl PlaceholderReport {
    /// Makes this the process's placeholder. A subcommand calls this once, before it starts any test.
    pub(crate) fn register(self) {
        PLACEHOLDER.get_or_init(|| self);
    }

    fn write(&self, message: &str) -> Result<()> {
        let report = if let [name] = &self.test_names[..] {
            TestReport::unfinished(name, message).add_to_store(&self.store)?
        } else {
            let mut combined = CombinedReport::default();
            for name in &self.test_names {
                combined.add(name, TestReport::unfinished(name, message), None, false);
            }
            combined.add_to_store(&self.store)?
        };
        GcRoots::new(&self.store).add_link(&self.link, &report)
    }
}

/// Records that a test has started. The first call writes the placeholder, if one is registered.
pub(crate) fn on_test_start() {
    if !HAS_ANY_TEST_STARTED.swap(true, Ordering::Relaxed) {
        write_with_message(UNFINISHED_MESSAGE);
    }
}

/// Writes the registered placeholder with `message`, which says why the tests have no report of their own.
pub(crate) fn write_with_message(message: &str) {
    if let Some(placeholder) = PLACEHOLDER.get()
        && let Err(error) = placeholder.write(message)
    {
        terminal::eprint(&format!("warning: cannot write a report: {}", error.message));
    }
}

/// Returns whether this process has started any test, on this host or on a remote execution cluster.
pub(crate) fn has_any_test_started() -> bool {
    HAS_ANY_TEST_STARTED.load(Ordering::Relaxed)
}
