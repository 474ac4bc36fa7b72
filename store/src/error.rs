//! The error type of the store and of the crates that are built on it.

use std::fmt::{self, Display};
use std::io;
use std::path::Path;
use std::sync::Arc;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Any error that an [`Error`] can keep as its source.
type BoxedError = Box<dyn std::error::Error + Send + Sync>;

/// Says where the cause of an error lies. The *host* is the computer on which `store` runs. The
/// category decides the command's exit status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorCategory {
    /// A build, a test or a check failed.
    Failure,
    /// The command line, an expression or an input file is wrong.
    Input,
    /// The host lacks something, such as disk space, a program or network access.
    Host,
}

/// Identifies the errors that some caller handles specially, so that no code has to parse a
/// message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ErrorKind {
    /// The work was stopped through its [`CancellationToken`](crate::CancellationToken).
    Cancelled,
    /// A server's TLS certificate was not accepted.
    Certificate,
    /// A file system has no space left, or the user's quota is used up.
    DiskFull,
    /// Downloaded or built contents do not have the hash that was expected.
    HashMismatch,
    /// The requested file, object or revision does not exist.
    NotFound,
    /// A sanitizer found a bug in a program under test.
    SanitizerFinding,
    /// A signature is missing, or was made with a key that is not trusted.
    Signature,
    /// A deadline passed.
    TimedOut,
    #[default]
    Other,
}

/// An error with a message for the user, and optionally a hint on how to fix it.
#[derive(Clone, Debug)]
pub struct Error {
    pub category: ErrorCategory,
    pub kind: ErrorKind,
    /// The complete message. It includes the text of `source`.
    pub message: String,
    pub hint: Option<String>,
    /// The lower-level error that caused this one.
    pub source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

impl Error {
    pub fn new(category: ErrorCategory, message: impl Display) -> Self {
        Self {
            category,
            kind: ErrorKind::Other,
            message: message.to_string(),
            hint: None,
            source: None,
        }
    }

    /// Creates the error for a build, a test or a check that failed.
    pub fn failure(message: impl Display) -> Self {
        Self::new(ErrorCategory::Failure, message)
    }

    /// Creates the error for a wrong command line, expression or input file.
    pub fn input(message: impl Display) -> Self {
        Self::new(ErrorCategory::Input, message)
    }

    /// Creates the error for something that the host lacks.
    pub fn host(message: impl Display) -> Self {
        Self::new(ErrorCategory::Host, message)
    }

    pub fn with_category(self, category: ErrorCategory) -> Self {
        Self { category, ..self }
    }

    pub fn with_kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }

    /// Records the error that caused this one. If this error's kind is `Other`, it takes the kind
    /// of `source`. The message stays as it is.
    pub fn with_source(self, source: impl Into<BoxedError>) -> Self {
        let source = source.into();
        let kind = if self.kind == ErrorKind::Other { kind_of(source.as_ref()) } else { self.kind };
        Self { kind, source: Some(source.into()), ..self }
    }

    /// Adds a line that tells the user how to fix the error.
    pub fn hint(self, hint: impl Display) -> Self {
        Self { hint: Some(hint.to_string()), ..self }
    }

    /// Prefixes the message with the operation during which the error occurred.
    pub fn during(self, operation: impl Display) -> Self {
        Self { message: format!("{operation}: {}", self.message), ..self }
    }
}

fn kind_of(error: &(dyn std::error::Error + 'static)) -> ErrorKind {
    if let Some(error) = error.downcast_ref::<Error>() {
        return error.kind;
    }
    if let Some(errno) = error.downcast_ref::<rustix::io::Errno>() {
        return kind_of(&io::Error::from(*errno));
    }
    match error.downcast_ref::<io::Error>().map(io::Error::kind) {
        Some(io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) => ErrorKind::DiskFull,
        Some(io::ErrorKind::NotFound) => ErrorKind::NotFound,
        Some(io::ErrorKind::TimedOut) => ErrorKind::TimedOut,
        _ => error.source().map_or(ErrorKind::Other, kind_of),
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        if let Some(hint) = &self.hint {
            write!(f, "\nhint: {hint}")?;
        }
        Ok(())
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.source.as_deref()?)
    }
}

/// Turns the error of a failed operation into a host error that names the operation.
pub trait Context<T> {
    /// The message is "cannot VERB PATH: CAUSE".
    fn path_context(self, verb: &str, path: &Path) -> Result<T>;
    /// The message is "cannot OPERATION: CAUSE".
    fn context(self, operation: &str) -> Result<T>;
}

impl<T, E: Into<BoxedError>> Context<T> for Result<T, E> {
    fn path_context(self, verb: &str, path: &Path) -> Result<T> {
        self.map_err(|cause| cannot(format_args!("{verb} {}", path.display()), cause.into()))
    }

    fn context(self, operation: &str) -> Result<T> {
        self.map_err(|cause| cannot(operation, cause.into()))
    }
}

fn cannot(operation: impl Display, cause: BoxedError) -> Error {
    Error::host(format!("cannot {operation}: {cause}")).with_source(cause)
}

#[cfg(test)]
mod tests {
    use std::error::Error as _;

    use super::*;

    #[test]
    fn context_keeps_the_source_and_its_kind() {
        let written: Result<(), _> = Err(rustix::io::Errno::NOSPC);
        let error = written.path_context("write", Path::new("/a")).context("save").unwrap_err();
        assert_eq!(error.kind, ErrorKind::DiskFull);
        assert!(error.message.starts_with("cannot save: cannot write /a: No space"), "{error}");
        assert!(error.source().unwrap().source().unwrap().is::<rustix::io::Errno>());
    }
}
