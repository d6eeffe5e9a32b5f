//! A guest's console log, in a file of the runtime folder that never grows past a limit.
//!
//! The file starts with the number of bytes written so far, as a little-endian `u64`. A ring buffer
//! with the most recent bytes follows. The writer updates the count after the data, so a reader in
//! another process needs no lock.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::Context;
use ebb_api::{Name, RuntimeDir, socket};
use parking_lot::Mutex;

const HEADER_BYTES: u64 = 8;
/// How many of the most recent bytes a reader can get.
pub const CAPACITY: u64 = 256 << 10;
/// The most that is written to the ring at a time. The ring is larger than [`CAPACITY`] by this
/// much, so a write in progress never touches bytes that a reader may return.
const CHUNK_BYTES: u64 = 4096;
const RING_BYTES: u64 = CAPACITY + CHUNK_BYTES;
/// How many logs are kept of guests that have ended.
const MAX_ENDED_LOGS: usize = 64;

/// The writing end of a console log.
pub struct ConsoleLog {
    file: File,
    path: PathBuf,
    written: Mutex<u64>,
    is_kept: AtomicBool,
}

/// Returns the file offset of a position in the log, and how many of the `wanted` bytes from there
/// are in the same chunk. A chunk never wraps around the end of the ring.
fn locate(position: u64, wanted: u64) -> (u64, usize) {
    let bytes = wanted.min(CHUNK_BYTES - position % CHUNK_BYTES);
    (HEADER_BYTES + position % RING_BYTES, bytes.try_into().expect("a chunk is small"))
}

impl ConsoleLog {
    pub(crate) fn create(runtime: &RuntimeDir, name: &Name) -> anyhow::Result<LogGuard> {
        let path = runtime.log(name);
        let file = File::options()
            .read(true)
            .write(true)
            .create_new(true)
            .mode(crate::socket::private_mode(&path)?)
            .open(&path);
        let file = file.with_context(|| format!("cannot create the log {path:?}"))?;
        Ok(LogGuard(Arc::new(Self {
            file,
            path,
            written: Mutex::new(0),
            is_kept: AtomicBool::new(false),
        })))
    }

    /// Appends to the log. If the host's disk is full, the bytes are dropped, so that the guest
    /// keeps running.
    pub fn append(&self, mut bytes: &[u8]) {
        let mut written = self.written.lock();
        while !bytes.is_empty() {
            let (offset, length) = locate(*written, bytes.len() as u64);
            if self.file.write_all_at(&bytes[..length], offset).is_err() {
                return;
            }
            bytes = &bytes[length..];
            *written += length as u64;
            let _ = self.file.write_all_at(&written.to_le_bytes(), 0);
        }
    }

    /// Returns a writer that appends to the log.
    pub fn writer(self: &Arc<Self>) -> Box<dyn Write + Send> {
        Box::new(Writer(Arc::clone(self)))
    }

    /// Returns everything that the log still holds.
    pub fn contents(&self) -> Vec<u8> {
        read(&self.file, &mut 0).unwrap_or_default()
    }

    /// Keeps the log's file after the guest has ended.
    pub fn keep(&self) {
        self.is_kept.store(true, Relaxed);
    }
}

/// Removes a log's file on drop, unless [`ConsoleLog::keep`] has been called.
pub(crate) struct LogGuard(pub Arc<ConsoleLog>);

impl Drop for LogGuard {
    fn drop(&mut self) {
        if !self.0.is_kept.load(Relaxed) {
            let _ = fs::remove_file(&self.0.path);
        }
    }
}

struct Writer(Arc<ConsoleLog>);

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.append(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Reads what the log still holds from `position` on, and advances `position` to the end of the
/// log.
pub fn read(file: &File, position: &mut u64) -> io::Result<Vec<u8>> {
    let written = || {
        let mut count = [0; 8];
        file.read_at(&mut count, 0).map(|_| u64::from_le_bytes(count))
    };
    let end = written()?;
    let mut bytes = Vec::new();
    let start = end.saturating_sub(CAPACITY).max(*position);
    while let at = start + bytes.len() as u64
        && at < end
    {
        let (offset, length) = locate(at, end - at);
        let filled = bytes.len();
        bytes.resize(filled + length, 0);
        file.read_exact_at(&mut bytes[filled..], offset)?;
    }
    // Drop the bytes that the writer may have overwritten while they were being read.
    let overwritten = written()?.saturating_sub(CAPACITY).saturating_sub(start);
    bytes.drain(..usize::try_from(overwritten).unwrap_or(usize::MAX).min(bytes.len()));
    *position = end;
    Ok(bytes)
}

/// Removes all but the newest logs of guests that have ended. Call this before the process
/// [claims](crate::socket::SocketClaim) a name: it opens and closes the runtime folder, which would drop
/// the claim's POSIX lock.
pub(crate) fn remove_old(runtime: &RuntimeDir) {
    let paths =
        fs::read_dir(runtime.path()).into_iter().flatten().flatten().map(|entry| entry.path());
    let logs: Vec<_> =
        paths.filter(|path| path.extension().is_some_and(|kind| kind == "ebb-log")).collect();
    if logs.len() > MAX_ENDED_LOGS {
        let ended =
            logs.iter().filter(|path| socket::is_bound(&path.with_extension("sock")) == Ok(false));
        let mut ended: Vec<_> =
            ended.filter_map(|path| Some((path.metadata().ok()?.modified().ok()?, path))).collect();
        ended.sort();
        ended.iter().rev().skip(MAX_ENDED_LOGS).for_each(|(_, path)| drop(fs::remove_file(path)));
    }
}
