//! Access that the guest has and the VMM lacks.
//!
//! The guest's root may write to a read-only file, and create files in a read-only folder, and
//! programs such as tar rely on that. A VMM without root may not, but as the owner it can change
//! the mode for the time of one system call. That gives the guest nothing that `chmod` would not.

use rustix::fs::Mode;

use crate::host::HostFile;

/// What it takes to add an entry to a folder, or to remove one.
pub const CHANGE_ENTRIES: Mode = Mode::WUSR.union(Mode::XUSR);

/// Permission bits that have been added to a file. Dropping this restores the mode.
pub struct AddedAccess(HostFile);

impl AddedAccess {
    /// Adds `needed` to the file's mode. Returns `None` if the mode has it, or cannot be changed.
    pub fn new(file: &HostFile, needed: Mode) -> Option<Self> {
        let mode = file.status.mode();
        (!mode.contains(needed) && file.set_mode(mode | needed).is_ok()).then(|| Self(file.clone()))
    }
}

impl Drop for AddedAccess {
    fn drop(&mut self) {
        // The same call has just succeeded, and there is nobody to tell if it fails now.
        let _ = self.0.set_mode(self.0.status.mode());
    }
}
