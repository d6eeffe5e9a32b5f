//! Raising `memory.low` temporarily, and restoring the operator's value.

use std::io;

use crate::Cgroup;

const LOW: &str = "memory.low";
/// The kernel rounds to whole pages. We round first, so that the value reads back as it was written.
const PAGE: u64 = 4096;

/// The `memory.low` of a cgroup. Dropping this puts the operator's value back.
pub struct Protection {
    cgroup: Cgroup,
    /// While `memory.low` is raised: the operator's value, and the value that we wrote.
    raised: Option<(u64, u64)>,
}

impl Protection {
    /// Manages this process's cgroup. Returns `None` if other processes share it.
    pub fn new() -> Option<Self> {
        Cgroup::current().filter(|cgroup| cgroup.holds_only(std::process::id())).map(Self::of)
    }

    /// Manages the given cgroup.
    pub fn of(cgroup: Cgroup) -> Self {
        Self { cgroup, raised: None }
    }

    /// Whether this process is still the only one in the cgroup.
    pub fn is_current(&self) -> bool {
        self.cgroup.holds_only(std::process::id())
    }

    /// What the operator protects, by `memory.low` or `memory.min`.
    pub fn operator_bytes(&self) -> u64 {
        self.operator_low().max(self.cgroup.amount("memory.min").unwrap_or(0))
    }

    /// Any value other than the one that we wrote was set by the operator, possibly after our write.
    fn operator_low(&self) -> u64 {
        match (self.cgroup.amount(LOW).unwrap_or(0), self.raised) {
            (found, Some((before, written))) if found == written => before,
            (found, _) => found,
        }
    }

    /// Protects at least `bytes`. With 0, only the operator's value is left.
    pub fn set(&mut self, bytes: u64) -> io::Result<()> {
        if bytes == 0 && self.raised.is_none() {
            return Ok(());
        }
        let (operator_low, bytes) = (self.operator_low(), bytes / PAGE * PAGE);
        self.cgroup.set_low(operator_low.max(bytes))?;
        self.raised = (bytes > operator_low).then_some((operator_low, bytes));
        Ok(())
    }
}

impl Drop for Protection {
    fn drop(&mut self) {
        // This fails only if the cgroup was removed, or we lost write access to it.
        let _ = self.set(0);
    }
}
