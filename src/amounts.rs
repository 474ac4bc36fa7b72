//! Sizes and times, as people write them in flags, variables and settings.

use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Deserializer};

/// In bytes.
#[derive(Clone, Copy)]
pub(crate) struct Size(pub u64);

#[derive(Clone, Copy)]
pub(crate) struct Time(pub Duration);

impl FromStr for Size {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let bytes = amount(text, |unit| {
            let letter = unit.strip_suffix("ib").or(unit.strip_suffix('b')).unwrap_or(unit);
            let power = ["", "k", "m", "g", "t"].iter().position(|known| *known == letter)?;
            Some(1024_f64.powi(power as i32))
        });
        bytes
            .map(|bytes| Self(bytes.ceil() as u64))
            .ok_or("give a number of bytes, or one with K, M, G or T")
    }
}

impl FromStr for Time {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let units = [("", 1.0), ("s", 1.0), ("m", 60.0), ("min", 60.0), ("h", 3600.0)];
        let seconds = amount(text, |unit| Some(units.iter().find(|known| known.0 == unit)?.1));
        let time = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        time.map(Self).ok_or("give a number of seconds, or one with m or h")
    }
}

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        number_or_text(from)
    }
}

impl<'de> Deserialize<'de> for Time {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        number_or_text(from)
    }
}

/// A number, times what `factor` says of the unit after it, in lower case.
fn amount(text: &str, factor: impl Fn(&str) -> Option<f64>) -> Option<f64> {
    let text = text.trim().to_ascii_lowercase();
    let unit = text.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
    Some(text[..text.len() - unit.len()].parse::<f64>().ok()? * factor(unit.trim_start())?)
}

fn number_or_text<'de, D: Deserializer<'de>, T: FromStr<Err = &'static str>>(
    from: D,
) -> Result<T, D::Error> {
    let text = match toml::Value::deserialize(from)? {
        toml::Value::String(text) => text,
        number => number.to_string(),
    };
    text.parse().map_err(serde::de::Error::custom)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amounts_are_read_as_people_write_them() {
        let size = |text: &str| text.parse::<Size>().ok().map(|size| size.0);
        for (text, bytes) in
            [("0", 0), ("12", 12), ("2k", 2048), ("1.5 GiB", 3 << 29), ("5MB", 5 << 20)]
        {
            assert_eq!(size(text), Some(bytes), "{text}");
        }
        for wrong in ["", "G", "-1", "1e3", "5 apples", "1.2.3"] {
            assert_eq!(size(wrong), None, "{wrong}");
        }
        let time = |text: &str| text.parse::<Time>().ok().map(|time| time.0.as_millis());
        assert_eq!(
            ["0.5", "2m", "1H", "1d"].map(time),
            [Some(500), Some(120_000), Some(3_600_000), None]
        );
    }
}
