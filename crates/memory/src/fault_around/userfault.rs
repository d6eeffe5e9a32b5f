//! The three userfaultfd operations that fault-around needs. The userfaultfd crate is not used
//! because it needs libclang to build.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use linux_raw_sys::general::{
    UFFD_API, UFFD_EVENT_PAGEFAULT, uffd_msg, uffdio_api, uffdio_copy, uffdio_range,
    uffdio_register,
};
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_COPY, UFFDIO_REGISTER, UFFDIO_WAKE};
use rustix::mm::{UserfaultfdFlags, userfaultfd};

use crate::GuestRam;
use crate::pages::{BLOCK_PAGES, PAGE_BYTES, Page, Run};
use crate::zeroed::zeroed;

const USERFAULTFD_IOC_NEW: libc::Ioctl = 0xAA00;
const REGISTER_MODE_MISSING: u64 = 1;

pub(super) struct Userfault {
    fd: OwnedFd,
    /// The source for `UFFDIO_COPY`. It is never written, so it costs no memory. `UFFDIO_ZEROPAGE`
    /// would only postpone the faults until the guest writes.
    zeros: Box<[u8]>,
}

impl Userfault {
    /// Takes over the faults on missing pages of `ram`, until this is dropped.
    pub fn new(ram: &GuestRam) -> io::Result<Self> {
        let this = Self { fd: open()?, zeros: zeroed(BLOCK_PAGES * PAGE_BYTES) };
        let mut api = uffdio_api { api: UFFD_API.into(), features: 0, ioctls: 0 };
        // SAFETY: the request takes this type.
        unsafe { this.ioctl(UFFDIO_API, &mut api) }?;
        for run in ram.runs_of(0..ram.blocks()) {
            let mut register =
                uffdio_register { range: range(ram, run), mode: REGISTER_MODE_MISSING, ioctls: 0 };
            // SAFETY: the request takes this type, and the range is guest RAM.
            unsafe { this.ioctl(UFFDIO_REGISTER, &mut register) }?;
        }
        Ok(this)
    }

    /// The page of the next fault, if one is waiting.
    pub fn next_fault(&self, ram: &GuestRam) -> Option<Page> {
        let mut bytes = [0; size_of::<uffd_msg>()];
        rustix::io::read(&self.fd, &mut bytes).ok()?;
        // SAFETY: the message and its union are plain integers, for which any bytes are valid.
        let (event, address) = unsafe {
            let message = bytes.as_ptr().cast::<uffd_msg>().read_unaligned();
            (message.event, message.arg.pagefault.address)
        };
        let offset = usize::try_from(address).ok()?.checked_sub(ram.host_base())?;
        (u32::from(event) == UFFD_EVENT_PAGEFAULT).then_some(Page(offset / PAGE_BYTES))
    }

    /// Fills up to a block with zeros, and wakes whoever waits there. The kernel stops at the first
    /// page that exists, in memory or in swap, so nothing is overwritten.
    pub fn fill(&self, ram: &GuestRam, run: Run) {
        let mut range = range(ram, run);
        let src = self.zeros[..run.pages().len() * PAGE_BYTES].as_ptr() as u64;
        let mut copy = uffdio_copy { dst: range.start, src, len: range.len, mode: 0, copy: 0 };
        // SAFETY: the requests take these types. The source is as long as the range, which is guest
        // RAM.
        unsafe {
            if self.ioctl(UFFDIO_COPY, &mut copy).is_err() && copy.copy <= 0 {
                // The faulting thread either finds its page present, or faults again.
                let _ = self.ioctl(UFFDIO_WAKE, &mut range);
            }
        }
    }

    /// # Safety
    ///
    /// `argument` must be what `request` takes.
    unsafe fn ioctl<T>(&self, request: u32, argument: &mut T) -> io::Result<()> {
        // SAFETY: the caller matches the argument to the request.
        match unsafe {
            libc::ioctl(self.fd.as_raw_fd(), request.into(), std::ptr::from_mut(argument))
        } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

impl AsFd for Userfault {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// KVM's faults happen in kernel mode. A descriptor from `userfaultfd(2)` handles those only with
/// privilege, but one from `/dev/userfaultfd` needs only access to the device.
fn open() -> io::Result<OwnedFd> {
    let flags = UserfaultfdFlags::CLOEXEC | UserfaultfdFlags::NONBLOCK;
    // SAFETY: the descriptor is only ever used on guest RAM.
    if let Ok(fd) = unsafe { userfaultfd(flags) } {
        return Ok(fd);
    }
    let device = File::options().read(true).write(true).open("/dev/userfaultfd")?;
    // SAFETY: the request takes its flags by value.
    match unsafe { libc::ioctl(device.as_raw_fd(), USERFAULTFD_IOC_NEW, flags.bits()) } {
        -1 => Err(io::Error::last_os_error()),
        // SAFETY: the descriptor is new, and nothing else owns it.
        fd => Ok(unsafe { OwnedFd::from_raw_fd(fd) }),
    }
}

fn range(ram: &GuestRam, run: Run) -> uffdio_range {
    let (start, len) = ram.host_range(run);
    uffdio_range { start: start as u64, len: len as u64 }
}
