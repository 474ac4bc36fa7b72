//! Rewrites the YAML that Docker Compose accepts although the YAML standard forbids it.
//!
//! The most common case is a list in brackets, or a string in quotes, whose further lines are not
//! indented more than its key. Our parser follows the standard and has no lenient mode. So this module
//! runs the parser, repairs the place at which the parser stops, and repeats. No repair changes a value
//! or the number of a line.

use saphyr_parser::{Parser, ScanError};

/// Each repair parses the text again. After this many bytes, the remaining errors are left in place.
const MAX_PARSED_BYTES: usize = 8 << 20;
const EXTRA_INDENTATION: &str = "                ";

/// Returns `text`, whose lines end in `\n`, with as many errors repaired as possible.
pub(super) fn repair(text: &str) -> String {
    let mut text = text.to_owned();
    let mut parsed_bytes = 0;
    while parsed_bytes < MAX_PARSED_BYTES
        && let Some(error) = first_error(&text)
        && let Some(repaired) = repair_error(&text, &error)
    {
        parsed_bytes += text.len();
        text = repaired;
    }
    text
}

fn first_error(text: &str) -> Option<ScanError> {
    Parser::new_from_str(text).find_map(Result::err)
}

/// The parser's errors have no kinds, so they are told apart by their text. A test covers each case.
fn repair_error(text: &str, error: &ScanError) -> Option<String> {
    let earlier_lines = text.split_inclusive('\n').take(error.marker().line().checked_sub(1)?);
    let line_start: usize = earlier_lines.map(str::len).sum();
    let (column, _) = text[line_start..].char_indices().nth(error.marker().col())?;
    let (before, after) = text.split_at(line_start + column);
    match error.info() {
        "invalid indentation" | "invalid indentation in flow construct" => {
            Some(format!("{before}{EXTRA_INDENTATION}{after}"))
        }
        "invalid indentation in quoted scalar" => {
            let (quoted, rest) = after.split_at(quoted_length(after)?);
            let indented = quoted.replace('\n', &format!("\n{EXTRA_INDENTATION}"));
            Some(format!("{before}{indented}{rest}"))
        }
        "while parsing a quoted scalar, found unknown escape character" => {
            let (quoted, rest) = after.split_at(quoted_length(after)?);
            // In `\\'`, the second backslash is itself escaped, so the pairs are set aside first.
            let pieces: Vec<_> = quoted.split(r"\\").map(|it| it.replace(r"\'", "'")).collect();
            let unescaped = pieces.join(r"\\");
            (unescaped != quoted).then_some(format!("{before}{unescaped}{rest}"))
        }
        "comments must be separated from other tokens by whitespace" if after.starts_with('#') => {
            Some(format!("{before} {after}"))
        }
        "plain scalar cannot start with '-' followed by ,[]{}" => {
            Some(format!("{before}'-'{}", after.strip_prefix('-')?))
        }
        _ => None,
    }
}

/// Returns the length of the quoted string that `text` starts with, including both quotes.
///
/// If text follows the second quote, the user has probably forgotten a closing quote. The result is
/// then `None`, so that the parser's error points to the line with the opening quote.
fn quoted_length(text: &str) -> Option<usize> {
    let bytes = text.as_bytes();
    let quote = *bytes.first().filter(|byte| matches!(byte, b'"' | b'\''))?;
    let mut offset = 1;
    loop {
        match (quote, bytes.get(offset..)?) {
            (b'"', [b'\\', ..]) | (b'\'', [b'\'', b'\'', ..]) => offset += 2,
            (_, [byte, rest @ ..]) if *byte == quote => {
                let ends_value = rest.first().is_none_or(|next| b" \t\n#,]}".contains(next));
                return ends_value.then_some(offset + 1);
            }
            _ => offset += 1,
        }
    }
}
