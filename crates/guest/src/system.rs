//! An allocator and a balloon driver, kept running between the steps of a workload.

use core::fmt;
use core::time::Duration;

use ebb_guest_driver::{
    Allocator, Balloon, Block, Config, Frame, FreeError, Order, PAGE_SIZE, Usage,
};
use ebb_units::Size;
use virtio_drivers::Hal;
use virtio_drivers::transport::Transport;

use crate::Spec;

/// The guest's allocator.
pub type Pages<'m> = Allocator<'m, spin::Mutex<()>>;

/// The services that the workloads need from the kernel or process that runs them.
pub trait Platform {
    /// Provides DMA memory for the virtqueues.
    type Hal: Hal;
    /// The virtio transport of the balloon device.
    type Transport: Transport;

    /// The time since some fixed moment.
    fn now(&self) -> Duration;
    /// Sleeps until `deadline` or an interrupt. It may return sooner.
    fn wait_for_interrupt(&self, deadline: Option<Duration>);
    /// Whether the device may have interrupted since the last call.
    fn take_interrupt(&self) -> bool;
    /// Writes a line to the console.
    fn print(&self, line: fmt::Arguments<'_>);
    /// Takes a byte from the console, if there is a console and one is waiting.
    fn read_console(&self) -> Option<u8> {
        None
    }
}

/// How often the console is polled for a cue. Each poll causes a VM exit.
const CUE_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Why a workload failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages are the documentation")]
pub enum Failure {
    #[error("wrong page: frame {frame} holds {found:#x}, but {written:#x} was written")]
    WrongPage { frame: Frame, found: u64, written: u64 },
    #[error("out of memory; give the guest more, or the workload a smaller size")]
    OutOfMemory,
    #[error("the allocator refused a block of its own: {0}")]
    Free(#[from] FreeError),
    #[error("this workload needs a virtual machine")]
    NeedsKernel,
}

/// The runtime of a workload: the platform, the allocator and the balloon driver.
pub struct System<'a, 'm, P: Platform> {
    pub(crate) platform: P,
    pub(crate) pages: &'a Pages<'m>,
    balloon: Option<Balloon<'a, 'm, spin::Mutex<()>, P::Hal, P::Transport>>,
    direct_map: usize,
    /// The deadline that the driver's last poll returned.
    poll_at: Option<Duration>,
    next_cue_poll: Duration,
}

impl<'a, 'm, P: Platform> System<'a, 'm, P> {
    /// Starts the driver. With no device, or one that fails, the workloads run without it.
    ///
    /// # Safety
    ///
    /// As for [`Balloon::new`].
    pub unsafe fn new(
        platform: P,
        pages: &'a Pages<'m>,
        direct_map: usize,
        device: Option<P::Transport>,
        config: Config,
    ) -> Self {
        // SAFETY: the caller upholds the requirements of `Balloon::new`.
        let balloon =
            device.map(|device| unsafe { Balloon::new(device, pages, direct_map, config) });
        let balloon = balloon.and_then(|balloon| {
            balloon.inspect_err(|error| platform.print(format_args!("balloon: {error}"))).ok()
        });
        let reporting =
            if balloon.as_ref().is_some_and(Balloon::is_reporting) { "on" } else { "off" };
        let total = size_of_pages(pages.counts().total);
        platform.print(format_args!("guest: {total} to allocate, free page reporting {reporting}"));
        Self {
            platform,
            pages,
            balloon,
            direct_map,
            poll_at: Some(Duration::ZERO),
            next_cue_poll: Duration::ZERO,
        }
    }

    /// Polls the driver if it has work to do. Workloads call this at least once per 2 MiB of work.
    pub(crate) fn poll_driver(&mut self) {
        let Some(balloon) = &mut self.balloon else {
            self.poll_at = None;
            return;
        };
        let now = self.platform.now();
        let interrupted = self.platform.take_interrupt();
        if interrupted {
            balloon.ack_interrupt();
        }
        if interrupted || self.poll_at.is_some_and(|due| now >= due) || self.pages.needs_poll() {
            self.poll_at = balloon.poll(now).unwrap_or_else(|error| {
                self.platform.print(format_args!("balloon: {error}"));
                None
            });
        }
    }

    /// Polls the driver, and then sleeps until an interrupt, the driver's next deadline or
    /// `deadline`.
    fn wait(&mut self, deadline: Option<Duration>) {
        self.poll_driver();
        let wake = self.poll_at.into_iter().chain(deadline).min();
        if wake.is_none_or(|wake| wake > self.platform.now()) {
            self.platform.wait_for_interrupt(wake);
        }
    }

    pub(crate) fn sleep(&mut self, time: Duration) {
        let deadline = self.platform.now() + time;
        while self.platform.now() < deadline {
            self.wait(Some(deadline));
        }
    }

    /// Whether a cue, which is a newline on the console, has arrived.
    pub(crate) fn take_cue(&mut self) -> bool {
        let now = self.platform.now();
        if now < self.next_cue_poll {
            return false;
        }
        self.next_cue_poll = now + CUE_POLL_INTERVAL;
        core::iter::from_fn(|| self.platform.read_console()).any(|byte| byte == b'\n')
    }

    /// Waits between phases: for `time`, or until the next cue if `spec.cue` is set.
    pub(crate) fn wait_between_phases(&mut self, spec: &Spec, time: Duration) {
        if !spec.cue {
            return self.sleep(time);
        }
        while !self.take_cue() {
            self.sleep(CUE_POLL_INTERVAL);
        }
    }

    pub(crate) fn allocate(&mut self, order: Order, usage: Usage) -> Result<Block, Failure> {
        let pages = self.pages;
        // The poll in `wait` may itself free the memory, so the sleep after it is kept short.
        let wait = || self.wait(Some(self.platform.now() + Duration::from_millis(1)));
        pages.allocate_or_wait(order, usage, wait).ok_or(Failure::OutOfMemory)
    }

    /// The address of a frame in the direct map.
    pub(crate) fn pointer<T>(&self, frame: Frame) -> *mut T {
        core::ptr::with_exposed_provenance_mut(self.direct_map + frame.0 as usize * PAGE_SIZE)
    }

    pub(crate) fn reported(&self) -> u64 {
        self.balloon.as_ref().map_or(0, Balloon::reported_pages)
    }
}

pub(crate) fn size_of_pages(pages: u32) -> Size {
    Size(Frame(pages).address())
}
