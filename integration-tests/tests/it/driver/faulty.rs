//! Devices that complete requests late, wrongly or never. Each is the real device, behind a
//! transport that injects faults.

use std::cell::Cell;
use std::time::Duration;

use ebb_balloon::feature;
use ebb_guest_driver::{AllocError, Config, DeviceError, Order, Settings, Usage};
use ebb_integration_tests::{MIB, eventually};
use ebb_loopback::Machine;
use virtio_drivers::transport::{DeviceStatus, DeviceType, InterruptStatus, Transport};
use virtio_drivers::{PhysAddr, Result};
use vm_memory::{Bytes, GuestAddress};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Kernel, Pages, pages};

/// The faults to inject, and the addresses of the rings, for tests that corrupt them.
#[derive(Default)]
struct Faults {
    ignores_resets: Cell<bool>,
    hidden_features: u64,
    used_rings: [Cell<u64>; 5],
    avail_rings: [Cell<u64>; 5],
}

struct FaultyTransport<'a>(ebb_loopback::Transport, &'a Faults);

macro_rules! forward {
    ($(fn $name:ident($($this:ident)? & self $(, $argument:ident: $kind:ty)*) $(-> $result:ty)?;)*) => {
        $(forward!(@one $($this)? $name($($argument: $kind),*) $(-> $result)?);)*
    };
    (@one mutable $name:ident($($argument:ident: $kind:ty),*) $(-> $result:ty)?) => {
        fn $name(&mut self $(, $argument: $kind)*) $(-> $result)? { self.0.$name($($argument),*) }
    };
    (@one $name:ident() -> $result:ty) => {
        fn $name(&self) -> $result { self.0.$name() }
    };
}

impl Transport for FaultyTransport<'_> {
    forward! {
        fn device_type(&self) -> DeviceType;
        fn get_status(&self) -> DeviceStatus;
        fn requires_legacy_layout(&self) -> bool;
        fn read_config_generation(&self) -> u32;
        fn write_driver_features(mutable &self, features: u64);
        fn max_queue_size(mutable &self, queue: u16) -> u32;
        fn notify(mutable &self, queue: u16);
        fn set_guest_page_size(mutable &self, size: u32);
        fn queue_unset(mutable &self, queue: u16);
        fn queue_used(mutable &self, queue: u16) -> bool;
        fn ack_interrupt(mutable &self) -> InterruptStatus;
    }

    fn read_device_features(&mut self) -> u64 {
        self.0.read_device_features() & !self.1.hidden_features
    }

    fn set_status(&mut self, status: DeviceStatus) {
        if !(status.is_empty() && self.1.ignores_resets.get()) {
            self.0.set_status(status);
        }
    }

    fn queue_set(
        &mut self,
        queue: u16,
        size: u32,
        table: PhysAddr,
        avail: PhysAddr,
        used: PhysAddr,
    ) {
        self.1.avail_rings[usize::from(queue)].set(avail);
        self.1.used_rings[usize::from(queue)].set(used);
        self.0.queue_set(queue, size, table, avail, used);
    }

    fn read_config_space<T: FromBytes + IntoBytes>(&self, offset: usize) -> Result<T> {
        self.0.read_config_space(offset)
    }

    fn write_config_space<T: IntoBytes + Immutable>(
        &mut self,
        offset: usize,
        value: T,
    ) -> Result<()> {
        self.0.write_config_space(offset, value)
    }
}

/// Runs `test` with 1,000 pages in the balloon, and with a report and an inflation in flight to a
/// paused device.
fn with_requests_in_flight(test: impl FnOnce(&mut Kernel<'_, FaultyTransport<'_>>, &Faults)) {
    let machine = Machine::with_defaults(256 * MIB).unwrap();
    let faults = Faults::default();
    let pages = pages(&machine, Settings::DEFAULT);
    let mut kernel = Kernel::new(
        &machine,
        &pages,
        FaultyTransport(machine.transport(), &faults),
        Config::default(),
    );
    kernel.resize(1000);
    kernel.report_everything();
    machine.mmio.pause();
    machine.control.set_target(8 * MIB);
    pages.free(pages.allocate(Order::MAX, Usage::Pinned).unwrap()).unwrap();
    kernel.run_until(|kernel| {
        kernel.pages.counts().reporting > 0 && kernel.pages.counts().ballooned > 1000
    });
    test(&mut kernel, &faults);
}

fn all_pages_are_free(pages: &Pages) -> bool {
    pages.counts().free == pages.counts().total
}

#[track_caller]
fn recovers(kernel: &mut Kernel<'_, FaultyTransport<'_>>) {
    assert!(all_pages_are_free(kernel.pages) && !kernel.driver.is_reporting());
    assert_eq!(kernel.driver.poll(kernel.now), Ok(None));
    kernel.machine.mmio.resume();
    kernel.driver.reset().unwrap();
    kernel.resize(3000);
    kernel.report_everything();
}

#[test]
fn a_late_completion_counts_if_it_is_in_the_used_ring_at_the_next_poll() {
    with_requests_in_flight(|kernel, _| {
        assert!(kernel.driver.poll(kernel.now + Duration::from_secs(29)).is_ok());
        kernel.machine.mmio.resume();
        kernel.machine.mmio.pause();
        kernel.machine.mmio.resume();
        kernel.now += Duration::from_secs(3600);
        kernel.resize(2048);
        kernel.report_everything();
    });
}

#[test]
fn a_device_that_never_answers_is_reset_and_loses_its_pages() {
    with_requests_in_flight(|kernel, _| {
        kernel.now += Duration::from_secs(31);
        assert_eq!(kernel.step(), Err(DeviceError::NoAnswer));
        assert!(kernel.pages.counts().reportable > 0, "the unanswered blocks are not marked");
        recovers(kernel);
    });
}

#[test]
fn a_completion_of_no_request_is_an_error() {
    for queue in [0, 2, 4] {
        with_requests_in_flight(|kernel, faults| {
            let memory = kernel.machine.ram.memory();
            let used = faults.used_rings[queue].get();
            memory.write_slice(&[0xee; 300], GuestAddress(used + 2)).unwrap();
            assert_eq!(kernel.step(), Err(DeviceError::WrongAnswer));
            recovers(kernel);
        });
    }
}

#[test]
fn a_device_that_asks_for_a_reset_gets_one() {
    with_requests_in_flight(|kernel, faults| {
        let index = GuestAddress(faults.avail_rings[1].get() + 2);
        kernel.machine.ram.memory().write_obj(999u16, index).unwrap();
        kernel.machine.mmio.resume();
        let error = eventually("an error", || kernel.step().err(), Option::is_some);
        assert_eq!(error, Some(DeviceError::NeedsReset));
        recovers(kernel);
    });
}

#[test]
fn a_device_that_ignores_a_reset_keeps_its_pages_and_nobody_waits_for_them() {
    with_requests_in_flight(|kernel, faults| {
        faults.ignores_resets.set(true);
        kernel.now += Duration::from_secs(31);
        let before = kernel.pages.counts();
        assert_eq!(kernel.step(), Err(DeviceError::ResetIgnored));
        assert_eq!(kernel.pages.counts(), before);

        let pages = kernel.pages;
        let taken: Vec<_> =
            std::iter::from_fn(|| pages.allocate(Order::MAX, Usage::Pinned).ok()).collect();
        assert_eq!(pages.allocate(Order::MAX, Usage::Pinned), Err(AllocError::OutOfMemory));
        taken.into_iter().for_each(|block| pages.free(block).unwrap());
        faults.ignores_resets.set(false);
        kernel.driver.reset().unwrap();
        assert!(all_pages_are_free(pages));
    });
}

#[test]
fn reporting_stays_off_if_the_device_would_wipe_the_poison() {
    let machine = Machine::with_defaults(64 * MIB).unwrap();
    let faults = Faults { hidden_features: feature::PAGE_POISON, ..Faults::default() };
    let pages = pages(&machine, Settings::DEFAULT);
    for (poison, reports) in [(None, true), (Some(0), false)] {
        let mut config = Config::default();
        config.poison = poison;
        let kernel =
            Kernel::new(&machine, &pages, FaultyTransport(machine.transport(), &faults), config);
        assert_eq!(kernel.driver.is_reporting(), reports);
    }
}

#[test]
fn a_new_driver_starts_clean_after_one_was_dropped_with_its_pages_lost() {
    let machine = Machine::with_defaults(128 * MIB).unwrap();
    let faults = Faults::default();
    let pages = pages(&machine, Settings::DEFAULT);
    let total = pages.counts().total;
    let mut kernel = Kernel::new(
        &machine,
        &pages,
        FaultyTransport(machine.transport(), &faults),
        Config::default(),
    );
    kernel.resize(1000);
    kernel.report_everything();
    faults.ignores_resets.set(true);
    drop(kernel);
    assert!(all_pages_are_free(&pages) && pages.counts().total == total - 1000);

    let mut kernel = Kernel::new(&machine, &pages, machine.transport(), Config::default());
    kernel.resize(2000);
    kernel.resize(0);
}
