//! The error that loading returns, and the place in a file that it points to.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub(crate) type Result<T> = std::result::Result<T, Error>;

/// A line of a file. The first line has the number 1.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Location {
    pub file: PathBuf,
    pub line: usize,
}

/// A mistake in a Compose file, or a key that a machine cannot honour.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Error {
    pub location: Option<Location>,
    /// Says what is wrong. It never contains the value of a variable or a secret.
    pub message: String,
    /// Says what the user can do. `Display` leaves the hint out.
    pub hint: Option<String>,
}

impl Error {
    pub(crate) fn without_location(message: impl Into<String>) -> Self {
        Self { location: None, message: message.into(), hint: None }
    }

    pub(crate) fn with_hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }

    /// Adds the hint that an override file can remove `key`.
    pub(crate) fn with_reset_hint(self, key: &str) -> Self {
        self.with_hint(format!(
            "if the test can do without it, write `{key}: !reset null` in an override file"
        ))
    }

    /// Adds the hint that an override file can remove an item from the list `key`.
    pub(crate) fn with_override_hint(self, key: &str) -> Self {
        self.with_hint(format!(
            "if the test can do without it, write `{key}: !override [...]` in an override file, \
             and list only the other items"
        ))
    }

    /// Adds a hint with the candidate that is closest to the misspelled `name`, if any is close.
    pub(crate) fn with_suggestion<'a>(
        self,
        name: &str,
        candidates: impl Iterator<Item = &'a str>,
    ) -> Self {
        const MAX_NAME_LENGTH: usize = 64;
        if name.len() > MAX_NAME_LENGTH {
            return self;
        }
        let nearest =
            candidates.map(|candidate| (strsim::osa_distance(name, candidate), candidate)).min();
        match nearest {
            Some((distance, candidate)) if distance <= name.len().div_ceil(3) => {
                self.with_hint(format!("did you mean `{candidate}`?"))
            }
            _ => self,
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}:{}", self.file.display(), self.line)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        if let Some(location) = &self.location {
            write!(formatter, "{location}: ")?;
        }
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
