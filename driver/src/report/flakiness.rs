//! How reports mark a flaky pass, which is a pass on inputs that have failed before.

use serde::{Deserialize, Serialize};
use store_core::REQUIRED_PASSES;

/// Says whether a pass is flaky. Its two fields are flattened into the JSON of a test, or of one of
/// a test's scenarios (cases).
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Flakiness {
    flaky: bool,
    /// For a flaky pass, the number of consecutive passes since the last failure, including this pass.
    #[serde(skip_serializing_if = "Option::is_none")]
    passes_since_failure: Option<u32>,
}

impl Flakiness {
    /// `passes_since_failure` is `None` for a pass that can be trusted.
    pub fn new(passes_since_failure: Option<u32>) -> Self {
        Self { flaky: passes_since_failure.is_some(), passes_since_failure }
    }

    pub fn is_flaky(self) -> bool {
        self.flaky
    }

    /// Returns the explanation for a person, or `None` if the pass is not flaky.
    pub fn message(self) -> Option<String> {
        self.passes_since_failure.map(|passes| {
            format!(
                "the same inputs have failed before, and this is pass {passes} of the \
                 {REQUIRED_PASSES} in a row that it takes to cache them again"
            )
        })
    }

    /// Returns the text to append to a verdict such as "passed in 1.5 s". It is empty unless the pass
    /// is flaky.
    pub fn suffix(self) -> String {
        self.message().map_or(String::new(), |message| format!(", but is flaky: {message}"))
    }
}
