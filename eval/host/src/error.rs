//! The error type for work that evaluates Nix code and builds the result.

use store_core::{Error, ErrorCategory};

pub(crate) type Result<T = (), E = ErrorList> = std::result::Result<T, E>;

/// One or more errors to show to the user. There are several if several builds or tests have failed.
#[derive(Debug)]
pub struct ErrorList(pub Vec<Error>);

impl From<Error> for ErrorList {
    fn from(error: Error) -> Self {
        Self(vec![error])
    }
}

impl From<store_eval::Error> for ErrorList {
    /// Formats an evaluation error, and leaves out its source excerpt and trace where they would not help.
    fn from(error: store_eval::Error) -> Self {
        let cause = error.host_error().and_then(|cause| cause.downcast_ref::<Error>());
        if let Some(cause) = cause.filter(|cause| cause.category == ErrorCategory::Host) {
            // If this computer lacks something, such as disk space or a program, it does not matter
            // which expression happened to need it.
            return cause.clone().into();
        }

        // When the Nix library that is built into `store` rejects a test definition, its message
        // starts with the position in the user's file. Stack frames inside the library add nothing
        // to such a message.
        let is_in_library = error.location().is_none_or(|location| location.in_library);
        let message_suffices = error.starts_with_position() || (is_in_library && cause.is_some());
        let text = if message_suffices { error.message().to_owned() } else { error.to_string() };
        let text = text.trim_end();
        match cause {
            Some(cause) => Error::new(cause.category, text).with_source(cause.clone()).into(),
            None => Error::input(text).into(),
        }
    }
}
