//! The entry point for the fuzz target. It says whether the input was taken.

use super::source::Source;
use super::{labels, tokens};

/// The input is preprocessed C, which gets the marks of each goal.
pub fn marks(text: &[u8]) -> bool {
    let Some(source) = Source::new(text) else { return false };
    check(text, &labels::with_call(&source, "reach_error"));
    labels::with_branches(&source).inspect(|marked| check(text, marked)).is_some()
}

/// Marking only adds tokens, and closes each bracket that it opens.
fn check(text: &[u8], marked: &[u8]) {
    let [before, after] = [text, marked].map(|it| tokens::split(it).expect("brackets match"));
    let mut rest = after.iter();
    assert!(before.iter().all(|own| rest.any(|it| it.text == own.text)), "a token is lost");
}
