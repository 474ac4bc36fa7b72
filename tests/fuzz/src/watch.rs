//! The fuzz target for reading a binary's symbols and DWARF, and for planning a watch on that
//! binary. A watch reports each time that a program reaches a *place* (a function or a line), along
//! with the values of some expressions (its *captures*).

use store_watch::{Binary, WatchRequest};

/// Returns whether the watch could be planned. The input has one line each for the watched place,
/// the comma-separated captures and the condition. The rest is the binary.
pub(crate) fn plan(bytes: &[u8]) -> bool {
    let mut parts = bytes.splitn(4, |byte| *byte == b'\n');
    let mut next_line = || String::from_utf8_lossy(parts.next().unwrap_or_default());
    let place = next_line();
    let captures = next_line();
    let condition = next_line();
    let Ok(binary) = Binary::new("fuzzed", parts.next().unwrap_or_default().into(), None, None)
    else {
        return false;
    };
    // The listings only have to finish without a panic.
    binary.functions("*");
    binary.variables("*");
    let _ = binary.types("*");
    let _ = binary.lines("*");
    let captures: Vec<_> = captures.split(',').map(str::to_owned).collect();
    let request = WatchRequest {
        place: &place,
        captures: &captures,
        condition: Some(&condition),
        ..WatchRequest::default()
    };
    binary.plan(&request).is_ok()
}
