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

/// The report of a test that has failed.
pub(crate) fn report(store: &Store, failure: &store_builder::Failure) -> Option<Report> {
    Report::read(&store.real_path(failure.outputs.as_ref()?.get("out")?)).ok()
}

/// Interpolation can add lines to a script, so the count from its start is only a guess, and the
/// nearest line that has the same text is taken. For a case, that is the first after its name.
pub(crate) fn line<'a>(
    failure: &Failure,
    sources: impl IntoIterator<Item = &'a Source>,
) -> Option<String> {
    let (line, text) = (failure.line?, failure.text.as_ref()?);
    let read = |source: &'a Source| {
        Some((source, String::from_utf8_lossy(&fs::read(&source.path).ok()?).into_owned()))
    };
    let sources: Vec<_> = sources.into_iter().filter_map(read).collect();
    // A step that is a file of its own has the very line.
    let exact =
        sources.iter().filter(|(source, _)| source.start == 0).find_map(|(source, written)| {
            let number = failure.line_in_step?;
            (written.lines().nth(number.checked_sub(1)?)?.trim() == text)
                .then(|| format!("{}:{number}", source.shown))
        });
    let in_file = sources.iter().find_map(|(source, written)| {
        let lines = (1..).zip(written.lines());
        let named = failure.case.as_ref().map(|case| {
            let mut below = lines.clone().skip(source.start.saturating_sub(1));
            below.find(|(_, written)| written.contains(case)).map_or(source.start, |it| it.0)
        });
        let distance = |number: usize| match named {
            Some(named) => (number < named, named.abs_diff(number)),
            None => (false, (source.start + line).abs_diff(number)),
        };
        let numbers = lines.filter(|(_, written)| gives(written, text)).map(|(number, _)| number);
        Some(format!("{}:{}", source.shown, numbers.min_by_key(|number| distance(*number))?))
    });
    exact.or(in_file).or_else(|| match failure.case {
        Some(_) => Some(format!("`{text}`")),
        None => Some(format!("line {line} of testScript, `{text}`")),
    })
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
