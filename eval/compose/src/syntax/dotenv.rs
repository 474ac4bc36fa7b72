//! Parses files of variables, which are `.env` and the files in `env_file`.
//!
//! These files often hold passwords, so no message quotes any part of them.

use super::interpolation::{Lookup, interpolate};
use crate::context::Context;
use crate::error::Result;
use crate::node::{Origin, Variables};

const BLANKS: [char; 2] = [' ', '\t'];

/// Adds the variables in `text` to `variables`. A value can refer to the variables of `outer`, and
/// otherwise to those that are already in `variables`. A name without a value is taken from `outer`.
pub(crate) fn parse(
    context: &Context,
    text: &str,
    start: &Origin,
    outer: Lookup,
    variables: &mut Variables,
) -> Result<()> {
    let mut origin = start.clone();
    let mut rest = text;
    while !rest.is_empty() {
        let statement = rest;
        let trimmed = statement.trim_start();
        if trimmed.len() < statement.len() {
            rest = trimmed;
        } else if statement.starts_with('#') {
            rest = split_line(statement).1;
        } else {
            let lookup = |name: &str| outer(name).or_else(|| variables.get(name).cloned());
            let (name, after_name) = read_name(statement, &origin)?;
            let value;
            if let Some(after_separator) = after_name.strip_prefix(['=', ':']) {
                let read = read_value(context, after_separator, &origin, &lookup)?;
                (value, rest) = (Some(read.0), read.1);
            } else {
                (value, rest) = (outer(name), after_name);
            }
            if let Some(value) = value {
                context.count_bytes(value.len(), &origin)?;
                variables.insert(name.to_owned(), value);
            }
        }
        origin.line += statement[..statement.len() - rest.len()].matches('\n').count();
    }
    Ok(())
}

/// Like [`parse`], for `format: raw`. In that format, quotes, `$` and `#` in a value mean nothing.
pub(crate) fn parse_raw(
    context: &Context,
    text: &str,
    start: &Origin,
    outer: Lookup,
    variables: &mut Variables,
) -> Result<()> {
    for (index, line) in text.lines().enumerate() {
        let line = line.trim_start();
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let origin = start.at_line(index + 1);
        let (name, value) = match line.split_once('=') {
            Some((name, value)) => (name, Some(value.to_owned())),
            None => (line, outer(line)),
        };
        if name.is_empty() || name.contains(BLANKS) {
            return Err(origin.error("expected NAME=VALUE"));
        }
        if let Some(value) = value {
            context.count_bytes(value.len(), &origin)?;
            variables.insert(name.to_owned(), value);
        }
    }
    Ok(())
}

/// Splits `text` before its first newline.
fn split_line(text: &str) -> (&str, &str) {
    text.split_at(text.find('\n').unwrap_or(text.len()))
}

/// Returns the name that a statement starts with, and the text from the separator or the newline on.
fn read_name<'a>(statement: &'a str, origin: &Origin) -> Result<(&'a str, &'a str)> {
    let statement = match statement.strip_prefix("export") {
        Some(rest) if rest.starts_with(BLANKS) => rest,
        _ => statement,
    };
    let end = statement.find(['=', ':', '\n']).unwrap_or(statement.len());
    let name = statement[..end].trim();
    if name.is_empty() || !name.chars().all(|c| c.is_alphanumeric() || "_.-[]".contains(c)) {
        let hint = "a name consists of letters, digits, `_`, `.` and `-`";
        return Err(origin.error("expected NAME=VALUE").with_hint(hint));
    }
    Ok((name, &statement[end..]))
}

/// Returns the value that `text` starts with, and the text after the value.
fn read_value<'a>(
    context: &Context,
    text: &'a str,
    origin: &Origin,
    lookup: Lookup,
) -> Result<(String, &'a str)> {
    let text = text.trim_start_matches(BLANKS);
    if let Some(inside) = text.strip_prefix('\'') {
        let (value, rest) = split_at_quote(inside, '\'', origin)?;
        return Ok((value.replace("\\'", "'"), rest));
    }
    if let Some(inside) = text.strip_prefix('"') {
        let (value, rest) = split_at_quote(inside, '"', origin)?;
        return Ok((interpolate(context, &unescape(value), origin, lookup)?, rest));
    }
    let (line, rest) = split_line(text);
    let comment = line.match_indices('#').find(|(offset, _)| line[..*offset].ends_with(BLANKS));
    let value = comment.map_or(line, |(offset, _)| &line[..offset]);
    Ok((interpolate(context, value.trim_end(), origin, lookup)?, rest))
}

/// Returns the text before and after the first `quote` that no backslash escapes.
fn split_at_quote<'a>(text: &'a str, quote: char, origin: &Origin) -> Result<(&'a str, &'a str)> {
    let mut characters = text.char_indices();
    while let Some((offset, character)) = characters.next() {
        if character == quote {
            return Ok((&text[..offset], &text[offset + 1..]));
        }
        if character == '\\' {
            characters.next();
        }
    }
    Err(origin.error("the value has no closing quote"))
}

/// Replaces the escape sequences of a value in double quotes. The result is a template, so an escaped
/// dollar sign becomes `$$`. A backslash that starts no known sequence stays.
fn unescape(text: &str) -> String {
    let mut result = String::new();
    let mut rest = text;
    while let Some((literal, escape)) = rest.split_once('\\') {
        result.push_str(literal);
        if let Some(character) = octal_escape(escape) {
            result.push(character);
            rest = &escape[4..];
            continue;
        }
        let (replacement, length) = match escape.chars().next() {
            Some('a') => ("\x07", 1),
            Some('b') => ("\x08", 1),
            Some('f') => ("\x0c", 1),
            Some('n') => ("\n", 1),
            Some('r') => ("\r", 1),
            Some('t') => ("\t", 1),
            Some('v') => ("\x0b", 1),
            Some('"') => ("\"", 1),
            Some('\\') => ("\\", 1),
            Some('$') => ("$$", 1),
            _ => ("\\", 0),
        };
        result.push_str(replacement);
        rest = &escape[length..];
    }
    result + rest
}

/// Decodes a zero that three octal digits follow. No variable can hold NUL, so NUL is not decoded.
fn octal_escape(text: &str) -> Option<char> {
    let digits = text.strip_prefix('0')?.get(..3).filter(|digits| !digits.starts_with('+'))?;
    u8::from_str_radix(digits, 8).ok().filter(|&code| code != 0).map(char::from)
}
