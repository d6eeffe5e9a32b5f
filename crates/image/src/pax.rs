//! An entry's pax records. The tar crate splits those at newlines, which a name or a file capability may contain.

use anyhow::Context;
use tar::Header;

const BLOCK_BYTES: usize = 512;

/// The keys and values in `headers`, which are all the blocks that come before an entry's data.
pub fn records(mut headers: &[u8]) -> anyhow::Result<Vec<(&[u8], &[u8])>> {
    let mut records = Vec::new();
    while let Some((block, rest)) = headers.split_at_checked(BLOCK_BYTES) {
        let header = Header::from_byte_slice(block);
        let kind = header.entry_type();
        if !(kind.is_pax_local_extensions() || kind.is_gnu_longname() || kind.is_gnu_longlink()) {
            break;
        }
        let bytes = usize::try_from(header.entry_size()?)?;
        let mut text =
            rest.get(..bytes).filter(|_| kind.is_pax_local_extensions()).unwrap_or_default();
        while !text.is_empty() {
            records.push(take_record(&mut text).context("it has a damaged pax header")?);
        }
        headers = rest.get(bytes.next_multiple_of(BLOCK_BYTES)..).unwrap_or_default();
    }
    Ok(records)
}

/// `LENGTH KEY=VALUE` and a newline, where the length is that of it all.
fn take_record<'a>(text: &mut &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
    let space = memchr::memchr(b' ', text)?;
    let record = text.split_off(..str::from_utf8(&text[..space]).ok()?.parse::<usize>().ok()?)?;
    let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
    let equals = memchr::memchr(b'=', pair)?;
    Some((&pair[..equals], &pair[equals + 1..]))
}
