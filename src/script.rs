//! From the line at which a script has failed to the line in the user's file.

use std::fs;
use std::path::PathBuf;

use store_core::{STORE_DIR, Store};
use store_driver::{Failure, Report};

/// Where a script is written.
pub(crate) struct Source {
    pub path: PathBuf,
    /// The file, as messages name it.
    pub shown: String,
    /// The line before the script's first.
    pub start: usize,
}

/// Interpolation can add lines to a script, so the count from its start is only a guess, and the
/// nearest line that has the same text is taken.
pub(crate) fn line(
    store: &Store,
    failure: &store_builder::Failure,
    source: Option<&Source>,
) -> Option<String> {
    let result = store.real_path(failure.outputs.as_ref()?.get("out")?);
    let Failure { line, text, .. } = Report::read(&result).ok()?.failure?;
    let (line, text) = (line?, text?);
    let in_file = source.and_then(|source| {
        let written = fs::read(&source.path).ok()?;
        let written = String::from_utf8_lossy(&written);
        let matches = (1..).zip(written.lines()).filter(|(_, written)| gives(written, &text));
        let (number, _) =
            matches.min_by_key(|(number, _)| (source.start + line).abs_diff(*number))?;
        Some(format!("{}:{number}", source.shown))
    });
    Some(in_file.unwrap_or_else(|| format!("line {line} of testScript, `{text}`")))
}

/// Whether a line of Nix may have given this line of the script.
fn gives(written: &str, text: &str) -> bool {
    let start = text.split(STORE_DIR).next().unwrap_or_default();
    // What stands before its first interpolation or escape, and after its last interpolation.
    let before =
        written.trim().split("${").next().and_then(|it| it.split("''").next()).unwrap_or_default();
    let after = written.trim().rsplit_once('}').map_or("", |(_, after)| after);
    !start.is_empty() && written.contains(start)
        || written.contains("${")
            && before.len() > 3
            && text.starts_with(before)
            && text.ends_with(after)
}
