//! Reseeding the kernel's random number generator, whose state is otherwise the same in every clone
//! of a snapshot.

use linux_raw_sys::ioctl::{RNDADDENTROPY, RNDRESEEDCRNG};
use rustix::fd::OwnedFd;
use rustix::fs::{Mode, OFlags, open};
use rustix::ioctl::{NoArg, Setter, ioctl};

use crate::failure::{Explain, Outcome};

/// Linux's `rand_pool_info`, with its data.
#[repr(C)]
struct Entropy {
    bits: u32,
    bytes: u32,
    data: [u8; 32],
}

/// `/dev/urandom`, which is opened at boot and kept open, since a job may remove the device node.
pub struct Random(OwnedFd);

impl Random {
    pub fn open() -> Outcome<Self> {
        open("/dev/urandom", OFlags::CLOEXEC, Mode::empty()).map(Self).cannot("open /dev/urandom")
    }

    /// Adds `seed` to the entropy pool and forces a reseed. Adding entropy alone would not change
    /// the output until the kernel's next reseed, up to a minute later.
    pub fn reseed(&self, seed: [u8; 32]) -> Outcome<()> {
        let entropy = Entropy { bits: 256, bytes: 32, data: seed };
        // SAFETY: the first request takes a `rand_pool_info` that is followed by its data. The
        // second takes nothing.
        let outcome = unsafe {
            ioctl(&self.0, Setter::<RNDADDENTROPY, _>::new(entropy))
                .and_then(|()| ioctl(&self.0, NoArg::<RNDRESEEDCRNG>::new()))
        };
        outcome.cannot("reseed the kernel's random numbers")
    }
}
