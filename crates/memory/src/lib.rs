//! Guest RAM, and every way of giving it back to the host.
//!
//! [`GuestRam`] owns the mapped regions. A [`Discarder`] takes what the guest gives up and decides when and
//! how it goes back. No other crate advises the kernel about guest RAM.

mod clone;
mod discarder;
mod fault_around;
mod file_runs;
mod hint;
mod host;
mod lazy;
mod ledger;
mod millis;
mod no_huge_pages;
mod options;
mod pages;
mod paging;
mod pmem;
mod ram;
mod refaults;
mod refill;
mod region;
mod residency;
mod save;
mod tmpfs;
mod totals;
mod zeroed;

pub use discarder::{Discarder, Timing};
pub use host::{can_drop_lazy, has_swap};
pub use options::{Advice, Backing, Error, Options};
pub use pages::{BLOCK_SIZE, PAGE_SIZE, Page};
pub use paging::{Direction, FetchLimit, Paged, Paging};
pub use ram::GuestRam;
pub use residency::Residency;
pub use save::BalloonedPages;
pub use totals::{Discards, Method, Skip, Source};
