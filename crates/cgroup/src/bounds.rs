//! Changing `memory.low` and `memory.high` for a time, and restoring the operator's values.

use std::io;

use crate::Cgroup;

/// The kernel rounds to whole pages. We round first, so that the value reads back as it was written.
const PAGE: u64 = 4096;

/// The `memory.low` and `memory.high` of a cgroup. Dropping this puts the operator's values back.
pub struct Bounds {
    cgroup: Cgroup,
    low: Bound,
    high: Bound,
}

struct Bound {
    file: &'static str,
    /// While it is changed: the operator's value, and the value that we wrote.
    changed: Option<(u64, u64)>,
}

impl Bound {
    /// Any value other than the one that we wrote was set by the operator, possibly after our write.
    fn operators(&self, cgroup: &Cgroup) -> Option<u64> {
        let found = cgroup.amount(self.file)?;
        let ours = self.changed.filter(|&(_, written)| written == found);
        Some(ours.map_or(found, |(before, _)| before))
    }

    /// `wanted` is given the operator's value.
    fn set(&mut self, cgroup: &Cgroup, wanted: impl FnOnce(u64) -> u64) -> io::Result<()> {
        let operators = self.operators(cgroup).ok_or(io::ErrorKind::NotFound)?;
        let bytes = wanted(operators);
        cgroup.set_amount(self.file, bytes)?;
        self.changed = (bytes != operators).then_some((operators, bytes));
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
        self.low.operators(&self.cgroup).max(self.cgroup.amount("memory.min")).unwrap_or(0)
    }

    /// Protects at least `bytes`. With 0, only the operator's value is left.
    pub fn protect(&mut self, bytes: u64) -> io::Result<()> {
        if bytes == 0 && self.low.changed.is_none() {
            return Ok(());
        }
        self.low.set(&self.cgroup, |operators| operators.max(bytes / PAGE * PAGE))
    }

    /// Keeps the cgroup from growing beyond `bytes`, or beyond what it has if that is more. With `None`, only the
    /// operator's value is left.
    ///
    /// A lower value would make the write wait for reclaim, which can take seconds.
    pub fn limit(&mut self, bytes: Option<u64>) -> io::Result<()> {
        let written = self.high.changed.map(|(_, written)| written);
        if bytes.is_none() && written.is_none() {
            return Ok(());
        }
        // If we were killed, the next process there would take the limit for the operator's.
        if !self.cgroup.is_temporary() {
            return Err(io::Error::other("the cgroup may outlive the guest"));
        }
        // A cgroup at its limit is often a few pages over it, and renewals must not add those up.
        let has = self.cgroup.amount("memory.current").unwrap_or(u64::MAX);
        let has = has.min(written.unwrap_or(u64::MAX));
        let limit = bytes.map_or(u64::MAX, |bytes| bytes.max(has) / PAGE * PAGE);
        self.high.set(&self.cgroup, |operators| operators.min(limit))
    }
}

impl Drop for Bounds {
    fn drop(&mut self) {
        // These fail only if the cgroup was removed, or we lost write access to it.
        let _ = self.protect(0);
        let _ = self.limit(None);
    }
}
