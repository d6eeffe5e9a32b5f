//! Guest RAM, and every way of giving it back to the host.
//!
//! [`GuestRam`] owns the mapped regions. A [`Discarder`] takes the pages that the guest reports
//! free or puts in the balloon, and decides when and how they go back to the host. It also pages
//! the guest out to swap and back in. No other crate advises the kernel about guest RAM.
//!
//! Two terms are used throughout. A *block* is an aligned 2 MiB of guest RAM, which one huge page
//! can back. A *run* is a range of consecutive 4 KiB pages.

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
