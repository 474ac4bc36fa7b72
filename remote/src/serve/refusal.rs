//! Why a request is not met.

use std::fmt::Display;

use hyper::StatusCode;
use store_core::{Error, ErrorCategory};

pub(super) struct Refusal {
    pub status: StatusCode,
    pub message: String,
}

impl Refusal {
    pub(super) fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: message.to_string() }
    }

    pub(super) fn missing() -> Self {
        Self::new(StatusCode::NOT_FOUND, "there is no such thing")
    }

    pub(super) fn wrong(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub(super) fn method() -> Self {
        Self::new(StatusCode::METHOD_NOT_ALLOWED, "that method cannot be used here")
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let status = match error.category {
            ErrorCategory::Host => StatusCode::INTERNAL_SERVER_ERROR,
            _ => StatusCode::BAD_REQUEST,
        };
        Self::new(status, error.message)
    }
}
