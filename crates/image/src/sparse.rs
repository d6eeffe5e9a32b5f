//! The maps of sparse files, in GNU tar's own format and in its three pax formats.

use std::io::Read;

use anyhow::{Context, bail, ensure};
use tar::{GnuExtSparseHeader, GnuSparseHeader};

use crate::entries::{BLOCK_BYTES, Entries, Entry};
use crate::errors::{TOO_MUCH_OVERHEAD, TRUNCATED, damaged};
use crate::header::number;
use crate::store::Segment;
use crate::text::decimal;

/// The limit on a map that is not in a pax header. It allows over half a million segments.
const MAX_MAP_BYTES: u64 = 16 << 20;
const DAMAGED: &str = "its sparse map is damaged";

/// Where an entry's data goes in its file.
pub struct SparseMap {
    /// The segments are in order, do not overlap, and are within the file.
    pub segments: Vec<Segment>,
    /// The size of the file, including its holes.
    pub file_bytes: u64,
    /// How many bytes of the stream the map took, outside the pax header.
    pub map_bytes: u64,
}

impl SparseMap {
    /// Reads an entry's map, and leaves `entries` at the data of the first segment. A file that is
    /// not sparse has one segment.
    pub fn read(entry: &Entry, entries: &mut Entries<impl Read>) -> anyhow::Result<Self> {
        let map = if entry.header.entry_type().is_gnu_sparse() {
            Self::of_gnu(entry, entries)?
        } else if entry.records.under("GNU.sparse.").next().is_some() {
            Self::of_pax(entry, entries)?
        } else {
            let segments = vec![Segment { offset: 0, bytes: entry.bytes }];
            Self { segments, file_bytes: entry.bytes, map_bytes: 0 }
        };
        let mut end = 0;
        for segment in &map.segments {
            ensure!(segment.offset >= end, DAMAGED);
            end = segment.offset.checked_add(segment.bytes).context(DAMAGED)?;
        }
        let data_bytes: u64 = map.segments.iter().map(|segment| segment.bytes).sum();
        ensure!(end <= map.file_bytes && data_bytes == entries.data().limit(), DAMAGED);
        Ok(map)
    }

    /// The map starts in the header, and goes on in blocks that the entry's size does not count.
    fn of_gnu(entry: &Entry, entries: &mut Entries<impl Read>) -> anyhow::Result<Self> {
        let header = entry.header.as_gnu().context(DAMAGED)?;
        let mut segments = Vec::new();
        let mut add = |slots: &[GnuSparseHeader]| {
            for slot in slots.iter().filter(|slot| !slot.is_empty()) {
                let offset = number(&slot.offset, "sparse offset")?;
                segments.push(Segment { offset, bytes: number(&slot.numbytes, "sparse length")? });
            }
            anyhow::Ok(())
        };
        add(&header.sparse)?;
        let mut is_extended = header.is_extended();
        let mut map_bytes = 0;
        while is_extended {
            map_bytes += BLOCK_BYTES as u64;
            ensure!(map_bytes <= MAX_MAP_BYTES, TOO_MUCH_OVERHEAD);
            let mut block = GnuExtSparseHeader::new();
            *block.as_mut_bytes() = entries.extension_block()?;
            add(&block.sparse)?;
            is_extended = block.is_extended();
        }
        Ok(Self { segments, file_bytes: number(&header.realsize, "size")?, map_bytes })
    }

    fn of_pax(entry: &Entry, entries: &mut Entries<impl Read>) -> anyhow::Result<Self> {
        let get = |key: &str| entry.records.get(&format!("GNU.sparse.{key}"));
        let numbers: Option<Vec<u64>> = match (get("major"), get("minor"), get("map")) {
            (Some(b"1"), Some(b"0"), _) => Some(numbers_in_data(entries.data())?),
            // Format 0.1 has one list.
            (None | Some(b"0"), _, Some(list)) => {
                list.split(|&byte| byte == b',').map(decimal).collect()
            }
            // Format 0.0 repeats two keys in turn.
            (None | Some(b"0"), _, None) => {
                let keys = [&b"offset"[..], b"numbytes"];
                let records =
                    entry.records.under("GNU.sparse.").filter(|(key, _)| keys.contains(key));
                records
                    .zip(keys.iter().cycle())
                    .map(|((key, value), expected)| decimal(value).filter(|_| key == *expected))
                    .collect()
            }
            _ => {
                bail!("it is a sparse file in an unknown format; make the archive without --sparse")
            }
        };
        let numbers = numbers.context(DAMAGED)?;
        let (pairs, []) = numbers.as_chunks() else { bail!(DAMAGED) };
        Ok(Self {
            segments: pairs.iter().map(|&[offset, bytes]| Segment { offset, bytes }).collect(),
            file_bytes: get("realsize").or(get("size")).and_then(decimal).context(DAMAGED)?,
            map_bytes: entry.bytes - entries.data().limit(),
        })
    }
}

/// Format 1.0 starts the data with lines of numbers, padded to a block. The first is the count of
/// segments.
fn numbers_in_data(data: &mut impl Read) -> anyhow::Result<Vec<u64>> {
    let mut numbers: Vec<u64> = Vec::new();
    let mut line = Vec::new();
    for _ in 0..MAX_MAP_BYTES / BLOCK_BYTES as u64 {
        let mut block = Vec::new();
        data.take(BLOCK_BYTES as u64).read_to_end(&mut block).map_err(damaged)?;
        ensure!(block.len() == BLOCK_BYTES, TRUNCATED);
        for byte in block {
            if byte != b'\n' {
                line.push(byte);
                continue;
            }
            numbers.push(decimal(&line).context(DAMAGED)?);
            line.clear();
            // A short line takes more memory as a number than as text.
            ensure!(numbers.len() as u64 <= MAX_MAP_BYTES / 8, TOO_MUCH_OVERHEAD);
            if Some(numbers.len() as u64 - 1) == numbers[0].checked_mul(2) {
                return Ok(numbers.split_off(1));
            }
        }
    }
    bail!(TOO_MUCH_OVERHEAD)
}
