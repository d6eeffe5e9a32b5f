//! The lease on `memory.low`. The VMM expires it, so the protection ends even if `ebb host` dies.

use std::time::Instant;

use ebb_cgroup::Protection;

use crate::http::Refusal;

#[derive(Default)]
pub struct ProtectionLease {
    cgroup: Option<Protection>,
    /// An amount, and when it expires.
    lease: Option<(u64, Instant)>,
}

impl ProtectionLease {
    pub fn bytes(&self) -> u64 {
        self.lease.map_or(0, |(bytes, _)| bytes)
    }

    /// The process may change cgroup at any time, and others may join or leave it.
    fn cgroup(&mut self) -> Option<&mut Protection> {
        if !self.cgroup.as_ref().is_some_and(Protection::is_current) {
            self.cgroup = Protection::new();
        }
        self.cgroup.as_mut()
    }

    /// The amount that the operator protects.
    pub fn operator_bytes(&mut self) -> u64 {
        self.cgroup().map_or(0, |cgroup| cgroup.operator_bytes())
    }

    pub fn set(&mut self, bytes: u64, expires: Instant) -> Result<(), Refusal> {
        match self.cgroup() {
            Some(cgroup) => cgroup.set(bytes).map_err(|error| error.to_string()),
            None if bytes == 0 => Ok(()),
            None => Err("the guest has no cgroup of its own".into()),
        }
        .map_err(|cause| {
            Refusal(format!("cannot set memory.low: {cause}; start it with --cgroup"))
        })?;
        self.lease = (bytes > 0).then_some((bytes, expires));
        Ok(())
    }

    pub fn end(&mut self) {
        self.lease = None;
        // This fails only if the cgroup was removed, or we lost write access to it.
        let _ = self.set(0, Instant::now());
    }

    /// Ends the lease if it has expired. Otherwise returns its expiry time.
    pub fn expire(&mut self, now: Instant) -> Option<Instant> {
        if self.lease?.1 <= now {
            self.end();
        }
        Some(self.lease?.1)
    }
}
