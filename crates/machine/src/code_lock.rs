//! Locks code in memory with `mlock`, so that host reclaim evicts only data.
//!
//! To the host, a guest's kernel text is anonymous memory like any other, and a fault on it stalls
//! the whole guest.

use std::ffi::{c_int, c_void};
use std::io;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use ebb_memory::GuestRam;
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
        // With its libraries, the code is more than an ordinary user's default limit. The program
        // comes first, and other processes keep the libraries in memory.
        if is_enabled && let Err(error) = lock_vmm_code() {
            tracing::info!("cannot lock all of the VMM's code: {error}; {REMEDY}");
        }
        if let Some(Err(error)) = text.map(|text| lock.lock_text(text))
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

/// Locks the code of this program and of its libraries, as its pages are faulted in. The loader says
/// where that is, since a jail has no `/proc`.
fn lock_vmm_code() -> io::Result<()> {
    /// Returns 0, or an error number, which ends the iteration.
    unsafe extern "C" fn lock(object: *mut libc::dl_phdr_info, _: usize, _: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid description, with that many program headers.
        let (base, headers) = unsafe {
            let object = &*object;
            (
                object.dlpi_addr,
                std::slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into()),
            )
        };
        let mut code =
            headers.iter().filter(|it| it.p_type == libc::PT_LOAD && it.p_flags & libc::PF_X != 0);
        let outcome = code.try_for_each(|segment| {
            let [start, length] = [base.wrapping_add(segment.p_vaddr), segment.p_memsz]
                .map(|value| usize::try_from(value).expect("ebb is a 64-bit program"));
            // SAFETY: the range is a loaded segment, and locking changes none of it.
            unsafe {
                mlock_with(
                    std::ptr::with_exposed_provenance_mut(start),
                    length,
                    MlockFlags::ONFAULT,
                )
            }
        });
        outcome.err().map_or(0, |error| error.raw_os_error())
    }
    // SAFETY: `lock` has the callback's signature, and uses no data pointer.
    match unsafe { libc::dl_iterate_phdr(Some(lock), std::ptr::null_mut()) } {
        0 => Ok(()),
        error => Err(io::Error::from_raw_os_error(error)),
    }
}
