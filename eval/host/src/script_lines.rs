//! Maps the line at which a test script has failed to a line in the user's file.
//!
//! A test script is usually Python inside a Nix string. Interpolation can add lines to it, so counting
//! from the start of the string gives only an estimate. This module looks for the line with the same
//! text that is nearest to that estimate.
//!
//! Besides its main script, a test may have *cases*: named scenarios, each a list of *steps*. A
//! step is a piece of Python, in a Nix string or in a file of its own.

use std::fs;
use std::path::PathBuf;

use store_core::STORE_DIR;
use store_driver::ScriptFailure;

/// A file in which a test script or the steps of cases are written.
#[derive(Clone)]
pub(crate) struct ScriptSource {
    pub path: PathBuf,
    /// The name of the file in messages.
    pub display_name: String,
    /// The number of the line before the script's first line. It is 0 if the whole file is the script.
    pub line_offset: usize,
}

/// Returns the location of a failure as `FILE:LINE`. Returns `None` if none of `sources` has the failed
/// line, or if the failure did not occur at any line.
pub(crate) fn locate_failure<'a>(
    failure: &ScriptFailure,
    sources: impl IntoIterator<Item = &'a ScriptSource>,
) -> Option<String> {
    let script_line = failure.line?;
    let failed_text = failure.source_line.as_ref()?;
    let mut files = Vec::new();
    for source in sources {
        if let Ok(bytes) = fs::read(&source.path) {
            files.push((source, String::from_utf8_lossy(&bytes).into_owned()));
        }
    }

    // If the failed step is a file of its own, the reported line number is exact.
    if let Some(number @ 1..) = failure.line_in_step {
        for (source, contents) in &files {
            let line = contents.lines().nth(number - 1);
            if source.line_offset == 0 && line.is_some_and(|line| line.trim() == failed_text) {
                return Some(format!("{}:{number}", source.display_name));
            }
        }
    }
    for (source, contents) in &files {
        let mut candidates = numbered_lines(contents)
            .filter(|(_, line)| could_produce(line, failed_text))
            .map(|(number, _)| number)
            .peekable();
        if candidates.peek().is_none() {
            continue;
        }
        let number = if let Some(case) = &failure.case {
            // Take the first matching line after the line that names the case, or else the last
            // matching line before it.
            let case_line = line_of_case(contents, case, source.line_offset);
            candidates.min_by_key(|number| (*number < case_line, case_line.abs_diff(*number)))
        } else {
            candidates.min_by_key(|number| (source.line_offset + script_line).abs_diff(*number))
        };
        return Some(format!("{}:{}", source.display_name, number?));
    }
    None
}

/// Describes the line of a failure that [`locate_failure`] cannot find in any file.
pub(crate) fn quote_failed_line(failure: &ScriptFailure) -> Option<String> {
    let text = failure.source_line.as_ref()?;
    match failure.case {
        Some(_) => Some(format!("`{text}`")),
        None => Some(format!("line {} of testScript, `{text}`", failure.line?)),
    }
}

fn numbered_lines(contents: &str) -> impl Iterator<Item = (usize, &str)> {
    (1..).zip(contents.lines())
}

/// Returns the number of the first line from `start` onwards that mentions `case`, or else `start`.
fn line_of_case(contents: &str, case: &str, start: usize) -> usize {
    let mut lines = numbered_lines(contents).skip(start.saturating_sub(1));
    lines.find(|(_, line)| line.contains(case)).map_or(start, |(number, _)| number)
}

/// Returns whether a line of a Nix string could have produced `script_line` through interpolation.
fn could_produce(nix_line: &str, script_line: &str) -> bool {
    // In a Nix string with double quotes, a backslash comes before each quote and backslash.
    if nix_line.contains(&script_line.replace('\\', r"\\").replace('"', "\\\""))
        && !script_line.is_empty()
    {
        return true;
    }
    let before_store_path = script_line.split(STORE_DIR).next().unwrap_or_default();
    if !before_store_path.is_empty() && nix_line.contains(before_store_path) {
        return true;
    }
    let nix_line = nix_line.trim();
    // A short script may be on the line of its attribute, as in `testScript = "…";`.
    let nix_line = strip_binding(nix_line).unwrap_or(nix_line);
    let Some((before_interpolation, _)) = nix_line.split_once("${") else { return false };
    // `''` starts an escape sequence, so the literal text ends there too.
    let prefix = before_interpolation.split("''").next().unwrap_or_default();
    let suffix = nix_line.rsplit_once('}').map_or("", |(_, suffix)| suffix);
    // A very short prefix would match too many lines.
    prefix.len() > 3 && script_line.starts_with(prefix) && script_line.ends_with(suffix)
}

/// Returns the contents of the string if `nix_line` has the form `NAME = "…";` or `NAME = ''…'';`.
fn strip_binding(nix_line: &str) -> Option<&str> {
    let value = nix_line.split_once(" = ")?.1.strip_suffix(';')?;
    ["\"", "''"].into_iter().find_map(|quote| value.strip_prefix(quote)?.strip_suffix(quote))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_nix_line_matches_the_script_line_that_it_expands_to() {
        assert!(could_produce("    machine.fail('x')", "machine.fail('x')"));
        assert!(could_produce(
            "  run('${hello}/bin/hello')",
            "run('/nix/store/abc-hello/bin/hello')"
        ));
        assert!(could_produce("  wait(${toString port})", "wait(80)"));
        assert!(!could_produce("  wait(${toString port})", "stop(80)"));
        assert!(could_produce(r#"testScript = "m.fail(\"x\")";"#, r#"m.fail("x")"#));
        assert!(could_produce("testScript = ''wait(${toString port})'';", "wait(80)"));
        assert!(!could_produce("  ${anything}", "wait(80)"));
    }
}
