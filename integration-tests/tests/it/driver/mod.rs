//! guest-driver against the real device, against devices that misbehave, and against QEMU's.

mod faulty;
mod paired;
mod qemu;
mod threads;

use std::time::{Duration, Instant};

use ebb_guest_driver::{Allocator, Balloon, Config, DeviceError, Settings, metadata_bytes};
use ebb_integration_tests::TIMEOUT;
use ebb_loopback::{Hal, Machine};
use virtio_drivers::transport::Transport;

type Pages = Allocator<'static, parking_lot::RawMutex>;
type Driver<'a, T> = Balloon<'a, 'static, parking_lot::RawMutex, Hal, T>;

/// An allocator with all of a machine's free RAM.
fn pages(machine: &Machine, settings: Settings) -> Pages {
    let pages = Pages::new(settings);
    pages.add_region(machine.frames(), vec![0; metadata_bytes(machine.frames())].leak()).unwrap();
    pages
}

/// A driver on a simulated clock. The clock jumps to the driver's next deadline, unless that is the
/// timeout of a request in flight.
struct Kernel<'a, T: Transport> {
    machine: &'a Machine,
    pages: &'a Pages,
    driver: Driver<'a, T>,
    now: Duration,
}

impl<'a, T: Transport> Kernel<'a, T> {
    fn new(machine: &'a Machine, pages: &'a Pages, transport: T, config: Config) -> Self {
        // SAFETY: the allocator has only this machine's frames, and each test makes one driver at a
        // time.
        let driver =
            unsafe { Driver::new(transport, pages, machine.direct_map(), config) }.unwrap();
        Self { machine, pages, driver, now: Duration::ZERO }
    }

    fn step(&mut self) -> Result<(), DeviceError> {
        self.driver.ack_interrupt();
        match self.driver.poll(self.now)? {
            Some(due) if due < self.now + Config::default().timeout / 2 => self.now = due,
            _ => self.machine.wait(Some(Instant::now() + Duration::from_millis(5))),
        }
        Ok(())
    }

    #[track_caller]
    fn run_until(&mut self, is_done: impl Fn(&Self) -> bool) {
        let started = Instant::now();
        while !is_done(self) {
            assert!(started.elapsed() < TIMEOUT / 4, "stuck at {:?}", self.pages.counts());
            self.step().unwrap();
        }
    }

    #[track_caller]
    fn report_everything(&mut self) {
        self.run_until(|kernel| {
            kernel.pages.counts().reportable + kernel.pages.counts().reporting == 0
        });
    }

    #[track_caller]
    fn resize(&mut self, pages: u32) {
        self.machine.control.set_target(u64::from(pages) * 4096);
        self.run_until(|kernel| {
            kernel.pages.counts().ballooned == pages
                && kernel.machine.control.actual() == u64::from(pages) * 4096
        });
    }
}
