//! The driver and ebb's device.

use std::time::Duration;

use ebb_balloon::{OfferedFeatures, feature};
use ebb_guest_driver::{AllocError, Config, Order, Pacing, Settings, Statistic, Usage};
use ebb_integration_tests::{MIB, TIMEOUT};
use ebb_loopback::Machine;
use ebb_memory::Options;
use ebb_stats::Tag;
use vm_memory::{Bytes, GuestAddress};

use super::{Kernel, pages};

#[test]
fn linux_pacing_reports_a_sixteenth_every_two_seconds() {
    let machine = Machine::with_defaults(3 << 30).unwrap();
    let pages = pages(&machine, Settings::DEFAULT);
    let mut config = Config::default();
    config.reporting = Some(Pacing::Linux);
    let mut kernel = Kernel::new(&machine, &pages, machine.transport(), config);
    // Free memory is one 2 MiB block and 767 of 4 MiB. A sixteenth of those rounds up to two
    // batches.
    for (pass, blocks) in [(1, 64), (2, 128), (3, 192)] {
        kernel.run_until(|kernel| kernel.now > Duration::from_secs(2 * pass));
        assert_eq!(kernel.driver.reported_pages(), 512 + blocks * 1024);
        assert_eq!(kernel.now, Duration::from_secs(2 * pass + 2));
    }
}

#[test]
fn the_balloon_follows_its_target_in_whole_blocks_first() {
    let machine = Machine::with_defaults(256 * MIB).unwrap();
    let pages = pages(&machine, Settings::DEFAULT);
    let mut kernel = Kernel::new(&machine, &pages, machine.transport(), Config::default());
    for target in [20_000, 20_001, 513, 511, 30_000, 0] {
        kernel.resize(target);
        kernel.report_everything();
        let counts = pages.counts();
        assert!(counts.free - counts.reported < 1024, "few blocks are broken up: {counts:?}");
    }
    kernel.resize(5000);
    drop(kernel);
    assert_eq!((pages.counts().free, machine.control.actual()), (pages.counts().total, 0));
}

#[test]
fn a_target_out_of_reach_stops_at_the_watermark_and_gives_way_to_allocations() {
    for deflate_on_oom in [true, false] {
        let options = Options { size: 64 * MIB, ..Options::default() };
        let machine =
            Machine::new(options, OfferedFeatures { deflate_on_oom, ..OfferedFeatures::default() })
                .unwrap();
        let pages = pages(&machine, Settings::DEFAULT);
        let mut kernel = Kernel::new(&machine, &pages, machine.transport(), Config::default());
        machine.control.set_target(1 << 40);
        kernel.run_until(|kernel| kernel.now > Duration::from_secs(5));
        assert_eq!(pages.counts().free, Settings::DEFAULT.watermark);

        // Time stands still, so the balloon does not grow back in between.
        let mut wait = || {
            kernel.driver.poll(kernel.now).unwrap();
            std::thread::yield_now();
        };
        let taken =
            std::iter::from_fn(|| pages.allocate_or_wait(Order::PAGE, Usage::Pinned, &mut wait))
                .count();
        assert_eq!(taken, if deflate_on_oom { pages.counts().total } else { 1024 } as usize);
    }
}

#[test]
fn an_allocation_waits_for_blocks_that_are_being_reported() {
    let machine = Machine::with_defaults(128 * MIB).unwrap();
    let pages = pages(&machine, Settings::DEFAULT);
    let mut kernel = Kernel::new(&machine, &pages, machine.transport(), Config::default());
    machine.mmio.pause();
    kernel.run_until(|kernel| kernel.pages.counts().reporting > 0);
    while pages.allocate(Order::MAX, Usage::Pinned).is_ok() {}
    assert_eq!(pages.allocate(Order::MAX, Usage::Pinned), Err(AllocError::WouldBlock));
    machine.mmio.resume();
    assert!(pages.allocate_or_wait(Order::MAX, Usage::Pinned, || kernel.step().unwrap()).is_some());
}

#[test]
fn statistics_mix_the_allocators_figures_with_the_kernels() {
    let machine = Machine::with_defaults(64 * MIB).unwrap();
    let pages = pages(&machine, Settings::DEFAULT);
    let mut kernel = Kernel::new(&machine, &pages, machine.transport(), Config::default());
    kernel.driver.set_statistic(Statistic::DirectReclaimed, 0);
    kernel.step().unwrap();
    pages.allocate(Order::MAX, Usage::Pinned).unwrap();
    kernel.driver.set_statistic(Statistic::DirectReclaimed, 7);
    let latest = || machine.control.statistics(Duration::ZERO, Duration::ZERO);
    kernel
        .run_until(|_| latest().is_some_and(|figures| figures.get(Tag::DirectReclaim) == Some(7)));
    let figures = machine.control.statistics(TIMEOUT, TIMEOUT).unwrap();
    let figures = [Tag::TotalMemory, Tag::FreeMemory, Tag::DiskCaches].map(|tag| figures.get(tag));
    assert_eq!(figures, [Some(62 * MIB), Some(58 * MIB), None]);
}

#[test]
fn poison_survives_reports_and_the_balloon() {
    let machine = Machine::with_defaults(128 * MIB).unwrap();
    let memory = machine.ram.memory();
    let start = GuestAddress(2 * MIB);
    let mut poisoned = vec![0xa5; 126 << 20];
    memory.write_slice(&poisoned, start).unwrap();
    let pages = pages(&machine, Settings::DEFAULT);
    let mut config = Config::default();
    config.poison = Some(0xa5a5_a5a5);
    let mut kernel = Kernel::new(&machine, &pages, machine.transport(), config);
    assert_ne!(machine.control.driver_features().unwrap() & feature::PAGE_POISON, 0);
    kernel.report_everything();
    kernel.resize(4096);
    kernel.run_until(|_| machine.ram.residency().unwrap().resident == 112 * MIB);
    kernel.resize(2048);
    kernel.driver.reset().unwrap();
    memory.read_slice(&mut poisoned, start).unwrap();
    assert!(poisoned.iter().all(|&byte| byte == 0xa5));
}

#[test]
fn a_trickle_of_small_allocations_does_not_delay_a_report() {
    let machine = Machine::with_defaults(256 * MIB).unwrap();
    let pages = pages(&machine, Settings::DEFAULT);
    pages.allocate(Order::PAGE, Usage::Pinned).unwrap();
    let mut kernel = Kernel::new(&machine, &pages, machine.transport(), Config::default());
    while kernel.driver.reported_pages() == 0 {
        pages.free(pages.allocate(Order::PAGE, Usage::Pinned).unwrap()).unwrap();
        kernel.step().unwrap();
    }
    assert_eq!(kernel.now, Duration::from_millis(50));
}

#[test]
fn allocate_deflates_unlike_try_allocate_and_a_slow_deflation_is_not_undone_at_once() {
    let machine = Machine::with_defaults(64 * MIB).unwrap();
    let pages = pages(&machine, Settings::DEFAULT);
    pages.set_watermark(0);
    let mut kernel = Kernel::new(&machine, &pages, machine.transport(), Config::default());
    kernel.resize(pages.counts().total);
    assert_eq!(kernel.driver.target_pages(), pages.counts().total);
    assert!(pages.try_allocate(Order::PAGEBLOCK, Usage::Pinned).is_none() && !pages.needs_poll());

    assert_eq!(pages.allocate(Order::PAGEBLOCK, Usage::Pinned), Err(AllocError::WouldBlock));
    while pages.counts().free == 0 {
        kernel.now += Duration::from_secs(2);
        kernel.driver.poll(kernel.now).unwrap();
        // A pause makes the device complete the requests that are queued.
        machine.mmio.pause();
        machine.mmio.resume();
    }
    kernel.driver.poll(kernel.now).unwrap();
    assert!(pages.try_allocate(Order::PAGEBLOCK, Usage::Pinned).is_some());
}
