//! The error of a failed HTTP request, classified so that callers need not read its message.

use std::{fmt, io};

use store_core::ErrorKind;

use crate::{netrc, tls};

/// A failed HTTP request. Its message gives the cause, and leaves it to the caller to name the URL.
#[derive(Debug)]
pub struct HttpError {
    kind: HttpErrorKind,
    cause: ureq::Error,
}

/// Why an HTTP request failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HttpErrorKind {
    /// The server answered with this status code.
    Status(u16),
    InvalidUrl,
    /// The server's TLS certificate was not accepted.
    Certificate,
    TimedOut,
    /// The connection was closed or reset in the middle of the request.
    ConnectionLost,
    /// Anything else, such as an unknown host or a refused connection.
    Other,
}

impl HttpError {
    pub(crate) fn new(cause: ureq::Error) -> Self {
        Self { kind: classify(&cause), cause }
    }

    pub fn kind(&self) -> HttpErrorKind {
        self.kind
    }

    /// Whether the same request may succeed if it is repeated after a short pause.
    pub fn is_transient(&self) -> bool {
        matches!(
            self.kind,
            HttpErrorKind::Status(408 | 429 | 500 | 502..=504) | HttpErrorKind::ConnectionLost
        )
    }

    /// Returns what the user can do about the failure.
    pub fn hint(&self) -> Option<String> {
        match self.kind {
            HttpErrorKind::Status(401 | 403) => Some(netrc::hint()),
            HttpErrorKind::Status(_) => None,
            HttpErrorKind::Certificate => Some(tls::hint()),
            _ => Some("check the URL, the network, and https_proxy if you need a proxy".into()),
        }
    }
}

fn classify(error: &ureq::Error) -> HttpErrorKind {
    use io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
    match error {
        ureq::Error::StatusCode(status) => HttpErrorKind::Status(*status),
        ureq::Error::Http(_) | ureq::Error::BadUri(_) => HttpErrorKind::InvalidUrl,
        ureq::Error::Timeout(_) => HttpErrorKind::TimedOut,
        // rustls and the platform's verifier report certificate problems through several error types,
        // some of which hold only text.
        _ if error.to_string().contains("certificate") => HttpErrorKind::Certificate,
        ureq::Error::Io(cause) => match cause.kind() {
            BrokenPipe | ConnectionAborted | ConnectionReset | UnexpectedEof => {
                HttpErrorKind::ConnectionLost
            }
            _ => HttpErrorKind::Other,
        },
        _ => HttpErrorKind::Other,
    }
}

impl fmt::Display for HttpError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.cause {
            ureq::Error::StatusCode(status) => write!(f, "the server answers {status}"),
            // The library's message would quote the URL, which may hold a password.
            ureq::Error::Http(_) | ureq::Error::BadUri(_) => f.write_str("it is not a valid URL"),
            ureq::Error::Timeout(_) => f.write_str("the server does not answer in time"),
            ureq::Error::Io(cause) => cause.fmt(f),
            cause => cause.fmt(f),
        }
    }
}

impl std::error::Error for HttpError {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&self.cause)
    }
}

/// Converts to a host error with the same message, the hint, and the matching [`ErrorKind`].
impl From<HttpError> for store_core::Error {
    fn from(error: HttpError) -> Self {
        let kind = match error.kind {
            HttpErrorKind::Status(404 | 410) => ErrorKind::NotFound,
            HttpErrorKind::Certificate => ErrorKind::Certificate,
            HttpErrorKind::TimedOut => ErrorKind::TimedOut,
            _ => ErrorKind::Other,
        };
        Self { hint: error.hint(), ..Self::host(&error) }.with_kind(kind).with_source(error)
    }
}
