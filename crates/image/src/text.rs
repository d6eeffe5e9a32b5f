//! Parsing and quoting the text in an image, which may be any bytes.

/// A number that has only digits.
pub fn decimal<T: TryFrom<i128>>(text: &[u8]) -> Option<T> {
    let digits = Some(text).filter(|text| text.iter().all(u8::is_ascii_digit))?;
    str::from_utf8(digits).ok()?.parse::<i128>().ok()?.try_into().ok()
}

/// The start of some text from an archive, made safe for a message.
pub fn quoted(text: &[u8]) -> String {
    format!("{:?}", String::from_utf8_lossy(&text[..text.len().min(256)]))
}
