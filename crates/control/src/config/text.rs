//! Reading the text of a file that a user has written.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{anyhow, ensure};
use ebb_units::Size;

pub const MAX_BYTES: u64 = 1 << 20;

/// Reads the text of any of ebb's config files, in UTF-8 or UTF-16 and up to 1 MiB.
pub fn read_text(path: &Path) -> anyhow::Result<String> {
    read_text_within(path, MAX_BYTES)
}

/// Like [`read_text`], for a file of up to `limit` bytes.
pub fn read_text_within(path: &Path, limit: u64) -> anyhow::Result<String> {
    let mut bytes = Vec::new();
    let outcome = File::open(path)
        .and_then(|file| file.take(limit.saturating_add(1)).read_to_end(&mut bytes));
    let length = outcome.map_err(|error| anyhow!("{error}; check the path"))?;
    ensure!(
        length as u64 <= limit,
        "it is over the limit of {}; check that it is the right file",
        Size(limit)
    );
    // `decode` honours a byte-order mark, which Windows writes before UTF-8 and PowerShell before
    // UTF-16.
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_malformed, "it is not Unicode text; save it as UTF-8");
    Ok(text.into_owned())
}
