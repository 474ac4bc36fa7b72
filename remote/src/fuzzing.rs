//! This crate's parsers, for `tests/fuzz/`. Each checks what must hold, and says whether it took the input.

use crate::narinfo::NarInfo;
use crate::results::SignedOutcome;

/// What a cache says of an object, or of a result.
pub fn cache_document(bytes: &[u8]) -> bool {
    if let Ok(result) = SignedOutcome::parse(bytes) {
        assert_eq!(SignedOutcome::parse(result.text().as_bytes()).ok(), Some(result));
        return true;
    }
    let Ok(info) = NarInfo::parse(bytes) else { return false };
    info.is_vouched_for(&[]);
    assert_eq!(NarInfo::parse(info.text().as_bytes()).ok(), Some(info));
    true
}
