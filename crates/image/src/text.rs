//! Parsing and quoting the text in an image, which may be any bytes.

/// Parses a number that has only decimal digits, with no sign or spaces.
pub fn decimal<T: TryFrom<i128>>(text: &[u8]) -> Option<T> {
    let digits = Some(text).filter(|text| text.iter().all(u8::is_ascii_digit))?;
    str::from_utf8(digits).ok()?.parse::<i128>().ok()?.try_into().ok()
}

/// Quotes and escapes the first 256 bytes of some text from an archive, for a message.
pub fn quoted(text: &[u8]) -> String {
    format!("{:?}", String::from_utf8_lossy(&text[..text.len().min(256)]))
}
