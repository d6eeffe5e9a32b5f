//! The records of how guests have ended, which `ebb wait` and `ebb ls --all` read.
//!
//! A record is a JSON file in the runtime folder. Its VMM creates it before the boot, since it may
//! create no file once it is confined, and holds an exclusive `flock` on it until the process has
//! exited. A record that is unlocked and has no end is therefore that of a VMM that was killed.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;
use std::time::UNIX_EPOCH;

use anyhow::Context;
use ebb_api::{Name, RuntimeDir, socket};
use serde::{Deserialize, Serialize};

/// How many records of ended guests are kept.
pub const MAX_RECORDS: usize = 256;
/// The limit on the logs of all ended guests together, unless a quarter of the runtime folder is less.
/// That folder is usually in RAM.
const MAX_LOG_BYTES: u64 = 128 << 20;
/// With this limit a record stays in its first block, so it can be finished on a full file system.
const MAX_REASON_CHARS: usize = 600;
/// The status that a shell shows for a process that `SIGKILL` has ended.
pub const KILLED_STATUS: u8 = 137;

/// How a guest has ended.
#[derive(Serialize, Deserialize)]
pub struct Record {
    /// When the guest was started.
    pub started_unix_seconds: u64,
    /// When it ended. That is not known if its VMM was killed.
    pub ended_unix_seconds: Option<u64>,
    /// The exit status of its `ebb run`.
    pub exit_status: u8,
    /// Why it ended, as a sentence.
    pub reason: String,
    /// Whether the guest was started with `--rm`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_temporary: bool,
}

fn unix_seconds() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

/// A VMM's hold on its guest's record. Dropping this unfinished removes the record and the log,
/// as for a guest that could not be started.
pub(crate) struct Recorder {
    /// This is never closed, so the lock lasts for as long as the process has its ports and disks.
    file: &'static File,
    record: Record,
    /// The files to remove on drop.
    record_path: Option<PathBuf>,
    log_path: Option<PathBuf>,
}

impl Recorder {
    /// Replaces whatever an earlier guest of this name has left. The caller must hold the name.
    pub fn start(runtime: &RuntimeDir, name: &Name, is_temporary: bool) -> anyhow::Result<Self> {
        let path = runtime.record(name);
        let record = Record {
            started_unix_seconds: unix_seconds(),
            ended_unix_seconds: None,
            exit_status: KILLED_STATUS,
            reason: "its VMM was killed".into(),
            is_temporary,
        };
        let create = || {
            remove(runtime, name);
            // The file gets its name only once it is locked, or a reader would take it for ended.
            let mut new = tempfile::Builder::new().make_in(runtime.path(), |path| {
                let mode = crate::socket::private_mode(path)?;
                File::options().write(true).create_new(true).mode(mode).open(path)
            })?;
            new.as_file().lock()?;
            serde_json::to_writer(&mut new, &record)?;
            io::Result::Ok(new.persist(&path)?)
        };
        let file = create().with_context(|| format!("cannot create the record {path:?}"))?;
        let file = Box::leak(Box::new(file));
        Ok(Self { file, record, record_path: Some(path), log_path: Some(runtime.log(name)) })
    }

    /// Writes how the guest has ended. Even a temporary record is written, for those who have it
    /// open and are waiting.
    pub fn finish(mut self, status: u8, reason: &str, keeps_log: bool) {
        self.record.ended_unix_seconds = Some(unix_seconds());
        self.record.exit_status = status;
        self.record.reason = reason.chars().take(MAX_REASON_CHARS).collect();
        let json = serde_json::to_string(&self.record).expect("a record is plain data");
        // The spaces cover the rest of the first version, since the file cannot be truncated.
        let _ = self.file.write_all_at(format!("{json:200}").as_bytes(), 0);
        if !self.record.is_temporary {
            self.record_path = None;
            self.log_path.take_if(|_| keeps_log);
        }
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.log_path.iter().chain(&self.record_path).for_each(|path| drop(fs::remove_file(path)));
    }
}

/// Removes the record and the log of a guest that has ended.
pub fn remove(runtime: &RuntimeDir, name: &Name) {
    for path in [runtime.log(name), runtime.record(name)] {
        let _ = fs::remove_file(path);
    }
}

/// The record of a guest that may still be running.
pub struct RecordFile(File);

impl RecordFile {
    /// Returns `None` if no guest of this name has a record.
    pub fn open(runtime: &RuntimeDir, name: &Name) -> anyhow::Result<Option<Self>> {
        let path = runtime.record(name);
        match File::open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            file => Ok(Some(Self(file.with_context(|| format!("cannot read {path:?}"))?))),
        }
    }

    /// Whether the guest's VMM has exited.
    pub fn has_ended(&self) -> bool {
        self.0.try_lock_shared().is_ok()
    }

    /// Blocks until the guest's VMM has exited, and returns what it has recorded.
    pub fn wait(mut self) -> anyhow::Result<Record> {
        self.0.lock_shared()?;
        let mut json = Vec::new();
        self.0.read_to_end(&mut json)?;
        serde_json::from_slice(&json).context("the guest's record is damaged")
    }
}

/// The records that this user can read of guests that have ended, with the latest first.
pub fn ended(runtime: &RuntimeDir) -> io::Result<Vec<(Name, Record)>> {
    let read = |name: Name| {
        let file = RecordFile::open(runtime, &name).ok().flatten().filter(RecordFile::has_ended)?;
        let written = file.0.metadata().and_then(|found| found.modified()).ok()?;
        Some((written, name, file.wait().ok()?))
    };
    let mut records: Vec<_> = runtime.recorded_names()?.into_iter().filter_map(read).collect();
    records.sort_by_key(|&(written, ..)| std::cmp::Reverse(written));
    Ok(records.into_iter().map(|(_, name, record)| (name, record)).collect())
}

/// Removes the oldest records and logs, to make room for one more guest. Call this before the
/// process [claims](crate::socket::SocketClaim) a name: it opens and closes the runtime folder, which
/// would drop the claim's POSIX lock.
pub(crate) fn prune(runtime: &RuntimeDir) {
    let size =
        rustix::fs::statvfs(runtime.path()).map_or(0, |found| found.f_blocks * found.f_frsize);
    // A file system without a limit gives a size of 0.
    let max_log_bytes = if size == 0 { MAX_LOG_BYTES } else { MAX_LOG_BYTES.min(size / 4) };
    let mut log_bytes = 0;
    for (index, (name, record)) in ended(runtime).unwrap_or_default().iter().enumerate() {
        let log = runtime.log(name);
        log_bytes += log.metadata().map_or(0, |found| found.len());
        let is_surplus = index + 1 >= MAX_RECORDS || record.is_temporary;
        // A new guest may have taken the name since the records were read.
        let is_free = || socket::is_bound(&runtime.socket(name)) == Ok(false);
        if is_surplus && is_free() {
            remove(runtime, name);
        } else if log_bytes > max_log_bytes && is_free() {
            let _ = fs::remove_file(log);
        }
    }
}
