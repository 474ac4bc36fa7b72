//! An evaluation error, and the frames that it gathers as it unwinds. `report` turns it into text.

use std::fmt;

use crate::host::HostError;
use crate::source::{Location, Pos};
use crate::symbol::Sym;

/// The result of anything that evaluates.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Beyond twice this many frames, only the innermost and the outermost ones are kept.
const KEPT_FRAMES: usize = 1000;

/// Why an evaluation failed.
///
/// It displays as plain text of several lines, with no `error:` prefix and no final newline: the
/// message, the position with its source line, and the frames that matter.
pub struct Error(pub(crate) Box<Details>);

pub(crate) struct Details {
    pub(crate) message: String,
    pub(crate) hint: Option<String>,
    pub(crate) pos: Pos,
    /// Innermost first.
    pub(crate) frames: Vec<Frame>,
    pub(crate) dropped_frames: usize,
    /// The way from the printed value to the one that failed, innermost first.
    pub(crate) attribute_path: Vec<Step>,
    /// Whether `tryEval` catches it.
    pub(crate) catchable: bool,
    pub(crate) incomplete: bool,
    /// See [`Error::starts_with_position`].
    pub(crate) starts_with_position: bool,
    pub(crate) host: Option<HostError>,
    pub(crate) location: Option<Location>,
    pub(crate) rendered: Option<String>,
}

pub(crate) struct Frame {
    pub(crate) pos: Pos,
    pub(crate) activity: Activity,
}

#[derive(PartialEq)]
pub(crate) enum Activity {
    /// A call of the function of this name, which is empty if it has none.
    Call(Sym),
    Builtin(&'static str),
    Attribute(Sym),
    /// Text that is always shown.
    Note(String),
}

pub(crate) enum Step {
    Name(Sym),
    Index(usize),
}

/// Returns an error with a formatted message.
macro_rules! bail {
    ($($format:tt)*) => { return Err($crate::error::Error::new(format!($($format)*))) };
}
pub(crate) use bail;

impl Error {
    /// An error that `tryEval` does not catch.
    #[cold]
    pub fn new(message: impl Into<String>) -> Self {
        Self(Box::new(Details {
            message: message.into(),
            hint: None,
            pos: Pos::NONE,
            frames: Vec::new(),
            dropped_frames: 0,
            attribute_path: Vec::new(),
            catchable: false,
            incomplete: false,
            starts_with_position: false,
            host: None,
            location: None,
            rendered: None,
        }))
    }

    /// Wraps a failure of the host, which [`Self::host_error`] gives back.
    #[cold]
    pub fn from_host(cause: HostError) -> Self {
        let mut error = Self::from_outside_text(&cause.to_string());
        error.0.host = Some(cause);
        error
    }

    /// The message alone, without positions or frames.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// The position that the text leads with.
    pub fn location(&self) -> Option<&Location> {
        self.0.location.as_ref()
    }

    /// The host's own error, if that is what stopped the evaluation.
    pub fn host_error(&self) -> Option<&(dyn std::error::Error + Send + Sync + 'static)> {
        self.0.host.as_deref()
    }

    /// Whether this is a syntax error at the end of an expression text, which more input may mend.
    pub fn is_incomplete_input(&self) -> bool {
        self.0.incomplete
    }

    /// Whether the author of the message began it with `FILE:LINE: `, as the library does when it
    /// rejects a spec. Such a message is complete without the position and the frames of the `throw`.
    pub fn starts_with_position(&self) -> bool {
        self.0.starts_with_position
    }

    /// Creates an error whose message was written outside the evaluator, by a `throw` or by the host.
    ///
    /// This is the only place that inspects such a message. A leading `error: ` is dropped, because
    /// whoever prints the error adds that prefix.
    #[cold]
    pub(crate) fn from_outside_text(text: &str) -> Self {
        let first_clause = text.split_once(": ").map_or(text, |(clause, _)| clause);
        let mut error = Self::new(text.strip_prefix("error: ").unwrap_or(text));
        error.0.starts_with_position =
            first_clause.rsplit_once(':').is_some_and(|(_, line)| line.parse::<u32>().is_ok());
        error
    }

    /// A refusal by the store's crate, such as that of a name.
    #[cold]
    pub(crate) fn from_store(cause: store_core::Error) -> Self {
        Self::new(cause.to_string())
    }

    pub(crate) fn catchable(mut self) -> Self {
        self.0.catchable = true;
        self
    }

    pub(crate) fn hint(mut self, hint: impl Into<Option<String>>) -> Self {
        self.0.hint = hint.into();
        self
    }

    /// Gives the error a position, unless it has one.
    #[cold]
    #[inline(never)]
    pub(crate) fn at(mut self, pos: Pos) -> Self {
        if self.0.pos == Pos::NONE {
            self.0.pos = pos;
        }
        self
    }

    #[cold]
    #[inline(never)]
    pub(crate) fn during(mut self, pos: Pos, activity: Activity) -> Self {
        let frames = &mut self.0.frames;
        if frames.len() == 3 * KEPT_FRAMES {
            frames.drain(KEPT_FRAMES..2 * KEPT_FRAMES);
            self.0.dropped_frames += KEPT_FRAMES;
        }
        frames.push(Frame { pos, activity });
        self.at(pos)
    }

    #[cold]
    #[inline(never)]
    pub(crate) fn in_call(self, pos: Pos, name: Sym) -> Self {
        self.during(pos, Activity::Call(name))
    }

    #[cold]
    #[inline(never)]
    pub(crate) fn in_attribute(self, pos: Pos, name: Sym) -> Self {
        self.during(pos, Activity::Attribute(name))
    }

    pub(crate) fn note(self, pos: Pos, text: String) -> Self {
        self.during(pos, Activity::Note(text))
    }

    /// Records that the error came from this part of a value that was being traversed.
    #[cold]
    pub(crate) fn below(mut self, step: Step, pos: Pos) -> Self {
        if let Step::Name(name) = step {
            self = self.in_attribute(pos, name);
        }
        self.0.attribute_path.push(step);
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.rendered.as_ref().unwrap_or(&self.0.message))
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}
