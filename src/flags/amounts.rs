//! Parses sizes such as `2G`, durations such as `10m`, and job counts, as users write them in flags,
//! environment variables and `config.toml`.

use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Deserializer};

/// A size in bytes. The units K, M, G and T are powers of 1024, with or without a `B` or `iB` after them.
#[derive(Clone, Copy)]
pub(crate) struct ByteSize(pub u64);

/// A duration. A number without a unit is in seconds.
#[derive(Clone, Copy)]
pub(crate) struct TimeSpan(pub Duration);

impl FromStr for ByteSize {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let bytes = parse_with_unit(text, |unit| {
            let letter = unit.strip_suffix("ib").or(unit.strip_suffix('b')).unwrap_or(unit);
            let power = ["", "k", "m", "g", "t"].iter().position(|known| *known == letter)?;
            Some(1024_f64.powi(power as i32))
        });
        let bytes = bytes.ok_or("give a number of bytes, or a number followed by K, M, G or T")?;
        Ok(Self(bytes.ceil() as u64))
    }
}

impl FromStr for TimeSpan {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let seconds = parse_with_unit(text, |unit| match unit {
            "" | "s" => Some(1.0),
            "m" | "min" => Some(60.0),
            "h" => Some(3600.0),
            _ => None,
        });
        let duration = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        duration.map(Self).ok_or("give a number of seconds, or a number followed by m or h")
    }
}

impl<'de> Deserialize<'de> for ByteSize {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserialize_number_or_string(deserializer)
    }
}

impl<'de> Deserialize<'de> for TimeSpan {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserialize_number_or_string(deserializer)
    }
}

/// Parses the value of `--jobs`.
pub(crate) fn parse_jobs(text: &str) -> Result<usize, &'static str> {
    text.parse().ok().filter(|jobs| *jobs > 0).ok_or("give a number from 1")
}

/// Parses a decimal number followed by a unit, and multiplies the number by the unit's factor.
/// `factor_of` gets the unit in lower case, and returns `None` if the unit is unknown.
fn parse_with_unit(text: &str, factor_of: impl Fn(&str) -> Option<f64>) -> Option<f64> {
    let text = text.trim().to_ascii_lowercase();
    let unit =
        text.trim_start_matches(|character: char| character.is_ascii_digit() || character == '.');
    let number: f64 = text[..text.len() - unit.len()].parse().ok()?;
    Some(number * factor_of(unit.trim_start())?)
}

fn deserialize_number_or_string<'de, D: Deserializer<'de>, T: FromStr<Err = &'static str>>(
    deserializer: D,
) -> Result<T, D::Error> {
    let text = match toml::Value::deserialize(deserializer)? {
        toml::Value::String(text) => text,
        number => number.to_string(),
    };
    text.parse().map_err(serde::de::Error::custom)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_use_powers_of_1024() {
        let parse = |text: &str| text.parse::<ByteSize>().ok().map(|size| size.0);
        for (text, bytes) in
            [("0", 0), ("12", 12), ("2k", 2048), ("1.5 GiB", 3 << 29), ("5MB", 5 << 20)]
        {
            assert_eq!(parse(text), Some(bytes), "{text}");
        }
        for invalid in ["", "G", "-1", "1e3", "5 apples", "1.2.3"] {
            assert_eq!(parse(invalid), None, "{invalid}");
        }
    }

    #[test]
    fn durations_are_seconds_minutes_or_hours() {
        let parse = |text: &str| text.parse::<TimeSpan>().ok().map(|span| span.0.as_millis());
        assert_eq!(
            ["0.5", "2m", "1H", "1d"].map(parse),
            [Some(500), Some(120_000), Some(3_600_000), None]
        );
    }
}
