//! The statistics queue.

use std::time::Duration;

use ebb_integration_tests::{TIMEOUT, eventually};
use ebb_stats::{GuestStats, Tag};
use virtio_drivers::transport::Transport;

use super::raw::*;

/// Queues a buffer of statistics, leaving out its last `cut` bytes.
fn queue_statistics(
    raw: &mut RawDriver,
    records: impl IntoIterator<Item = (u16, u64)>,
    cut: usize,
) {
    let records = records
        .into_iter()
        .flat_map(|(tag, value)| [&tag.to_le_bytes()[..], &value.to_le_bytes()].concat());
    let bytes: Vec<_> = records.collect();
    raw.add_request(STATISTICS, &[raw.buffer(STATISTICS, &bytes[..bytes.len() - cut])]);
}

#[test]
fn all_sixteen_tags_are_read_from_a_buffer_that_was_queued_before_driver_ok() {
    use Tag::*;
    let mut raw = RawDriver::filled();
    raw.prepare(LINUX, &[0, 1, 2, 3]);
    queue_statistics(&mut raw, (0..16).rev().map(|tag| (tag, 100 + u64::from(tag))), 0);
    raw.transport.finish_init();
    let statistics = raw.machine.control.statistics(TIMEOUT, TIMEOUT).unwrap();
    #[rustfmt::skip]
    let tags = [
        SwapIn, SwapOut, MajorFaults, MinorFaults, FreeMemory, TotalMemory, AvailableMemory, DiskCaches,
        HugetlbAllocations, HugetlbFailures, OomKills, AllocationStalls, AsyncScan, DirectScan, AsyncReclaim,
        DirectReclaim,
    ];
    assert!(tags.map(|tag| statistics.get(tag)).into_iter().eq((100..116).map(Some)));
}

#[test]
fn short_unknown_and_missing_figures_are_left_out_and_old_ones_show_their_age() {
    let mut raw = RawDriver::filled();
    let control = raw.machine.control.clone();
    assert!(control.statistics(TIMEOUT, Duration::from_millis(10)).is_none());

    queue_statistics(&mut raw, [(999, 1), (4, 2), (5, 3)], 1);
    raw.transport.notify(STATISTICS);
    let first = control.statistics(TIMEOUT, TIMEOUT).unwrap();
    assert_eq!([Tag::FreeMemory, Tag::TotalMemory].map(|tag| first.get(tag)), [Some(2), None]);

    // The device asks for new statistics, and the guest does not send them in time.
    let stale = control.statistics(Duration::ZERO, Duration::from_millis(10)).unwrap();
    assert!(stale.age_ms >= first.age_ms + 10);
    assert_eq!(GuestStats { age_ms: first.age_ms, ..stale }, first);
    eventually("the buffer to come back", || raw.is_completed(STATISTICS), |&completed| completed);
    queue_statistics(&mut raw, [(5, 4)], 0);
    raw.transport.notify(STATISTICS);
    let figures = || {
        control
            .statistics(TIMEOUT, TIMEOUT)
            .map(|new| [Tag::FreeMemory, Tag::TotalMemory].map(|tag| new.get(tag)))
    };
    eventually("new figures", figures, |&figures| figures == Some([None, Some(4)]));
}
