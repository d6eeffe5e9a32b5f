//! Leases: the temporary settings that `ebb host` makes on a guest's balloon, cgroup, OOM score and
//! page cache. The VMM expires each lease itself, so none outlives a service that has died.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use ebb_cgroup::Bounds;
use ebb_reclaim::mechanisms::{BalloonLeases, Leased};

use crate::http::ApiError;

/// The process's `oom_score_adj`, which is opened before the VMM is confined. A Landlock rule for
/// it would not be reliable, since a file in `/proc` may get a new inode.
pub(crate) static OOM_SCORE: LazyLock<Option<File>> =
    LazyLock::new(|| File::options().read(true).write(true).open("/proc/self/oom_score_adj").ok());
const MAX_OOM_SCORE: u16 = 1000;

/// The leases on one VM.
#[derive(Default)]
pub(crate) struct Leases {
    pub balloon: BalloonLeases,
    pub drop_behind: Leased<()>,
    /// The lease on `memory.low`.
    protection: Leased<u64>,
    /// The lease on `memory.high`.
    limit: Leased<u64>,
    cgroup: Option<Bounds>,
    oom_score: Leased<u16>,
    /// `None` while `oom_score_adj` has the operator's value.
    changed_score: Option<ChangedScore>,
}

#[derive(Clone, Copy)]
struct ChangedScore {
    operator_value: i32,
    written: i32,
}

impl Leases {
    /// The bytes that are leased on `memory.low`, or 0.
    pub fn protection(&self) -> u64 {
        self.protection.get().unwrap_or(0)
    }

    /// The VMM's cgroup, if no other process is in it. This is checked at each use, because the VMM
    /// may be moved, and other processes may join or leave.
    fn cgroup(&mut self) -> Option<&mut Bounds> {
        if !self.cgroup.as_ref().is_some_and(Bounds::is_current) {
            self.cgroup = Bounds::new();
        }
        self.cgroup.as_mut()
    }

    /// The bytes that the operator protects with `memory.low` or `memory.min`.
    pub fn operator_protection(&mut self) -> u64 {
        self.cgroup().map_or(0, |cgroup| cgroup.operator_protection())
    }

    /// Calls `set` on the VMM's cgroup, and names `file` in any error. Giving a lease up, with 0
    /// bytes, succeeds even without a cgroup.
    fn set_bound(
        &mut self,
        file: &str,
        bytes: u64,
        set: impl FnOnce(&mut Bounds) -> io::Result<()>,
    ) -> Result<(), ApiError> {
        match self.cgroup() {
            Some(cgroup) => set(cgroup).map_err(|error| error.to_string()),
            None if bytes == 0 => Ok(()),
            None => Err("the guest has no cgroup of its own".into()),
        }
        .map_err(|cause| ApiError(format!("cannot set {file}: {cause}; start it with --cgroup")))
    }

    /// Takes or renews the lease on `memory.low`. 0 bytes gives it up.
    pub fn protect(&mut self, bytes: u64, ttl: Duration) -> Result<(), ApiError> {
        self.set_bound("memory.low", bytes, |cgroup| cgroup.protect(bytes))?;
        self.protection.set((bytes > 0).then_some(bytes), ttl);
        Ok(())
    }

    /// Takes or renews the lease on `memory.high`. 0 bytes gives it up.
    pub fn limit(&mut self, bytes: u64, ttl: Duration) -> Result<(), ApiError> {
        let limit = (bytes > 0).then_some(bytes);
        self.set_bound("memory.high", bytes, |cgroup| cgroup.limit(limit))?;
        self.limit.set(limit, ttl);
        Ok(())
    }

    /// Takes or renews the lease on `oom_score_adj`. A `ttl` of 0 gives it up.
    pub fn set_oom_score(&mut self, score: u16, ttl: Duration) -> Result<(), ApiError> {
        if score > MAX_OOM_SCORE {
            return Err(ApiError(format!(
                "a score of {score} is over the limit of {MAX_OOM_SCORE}"
            )));
        }
        let score = (!ttl.is_zero()).then_some(score);
        self.write_oom_score(score)
            .map_err(|error| ApiError(format!("cannot set oom_score_adj: {error}")))?;
        self.oom_score.set(score, ttl);
        Ok(())
    }

    /// Writes `score`, or restores the operator's value if that is `None`. An operator's value that
    /// is negative is never overridden.
    fn write_oom_score(&mut self, score: Option<u16>) -> io::Result<()> {
        let file = OOM_SCORE.as_ref().ok_or_else(|| io::Error::other("the VMM has no /proc"))?;
        let mut text = [0; 8];
        let length = file.read_at(&mut text, 0)?;
        let found =
            String::from_utf8_lossy(&text[..length]).trim().parse().map_err(io::Error::other)?;
        // Any value other than the one that we wrote has been set by the operator.
        let ours = self.changed_score.filter(|change| change.written == found);
        let operator_value = ours.map_or(found, |change| change.operator_value);
        let wanted = match score {
            Some(score) if operator_value >= 0 => score.into(),
            _ => operator_value,
        };
        if wanted != found {
            file.write_all_at(wanted.to_string().as_bytes(), 0)?;
        }
        self.changed_score =
            (wanted != operator_value).then_some(ChangedScore { operator_value, written: wanted });
        Ok(())
    }

    /// Restores the settings whose leases have expired, and returns when the next lease expires.
    /// Restoring fails only if we have lost the right to write the setting.
    pub fn expire(&mut self) -> Option<Instant> {
        let protection = self.protection.expiry();
        let limit = self.limit.expiry();
        let oom_score = self.oom_score.expiry();
        if let Some(cgroup) = &mut self.cgroup {
            if protection.is_none() {
                let _ = cgroup.protect(0);
            }
            if limit.is_none() {
                let _ = cgroup.limit(None);
            }
        }
        if oom_score.is_none() && self.changed_score.is_some() {
            let _ = self.write_oom_score(None);
        }
        [self.balloon.next_expiry(), protection, limit, oom_score, self.drop_behind.expiry()]
            .into_iter()
            .flatten()
            .min()
            .map(Into::into)
    }
}
