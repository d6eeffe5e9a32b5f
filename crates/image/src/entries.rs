//! Splitting a tar stream into entries.
//!
//! The tar crate gives the layout of a header. Its reader is not used, because it loses a pax size
//! that follows a value with a newline, puts no limit on headers, and refuses a layer whose last
//! block is not padded.

use std::io::{self, Read, Take};

use anyhow::{Context, bail, ensure};
use tar::Header;

use crate::errors::{TOO_MUCH_OVERHEAD, TRUNCATED, damaged};
use crate::header::{has_valid_checksum, number, until_nul};
use crate::pax::Records;

pub const BLOCK_BYTES: usize = 512;
/// The limit on an entry's headers, which are held in memory.
const MAX_HEADER_BYTES: u64 = 1 << 20;
/// The limit on what follows the last entry, and on the data of an entry that is not a regular
/// file.
const MAX_UNUSED_BYTES: u64 = 64 << 20;

/// What a tar stream is. This decides how it may end, and whether names that start with `.wh.` are
/// whiteouts.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// A layer of a container image, which has whiteouts. It needs no end marker, because its
    /// digest shows that it is complete.
    Layer,
    /// A tar file that the user gave.
    Archive,
}

pub struct Entry {
    pub header: Header,
    pub path: Vec<u8>,
    /// What a link points to.
    pub target: Vec<u8>,
    /// The global pax records, followed by the entry's own.
    pub records: Records,
    /// The length of the entry's data in the stream.
    pub bytes: u64,
    /// The length of the entry's extended headers, including the global records that apply to it.
    pub header_bytes: u64,
}

pub struct Entries<R> {
    /// The limit of this reader is what is left of the current entry's data.
    input: Take<R>,
    /// The number of zeros that follow the current entry's data.
    padding: u64,
    globals: Records,
    role: Role,
}

impl<R: Read> Entries<R> {
    pub fn new(input: R, role: Role) -> Self {
        Self { input: input.take(0), padding: 0, globals: Records::default(), role }
    }

    /// A reader of what is left of the current entry's data.
    pub fn data(&mut self) -> &mut Take<R> {
        &mut self.input
    }

    /// Reads up to `bytes` that are outside any entry's data.
    fn read(&mut self, bytes: u64) -> anyhow::Result<Vec<u8>> {
        let mut buffer = Vec::with_capacity(BLOCK_BYTES);
        self.input.get_mut().take(bytes).read_to_end(&mut buffer).map_err(damaged)?;
        Ok(buffer)
    }

    /// Reads a block that continues the current entry's header.
    pub fn extension_block(&mut self) -> anyhow::Result<[u8; BLOCK_BYTES]> {
        self.read(BLOCK_BYTES as u64)?.try_into().ok().context(TRUNCATED)
    }

    /// Skips the rest of the current entry, and returns how many bytes of data were skipped.
    pub fn finish_entry(&mut self) -> anyhow::Result<u64> {
        let unused = self.input.limit();
        ensure!(unused <= MAX_UNUSED_BYTES, TOO_MUCH_OVERHEAD);
        let skipped = io::copy(&mut self.input, &mut io::sink()).map_err(damaged)?;
        ensure!(skipped == unused, TRUNCATED);
        let padding = std::mem::take(&mut self.padding);
        self.read(padding).map(|_| unused)
    }

    fn start_data(&mut self, bytes: u64) {
        self.input.set_limit(bytes);
        self.padding = bytes.wrapping_neg() % BLOCK_BYTES as u64;
    }

    /// Reads the next header. Returns `None` at the end of the archive.
    fn header(&mut self) -> anyhow::Result<Option<Header>> {
        let block = self.read(BLOCK_BYTES as u64)?;
        let is_whole = block.len() == BLOCK_BYTES;
        if block.iter().all(|&byte| byte == 0) {
            ensure!(is_whole || self.role == Role::Layer, "it is empty, or is cut short");
            return Ok(None);
        }
        ensure!(is_whole, "it is not a tar file, or is cut short");
        let header = Header::from_byte_slice(&block);
        ensure!(
            has_valid_checksum(header),
            "it is not a tar file, or is damaged: a header has the wrong checksum"
        );
        Ok(Some(header.clone()))
    }

    /// Reads to the end of the input, where a compressed stream has its checksum.
    fn finish(&mut self) -> anyhow::Result<()> {
        for _ in 0..MAX_UNUSED_BYTES / BLOCK_BYTES as u64 {
            let block = self.read(BLOCK_BYTES as u64)?;
            if block.len() < BLOCK_BYTES {
                return Ok(());
            }
            ensure!(
                self.role == Role::Layer || !has_valid_checksum(Header::from_byte_slice(&block)),
                "it has entries after its end marker, so it is damaged or is several archives in a row; join archives with `tar --concatenate`"
            );
        }
        bail!(TOO_MUCH_OVERHEAD)
    }

    /// Reads the next entry's headers. Call [`Self::finish_entry`] for the previous entry first.
    pub fn next(&mut self) -> anyhow::Result<Option<Entry>> {
        let mut extensions = Extensions::default();
        let mut header_bytes = self.globals.bytes();
        while let Some(header) = self.header()? {
            let slot = match header.as_old().linkflag {
                [b'x' | b'X'] => &mut extensions.pax,
                [b'L'] => &mut extensions.long_path,
                [b'K'] => &mut extensions.long_target,
                // A global header is added to `self.globals` below, so it needs no slot of its own.
                [b'g'] => &mut None,
                _ => return self.entry(header, extensions, header_bytes).map(Some),
            };
            ensure!(slot.is_none(), "it is damaged: an entry has two extended headers of one kind");
            let bytes: u64 = number(&header.as_old().size, "size")?;
            header_bytes = header_bytes.saturating_add(bytes).saturating_add(BLOCK_BYTES as u64);
            ensure!(header_bytes <= MAX_HEADER_BYTES, TOO_MUCH_OVERHEAD);
            self.start_data(bytes);
            let text = slot.insert(Vec::new());
            self.input.read_to_end(text).map_err(damaged)?;
            self.finish_entry()?;
            if header.entry_type().is_pax_global_extensions() {
                self.globals.add_global(text)?;
            }
        }
        ensure!(extensions == Extensions::default(), TRUNCATED);
        self.finish().map(|()| None)
    }

    fn entry(
        &mut self,
        header: Header,
        extensions: Extensions,
        header_bytes: u64,
    ) -> anyhow::Result<Entry> {
        let mut records = self.globals.clone();
        records.add(&extensions.pax.unwrap_or_default())?;
        let path = (records.get("GNU.sparse.name").or(records.get("path")))
            .or(extensions.long_path.as_deref().map(until_nul))
            .map_or_else(|| header.path_bytes().into_owned(), Vec::from);
        let target = (records.get("linkpath"))
            .or(extensions.long_target.as_deref().map(until_nul))
            .unwrap_or(until_nul(&header.as_old().linkname))
            .to_vec();
        let bytes = records.number_or("size", &header.as_old().size)?;
        self.start_data(bytes);
        Ok(Entry { header, path, target, records, bytes, header_bytes })
    }
}

/// The contents of the headers that come before an entry's own.
#[derive(Default, PartialEq)]
struct Extensions {
    pax: Option<Vec<u8>>,
    long_path: Option<Vec<u8>>,
    long_target: Option<Vec<u8>>,
}
