//! A watch on a binary, either of which may be nonsense.

use store_watch::{Binary, Wish};

/// A line each for the place, the captures and the condition, and then the binary.
pub(crate) fn plan(bytes: &[u8]) -> bool {
    let mut parts = bytes.splitn(4, |byte| *byte == b'\n');
    let [place, captures, condition] =
        [(); 3].map(|()| String::from_utf8_lossy(parts.next().unwrap_or_default()));
    let Ok(binary) = Binary::new("it", parts.next().unwrap_or_default().into(), None, None) else {
        return false;
    };
    let _ = (binary.functions("*"), binary.variables("*"), binary.types("*"), binary.lines("*"));
    let captures: Vec<_> = captures.split(',').map(str::to_owned).collect();
    let wish =
        Wish { place: &place, captures: &captures, condition: Some(&condition), ..Wish::default() };
    binary.plan(&wish).is_ok()
}
