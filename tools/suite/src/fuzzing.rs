//! The entry point through which `tests/fuzz` fuzzes the insertion of coverage marks into C code. A
//! mark is a statement that records that its place was reached.

use crate::c_source::CSource;
use crate::{c_tokens, instrument};

/// Inserts marks into preprocessed C twice: once into the function `reach_error`, and once into every
/// branch. Returns whether the text was accepted as C.
pub fn marks(text: &[u8]) -> bool {
    let Some(source) = CSource::parse(text) else { return false };
    check_only_tokens_were_added(text, &instrument::mark_call(&source, "reach_error"));
    let Some(marked) = instrument::mark_branches(&source) else { return false };
    check_only_tokens_were_added(text, &marked);
    true
}

/// Panics unless `marked` has balanced brackets, and has all tokens of `original` in their order.
fn check_only_tokens_were_added(original: &[u8], marked: &[u8]) {
    let marked_tokens = c_tokens::tokenise(marked).expect("brackets match");
    let mut remaining = marked_tokens.iter();
    for token in c_tokens::tokenise(original).expect("brackets match") {
        assert!(remaining.any(|candidate| candidate.text == token.text), "a token is lost");
    }
}
