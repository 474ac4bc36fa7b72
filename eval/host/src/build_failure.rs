//! Helpers that interpret a failure which the builder has reported.

use store_builder::{Activity, Task};
use store_core::{Error, Store};

/// Returns the failure's error, with a prefix that says what failed, such as "building greetd failed".
pub(crate) fn describe(failure: &store_builder::Failure) -> Error {
    let prefix = match &failure.task {
        Some(task) => format!("{} failed", describe_task(task)),
        None => format!("cannot build {}", failure.derivation.name().trim_end_matches(".drv")),
    };
    failure.error.clone().during(prefix)
}

/// Returns a phrase such as "building greetd", for error messages and progress lines.
pub fn describe_task(task: &Task) -> String {
    let verb = match task.activity {
        Activity::Download { .. } => "downloading",
        Activity::Fetch => "fetching",
        Activity::Push => "pushing",
        Activity::Unpack => "unpacking",
        Activity::Install => "installing",
        Activity::Quiet | Activity::Build => "building",
        Activity::Test => "testing",
    };
    format!("{verb} {}", task.name)
}

/// Returns whether a test has run and failed, as opposed to a build or a download.
pub fn is_test_failure(failure: &store_builder::Failure) -> bool {
    failure.task.as_ref().is_some_and(|task| task.activity == Activity::Test)
}

/// Reads the report of a failed test. Returns `None` if the test has left no readable report.
pub(crate) fn test_report(
    store: &Store,
    failure: &store_builder::Failure,
) -> Option<store_driver::Report> {
    let result = failure.outputs.as_ref()?.get("out")?;
    store_driver::Report::read(&store.real_path(result)).ok()
}
