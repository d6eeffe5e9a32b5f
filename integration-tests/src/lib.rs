//! What the tests and the benchmarks share: the product, running programs, and the lab host.
//!
//! Whatever goes wrong here is a panic that carries the output so far.

pub mod api;
pub mod arrivals;
pub mod containerd;
pub mod debian;
pub mod environment;
pub mod faults;
pub mod firecracker;
pub mod lab;
pub mod libvirt;
pub mod linux;
pub mod page_cache;
pub mod peers;
pub mod process;
pub mod product;
pub mod report;
pub mod service;
pub mod simulator;
pub mod terminal;
pub mod trials;
pub mod vsock;

use std::time::{Duration, Instant};

/// Bytes in a mebibyte.
pub const MIB: u64 = 1 << 20;
/// Bytes in a gibibyte.
pub const GIB: u64 = 1 << 30;

/// How long anything may take before it counts as hung. It is no measure of speed: the lab host
/// emulates a machine inside an emulated machine, perhaps beside another.
pub const TIMEOUT: Duration = Duration::from_secs(240);

/// Reads a value until it is acceptable, and returns it.
#[track_caller]
pub fn eventually<T: std::fmt::Debug>(
    what: &str,
    read: impl FnMut() -> T,
    is_acceptable: impl Fn(&T) -> bool,
) -> T {
    eventually_within(TIMEOUT / 2, what, read, is_acceptable)
}

/// Like [`eventually`], with another time limit.
#[track_caller]
pub fn eventually_within<T: std::fmt::Debug>(
    limit: Duration,
    what: &str,
    mut read: impl FnMut() -> T,
    is_acceptable: impl Fn(&T) -> bool,
) -> T {
    let started = Instant::now();
    let mut pause = Duration::from_millis(1);
    loop {
        let value = read();
        if is_acceptable(&value) {
            return value;
        }
        assert!(started.elapsed() < limit, "waited in vain for {what}; last saw {value:?}");
        std::thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(100));
    }
}

/// The number that follows `label` in `text`.
#[track_caller]
pub fn number_after<T: std::str::FromStr>(text: &str, label: &str) -> T {
    let word = text.split_once(label).and_then(|(_, rest)| rest.split_whitespace().next());
    let number = word.and_then(|word| word.trim_end_matches(',').parse().ok());
    number.unwrap_or_else(|| panic!("no number follows {label:?} in {text:?}"))
}
