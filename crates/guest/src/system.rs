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

/// What the workloads need of whatever they run on.
pub trait Platform {
    /// DMA memory.
    type Hal: Hal;
    /// The way to the balloon device.
    type Transport: Transport;

    /// The time since some fixed moment.
    fn now(&self) -> Duration;
    /// Rests until `deadline` or an interrupt. It may return sooner.
    fn rest(&self, deadline: Option<Duration>);
    /// Whether the device may have interrupted since the last call.
    fn take_interrupt(&self) -> bool;
    /// Writes a line to the console.
    fn print(&self, line: fmt::Arguments<'_>);
    /// Takes a byte from the console, if there is a console and one is waiting.
    fn read_console(&self) -> Option<u8> {
        None
    }
}

/// How often the console is looked at for a cue. Each look leaves the guest.
const CUE_PERIOD: Duration = Duration::from_millis(100);

/// Why a workload stopped short.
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

/// Everything under a workload.
pub struct System<'a, 'm, P: Platform> {
    pub(crate) platform: P,
    pub(crate) pages: &'a Pages<'m>,
    balloon: Option<Balloon<'a, 'm, spin::Mutex<()>, P::Hal, P::Transport>>,
    direct_map: usize,
    poll_at: Option<Duration>,
    look_for_cue_at: Duration,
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
        // SAFETY: the caller makes the same promises.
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
            look_for_cue_at: Duration::ZERO,
        }
    }

    /// Lets the driver run if it has reason to. Workloads call this at least once per 2 MiB of work.
    pub(crate) fn tend(&mut self) {
        let Some(balloon) = &mut self.balloon else {
            self.poll_at = None;
            return;
        };
        let (now, interrupted) = (self.platform.now(), self.platform.take_interrupt());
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

    /// Lets the driver run, and then rests until it or `deadline` needs the CPU.
    fn wait(&mut self, deadline: Option<Duration>) {
        self.tend();
        let wake = self.poll_at.into_iter().chain(deadline).min();
        if wake.is_none_or(|wake| wake > self.platform.now()) {
            self.platform.rest(wake);
        }
    }

    pub(crate) fn sleep(&mut self, time: Duration) {
        let deadline = self.platform.now() + time;
        while self.platform.now() < deadline {
            self.wait(Some(deadline));
        }
    }

    /// Whether the end of a line has come on the console.
    pub(crate) fn take_cue(&mut self) -> bool {
        let now = self.platform.now();
        if now < self.look_for_cue_at {
            return false;
        }
        self.look_for_cue_at = now + CUE_PERIOD;
        core::iter::from_fn(|| self.platform.read_console()).any(|byte| byte == b'\n')
    }

    /// Rests between phases: for `time`, or until the cue if the workload takes cues.
    pub(crate) fn interlude(&mut self, spec: &Spec, time: Duration) {
        if !spec.cue {
            return self.sleep(time);
        }
        while !self.take_cue() {
            self.sleep(CUE_PERIOD);
        }
    }

    pub(crate) fn allocate(&mut self, order: Order, usage: Usage) -> Result<Block, Failure> {
        let pages = self.pages;
        // The driver's own poll may be what frees the memory, so the rest after it is kept short.
        let wait = || self.wait(Some(self.platform.now() + Duration::from_millis(1)));
        pages.allocate_or_wait(order, usage, wait).ok_or(Failure::OutOfMemory)
    }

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
