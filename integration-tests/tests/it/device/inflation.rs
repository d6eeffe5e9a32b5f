//! Inflating and deflating.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ebb_balloon::feature;
use ebb_integration_tests::lab::{self, host};
use ebb_integration_tests::{MIB, eventually};
use ebb_memory::{Advice, Backing, Discarder, GuestRam, Method, Skip, Source, Timing};
use virtio_drivers::transport::{InterruptStatus, Transport};
use vm_memory::GuestAddress;

use super::raw::*;

fn shuffled(frames: std::ops::Range<u32>) -> Vec<u32> {
    let mut frames: Vec<_> = frames.collect();
    fastrand::Rng::with_seed(1).shuffle(&mut frames);
    frames
}

/// A discarder on a clock that the test moves.
fn discarder(mib: u64, now: Instant) -> (Arc<GuestRam>, Discarder) {
    let ram = Arc::new(x86_ram(options(mib, Backing::Thp, Advice::Auto)));
    let mut discarder = Discarder::new(Arc::clone(&ram)).unwrap();
    discarder.reset_balloon(Timing::UntilDeflated, now);
    (ram, discarder)
}

/// Runs the discarder's deferred work, advancing the clock as far as `end`.
pub fn run_until(discarder: &mut Discarder, mut now: Instant, end: Instant) {
    while let Some(due) = discarder.run_due_work(now).filter(|&due| due <= end) {
        now = now.max(due);
    }
}

#[test]
fn a_new_target_raises_a_config_interrupt_and_survives_a_reset() {
    let mut raw = RawDriver::filled();
    let generation = raw.transport.read_config_generation();
    raw.machine.control.set_target(8 * MIB);
    assert!(raw.transport.ack_interrupt() == InterruptStatus::DEVICE_CONFIGURATION_INTERRUPT);
    assert_ne!(raw.transport.read_config_generation(), generation);
    raw.transport.write_config_space(0, 7u32).unwrap();
    raw.start(LINUX, &[0, 1, 2, 3]);
    assert_eq!(raw.transport.read_config_space::<u32>(0), Ok(2048));
    assert_eq!(raw.transport.read_device_features() & 1 << 3, 0, "hinting is not offered");
}

#[test]
fn scattered_frames_are_discarded_as_whole_blocks_and_come_back_as_huge_pages() {
    retry_if_huge_pages_are_lost(|| {
        let now = Instant::now();
        let (ram, mut discarder) = discarder(64, now);
        ram.write(blocks(0..32), 1);
        for frames in shuffled(blocks(8..24)).chunks(256) {
            discarder.inflate(frames.iter().filter_map(|&frame| ram.page(frame)), now);
            discarder.run_due_work(now);
            assert!((8..24).all(|block| ram.present(blocks(block..block + 1)) % 512 == 0));
        }
        assert_eq!((ram.present(blocks(8..24)), ram.host_memory().mappings), (0, 1));
        discarder.deflate(blocks(8..24).filter_map(|frame| ram.page(frame)), now);
        ram.write(blocks(8..24), 1);
        check_huge(ram.host_memory().huge, 64 * MIB);
    });
}

#[test]
fn partly_ballooned_blocks_are_discarded_within_a_second_and_keep_their_other_pages() {
    let now = Instant::now();
    let (ram, mut discarder) = discarder(64, now);
    ram.write(blocks(0..32), 1);
    discarder.inflate(blocks(0..32).step_by(2).filter_map(|frame| ram.page(frame)), now);
    run_until(&mut discarder, now, now + Duration::from_millis(900));
    assert_eq!(ram.host_memory().resident, 32 * MIB);
    assert!(ram.holds(blocks(0..32).skip(1).step_by(2), 1));
    let totals = discarder.totals().lock().clone();
    assert_eq!(
        (totals.calls(), totals.discarded(Source::Balloon, Method::DontNeed)),
        (32, 32 * MIB)
    );
}

#[test]
fn a_deflation_or_a_reset_cancels_pending_discards() {
    let mut raw = RawDriver::filled();
    raw.send(INFLATE, 600..900);
    raw.send(DEFLATE, 600..800);
    raw.write(600..800, 2);
    raw.wait_for_deferred_discards();
    assert!(raw.present(800..900) == 0 && raw.holds(600..800, 2));

    raw.send(INFLATE, 2100..2200);
    raw.start(LINUX, &[0, 1, 2, 3]);
    assert_eq!(raw.machine.control.actual(), 0);
    raw.write((2100..2200).chain(800..900), 3);
    // If the ledger still had the pages from before the reset, these would make both blocks fully
    // ballooned, and the new writes would be lost.
    raw.send(INFLATE, (2048..2100).chain(2200..2560).chain(512..800).chain(900..1024));
    raw.wait_for_deferred_discards();
    assert!(raw.holds((2100..2200).chain(800..900), 3));
}

#[test]
fn without_must_tell_host_nothing_is_discarded_after_its_inflation_completes() {
    let mut raw = RawDriver::filled();
    raw.start(LINUX & !feature::MUST_TELL_HOST, &[0, 1, 2, 3]);
    raw.send(INFLATE, 512..768);
    assert_eq!(raw.present(512..1024), 256);
    // This driver may use pages before it deflates them.
    raw.write(512..768, 2);
    raw.send(INFLATE, 768..1024);
    raw.send(DEFLATE, 512..520);
    std::thread::sleep(Duration::from_millis(1200));
    assert!(raw.holds(512..768, 2) && raw.present(768..1024) == 0);
}

#[test]
fn duplicate_frames_invalid_frames_and_a_false_actual_do_not_corrupt_the_balloons_size() {
    let mut raw = RawDriver::filled();
    raw.send(INFLATE, [600, 601, 600, u32::MAX, 16384, 601]);
    raw.send(DEFLATE, [700, 601, 601, u32::MAX]);
    raw.transport.write_config_space(4, u32::MAX).unwrap();
    assert_eq!(raw.machine.control.actual(), PAGE);
    let totals = raw.machine.control.discards();
    assert_eq!(
        [Skip::Duplicate, Skip::Invalid].map(|reason| totals.skipped(reason)),
        [2 * PAGE; 2]
    );
}

#[test]
fn a_deflation_that_cannot_be_read_in_full_cancels_every_pending_discard() {
    let mut raw = RawDriver::filled();
    let too_long: Vec<_> =
        std::iter::repeat_n(5000, 20_000).chain(600..700).flat_map(u32::to_le_bytes).collect();
    for unreadable in [raw.buffer(DEFLATE, &too_long), descriptor(1 << 40, 400, 0, 0)] {
        raw.send(INFLATE, 600..700);
        raw.request(DEFLATE, &[unreadable]);
        raw.write(600..700, 2);
        raw.wait_for_deferred_discards();
        assert!(raw.holds(600..700, 2));
    }
}

#[test]
fn ballooned_pages_that_a_huge_page_fault_brings_back_are_discarded_again() {
    let mut raw = RawDriver::filled();
    raw.send(INFLATE, blocks(1..2));
    raw.wait_until_present(blocks(1..2), 0);
    raw.send(DEFLATE, [600]);
    raw.write([600], 2);
    raw.wait_until_present(blocks(1..2), 1);
    assert_eq!(raw.read(600), 2);
}

fn split_blocks_get_their_huge_pages_back() {
    let mut raw = RawDriver::filled();
    raw.send(INFLATE, [BLOCK, 2 * BLOCK]);
    wait_for_huge(&raw, 60 * MIB);

    // The guest refills the first block, balloons all of the second, and reports all of a third
    // that it has split with a smaller report.
    raw.send(DEFLATE, [BLOCK]);
    raw.write([BLOCK], 1);
    wait_for_huge(&raw, 62 * MIB);
    assert!(raw.holds(blocks(1..2).skip(1), 1));
    raw.send(INFLATE, blocks(2..3).skip(1));
    raw.wait_until_present(blocks(2..3), 0);
    raw.send(DEFLATE, blocks(2..3));
    raw.report(3 * BLOCK..3 * BLOCK + 1);
    raw.report(blocks(3..4));
    raw.write([2 * BLOCK, 3 * BLOCK], 1);
    let memory = raw.host_memory();
    assert_eq!(memory.mappings, 1);
    check_huge(memory.huge, 64 * MIB);
}

#[test]
fn a_split_block_gets_its_huge_page_back_once_it_is_whole() {
    retry_if_huge_pages_are_lost(split_blocks_get_their_huge_pages_back);
}

#[test]
fn lab_on_linux_6_12_partly_discarded_blocks_free_their_memory_and_are_not_refilled() {
    lab::inside(|| {
        // This kernel keeps the page table of a block that is discarded whole.
        split_blocks_get_their_huge_pages_back();

        let mut raw = RawDriver::linux(options(512, Backing::Thp, Advice::Auto));
        raw.write(blocks(1..256), 1);
        let free = host::meminfo("MemFree");
        raw.send(INFLATE, blocks(1..201).filter(|frame| frame % BLOCK != 0));
        raw.wait_until_present(blocks(1..201), 200);
        eventually("MemFree to rise", || host::meminfo("MemFree"), |&now| now > free + 360 * 1024);

        let check_after_khugepaged = |raw: &RawDriver, count: u32| {
            host::run_khugepaged();
            assert_eq!(raw.present(blocks(1..1 + count)), count as usize);
            assert!(raw.holds(blocks(1..1 + count).step_by(512), 1));
        };
        check_after_khugepaged(&raw, 200);

        // Neither a deflation nor a report of less than a block lets the memory come back.
        raw.send(DEFLATE, blocks(1..201).filter(|frame| frame % BLOCK != 0));
        (201..240).for_each(|block| raw.report(block * BLOCK + 1..(block + 1) * BLOCK));
        raw.wait_for_deferred_discards();
        check_after_khugepaged(&raw, 239);
    });
}

#[test]
fn a_guest_cannot_make_mappings_without_limit() {
    let now = Instant::now();
    let (ram, mut discarder) = discarder(256 << 10, now);
    let later = now + Duration::from_secs(1);
    // Every other block, and then every other section, which is the worst case.
    for stride in [2, 130] {
        let pages = || (0..131_072).step_by(stride).filter_map(|block| ram.page(block * BLOCK));
        discarder.inflate(pages(), now);
        run_until(&mut discarder, later, later);
        assert!((2..=2050).contains(&ram.host_memory().mappings), "{:?}", ram.host_memory());
        discarder.deflate(pages(), now);
        assert_eq!(
            (ram.host_memory().mappings, ram.host_memory().resident),
            (3, 0),
            "two regions and the hole"
        );
    }
}

#[test]
fn blocks_that_share_a_section_get_their_huge_pages_back_and_empty_ones_stay_empty() {
    retry_if_huge_pages_are_lost(|| {
        let mut now = Instant::now();
        let (ram, mut discarder) = discarder(5 << 10, now);
        ram.write(blocks(0..16), 1);
        let first_pages =
            |first| (first..32).step_by(2).filter_map(|block| ram.page(block * BLOCK));
        discarder.inflate(first_pages(0).chain(first_pages(1)), now);
        for first in [None, Some(0), Some(1)] {
            discarder.deflate(first.into_iter().flat_map(first_pages), now);
            // The guest refills each block that it was using, except the first.
            ram.write(
                first
                    .into_iter()
                    .flat_map(|first| (first..16).step_by(2))
                    .filter(|&block| block > 0)
                    .map(|block| block * BLOCK),
                1,
            );
            run_until(&mut discarder, now, now + Duration::from_secs(2));
            now += Duration::from_secs(2);
            // One page of each of the other blocks, which have never been used.
            ram.write(blocks(16..32).skip(1).step_by(512), 1);
        }
        assert_eq!(ram.present(blocks(16..32)), 16);
        assert_eq!(ram.present(blocks(0..1)), 511);
        check_huge(ram.host_memory().huge, 30 * MIB);
    });
}

#[test]
fn a_block_stays_split_until_the_guest_has_refilled_it() {
    retry_if_huge_pages_are_lost(|| {
        let mut now = Instant::now();
        let (ram, mut discarder) = discarder(8, now);
        let mut wait = |discarder: &mut Discarder| {
            let end = now + Duration::from_secs(60);
            run_until(discarder, now, end);
            now = end;
            end
        };
        ram.write(blocks(0..4), 1);
        let pages = || (100..400).filter_map(|frame| ram.page(frame));
        let start = wait(&mut discarder);
        discarder.inflate(pages(), start);
        discarder.report(&[(GuestAddress(address(BLOCK + 100)), 300 * 4096)], start);
        let later = wait(&mut discarder);
        discarder.deflate(pages(), later);

        for (refilled, present) in [(100..100, 212), (100..300, 412), (300..400, 512)] {
            ram.write(refilled.flat_map(|frame| [frame, BLOCK + frame]), 1);
            wait(&mut discarder);
            assert_eq!([0, 1].map(|block| ram.present(blocks(block..block + 1))), [present; 2]);
            check_huge(ram.host_memory().huge, if present == 512 { 8 * MIB } else { 4 * MIB });
        }
        assert_eq!(ram.host_memory().mappings, 1);
        let end = wait(&mut discarder);
        assert_eq!(discarder.run_due_work(end), None, "a timer is still running");
    });
}
