//! What `ebb host` has changed for a time. The VMM ends each lease, so none outlives a service that has died.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use ebb_cgroup::Bounds;
use ebb_reclaim::mechanisms::{BalloonLeases, Leased};

use crate::http::Refusal;

/// This is opened before the VMM is confined. A Landlock rule would not last, since a file in `/proc` may get a new inode.
pub(crate) static OOM_SCORE: LazyLock<Option<File>> =
    LazyLock::new(|| File::options().read(true).write(true).open("/proc/self/oom_score_adj").ok());
const MAX_OOM_SCORE: u16 = 1000;

#[derive(Default)]
pub(crate) struct Leases {
    pub balloon: BalloonLeases,
    protection: Leased<u64>,
    limit: Leased<u64>,
    cgroup: Option<Bounds>,
    oom_score: Leased<u16>,
    /// While the score is changed: the operator's value, and the one that we wrote.
    changed_score: Option<(i32, i32)>,
}

impl Leases {
    /// The lease on `memory.low`.
    pub fn protection(&self) -> u64 {
        self.protection.get().unwrap_or(0)
    }

    /// The process may change cgroup at any time, and others may join or leave it.
    fn cgroup(&mut self) -> Option<&mut Bounds> {
        if !self.cgroup.as_ref().is_some_and(Bounds::is_current) {
            self.cgroup = Bounds::new();
        }
        self.cgroup.as_mut()
    }

    /// The amount that the operator protects.
    pub fn operator_protection(&mut self) -> u64 {
        self.cgroup().map_or(0, |cgroup| cgroup.operator_protection())
    }

    /// A lease of 0 bytes can be given up without a cgroup.
    fn set_bound(
        &mut self,
        file: &str,
        bytes: u64,
        set: impl FnOnce(&mut Bounds) -> io::Result<()>,
    ) -> Result<(), Refusal> {
        match self.cgroup() {
            Some(cgroup) => set(cgroup).map_err(|error| error.to_string()),
            None if bytes == 0 => Ok(()),
            None => Err("the guest has no cgroup of its own".into()),
        }
        .map_err(|cause| Refusal(format!("cannot set {file}: {cause}; start it with --cgroup")))
    }

    pub fn protect(&mut self, bytes: u64, time: Duration) -> Result<(), Refusal> {
        self.set_bound("memory.low", bytes, |cgroup| cgroup.protect(bytes))?;
        self.protection.set((bytes > 0).then_some(bytes), time);
        Ok(())
    }

    pub fn limit(&mut self, bytes: u64, time: Duration) -> Result<(), Refusal> {
        let limit = (bytes > 0).then_some(bytes);
        self.set_bound("memory.high", bytes, |cgroup| cgroup.limit(limit))?;
        self.limit.set(limit, time);
        Ok(())
    }

    pub fn set_oom_score(&mut self, score: u16, time: Duration) -> Result<(), Refusal> {
        if score > MAX_OOM_SCORE {
            return Err(Refusal(format!(
                "a score of {score} is over the limit of {MAX_OOM_SCORE}"
            )));
        }
        let score = (!time.is_zero()).then_some(score);
        self.write_oom_score(score)
            .map_err(|error| Refusal(format!("cannot set oom_score_adj: {error}")))?;
        self.oom_score.set(score, time);
        Ok(())
    }

    /// `None` puts the operator's value back. One that is negative always stands.
    fn write_oom_score(&mut self, score: Option<u16>) -> io::Result<()> {
        let file = OOM_SCORE.as_ref().ok_or_else(|| io::Error::other("the VMM has no /proc"))?;
        let mut text = [0; 8];
        let length = file.read_at(&mut text, 0)?;
        let found =
            String::from_utf8_lossy(&text[..length]).trim().parse().map_err(io::Error::other)?;
        let ours = self.changed_score.filter(|&(_, written)| written == found);
        let original = ours.map_or(found, |(original, _)| original);
        let wanted = score.filter(|_| original >= 0).map_or(original, i32::from);
        if wanted != found {
            file.write_all_at(wanted.to_string().as_bytes(), 0)?;
        }
        self.changed_score = (wanted != original).then_some((original, wanted));
        Ok(())
    }

    /// Undoes what has lapsed, and returns when the next lease will. Undoing fails only if we have lost the right to
    /// write the setting.
    pub fn expire(&mut self) -> Option<Instant> {
        let [protection, limit] = [self.protection.expiry(), self.limit.expiry()];
        let oom_score = self.oom_score.expiry();
        if let Some(cgroup) = self.cgroup.as_mut().filter(|_| protection.is_none()) {
            let _ = cgroup.protect(0);
        }
        if let Some(cgroup) = self.cgroup.as_mut().filter(|_| limit.is_none()) {
            let _ = cgroup.limit(None);
        }
        if oom_score.is_none() && self.changed_score.is_some() {
            let _ = self.write_oom_score(None);
        }
        [self.balloon.next_expiry(), protection, limit, oom_score]
            .into_iter()
            .flatten()
            .min()
            .map(Into::into)
    }
}
