//! How a command fails: what it prints, and its exit status.

use std::process::ExitCode;

use store_core::{Error, ErrorCategory};

use crate::ui;

pub(crate) type Result<T = (), E = Failure> = std::result::Result<T, E>;

const DISK_IS_FULL: [&str; 2] = ["No space left on device", "Disk quota exceeded"];

/// Errors to print; the first decides the status.
pub(crate) struct Failure(pub Vec<Error>);

impl Failure {
    /// Prints it, and leaves only its status.
    pub(crate) fn said(self) -> Self {
        for error in self.0.iter().filter(|error| !error.message.is_empty()) {
            ui::say(&format!("error: {error}"));
            // Whatever was being done, and even where a build's log says it.
            if DISK_IS_FULL.iter().any(|words| error.message.contains(words)) {
                ui::say("hint: if the store's disk is full, `store gc` makes room");
            }
        }
        Self(
            self.0
                .into_iter()
                .map(|error| Error::failure("").with_category(error.category))
                .collect(),
        )
    }

    pub(crate) fn report(self) -> ExitCode {
        ExitCode::from(
            match self.said().0.first().map_or(ErrorCategory::Failure, |error| error.category) {
                ErrorCategory::Failure => 1,
                ErrorCategory::Input => 2,
                ErrorCategory::Host => 3,
            },
        )
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(vec![error])
    }
}

impl From<store_eval::Error> for Failure {
    fn from(error: store_eval::Error) -> Self {
        let cause = error.host_error().and_then(|cause| cause.downcast_ref::<Error>());
        // The library's complaints about a spec start with their place. Its own frames add nothing.
        let in_library = error.location().is_none_or(|location| location.in_library);
        let is_placed = error.message().split(": ").next().is_some_and(|start| {
            start.rsplit_once(':').is_some_and(|(_, line)| line.parse::<u32>().is_ok())
        });
        let is_whole = is_placed || (in_library && cause.is_some());
        let text = if is_whole { error.message().to_owned() } else { error.to_string() };
        let text = text.strip_prefix("error: ").unwrap_or(&text).trim_end();
        match cause {
            // Where the expression happened to need the host says nothing about what that lacks.
            Some(cause) if cause.category == ErrorCategory::Host => cause.clone(),
            _ => Error::input(text)
                .with_category(cause.map_or(ErrorCategory::Input, |cause| cause.category)),
        }
        .into()
    }
}
