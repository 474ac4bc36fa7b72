//! Converts scalars to Booleans, numbers, durations, sizes and file modes.
//!
//! Every conversion also accepts a quoted string, because an interpolated value is always a string.

use crate::error::Result;
use crate::node::{Node, Value};

pub(crate) fn boolean(node: &Node) -> Result<bool> {
    match node.text()?.to_ascii_lowercase().as_str() {
        "true" | "yes" | "y" | "on" => Ok(true),
        "false" | "no" | "n" | "off" => Ok(false),
        _ => Err(node.invalid("`true` or `false`")),
    }
}

/// Returns whether `key` is set to true in the mapping `node`.
pub(crate) fn is_enabled(node: &Node, key: &str) -> Result<bool> {
    Ok(node.read(key, boolean)?.unwrap_or(false))
}

pub(crate) fn number(node: &Node) -> Result<u32> {
    typed_text(node)?.parse().map_err(|_| node.invalid("a whole number of 0 or more"))
}

/// Converts a duration such as `1m30s` to seconds.
pub(crate) fn duration(node: &Node) -> Result<f64> {
    parse_duration(node.text()?).ok_or_else(|| node.invalid("a duration such as `10s` or `1m30s`"))
}

/// Converts a size such as `512m` to bytes. The sizes 0 and -1 mean that there is no limit.
pub(crate) fn size_limit(node: &Node) -> Result<Option<u64>> {
    let text = typed_text(node)?;
    if text == "-1" {
        return Ok(None);
    }
    let size = parse_size(&text).ok_or_else(|| node.invalid("a size such as `512m` or `2g`"))?;
    Ok((size > 0).then_some(size))
}

/// Converts permission bits. A string is octal. A YAML number is octal only if it starts with a zero.
pub(crate) fn file_mode(node: &Node) -> Result<u32> {
    let mode = match &node.value {
        Value::Plain(text) => parse_integer(text).and_then(|mode| u32::try_from(mode).ok()),
        _ => u32::from_str_radix(node.text()?.trim_start_matches("0o"), 8).ok(),
    };
    mode.filter(|&mode| mode <= 0o7777).ok_or_else(|| node.invalid("a file mode such as `0440`"))
}

/// Returns the text that Docker Compose makes of a scalar. It reads a scalar without quotes as a
/// number or a Boolean if it can, and prints that value. So `True` becomes `true` and `1.10` becomes
/// `1.1`.
pub(crate) fn typed_text(node: &Node) -> Result<String> {
    let Value::Plain(text) = &node.value else { return Ok(node.text()?.to_owned()) };
    if matches!(text.as_str(), "True" | "TRUE" | "False" | "FALSE") {
        return Ok(text.to_ascii_lowercase());
    }
    if !text.starts_with(|c: char| c.is_ascii_digit() || "+-.".contains(c)) {
        return Ok(text.clone());
    }
    if let Some(integer) = parse_integer(text) {
        return Ok(integer.to_string());
    }
    match text.replace('_', "").parse::<f64>() {
        Ok(float) if float.is_finite() => Ok(format_float(float)),
        _ => Ok(text.clone()),
    }
}

/// Parses a YAML integer that fits in 64 bits.
fn parse_integer(text: &str) -> Option<i128> {
    let text = text.replace('_', "").to_ascii_lowercase();
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(&text);
    let (radix, digits) = match unsigned.split_at_checked(2) {
        Some(("0x", digits)) => (16, digits),
        Some(("0o", digits)) => (8, digits),
        Some(("0b", digits)) => (2, digits),
        _ if unsigned.starts_with('0') => (8, unsigned),
        _ => (10, unsigned),
    };
    if digits.starts_with('+') {
        return None;
    }
    let magnitude = i128::from(u64::from_str_radix(digits, radix).ok()?);
    Some(if text.starts_with('-') { -magnitude } else { magnitude })
}

/// Prints a number as Go does, with an exponent of at least two digits if it is very small or large.
fn format_float(float: f64) -> String {
    let scientific = format!("{float:e}");
    if let Some((mantissa, exponent)) = scientific.split_once('e')
        && let Ok(exponent) = exponent.parse::<i32>()
        && !(-4..6).contains(&exponent)
    {
        return format!("{mantissa}e{exponent:+03}");
    }
    float.to_string()
}

fn parse_duration(text: &str) -> Option<f64> {
    if text == "0" {
        return Some(0.0);
    }
    let mut nanoseconds = 0.0;
    let mut rest = text;
    loop {
        let (amount, after_amount) = split_amount(rest)?;
        let unit_length = after_amount.find(is_part_of_amount).unwrap_or(after_amount.len());
        let unit = match &after_amount[..unit_length] {
            "ns" => 1.0,
            "us" | "µs" | "μs" => 1e3,
            "ms" => 1e6,
            "s" => 1e9,
            "m" => 60e9,
            "h" => 3600e9,
            "d" => 24.0 * 3600e9,
            "w" => 7.0 * 24.0 * 3600e9,
            _ => return None,
        };
        nanoseconds += amount * unit;
        rest = &after_amount[unit_length..];
        if rest.is_empty() {
            return (nanoseconds < i64::MAX as f64).then_some(nanoseconds / 1e9);
        }
    }
}

/// Parses a size in bytes. The units are powers of 1024, however they are spelled.
pub(crate) fn parse_size(text: &str) -> Option<u64> {
    let (amount, unit) = split_amount(text)?;
    let power = match unit.trim_start().to_ascii_lowercase().as_str() {
        "" | "b" => 0,
        "k" | "kb" | "kib" => 1,
        "m" | "mb" | "mib" => 2,
        "g" | "gb" | "gib" => 3,
        "t" | "tb" | "tib" => 4,
        _ => return None,
    };
    let bytes = amount * 1024_f64.powi(power);
    // Nix's integers are signed and have 64 bits.
    (bytes < i64::MAX as f64).then_some(bytes as u64)
}

/// Returns the decimal number that `text` starts with, and the text after the number.
fn split_amount(text: &str) -> Option<(f64, &str)> {
    let (amount, rest) = text.split_at(text.find(|c| !is_part_of_amount(c)).unwrap_or(text.len()));
    Some((amount.parse().ok()?, rest))
}

fn is_part_of_amount(character: char) -> bool {
    character.is_ascii_digit() || character == '.'
}
