//! The error type of the evaluator.
//!
//! An error collects a trace frame from each call that it passes through on its way up. The
//! `report` module turns it into text just before it leaves the crate.
//!
//! The *host* is the program that embeds the evaluator. The *library* is the Nix code that is built
//! into `store`, which expressions import as `<store>`.

use std::fmt;

use crate::host::HostError;
use crate::source::{Pos, SourceLocation};
use crate::symbol::Symbol;

/// The result of an operation that evaluates Nix code.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A very long trace loses frames from its middle. At least this many of the innermost frames
/// remain, and as many of the outermost.
const FRAMES_KEPT_AT_EACH_END: usize = 1000;

/// The reason why an evaluation failed.
///
/// The error displays as several lines of plain text: the message, the position with its source
/// line, and the most relevant frames. The text has no `error:` prefix and no final newline.
pub struct Error {
    /// The box keeps `Result<RawValue>` small enough to be returned in registers.
    pub(crate) details: Box<ErrorDetails>,
}

/// The contents of an [`Error`].
pub(crate) struct ErrorDetails {
    pub(crate) message: String,
    /// Advice for the user, which is shown below the source excerpt.
    pub(crate) hint: Option<String>,
    /// Where the error was raised, or `Pos::NONE` while that is not known.
    pub(crate) pos: Pos,
    /// The trace, with the innermost frame first.
    pub(crate) frames: Vec<TraceFrame>,
    /// How many frames were removed from the middle of `frames`.
    pub(crate) dropped_frames: usize,
    /// The path from the value that was being printed to the member that failed, last step first.
    pub(crate) attribute_path: Vec<ValuePathStep>,
    /// Whether `tryEval` catches the error.
    pub(crate) catchable: bool,
    /// See [`Error::is_incomplete_input`].
    pub(crate) incomplete: bool,
    /// See [`Error::is_undefined_variable`].
    pub(crate) undefined_variable: bool,
    /// See [`Error::starts_with_position`].
    pub(crate) starts_with_position: bool,
    /// The host's own error, if the host caused the failure.
    pub(crate) host: Option<HostError>,
    /// See [`Error::location`]. Rendering the error sets this field.
    pub(crate) location: Option<SourceLocation>,
    /// The complete text, once the error has been rendered.
    pub(crate) rendered: Option<String>,
}

/// One entry of an error's trace.
pub(crate) struct TraceFrame {
    pub(crate) pos: Pos,
    pub(crate) activity: FrameKind,
}

/// What the evaluator was doing in a trace frame.
#[derive(PartialEq)]
pub(crate) enum FrameKind {
    /// Calling the function of this name. The name is empty for an anonymous function.
    Call(Symbol),
    /// Calling the builtin of this name.
    Builtin(&'static str),
    /// Evaluating the attribute of this name.
    Attribute(Symbol),
    /// Free text, such as that of `addErrorContext`. Unlike other frames, a note is shown even if
    /// its position is in the library.
    Note(String),
}

/// One step from a set or a list to one of its members.
pub(crate) enum ValuePathStep {
    Name(Symbol),
    Index(usize),
}

/// Returns early with an [`Error`] that has a formatted message.
macro_rules! bail {
    ($($format:tt)*) => { return Err($crate::error::Error::new(format!($($format)*))) };
}
pub(crate) use bail;

impl Error {
    /// Creates an error that `tryEval` does not catch.
    #[cold]
    pub fn new(message: impl Into<String>) -> Self {
        Self {
            details: Box::new(ErrorDetails {
                message: message.into(),
                hint: None,
                pos: Pos::NONE,
                frames: Vec::new(),
                dropped_frames: 0,
                attribute_path: Vec::new(),
                catchable: false,
                incomplete: false,
                undefined_variable: false,
                starts_with_position: false,
                host: None,
                location: None,
                rendered: None,
            }),
        }
    }

    /// Wraps an error of the host. [`Self::host_error`] returns the wrapped error.
    #[cold]
    pub fn from_host(cause: HostError) -> Self {
        let mut error = Self::from_outside_text(&cause.to_string());
        error.details.host = Some(cause);
        error
    }

    /// Returns the message alone, without positions or frames.
    pub fn message(&self) -> &str {
        &self.details.message
    }

    /// Returns the position that the error's text shows first.
    pub fn location(&self) -> Option<&SourceLocation> {
        self.details.location.as_ref()
    }

    /// Returns the host's own error, if the host caused the failure.
    pub fn host_error(&self) -> Option<&(dyn std::error::Error + Send + Sync + 'static)> {
        self.details.host.as_deref()
    }

    /// Whether the error is a syntax error at the end of an expression that was given as text. A
    /// REPL can then read another line and try again.
    pub fn is_incomplete_input(&self) -> bool {
        self.details.incomplete
    }

    /// Whether the expression uses a variable that nothing defines.
    pub fn is_undefined_variable(&self) -> bool {
        self.details.undefined_variable
    }

    /// Whether the author of the message began it with `FILE:LINE: `, as the library does when it
    /// rejects a user's test definition. Such a message is complete without the position and the
    /// frames of the `throw`.
    pub fn starts_with_position(&self) -> bool {
        self.details.starts_with_position
    }

    /// Creates an error whose message was written outside the evaluator, by a `throw` or by the
    /// host.
    ///
    /// No other function parses the text of a message. A leading `error: ` is dropped, because
    /// whoever prints the error adds that prefix.
    #[cold]
    pub(crate) fn from_outside_text(text: &str) -> Self {
        let first_clause = text.split_once(": ").map_or(text, |(clause, _)| clause);
        let mut error = Self::new(text.strip_prefix("error: ").unwrap_or(text));
        error.details.starts_with_position =
            first_clause.rsplit_once(':').is_some_and(|(_, line)| line.parse::<u32>().is_ok());
        error
    }

    /// Converts an error of the store crate, such as the rejection of an invalid name.
    #[cold]
    pub(crate) fn from_store(cause: store_core::Error) -> Self {
        Self::new(cause.to_string())
    }

    /// Lets `tryEval` catch the error.
    pub(crate) fn catchable(mut self) -> Self {
        self.details.catchable = true;
        self
    }

    pub(crate) fn hint(mut self, hint: impl Into<Option<String>>) -> Self {
        self.details.hint = hint.into();
        self
    }

    /// Sets the error's position, unless the error already has one.
    #[cold]
    #[inline(never)]
    pub(crate) fn at(mut self, pos: Pos) -> Self {
        if self.details.pos == Pos::NONE {
            self.details.pos = pos;
        }
        self
    }

    /// Appends a frame to the trace. An error without a position takes the frame's position.
    #[cold]
    #[inline(never)]
    pub(crate) fn with_frame(mut self, pos: Pos, activity: FrameKind) -> Self {
        let frames = &mut self.details.frames;
        if frames.len() == 3 * FRAMES_KEPT_AT_EACH_END {
            frames.drain(FRAMES_KEPT_AT_EACH_END..2 * FRAMES_KEPT_AT_EACH_END);
            self.details.dropped_frames += FRAMES_KEPT_AT_EACH_END;
        }
        frames.push(TraceFrame { pos, activity });
        self.at(pos)
    }

    #[cold]
    #[inline(never)]
    pub(crate) fn in_call(self, pos: Pos, name: Symbol) -> Self {
        self.with_frame(pos, FrameKind::Call(name))
    }

    #[cold]
    #[inline(never)]
    pub(crate) fn in_attribute(self, pos: Pos, name: Symbol) -> Self {
        self.with_frame(pos, FrameKind::Attribute(name))
    }

    pub(crate) fn with_note(self, pos: Pos, text: String) -> Self {
        self.with_frame(pos, FrameKind::Note(text))
    }

    /// Records that the error came from this member of a set or list that was being traversed.
    #[cold]
    pub(crate) fn in_member(mut self, step: ValuePathStep, pos: Pos) -> Self {
        if let ValuePathStep::Name(name) = step {
            self = self.in_attribute(pos, name);
        }
        self.details.attribute_path.push(step);
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.details.rendered.as_ref().unwrap_or(&self.details.message))
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}
