//! The reasons why a watch cannot read a variable at some instruction.
//!
//! A *watch* is a breakpoint that a test script sets on a function or a source line. Its *captures*
//! are the expressions whose values it reports.

/// Why a capture cannot be read at one instruction. `Binary::plan` retries some of these errors at
/// another instruction of the same call.
pub(crate) enum CaptureError {
    /// The capture cannot be read at any instruction. The text explains why, for the user.
    Invalid(String),
    /// The compiler has not kept the value here.
    OptimisedOut,
    /// The capture is a parameter that the function's prologue has not yet stored in its place.
    BeforePrologue,
    /// The capture needs a parameter at the function's return, or the result before the return.
    WrongPhase,
}

impl From<String> for CaptureError {
    fn from(reason: String) -> Self {
        Self::Invalid(reason)
    }
}

impl From<&str> for CaptureError {
    fn from(reason: &str) -> Self {
        Self::Invalid(reason.into())
    }
}
