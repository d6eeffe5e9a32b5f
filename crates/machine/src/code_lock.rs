//! Locks code in memory with `mlock`, so that host reclaim evicts only data.
//!
//! To the host, a guest's kernel text is anonymous memory like any other, and a fault on it stalls
//! the whole guest.

use std::io;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use ebb_memory::GuestRam;
use procfs::process::{MMPermissions, Process};
use rustix::mm::{MlockFlags, mlock_with};

/// The most that a guest can have locked by naming it as its kernel's text. Debian's largest kernel
/// has a quarter of this.
const MAX_NAMED_BYTES: u64 = 64 << 20;
const REMEDY: &str = "raise the memlock limit (ulimit -l) to 128 MiB, or give --no-code-lock";

/// Where a guest's kernel text is, and how much of it is locked.
pub struct CodeLock {
    ram: Arc<GuestRam>,
    is_enabled: bool,
    /// The guest physical addresses, and the bytes that are locked.
    text: OnceLock<(Range<u64>, u64)>,
}

impl CodeLock {
    /// Locks the VMM's own code, if `is_enabled`, and the kernel's `text` if that is known.
    pub(crate) fn new(ram: Arc<GuestRam>, is_enabled: bool, text: Option<Range<u64>>) -> Self {
        let lock = Self { ram, is_enabled, text: OnceLock::new() };
        let own = if is_enabled { lock_vmm_code() } else { Ok(()) };
        if let Err(error) = own.and(text.map_or(Ok(()), |text| lock.lock_text(text)))
            && ebb_memory::has_swap()
        {
            tracing::warn!("cannot keep code out of swap: {error}; {REMEDY}");
        }
        lock
    }

    /// Locks what the guest says is its kernel's text. Only the first call has any effect.
    pub fn lock_named_text(&self, text: Range<u64>) {
        if text.is_empty() || text.end - text.start > MAX_NAMED_BYTES || self.text().is_some() {
            return;
        }
        // An ordinary user's default limit is too low, which is no reason to warn on every job.
        if let Err(error) = self.lock_text(text) {
            tracing::info!("cannot lock the kernel's text: {error}; {REMEDY}");
        }
    }

    fn lock_text(&self, text: Range<u64>) -> io::Result<()> {
        let locked = if self.is_enabled { self.ram.lock(text.clone()) } else { Ok(0) };
        let _ = self.text.set((text, *locked.as_ref().unwrap_or(&0)));
        locked.map(drop)
    }

    /// The guest physical addresses of the kernel's text, if they are known.
    pub fn text(&self) -> Option<Range<u64>> {
        self.text.get().map(|(text, _)| text.clone())
    }

    /// The bytes of guest RAM that are locked.
    pub fn bytes(&self) -> u64 {
        self.text.get().map_or(0, |&(_, locked)| locked)
    }
}

/// Locks the executable file mappings of this process, as their pages are faulted in.
fn lock_vmm_code() -> io::Result<()> {
    let mappings =
        Process::myself().and_then(|process| process.maps()).map_err(io::Error::other)?;
    let files = mappings.iter().filter(|mapping| mapping.inode != 0);
    for mapping in files.filter(|mapping| mapping.perms.contains(MMPermissions::EXECUTE)) {
        let (start, end) = mapping.address;
        let start = usize::try_from(start).map_err(io::Error::other)?;
        let end = usize::try_from(end).map_err(io::Error::other)?;
        let pointer = std::ptr::with_exposed_provenance_mut(start);
        // SAFETY: the range is a loaded program's or library's, and locking changes none of it.
        unsafe { mlock_with(pointer, end - start, MlockFlags::ONFAULT) }?;
    }
    Ok(())
}
