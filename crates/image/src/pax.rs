//! The records of pax headers. The tar crate's parser is not used, because it splits records at
//! newlines, which a name or a file capability may contain.

use anyhow::{Context, bail, ensure};

use crate::errors::MULTI_VOLUME;
use crate::header;
use crate::text::{decimal, quoted};

/// The prefixes of the keys that a global header can set for every later entry.
const GLOBAL_KEYS: [&str; 8] =
    ["uid", "gid", "uname", "gname", "mtime", "SCHILY.acl.", "SCHILY.xattr.", "LIBARCHIVE.xattr."];
/// The prefixes of the keys that make sense only for one entry.
const LOCAL_KEYS: [&str; 4] = ["path", "linkpath", "size", "GNU.sparse."];

/// Keys and values, in order. A key may be repeated.
#[derive(Clone, Default)]
pub struct Records(Vec<(Vec<u8>, Vec<u8>)>);

impl Records {
    /// Adds the records of a header.
    pub fn add(&mut self, mut text: &[u8]) -> anyhow::Result<()> {
        while text.first().is_some_and(|&byte| byte != 0) {
            let (key, value) = take_record(&mut text).context("it has a damaged pax header")?;
            self.0.push((key.into(), value.into()));
        }
        ensure!(text.iter().all(|&byte| byte == 0), "it has a damaged pax header");
        Ok(())
    }

    /// Adds those records of a global header that have an effect on files. Others are ignored, such
    /// as the comment that `git archive` writes.
    pub fn add_global(&mut self, text: &[u8]) -> anyhow::Result<()> {
        let mut records = Self::default();
        records.add(text)?;
        for (key, value) in records.0 {
            let is_among =
                |keys: &[&str]| keys.iter().any(|start| key.starts_with(start.as_bytes()));
            ensure!(key != b"GNU.volume.filename", MULTI_VOLUME);
            if is_among(&LOCAL_KEYS) {
                bail!("its global pax header gives every file the same {}", quoted(&key));
            } else if is_among(&GLOBAL_KEYS) {
                self.0.push((key, value));
            }
        }
        Ok(())
    }

    /// An estimate of the records' memory, for the limit on an entry's headers.
    pub fn bytes(&self) -> u64 {
        self.iter().map(|(key, value)| (64 + key.len() + value.len()) as u64).sum()
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (&[u8], &[u8])> {
        self.0.iter().map(|(key, value)| (&key[..], &value[..]))
    }

    /// The records whose keys start with `prefix`, with that prefix removed.
    pub fn under(&self, prefix: &str) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.iter().filter_map(|(key, value)| Some((key.strip_prefix(prefix.as_bytes())?, value)))
    }

    /// The last value of a key. An empty value cancels the earlier ones.
    pub fn get(&self, wanted: &str) -> Option<&[u8]> {
        let (_, value) = self.iter().rfind(|(key, _)| *key == wanted.as_bytes())?;
        Some(value).filter(|value| !value.is_empty())
    }

    /// Parses the record `key` as a number, or else the header field that such a record overrides.
    pub fn number_or<T: TryFrom<i128>>(&self, key: &str, field: &[u8]) -> anyhow::Result<T> {
        let Some(text) = self.get(key) else { return header::number(field, key) };
        decimal(text).with_context(|| format!("its {key} is not a number, or is out of range"))
    }
}

/// Splits one record off `text`, and returns its key and its value. A record is `LENGTH KEY=VALUE`
/// and a newline, where the length counts the whole record.
fn take_record<'a>(text: &mut &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
    let space = memchr::memchr(b' ', text)?;
    let record = text.split_off(..decimal::<usize>(&text[..space])?)?;
    let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
    let equals = memchr::memchr(b'=', pair)?;
    Some((&pair[..equals], &pair[equals + 1..]))
}
