//! Parsing and formatting of human-readable sizes and times, shared by the VMM and the built-in
//! guest.

#![cfg_attr(not(test), no_std)]
#![forbid(unsafe_code)]

use core::fmt;
use core::str::FromStr;
use core::time::Duration;

/// A number of bytes. Every unit is binary: `512M`, `512MiB` and `512mb` are the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(pub u64);

/// What is wrong with a size, a time or a percentage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages are the documentation")]
pub enum ParseError {
    #[error("a size needs a unit, as in {0}M or {0}G")]
    NoUnit(u64),
    #[error("expected a size such as 512M or 1.5G")]
    Size,
    #[error("expected a time such as 500ms, 2s or 1m")]
    Time,
    #[error("expected a share from 0% to 100%")]
    Percentage,
}

const PREFIXES: [&str; 4] = ["K", "M", "G", "T"];

impl Size {
    /// A size of `mib` mebibytes.
    pub const fn mib(mib: u64) -> Self {
        Self(mib << 20)
    }
}

impl FromStr for Size {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let (number, unit) = split_unit(text);
        let (prefix, suffix) = unit.split_at_checked(1).unwrap_or_default();
        let is_suffix = ["", "b", "i", "ib"].iter().any(|known| suffix.eq_ignore_ascii_case(known));
        let scale = match PREFIXES.iter().position(|known| prefix.eq_ignore_ascii_case(known)) {
            Some(index) if is_suffix => 1024 << (10 * index),
            _ if unit.is_empty() || unit.eq_ignore_ascii_case("b") => 1,
            _ => return Err(ParseError::Size),
        };
        match scaled(number, scale).ok_or(ParseError::Size)? {
            bytes if bytes > 0 && unit.is_empty() => Err(ParseError::NoUnit(bytes)),
            bytes => Ok(Self(bytes)),
        }
    }
}

/// Rounded to a tenth of the largest unit that fits.
impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = PREFIXES
            .iter()
            .zip(1..PREFIXES.len() + 1)
            .map(|(name, power)| (name, 1u128 << (10 * power)));
        let bytes = u128::from(self.0);
        let Some((prefix, scale)) = units.rev().find(|&(_, scale)| bytes >= scale) else {
            return write!(f, "{bytes} B");
        };
        match (bytes * 10 + scale / 2) / scale {
            tenths if tenths % 10 == 0 || tenths >= 1000 => {
                write!(f, "{} {prefix}iB", (tenths + 5) / 10)
            }
            tenths => write!(f, "{}.{} {prefix}iB", tenths / 10, tenths % 10),
        }
    }
}

/// Parses a time in `ms`, `s`, `m` or `min`, `h` or `d`. A bare number is seconds.
pub fn parse_time(text: &str) -> Result<Duration, ParseError> {
    let (number, unit) = split_unit(text);
    let millis = match unit {
        "ms" => 1,
        "s" | "" => 1000,
        "m" | "min" => 60_000,
        "h" => 3_600_000,
        "d" => 86_400_000,
        _ => return Err(ParseError::Time),
    };
    scaled(number, millis * 1000).map(Duration::from_micros).ok_or(ParseError::Time)
}

/// Parses a percentage such as `12.5%` into parts per million. Only 0 may omit the `%`.
pub fn parse_percentage(text: &str) -> Result<u32, ParseError> {
    let (number, unit) = split_unit(text);
    let millionths = scaled(number, 10_000).and_then(|value| u32::try_from(value).ok());
    let is_valid =
        |&value: &u32| value <= 1_000_000 && (unit == "%" || (unit.is_empty() && value == 0));
    millionths.filter(is_valid).ok_or(ParseError::Percentage)
}

/// Splits a text such as `1.5 GiB` into its number and its unit.
fn split_unit(text: &str) -> (&str, &str) {
    let text = text.trim();
    let digits = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    (&text[..digits], text[digits..].trim_start())
}

/// A decimal number times `scale`, rounded down.
fn scaled(number: &str, scale: u64) -> Option<u64> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if whole.is_empty() && fraction.is_empty() {
        return None;
    }
    let mut digits = whole.chars().chain(fraction.chars());
    let value = digits.try_fold(0u128, |value, digit| {
        value.checked_mul(10)?.checked_add(digit.to_digit(10)?.into())
    })?;
    let divisor = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
    (value.checked_mul(scale.into())? / divisor).try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_binary_and_forgiving() {
        for text in ["512M", "512MiB", "512mb", " 512 Mi ", "0.5G", ".5g", "524288k", "536870912B"]
        {
            assert_eq!(text.parse(), Ok(Size::mib(512)), "{text}");
        }
        assert_eq!("0".parse(), Ok(Size(0)));
        assert_eq!("1T".parse(), Ok(Size(1 << 40)));
    }

    #[test]
    fn a_bare_number_gets_a_hint_and_nonsense_is_refused() {
        assert_eq!("512".parse::<Size>(), Err(ParseError::NoUnit(512)));
        for text in
            ["", "G", ".G", "-1G", "1,5G", "1.2.3G", "1X", "1GG", "1é", "99999999999T", "1e3M"]
        {
            assert_eq!(text.parse::<Size>(), Err(ParseError::Size), "{text}");
        }
    }

    #[test]
    fn sizes_print_in_the_largest_unit() {
        let printed =
            [0, 4096, 1536 << 20, (700 << 20) + 600_000, u64::MAX].map(|n| Size(n).to_string());
        assert_eq!(printed, ["0 B", "4 KiB", "1.5 GiB", "701 MiB", "16777216 TiB"]);
    }

    #[test]
    fn times_and_percentages_are_parsed_with_their_units() {
        assert_eq!(["1.5s", "1500ms", "1.5"].map(parse_time), [Ok(Duration::from_millis(1500)); 3]);
        assert_eq!(parse_time("2 weeks"), Err(ParseError::Time));
        assert_eq!(parse_percentage("12.5%"), Ok(125_000));
        assert_eq!(["101%", "0.1"].map(parse_percentage), [Err(ParseError::Percentage); 2]);
    }
}
