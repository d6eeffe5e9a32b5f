//! A guest's log, in a file of the runtime folder that never grows past a limit.
//!
//! The file has the count of all the bytes written so far, and then a ring with the last of them.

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
/// What a reader can get back.
pub const CAPACITY: u64 = 256 << 10;
/// One write is at most this long, and the ring has room for it beside what can be read.
const STEP: u64 = 4096;
const RING_BYTES: u64 = CAPACITY + STEP;
/// How many logs of guests that have ended are kept.
const MAX_ENDED: usize = 64;

/// The writing end.
pub struct ConsoleLog {
    file: File,
    path: PathBuf,
    written: Mutex<u64>,
    is_kept: AtomicBool,
}

/// The file's offset for a position in the log, and how many of `wanted` bytes lie there in one piece.
fn piece(position: u64, wanted: u64) -> (u64, usize) {
    let bytes = wanted.min(STEP - position % STEP);
    (HEADER_BYTES + position % RING_BYTES, bytes.try_into().expect("a step is small"))
}

impl ConsoleLog {
    pub(crate) fn create(runtime: &RuntimeDir, name: &Name) -> anyhow::Result<Owner> {
        let path = runtime.log(name);
        let file = File::options()
            .read(true)
            .write(true)
            .create_new(true)
            .mode(crate::socket::private_mode(&path)?)
            .open(&path);
        let file = file.with_context(|| format!("cannot create the log {path:?}"))?;
        Ok(Owner(Arc::new(Self {
            file,
            path,
            written: Mutex::new(0),
            is_kept: AtomicBool::new(false),
        })))
    }

    /// Adds to it. What a full disk has no room for is lost, and the guest goes on.
    pub fn append(&self, mut bytes: &[u8]) {
        let mut written = self.written.lock();
        while !bytes.is_empty() {
            let (offset, length) = piece(*written, bytes.len() as u64);
            if self.file.write_all_at(&bytes[..length], offset).is_err() {
                return;
            }
            bytes = &bytes[length..];
            *written += length as u64;
            let _ = self.file.write_all_at(&written.to_le_bytes(), 0);
        }
    }

    /// A stream that adds to it.
    pub fn writer(self: &Arc<Self>) -> Box<dyn Write + Send> {
        Box::new(Writer(Arc::clone(self)))
    }

    /// All that it holds.
    pub fn contents(&self) -> Vec<u8> {
        read(&self.file, &mut 0).unwrap_or_default()
    }

    /// Has it stay when the guest has ended.
    pub fn keep(&self) {
        self.is_kept.store(true, Relaxed);
    }
}

/// Removes a log on drop, unless that is kept.
pub(crate) struct Owner(pub Arc<ConsoleLog>);

impl Drop for Owner {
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

/// What a log still has from `position` on, which is moved to its end.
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
        let (offset, length) = piece(at, end - at);
        let filled = bytes.len();
        bytes.resize(filled + length, 0);
        file.read_exact_at(&mut bytes[filled..], offset)?;
    }
    let overwritten = written()?.saturating_sub(CAPACITY).saturating_sub(start);
    bytes.drain(..usize::try_from(overwritten).unwrap_or(usize::MAX).min(bytes.len()));
    *position = end;
    Ok(bytes)
}

/// Removes all but the newest logs of guests that have ended. This opens the runtime folder, so it must come before
/// the process [claims](crate::socket::Claim) a name there.
pub(crate) fn remove_old(runtime: &RuntimeDir) {
    let paths =
        fs::read_dir(runtime.path()).into_iter().flatten().flatten().map(|entry| entry.path());
    let logs: Vec<_> =
        paths.filter(|path| path.extension().is_some_and(|kind| kind == "ebb-log")).collect();
    if logs.len() > MAX_ENDED {
        let ended =
            logs.iter().filter(|path| socket::is_bound(&path.with_extension("sock")) == Ok(false));
        let mut ended: Vec<_> =
            ended.filter_map(|path| Some((path.metadata().ok()?.modified().ok()?, path))).collect();
        ended.sort();
        ended.iter().rev().skip(MAX_ENDED).for_each(|(_, path)| drop(fs::remove_file(path)));
    }
}
