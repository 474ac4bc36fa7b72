//! The error type of the store and of the crates built on it.

use std::fmt::{self, Display};
use std::path::Path;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Whose fault an error is. It decides the exit status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blame {
    /// A build, a test or a check failed.
    Work,
    /// The call, an expression or an input file is wrong.
    Input,
    /// The host lacks something.
    Host,
}

/// A message for a person, and what they can do about it.
#[derive(Clone, Debug)]
pub struct Error {
    pub blame: Blame,
    pub message: String,
    pub hint: Option<String>,
}

impl Error {
    pub fn work(message: impl Display) -> Self {
        Self { blame: Blame::Work, message: message.to_string(), hint: None }
    }

    pub fn input(message: impl Display) -> Self {
        Self::work(message).blaming(Blame::Input)
    }

    pub fn host(message: impl Display) -> Self {
        Self::work(message).blaming(Blame::Host)
    }

    pub fn blaming(self, blame: Blame) -> Self {
        Self { blame, ..self }
    }

    pub fn hint(self, hint: impl Display) -> Self {
        Self { hint: Some(hint.to_string()), ..self }
    }

    /// Says what was being done when the error arose.
    pub fn during(self, what: impl Display) -> Self {
        Self { message: format!("{what}: {}", self.message), ..self }
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        self.hint.iter().try_for_each(|hint| write!(f, "\nhint: {hint}"))
    }
}

impl std::error::Error for Error {}

/// Names the operation that the host refused.
pub trait Context<T> {
    /// "cannot VERB PATH: cause"
    fn at(self, verb: &str, path: &Path) -> Result<T>;
    /// "cannot WHAT: cause"
    fn to(self, what: &str) -> Result<T>;
}

impl<T, E: Display> Context<T> for Result<T, E> {
    fn at(self, verb: &str, path: &Path) -> Result<T> {
        self.map_err(|cause| Error::host(format!("cannot {verb} {}: {cause}", path.display())))
    }

    fn to(self, what: &str) -> Result<T> {
        self.map_err(|cause| Error::host(format!("cannot {what}: {cause}")))
    }
}
