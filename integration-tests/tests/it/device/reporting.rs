//! Free page reporting.

use ebb_balloon::feature;
use ebb_integration_tests::{GIB, MIB};
use ebb_memory::{Advice, Backing, Method, Skip, Source};
use virtio_drivers::transport::Transport;

use super::raw::*;

#[test]
fn adjacent_ranges_are_discarded_in_one_call_before_the_report_completes() {
    let mut raw = RawDriver::filled();
    raw.report_bytes(&[(8 * MIB, 4 << 20), (4 * MIB, 4 << 20), (12 * MIB, 4 << 20)]);
    assert_eq!(raw.present(blocks(2..8)), 0);
    assert!(raw.holds(blocks(1..2).chain(blocks(8..32)), 1));
    let totals = raw.machine.control.discards();
    assert_eq!((totals.calls(), totals.discarded(Source::Report, Method::DontNeed)), (1, 12 * MIB));

    raw.report(blocks(2..8));
    let totals = raw.machine.control.discards();
    assert_eq!(
        totals.discarded(Source::Report, Method::DontNeed),
        12 * MIB,
        "nothing more was given up"
    );
    assert_eq!((totals.reported(), totals.skipped(Skip::NotResident)), (24 * MIB, 12 * MIB));
}

#[test]
fn every_numbering_of_the_queues_is_served() {
    let no_statistics = LINUX & !feature::STATISTICS;
    let mut raw = RawDriver::filled();
    for (features, queues) in [
        (LINUX, &[0, 1, 2, 3][..]),
        (LINUX, &[0, 1, 2, 4]),
        (no_statistics, &[0, 1, 2]),
        (no_statistics, &[0, 1, 3]),
        (no_statistics, &[0, 1, 4]),
    ] {
        raw.start(features, queues);
        assert!(raw.transport.max_queue_size(raw.reporting_queue) >= 32);
        raw.write(blocks(1..2), 1);
        raw.report(blocks(1..2));
        assert_eq!(raw.present(blocks(1..2)), 0, "{queues:?}");
    }
}

#[test]
fn the_reporting_queue_is_ignored_unless_reporting_was_negotiated() {
    let mut raw = RawDriver::filled();
    raw.start(LINUX & !feature::REPORTING, &[0, 1, 2, 3]);
    raw.add_request(3, &[descriptor(2 * MIB, 2 << 20, WRITE, 0)]);
    raw.wait_for_deferred_discards();
    assert!(raw.holds(blocks(1..2), 1) && !raw.is_completed(3));
}

#[test]
fn a_nonzero_poison_is_kept_and_a_zero_one_is_discarded() {
    let mut raw = RawDriver::filled();
    for (poison, left) in [(0xaaaa_aaaa_u32, 512), (0, 0)] {
        raw.prepare(LINUX | feature::PAGE_POISON, &[0, 1, 2, 3]);
        raw.transport.write_config_space(12, poison).unwrap();
        raw.transport.finish_init();
        raw.report(blocks(1..2));
        assert_eq!(raw.present(blocks(1..2)), left);
    }
    assert_eq!(raw.machine.control.discards().skipped(Skip::Poisoned), 2 * MIB);
}

#[test]
fn only_whole_pages_of_ram_inside_a_range_are_discarded() {
    let mut raw = RawDriver::linux(options(3072 + 8, Backing::Thp, Advice::DontNeed));
    let hole = 3 << 18;
    let high = 4 << 18;
    let written =
        || (512..520).chain(hole - 4..hole).chain(high..high + 4).chain(high + 2040..high + 2048);
    raw.write(written(), 1);
    let ranges = [
        (address(512) + 1, 3 * 4096),
        (address(517), 4095),
        (address(518), 0),
        (u64::MAX - 4095, 8 << 20),
        (3 * GIB - PAGE, (1 << 30) + 2 * 4096),
        (address(high + 2047), 16 * 4096),
        (64 * GIB, 4096),
    ];
    raw.report_bytes(&ranges);

    let gone = [513, 514, hole - 1, high, high + 2047];
    assert_eq!(written().filter(|&frame| raw.read(frame) != 1).collect::<Vec<_>>(), gone);
    let totals = raw.machine.control.discards();
    assert_eq!(totals.reported(), ranges.iter().map(|range| u64::from(range.1)).sum::<u64>());
    assert_eq!(totals.skipped(Skip::Invalid), totals.reported() - 5 * PAGE);
}

#[test]
fn a_locked_range_is_discarded_all_the_same() {
    for (backing, advice) in [
        (Backing::Thp, Advice::DontNeed),
        (Backing::Small, Advice::Free),
        (Backing::Memfd, Advice::Auto),
    ] {
        let mut raw = RawDriver::linux(options(16, backing, advice));
        raw.write(blocks(1..8), 1);
        // SAFETY: the range is mapped, and locking it changes nothing in it.
        unsafe { rustix::mm::mlock((raw.machine.direct_map() + (6 << 20)) as *mut _, 2 << 20) }
            .unwrap();
        raw.report_bytes(&[(2 * MIB, 2 << 20), (6 * MIB, 4 << 20), (12 * MIB, 2 << 20)]);
        assert_eq!(raw.present(blocks(3..5)), 0, "{backing}");
        assert!(raw.holds(blocks(2..3).chain(blocks(5..6)), 1));
        assert_eq!(raw.machine.control.discards().skipped(Skip::Failed), 0);
    }
}

#[test]
fn a_queued_report_is_served_before_a_pause_completes_and_a_later_one_is_not() {
    let mut raw = RawDriver::filled();
    raw.add_request(3, &[descriptor(2 * MIB, 2 << 20, WRITE, 0)]);
    raw.machine.mmio.pause();
    assert!(raw.is_completed(3) && raw.present(blocks(1..2)) == 0);

    raw.add_request(3, &[descriptor(4 * MIB, 2 << 20, WRITE, 0)]);
    raw.machine.mmio.pause();
    assert!(!raw.is_completed(3));
    raw.machine.mmio.resume();
    raw.wait_until_present(blocks(2..3), 0);
}
