//! The CPU time of each operation, in seconds for each MiB. These were measured in the lab host on
//! the counted clock, with Debian guests and zram. The suite `simulated-fleet` compares the outcome
//! with the lab's.

/// Compressing a page into zram.
pub const SWAP_OUT: f64 = 7.6e-3;
/// A major fault on zram.
pub const SWAP_IN: f64 = 6.5e-3;
/// Fetching ahead of a fault, which saves the fault.
pub const FETCH: f64 = 4.5e-3;
/// A fault on discarded memory that gets a huge page.
pub const HUGE_FAULT: f64 = 0.3e-3;
/// A fault on discarded memory that gets a page of 4 KiB, because its huge page was discarded only
/// in part.
pub const SMALL_FAULT: f64 = 2.3e-3;
/// Putting a page in the balloon.
pub const INFLATE: f64 = 0.9e-3;
/// Splitting a huge page, to put a part of it in the balloon.
pub const SPLIT: f64 = 1.2e-3;
/// Taking a page out of the balloon.
pub const DEFLATE: f64 = 0.3e-3;
/// Dropping page cache, on the host or by a guest's init.
pub const DROP: f64 = 0.6e-3;
/// Reading a file again.
pub const REREAD: f64 = 1.5e-3;
/// Answering one request for a status, in seconds.
pub const POLL: f64 = 3e-3;
/// One scrape of a VMM with large page tables to walk, in seconds. This is a choice, and was not
/// measured.
pub const SLOW_SCRAPE: f64 = 0.2;
