//! Guest RAM, and every way of giving it back to the host.
//!
//! [`GuestRam`] owns the mapping. A [`Discarder`] takes what the guest gives up and decides when and
//! how it goes back. No other crate advises the kernel about guest RAM.

mod advise;
mod discarder;
mod fault_around;
mod fence;
mod host;
mod lazy;
mod ledger;
mod options;
mod pages;
mod ram;
mod residency;

pub use discarder::{Discarder, Timing};
pub use host::can_drop_lazy;
pub use options::{Advice, Backing, Error, Options};
pub use pages::{BLOCK_SIZE, PAGE_SIZE, Page};
pub use ram::{GuestRam, HIGH_RAM_START, LOW_RAM_END};
