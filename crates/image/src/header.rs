//! Decoding the fields of a tar header.

use anyhow::Context;
use tar::Header;

/// Parses a numeric field of a header. The field is octal, or big-endian base 256 if its top bit is
/// set. A blank field is 0, because some tools leave fields blank. `name` is for the error.
pub fn number<T: TryFrom<i128>>(field: &[u8], name: &str) -> anyhow::Result<T> {
    let value = match field {
        [first @ 0x80..=0xff, rest @ ..] => {
            // The first byte has the marker bit, and then a 7-bit signed number.
            let signed = i128::from((first << 1).cast_signed() >> 1);
            Some(rest.iter().fold(signed, |value, &byte| value << 8 | i128::from(byte)))
        }
        _ => match until_nul(field).trim_ascii() {
            [] => Some(0),
            digits => {
                str::from_utf8(digits).ok().and_then(|text| i128::from_str_radix(text, 8).ok())
            }
        },
    };
    value
        .and_then(|value| value.try_into().ok())
        .with_context(|| format!("its {name} is not a number, or is out of range"))
}

pub fn until_nul(text: &[u8]) -> &[u8] {
    &text[..memchr::memchr(0, text).unwrap_or(text.len())]
}

/// Checks a header's checksum. Some old tools summed the bytes as signed numbers, so either sum is
/// accepted.
pub fn has_valid_checksum(header: &Header) -> bool {
    let mut blanked = header.clone();
    blanked.as_old_mut().cksum = [b' '; 8];
    let sum =
        |widen: fn(u8) -> i64| blanked.as_bytes().iter().map(|&byte| widen(byte)).sum::<i64>();
    number(&header.as_old().cksum, "checksum").is_ok_and(|stated: i64| {
        stated == sum(i64::from) || stated == sum(|byte| byte.cast_signed().into())
    })
}
