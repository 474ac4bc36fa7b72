//! Makes sure that every run that has started a test leaves a report.
//!
//! When the first test starts, the result link is pointed at a small report that says that the run has
//! not finished. The real report replaces it. So even SIGKILL or a full disk leaves a report behind.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use store_core::{Result, Store};
use store_driver::{Report, Summary};

use crate::ui;

const MESSAGE: &str = "the test has not finished: store is still running it, or was killed";

static HAS_STARTED: AtomicBool = AtomicBool::new(false);
static PLACEHOLDER: OnceLock<Placeholder> = OnceLock::new();

/// The report to link when the first test starts.
pub(crate) struct Placeholder {
    pub store: Arc<Store>,
    pub link: PathBuf,
    pub test_names: Vec<String>,
}

impl Placeholder {
    /// A command calls this once, before it starts any test.
    pub(crate) fn register(self) {
        PLACEHOLDER.get_or_init(|| self);
    }

    fn link(&self, message: &str) -> Result<()> {
        let report = if let [name] = &self.test_names[..] {
            Report::unfinished(name, message).add_to(&self.store)?
        } else {
            let mut summary = Summary::default();
            for name in &self.test_names {
                summary.add(name, Report::unfinished(name, message), None, false);
            }
            summary.store(&self.store)?
        };
        self.store.link(&self.link, &report)
    }
}

pub(crate) fn test_has_started() {
    if !HAS_STARTED.swap(true, Ordering::Relaxed) {
        link_placeholder(MESSAGE);
    }
}

/// Links a report that holds only `message`, which says why the tests have no report of their own.
pub(crate) fn link_placeholder(message: &str) {
    if let Some(Err(error)) = PLACEHOLDER.get().map(|placeholder| placeholder.link(message)) {
        ui::say(&format!("warning: cannot write a report: {}", error.message));
    }
}

/// Whether this process has started any test, here or on a cluster.
pub(crate) fn has_started_test() -> bool {
    HAS_STARTED.load(Ordering::Relaxed)
}
