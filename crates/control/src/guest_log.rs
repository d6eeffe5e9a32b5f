//! A guest's log, in a file of the runtime folder that never grows past a limit.
//!
//! The file has a header and then a ring of blocks. The header is [`MAGIC`] and two little-endian
//! `u64`s: how far the ring has been written, and the offset at which the last failed write ended. A
//! block holds whole records, each of which is an offset (`u64`), a stream (`u8`), a length (`u16`)
//! and that much data. An offset counts all the data that the log was ever given, so a gap between
//! two records is data that was dropped.
//!
//! The writer updates the header after the data, so a reader in another process needs no lock.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use parking_lot::Mutex;

const MAGIC: [u8; 8] = *b"ebb-log1";
const END_FIELD: u64 = 8;
const FAILURE_FIELD: u64 = 16;
const HEADER_BYTES: u64 = 24;
/// How much of the ring a reader can get.
pub const CAPACITY: u64 = 16 << 20;
const BLOCK_BYTES: u64 = 4096;
/// The ring has a spare block, so a write in progress never touches one that a reader may return.
const RING_BYTES: u64 = CAPACITY + BLOCK_BYTES;
const RECORD_HEAD_BYTES: u64 = 11;
/// Logs leave this much of the runtime folder, or an eighth of it, to new guests and other programs.
const RESERVE_BYTES: u64 = 8 << 20;

/// Where a part of a log has come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OutputStream {
    /// Standard output.
    Output,
    /// Standard error.
    Error,
    /// ebb's own messages, and the console of a guest that has a command.
    Remarks,
}

/// A part of a log.
#[derive(Debug, PartialEq)]
pub enum Entry {
    /// Bytes of one of the streams.
    Data(OutputStream, Vec<u8>),
    /// This many bytes are missing here.
    Dropped(u64),
}

/// A place in the log.
#[derive(Default)]
struct Cursor {
    /// The position in the ring, which does not wrap.
    position: u64,
    /// The offset of the next data.
    offset: u64,
}

impl Cursor {
    /// Moves on to the next block if no record fits in this one. Returns how much data then fits.
    fn room(&mut self) -> u64 {
        if BLOCK_BYTES - self.position % BLOCK_BYTES <= RECORD_HEAD_BYTES {
            self.position = self.position.next_multiple_of(BLOCK_BYTES);
        }
        BLOCK_BYTES - self.position % BLOCK_BYTES - RECORD_HEAD_BYTES
    }

    fn file_offset(&self) -> u64 {
        HEADER_BYTES + self.position % RING_BYTES
    }
}

/// The writing end of a log.
pub struct GuestLog {
    file: File,
    end: Mutex<Cursor>,
}

impl GuestLog {
    pub(crate) fn create(path: &Path) -> anyhow::Result<Arc<Self>> {
        let create = || {
            let mode = crate::socket::private_mode(path)?;
            let mut file =
                File::options().read(true).write(true).create_new(true).mode(mode).open(path)?;
            file.write_all(&[MAGIC, [0; 8], [0; 8]].concat()).map(|()| file)
        };
        let file = create().with_context(|| format!("cannot create the log {path:?}"))?;
        Ok(Arc::new(Self { file, end: Mutex::default() }))
    }

    /// Appends to the log. If the runtime folder is nearly full, the bytes are dropped, so that the
    /// guest keeps running.
    pub fn append(&self, stream: OutputStream, mut bytes: &[u8]) {
        let mut end = self.end.lock();
        while !bytes.is_empty() {
            let length =
                u16::try_from(end.room().min(bytes.len() as u64)).expect("a block is small");
            let (data, rest) = bytes.split_at(length.into());
            let record =
                [&end.offset.to_le_bytes()[..], &[stream as u8], &length.to_le_bytes(), data]
                    .concat();
            end.offset += u64::from(length);
            let grows = end.position < RING_BYTES && end.position.is_multiple_of(BLOCK_BYTES);
            let has_room = !grows || end.position == 0 || self.may_grow();
            let _ = if has_room && self.file.write_all_at(&record, end.file_offset()).is_ok() {
                end.position += record.len() as u64;
                self.file.write_all_at(&end.position.to_le_bytes(), END_FIELD)
            } else {
                self.file.write_all_at(&end.offset.to_le_bytes(), FAILURE_FIELD)
            };
            bytes = rest;
        }
    }

    fn may_grow(&self) -> bool {
        rustix::fs::fstatvfs(&self.file).is_ok_and(|folder| {
            folder.f_bavail >= (folder.f_blocks / 8).min(RESERVE_BYTES / folder.f_frsize.max(1))
        })
    }

    /// Returns a writer that appends to one stream of the log.
    pub fn writer(self: Arc<Self>, stream: OutputStream) -> Box<dyn Write + Send> {
        Box::new(Writer(self, stream))
    }

    /// Returns all the data that the log still holds, of all streams.
    pub fn contents(&self) -> Vec<u8> {
        let entries = Reader::new(&self.file).and_then(|mut reader| reader.read());
        let data = entries.into_iter().flatten().filter_map(|entry| match entry {
            Entry::Data(_, bytes) => Some(bytes),
            Entry::Dropped(_) => None,
        });
        data.flatten().collect()
    }
}

struct Writer(Arc<GuestLog>, OutputStream);

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.append(self.1, bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The reading end of a log.
pub struct Reader<'a> {
    file: &'a File,
    next: Cursor,
}

impl<'a> Reader<'a> {
    /// Starts at the oldest data.
    pub fn new(file: &'a File) -> io::Result<Self> {
        let reader = Self { file, next: Cursor::default() };
        // The file is empty for a moment after it has been created.
        if ![0, u64::from_le_bytes(MAGIC)].contains(&reader.field(0)?) {
            return Err(io::Error::other("it is not in the format of this release of ebb"));
        }
        Ok(reader)
    }

    fn field(&self, offset: u64) -> io::Result<u64> {
        let mut bytes = [0; 8];
        self.file.read_at(&mut bytes, offset).map(|_| u64::from_le_bytes(bytes))
    }

    /// Returns what has been logged since the last call.
    pub fn read(&mut self) -> io::Result<Vec<Entry>> {
        let oldest = |end: u64| end.saturating_sub(CAPACITY).next_multiple_of(BLOCK_BYTES);
        // This is read first, so that all the records before that failure are within `end`.
        let last_failure = self.field(FAILURE_FIELD)?;
        let end = self.field(END_FIELD)?;
        let mut entries = Vec::new();
        while self.next.position < end {
            let wanted = RECORD_HEAD_BYTES + self.next.room();
            let wanted = wanted.min(end.saturating_sub(self.next.position));
            let mut block = vec![0; wanted.try_into().expect("a block is small")];
            self.file.read_exact_at(&mut block, self.next.file_offset())?;
            // The writer may have come round to this block, even while it was being read.
            let oldest = oldest(self.field(END_FIELD)?);
            if self.next.position < oldest {
                self.next.position = oldest;
            } else {
                self.parse(&block, &mut entries)?;
                self.next.position += wanted;
            }
        }
        self.skip_to(last_failure, &mut entries);
        Ok(entries)
    }

    fn parse(&mut self, mut block: &[u8], entries: &mut Vec<Entry>) -> io::Result<()> {
        while block.len() as u64 > RECORD_HEAD_BYTES
            && let Some((&offset, [stream, low, high, rest @ ..])) = block.split_first_chunk()
        {
            let stream = match stream {
                0 => OutputStream::Output,
                1 => OutputStream::Error,
                _ => OutputStream::Remarks,
            };
            let parts = rest.split_at_checked(u16::from_le_bytes([*low, *high]).into());
            let (data, rest) = parts.ok_or_else(|| io::Error::other("it is damaged"))?;
            self.skip_to(u64::from_le_bytes(offset), entries);
            self.next.offset = self.next.offset.saturating_add(data.len() as u64);
            match entries.last_mut() {
                Some(Entry::Data(last, bytes)) if *last == stream => bytes.extend(data),
                _ => entries.push(Entry::Data(stream, data.into())),
            }
            block = rest;
        }
        Ok(())
    }

    fn skip_to(&mut self, offset: u64, entries: &mut Vec<Entry>) {
        if offset > self.next.offset {
            entries.push(Entry::Dropped(offset - self.next.offset));
            self.next.offset = offset;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Appends pieces of random sizes and streams, and returns each byte with its stream.
    fn fill(log: &GuestLog, random: &mut fastrand::Rng, bytes: u64) -> Vec<(OutputStream, u8)> {
        let mut written = Vec::new();
        while (written.len() as u64) < bytes {
            let stream = if random.bool() { OutputStream::Output } else { OutputStream::Error };
            let limit = 1 << random.u32(..15);
            let mut piece = vec![0; random.usize(..=limit)];
            random.fill(&mut piece);
            log.append(stream, &piece);
            written.extend(piece.into_iter().map(|byte| (stream, byte)));
        }
        written
    }

    fn flatten(entries: &[Entry]) -> Vec<(OutputStream, u8)> {
        let bytes = entries.iter().flat_map(|entry| match entry {
            Entry::Data(stream, bytes) => bytes.iter().map(|&byte| (*stream, byte)),
            Entry::Dropped(count) => panic!("{count} bytes were dropped"),
        });
        bytes.collect()
    }

    #[test]
    fn a_reader_gets_each_byte_in_its_stream_or_is_told_how_many_it_has_missed() {
        let folder = tempfile::tempdir().unwrap();
        let log = GuestLog::create(&folder.path().join("log")).unwrap();
        let mut reader = Reader::new(&log.file).unwrap();
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let written = fill(&log, &mut random, 1000);
            assert!(flatten(&reader.read().unwrap()) == written);
        }

        let written = fill(&log, &mut random, CAPACITY + (1 << 20));
        let entries = reader.read().unwrap();
        let [Entry::Dropped(count), kept @ ..] = &entries[..] else {
            panic!("nothing was dropped")
        };
        assert!(*count < 2 << 20, "{count} bytes were dropped");
        assert!(flatten(kept) == written[usize::try_from(*count).unwrap()..]);
        assert_eq!(reader.read().unwrap(), []);
        assert!(log.file.metadata().unwrap().len() <= HEADER_BYTES + RING_BYTES);
    }
}
