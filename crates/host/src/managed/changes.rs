//! What the service has changed in one guest, kept in step with the journal. The changes to the kernel's settings
//! are made here too.

use std::sync::Arc;

use anyhow::{Context, ensure};
use ebb_cgroup::Cgroup;
use parking_lot::Mutex;

use super::journal::{Change, Changes, Journal, Record};
use super::monitor::Endpoint;

/// The kernel rounds `memory.low` to whole pages. We round first, so that it reads back as it was written.
const PAGE: u64 = 4096;

pub(super) struct Changed {
    /// `None` in a dry run.
    journal: Option<Arc<Journal>>,
    record: Mutex<Record>,
}

/// The operator's value of a setting that is now `found`.
fn original(change: Option<Change>, found: u64) -> u64 {
    change.filter(|change| change.explains(found)).map_or(found, |change| change.original)
}

impl Changed {
    pub fn new(journal: Option<Arc<Journal>>, record: Record) -> Self {
        Self { journal, record: Mutex::new(record) }
    }

    pub fn endpoint(&self) -> Endpoint {
        self.record.lock().endpoint.clone()
    }

    pub fn get(&self) -> Changes {
        self.record.lock().changes.clone()
    }

    pub fn require_allowed(&self) -> anyhow::Result<()> {
        ensure!(self.journal.is_some(), "`ebb host` runs with --dry-run, and changes nothing");
        Ok(())
    }

    /// If this fails, the change must not be made.
    pub fn record(&self, edit: impl FnOnce(&mut Changes)) -> anyhow::Result<()> {
        let mut record = self.record.lock();
        let mut edited = record.clone();
        edit(&mut edited.changes);
        if edited.changes != record.changes {
            self.require_allowed()?;
            self.journal
                .iter()
                .try_for_each(|journal| journal.save(&edited))
                .context("cannot record a change")?;
            *record = edited;
        }
        Ok(())
    }

    /// Takes a setting from `found` to `wanted`, given its operator's value. `keep` stores its change.
    fn change(
        &self,
        (earlier, found): (Option<Change>, u64),
        wanted: impl FnOnce(u64) -> u64,
        keep: impl Fn(&mut Changes, Option<Change>),
        write: impl FnOnce(u64) -> std::io::Result<()>,
    ) -> anyhow::Result<()> {
        let original = original(earlier, found);
        let change = Change::after(
            earlier.filter(|earlier| earlier.explains(found)),
            original,
            wanted(original),
        );
        if change.written != found {
            // The record of an earlier change is enough to undo that, so a full disk cannot prevent it.
            if change.written != original {
                self.record(|changes| keep(changes, Some(change)))?;
            }
            write(change.written)?;
        }
        self.record(|changes| keep(changes, change.confirmed()))
    }

    /// What the operator protects in the guest's cgroup, and what the service has raised that to.
    pub fn protection(&self, cgroup: &Cgroup) -> (u64, u64) {
        let change = self.get().memory_low.map(|(_, change)| change);
        let [low, min] = ["memory.low", "memory.min"].map(|file| cgroup.amount(file).unwrap_or(0));
        (original(change, low).max(min), change.map_or(0, |change| change.written))
    }

    /// Has `memory.low` be at least `bytes` in this cgroup, and puts it back in any other.
    pub fn protect(&self, cgroup: Option<&Cgroup>, bytes: u64) -> anyhow::Result<()> {
        let set = |cgroup: &Cgroup, bytes: u64| {
            let Some(found) = cgroup.amount("memory.low") else {
                return self.record(|changes| changes.memory_low = None);
            };
            self.change(
                (self.get().memory_low.map(|(_, change)| change), found),
                |original| original.max(bytes / PAGE * PAGE),
                |changes, change| {
                    changes.memory_low = change.map(|change| (cgroup.path().into(), change))
                },
                |bytes| cgroup.set_amount("memory.low", bytes),
            )
        };
        match self.get().memory_low.map(|(path, _)| Cgroup::find(&path)) {
            Some(Ok(earlier)) if Some(&earlier) != cgroup => set(&earlier, 0)?,
            Some(Err(_)) => self.record(|changes| changes.memory_low = None)?,
            _ => {}
        }
        cgroup.map_or(Ok(()), |cgroup| set(cgroup, bytes))
    }

    /// Sets the VMM's `oom_score_adj`, unless the operator has made that negative. `None` restores the original.
    pub fn set_oom_score(&self, score: Option<u64>) -> anyhow::Result<()> {
        let path = format!("/proc/{}/oom_score_adj", self.record.lock().pid);
        let earlier = self.get().oom_score;
        if score.is_none() && earlier.is_none() {
            return Ok(());
        }
        let Ok(found) = std::fs::read_to_string(&path)?.trim().parse() else {
            return self.record(|changes| changes.oom_score = None);
        };
        self.change(
            (earlier, found),
            |original| score.unwrap_or(original),
            |changes, change| changes.oom_score = change,
            |score| std::fs::write(&path, score.to_string()),
        )
    }
}
