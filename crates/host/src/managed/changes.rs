//! Tracks what the service has changed in one managed guest, and keeps the journal in step.
//!
//! The changes to the kernel's settings, `memory.low` and `oom_score_adj`, are made here too. The
//! guest's task makes those that go through the VMM.

use std::sync::Arc;

use anyhow::{Context, ensure};
use ebb_cgroup::Cgroup;
use parking_lot::Mutex;

use super::journal::{Change, Changes, Journal, Record};

pub(super) struct ChangeTracker {
    /// This is `None` in a dry run.
    journal: Option<Arc<Journal>>,
    record: Mutex<Record>,
}

/// Returns the operator's value of a setting that reads as `found`.
fn original(change: Option<Change>, found: u64) -> u64 {
    change.filter(|change| change.is_ours(found)).map_or(found, |change| change.original)
}

impl ChangeTracker {
    pub fn new(journal: Option<Arc<Journal>>, record: Record) -> Self {
        Self { journal, record: Mutex::new(record) }
    }

    pub fn get(&self) -> Changes {
        self.record.lock().changes.clone()
    }

    /// Fails in a dry run.
    pub fn require_allowed(&self) -> anyhow::Result<()> {
        ensure!(self.journal.is_some(), "`ebb host` runs with --dry-run, and changes nothing");
        Ok(())
    }

    /// Edits the guest's changes, and saves them to the journal. A caller that is about to make a
    /// change must not make it if this fails.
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

    /// Changes a setting that reads as `found`, after an `earlier` change if there was one.
    ///
    /// `wanted` gives the new value from the operator's, `store` puts the change in its field of
    /// [`Changes`], and `write` writes the value to the kernel.
    fn change(
        &self,
        earlier: Option<Change>,
        found: u64,
        wanted: impl FnOnce(u64) -> u64,
        store: impl Fn(&mut Changes, Option<Change>),
        write: impl FnOnce(u64) -> std::io::Result<()>,
    ) -> anyhow::Result<()> {
        let original = original(earlier, found);
        let change = Change::after(
            earlier.filter(|earlier| earlier.is_ours(found)),
            original,
            wanted(original),
        );
        if change.written != found {
            // A write that restores the operator's value is not recorded first. The earlier record
            // covers it, and so a full disk cannot prevent it.
            if change.written != original {
                self.record(|changes| store(changes, Some(change)))?;
            }
            write(change.written)?;
        }
        self.record(|changes| store(changes, change.confirmed()))
    }

    /// Returns what the operator protects in the guest's cgroup by `memory.low` or `memory.min`,
    /// and the `memory.low` that the service has written, or 0.
    pub fn protection(&self, cgroup: &Cgroup) -> (u64, u64) {
        let change = self.get().memory_low.map(|(_, change)| change);
        let [low, min] = ["memory.low", "memory.min"].map(|file| cgroup.amount(file).unwrap_or(0));
        (original(change, low).max(min), change.map_or(0, |change| change.written))
    }

    /// Raises the `memory.low` of `cgroup` to at least `bytes`. If the service has raised that of
    /// another cgroup before, this restores it. So `protect(None, 0)` undoes the change.
    pub fn protect(&self, cgroup: Option<&Cgroup>, bytes: u64) -> anyhow::Result<()> {
        let set = |cgroup: &Cgroup, bytes: u64| {
            let Some(found) = cgroup.amount("memory.low") else {
                return self.record(|changes| changes.memory_low = None);
            };
            self.change(
                self.get().memory_low.map(|(_, change)| change),
                found,
                |original| original.max(ebb_cgroup::whole_pages(bytes)),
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

    /// Restores `memory.low` and forgets every other change, for a VMM that has gone or has been
    /// given up.
    pub fn restore_cgroup_and_forget(&self) -> anyhow::Result<()> {
        self.protect(None, 0)?;
        self.record(|changes| *changes = Changes::default())
    }

    /// Sets the VMM's `oom_score_adj`, unless the operator has made that negative. `None` restores
    /// the original.
    pub fn set_oom_score(&self, score: Option<u64>) -> anyhow::Result<()> {
        let path = format!("/proc/{}/oom_score_adj", self.record.lock().pid);
        let earlier = self.get().oom_score;
        if score.is_none() && earlier.is_none() {
            return Ok(());
        }
        // A negative score does not parse as a `u64`.
        let Ok(found) = std::fs::read_to_string(&path)?.trim().parse() else {
            return self.record(|changes| changes.oom_score = None);
        };
        self.change(
            earlier,
            found,
            |original| score.unwrap_or(original),
            |changes, change| changes.oom_score = change,
            |score| std::fs::write(&path, score.to_string()),
        )
    }
}
