//! Describes a failed derivation to the user. The failure comes from the crate `store-builder`,
//! which runs downloads, builds and tests alike as derivations.

use store_builder::{Activity, ProgressTask};
use store_core::{Error, Store};

/// Returns the failure's error, with a prefix that says what failed, such as "building greetd failed".
pub(crate) fn describe(failure: &store_builder::FailedDerivation) -> Error {
    let prefix = match &failure.task {
        Some(task) => format!("{} failed", describe_task(task)),
        None => format!("cannot build {}", failure.derivation.name().trim_end_matches(".drv")),
    };
    failure.error.clone().during(prefix)
}

/// Returns a phrase such as "building greetd", for error messages and progress lines.
pub fn describe_task(task: &ProgressTask) -> String {
    let verb = match task.activity {
        Activity::Download { .. } => "downloading",
        Activity::CacheDownload => "fetching",
        Activity::CacheUpload => "pushing",
        Activity::Unpack => "unpacking",
        Activity::Install => "installing",
        Activity::Quiet | Activity::Build => "building",
        Activity::Test => "testing",
    };
    format!("{verb} {}", task.name)
}

/// Returns whether a test has run and failed, as opposed to a build or a download.
pub fn is_test_failure(failure: &store_builder::FailedDerivation) -> bool {
    failure.task.as_ref().is_some_and(|task| task.activity == Activity::Test)
}

/// Reads the report of a failed test. Returns `None` if the test has left no readable report.
pub(crate) fn test_report(
    store: &Store,
    failure: &store_builder::FailedDerivation,
) -> Option<store_driver::TestReport> {
    let result = failure.outputs.as_ref()?.get("out")?;
    store_driver::TestReport::read(&store.real_path(result)).ok()
}
