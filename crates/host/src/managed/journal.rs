//! The record of what the service has changed in other VMMs' guests. Each change is recorded before
//! it is made, so that the next service can undo it if this one is killed.
//!
//! The records are in the runtime folder. That does not outlast a reboot, but neither do the
//! guests.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::PathBuf;

use anyhow::{Context, ensure};
use ebb_api::RuntimeDir;
use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};

use super::client::Endpoint;

/// A setting that the service has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Change {
    /// The operator's value.
    pub original: u64,
    /// The value that the service has written, or is about to write.
    pub written: u64,
    /// The value before the last write. It is the same as `written` once that write is known to
    /// have happened.
    previous: u64,
}

impl Change {
    /// Describes a write that is about to be made, either after an `earlier` one or directly over
    /// the `original` value.
    pub fn after(earlier: Option<Self>, original: u64, written: u64) -> Self {
        Self { original, written, previous: earlier.map_or(original, |earlier| earlier.written) }
    }

    /// The change once its write has been made, or `None` if the write has restored the operator's
    /// value and nothing is left to undo.
    pub fn confirmed(self) -> Option<Self> {
        (self.written != self.original).then_some(Self { previous: self.written, ..self })
    }

    /// Whether the last write is known to have happened.
    pub fn is_confirmed(self) -> bool {
        self.previous == self.written
    }

    /// Whether this value may be the service's. Any other is one that the operator has set since.
    pub fn is_ours(self, value: u64) -> bool {
        value == self.written || value == self.previous
    }
}

/// All the settings that the service has changed in one guest.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Changes {
    pub balloon: Option<Change>,
    pub statistics_period: Option<Change>,
    /// The path of the guest's cgroup, and the change to its `memory.low`.
    pub memory_low: Option<(PathBuf, Change)>,
    pub oom_score: Option<Change>,
}

impl Changes {
    /// Whether any change is left that only the VMM can undo.
    pub fn has_any_in_vmm(&self) -> bool {
        self.balloon.is_some() || self.statistics_period.is_some()
    }
}

/// One guest's file in the journal.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Record {
    /// This is `None` for a guest of ebb's own.
    pub endpoint: Option<Endpoint>,
    pub pid: u32,
    /// When the VMM started, in clock ticks since boot. This tells it from a later process with the
    /// same ID.
    pub start_time: u64,
    pub changes: Changes,
}

/// The folder that holds the records. The service may be root while other users may write to the
/// runtime folder, so the folder's owner and mode are checked once, and it is then reached only
/// through its descriptor.
pub(super) struct Journal(File);

impl Journal {
    /// Opens this user's journal. If there is none yet, this creates it when `is_needed` is set,
    /// and otherwise returns `None`.
    pub fn open(runtime: &RuntimeDir, is_needed: bool) -> anyhow::Result<Option<Self>> {
        let user = rustix::process::geteuid().as_raw();
        let path = runtime.path().join(format!("_changes-{user}"));
        if !is_needed && path.symlink_metadata().is_err() {
            return Ok(None);
        }
        let open = || {
            DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
            let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            let folder = File::from(rustix::fs::open(&path, flags, Mode::empty())?);
            let found = folder.metadata()?;
            ensure!(
                found.uid() == user && found.mode() & 0o077 == 0,
                "it is not private to this user; remove it"
            );
            Ok(Some(Self(folder)))
        };
        open().with_context(|| format!("cannot record changes to guests in {path:?}"))
    }

    fn path(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{name}", self.0.as_raw_fd()).into()
    }

    /// Replaces a guest's record atomically, or removes it if it has no changes.
    pub fn save(&self, record: &Record) -> io::Result<()> {
        let path = self.path(&format!("{}-{}.json", record.pid, record.start_time));
        if record.changes == Changes::default() {
            return fs::remove_file(path);
        }
        let part = path.with_extension("part");
        fs::write(&part, serde_json::to_vec(record)?)?;
        fs::rename(part, path)
    }

    /// Reads every record. One that cannot be parsed is skipped with a warning.
    pub fn records(&self) -> io::Result<Vec<Record>> {
        let mut records = Vec::new();
        for entry in fs::read_dir(self.path(""))? {
            let path = entry?.path();
            if path.extension().is_some_and(|extension| extension == "json") {
                match serde_json::from_slice(&fs::read(&path)?) {
                    Ok(record) => records.push(record),
                    Err(error) => tracing::warn!(
                        "cannot undo the changes recorded in {:?}: {error}",
                        path.canonicalize()?
                    ),
                }
            }
        }
        Ok(records)
    }
}
