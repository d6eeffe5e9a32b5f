//! Locks code in memory with `mlock`, so that host reclaim evicts only data.
//!
//! To the host, a guest's kernel text is anonymous memory like any other, and a fault on it stalls
//! the whole guest.

use std::io;
use std::ops::Range;

use ebb_memory::GuestRam;
use procfs::process::{MMPermissions, Process};
use rustix::mm::{MlockFlags, mlock_with};

/// Locks the guest's kernel text and the VMM's own code. Returns the bytes of guest RAM that are
/// locked. A failure is only logged, and only if the host has swap.
pub fn lock(ram: &GuestRam, text: Option<Range<u64>>) -> u64 {
    let guest = text.clone().map_or(Ok(0), |text| ram.lock(text));
    let own = lock_vmm_code();
    if rustix::system::sysinfo().totalswap > 0 {
        if let Some(error) = guest.as_ref().err().or(own.as_ref().err()) {
            tracing::warn!(
                "cannot keep code out of swap: {error}; raise the memlock limit (ulimit -l) to 128 MiB, or give --no-code-lock"
            );
        } else if text.is_none() {
            tracing::info!(
                "a bzImage moves to a random place, so its code may be swapped out; add nokaslr to --cmdline, or boot its vmlinux"
            );
        }
    }
    guest.unwrap_or(0)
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
