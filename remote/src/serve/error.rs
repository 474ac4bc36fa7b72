//! The error with which the cache server answers a request that it cannot fulfil.

use std::fmt::Display;

use hyper::StatusCode;
use store_core::{Error, ErrorCategory};

#[derive(Debug)]
pub(super) struct RequestError {
    pub status: StatusCode,
    /// The text for the body of the response.
    pub message: String,
}

impl RequestError {
    pub(super) fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: message.to_string() }
    }

    pub(super) fn not_found() -> Self {
        Self::new(StatusCode::NOT_FOUND, "not found")
    }

    pub(super) fn bad_request(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub(super) fn method_not_allowed() -> Self {
        Self::new(StatusCode::METHOD_NOT_ALLOWED, "that method cannot be used here")
    }
}

impl From<Error> for RequestError {
    /// A problem of the server's computer, such as a full disk, is the server's fault. Any other error, such
    /// as a wrong hash, is the client's.
    fn from(error: Error) -> Self {
        let status = match error.category {
            ErrorCategory::Host => StatusCode::INTERNAL_SERVER_ERROR,
            ErrorCategory::Failure | ErrorCategory::Input => StatusCode::BAD_REQUEST,
        };
        Self::new(status, error.message)
    }
}
