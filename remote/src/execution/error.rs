//! The errors of remote execution, and their messages for the user.
//!
//! A build or a test runs on a cluster as an *action* of Bazel's Remote Execution API.

use store_core::{Error, ErrorKind};
use store_http::{HttpError, HttpErrorKind};
use tonic::{Code, Status};

/// Why one attempt to run an action has produced no result.
pub(super) enum AttemptError {
    /// The cluster has returned an error, or could not be reached. Another attempt may succeed.
    Cluster(Status),
    /// Another attempt would fail in the same way.
    Fatal(Error),
}

impl From<Status> for AttemptError {
    fn from(status: Status) -> Self {
        Self::Cluster(status)
    }
}

impl From<Error> for AttemptError {
    fn from(error: Error) -> Self {
        Self::Fatal(error)
    }
}

/// Converts a gRPC status to an error, with a hint where the cause is likely to be a missing flag.
pub(super) fn describe_status(status: &Status) -> Error {
    let connection_error = HttpError::find_in(status);
    let message = match connection_error {
        Some(cause) => cause.to_string(),
        None => format!("{:?}: {:.500}", status.code(), status.message()),
    };
    let is_about_certificate =
        connection_error.is_some_and(|cause| cause.kind() == HttpErrorKind::Certificate);
    let error = Error::host(message).with_source(status.clone());
    match status.code() {
        Code::Unauthenticated | Code::PermissionDenied => {
            error.hint("give credentials with --remote-header")
        }
        Code::Unimplemented => {
            error.hint("the server has to offer remote execution, and not only a cache")
        }
        _ if is_about_certificate => error
            .with_kind(ErrorKind::Certificate)
            .hint("to trust a private certificate authority, give --remote-ca"),
        _ => error,
    }
}

/// Returns the error for a build or test that has reached its timeout. The caller says what "it" is.
pub(super) fn timeout_error() -> Error {
    Error::failure("it has run into the cluster's limit on time")
        .with_kind(ErrorKind::TimedOut)
        .hint("set --remote-timeout")
}
