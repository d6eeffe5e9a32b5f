//! Changing `memory.low` and `memory.high` for a time, and restoring the operator's values.

use std::io;

use crate::Cgroup;

/// Rounds a size down to whole pages, as the kernel does with `memory.low` and `memory.high`. A
/// value that is rounded first reads back as it was written.
pub fn whole_pages(bytes: u64) -> u64 {
    const PAGE: u64 = 4096;
    bytes / PAGE * PAGE
}

/// The `memory.low` and `memory.high` of a cgroup. Dropping this puts the operator's values back.
pub struct Bounds {
    cgroup: Cgroup,
    low: Bound,
    high: Bound,
}

/// One of the two files.
struct Bound {
    file: &'static str,
    /// `None` while the file has the operator's value.
    changed: Option<Change>,
}

#[derive(Clone, Copy)]
struct Change {
    operator_value: u64,
    written: u64,
}

impl Bound {
    /// The value that the operator has set. If the file has any value other than the one that we
    /// wrote, the operator has set it, possibly after our write.
    fn operator_value(&self, cgroup: &Cgroup) -> Option<u64> {
        let found = cgroup.amount(self.file)?;
        let ours = self.changed.filter(|change| change.written == found);
        Some(ours.map_or(found, |change| change.operator_value))
    }

    /// Writes the value that `wanted` calculates from the operator's value.
    fn set(&mut self, cgroup: &Cgroup, wanted: impl FnOnce(u64) -> u64) -> io::Result<()> {
        let operator_value = self.operator_value(cgroup).ok_or(io::ErrorKind::NotFound)?;
        let written = wanted(operator_value);
        cgroup.set_amount(self.file, written)?;
        self.changed = (written != operator_value).then_some(Change { operator_value, written });
        Ok(())
    }
}

impl Bounds {
    /// Manages this process's cgroup. Returns `None` if other processes share it.
    pub fn new() -> Option<Self> {
        Cgroup::current().filter(|cgroup| cgroup.holds_only(std::process::id())).map(Self::of)
    }

    /// Manages the given cgroup.
    pub fn of(cgroup: Cgroup) -> Self {
        let bound = |file| Bound { file, changed: None };
        Self { cgroup, low: bound("memory.low"), high: bound("memory.high") }
    }

    /// Whether this process is still the only one in the cgroup.
    pub fn is_current(&self) -> bool {
        self.cgroup.holds_only(std::process::id())
    }

    /// What the operator protects, by `memory.low` or `memory.min`.
    pub fn operator_protection(&self) -> u64 {
        self.low.operator_value(&self.cgroup).max(self.cgroup.amount("memory.min")).unwrap_or(0)
    }

    /// Protects at least `bytes`. With 0, only the operator's value is left.
    pub fn protect(&mut self, bytes: u64) -> io::Result<()> {
        if bytes == 0 && self.low.changed.is_none() {
            return Ok(());
        }
        self.low.set(&self.cgroup, |operator_value| operator_value.max(whole_pages(bytes)))
    }

    /// Keeps the cgroup from growing beyond `bytes`, or beyond its present usage if that is more.
    /// With `None`, only the operator's value is left.
    ///
    /// A limit below the usage would make the write wait for reclaim, which can take seconds.
    pub fn limit(&mut self, bytes: Option<u64>) -> io::Result<()> {
        let written = self.high.changed.map(|change| change.written);
        if bytes.is_none() && written.is_none() {
            return Ok(());
        }
        // If this process were killed, the limit would stay, and the next process in the cgroup
        // would take it for the operator's.
        if !self.cgroup.is_temporary() {
            return Err(io::Error::other("the cgroup may outlive the guest"));
        }
        // A cgroup at its limit is often a few pages over it. The usage is capped at the present
        // limit, so that each renewal does not raise the limit by those pages.
        let usage = self.cgroup.amount("memory.current").unwrap_or(u64::MAX);
        let usage = usage.min(written.unwrap_or(u64::MAX));
        let limit = bytes.map_or(u64::MAX, |bytes| whole_pages(bytes.max(usage)));
        self.high.set(&self.cgroup, |operator_value| operator_value.min(limit))
    }
}

impl Drop for Bounds {
    fn drop(&mut self) {
        // These fail only if the cgroup was removed, or we lost write access to it.
        let _ = self.protect(0);
        let _ = self.limit(None);
    }
}
