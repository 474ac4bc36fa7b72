//! The entry point through which `tests/fuzz/` fuzzes this crate's parsers.

use crate::narinfo::NarInfo;
use crate::signed_result::SignedResult;

/// Parses `bytes` as a narinfo or as a binary cache's result file, which names the outputs for a cache key.
/// Returns whether it is either. Panics if the parsed value changes when it is written out and parsed again.
pub fn cache_document(bytes: &[u8]) -> bool {
    if let Ok(result) = SignedResult::parse(bytes) {
        assert_eq!(SignedResult::parse(result.to_text().as_bytes()).ok(), Some(result));
        return true;
    }
    let Ok(narinfo) = NarInfo::parse(bytes) else { return false };
    // Checking the content address must not panic either.
    narinfo.is_trusted(&[]);
    assert_eq!(NarInfo::parse(narinfo.to_text().as_bytes()).ok(), Some(narinfo));
    true
}
