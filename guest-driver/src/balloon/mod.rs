//! The virtio-balloon driver.

mod guest;
mod pacing;
mod queue;
mod reporter;
mod resizer;
mod session;
mod statistics;

use core::time::Duration;

use lock_api::RawMutex;
use virtio_drivers::Hal;
use virtio_drivers::transport::{DeviceStatus, DeviceType, InterruptStatus, Transport};

use self::guest::Guest;
pub use self::pacing::Pacing;
use self::session::Session;
pub use self::statistics::Statistic;
use self::statistics::Statistics;
use crate::Allocator;

/// How a [`Balloon`] behaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Config {
    /// When free blocks are reported, or `None` for never. The default is [`Pacing::Adaptive`].
    pub reporting: Option<Pacing>,
    /// The value that the kernel fills free pages with, if it poisons them. Reported pages then
    /// keep that value, and the driver writes it to deflated pages. Reporting stays off if the
    /// device does not offer `PAGE_POISON`.
    pub poison: Option<u32>,
    /// How long the device may take to complete a request. The default is 30 s.
    pub timeout: Duration,
}

impl Default for Config {
    fn default() -> Self {
        Self { reporting: Some(Pacing::Adaptive), poison: None, timeout: Duration::from_secs(30) }
    }
}

/// What went wrong with the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DeviceError {
    /// The transport belongs to another type of device.
    #[error("the device is not a balloon, but of type {0:?}")]
    NotABalloon(DeviceType),
    /// The device refused features that it had offered.
    #[error("the device refused the features that it offered")]
    FeaturesRefused,
    /// The device did not complete a request within [`Config::timeout`].
    #[error("the device did not answer in time")]
    NoAnswer,
    /// The used ring contains a request that the driver did not submit.
    #[error("the device answered a request that was never made")]
    WrongAnswer,
    /// The device has set `DEVICE_NEEDS_RESET`.
    #[error("the device asks to be reset")]
    NeedsReset,
    /// The device ignored a reset. It may still discard the pages that it holds, so they stay out
    /// of the allocator until a later [`Balloon::reset`] succeeds.
    #[error("the device ignored a reset")]
    ResetIgnored,
    /// A queue or the configuration space could not be used.
    #[error(transparent)]
    Virtio(#[from] virtio_drivers::Error),
}

/// The driver. It never blocks: the kernel calls [`poll`](Self::poll), and sleeps in between.
///
/// An allocator has at most one driver at a time. Dropping the driver resets the device and returns
/// all its pages to the allocator. If the device ignores the reset, those pages are lost
/// permanently.
pub struct Balloon<'a, 'm, R: RawMutex, H: Hal, T: Transport> {
    guest: Guest<'a, 'm, R>,
    transport: T,
    /// Kept after a failure only if the device ignored the reset, and so may still use its
    /// virtqueues.
    session: Option<Session<H>>,
    running: bool,
    config_changed: bool,
    statistics: Statistics,
    reported: u64,
}

impl<'a, 'm, R: RawMutex, H: Hal, T: Transport> Balloon<'a, 'm, R, H, T> {
    /// Starts the device.
    ///
    /// # Safety
    ///
    /// Every frame that `allocator` has or is later given must be RAM, mapped writable at
    /// `direct_map` plus its physical address, and unused while it is free. [`Hal::share`] must
    /// return the physical address of such memory, not that of a bounce buffer. No other `Balloon`
    /// may be using `allocator`.
    pub unsafe fn new(
        transport: T,
        allocator: &'a Allocator<'m, R>,
        direct_map: usize,
        config: Config,
    ) -> Result<Self, DeviceError> {
        if !is_balloon(&transport) {
            return Err(DeviceError::NotABalloon(transport.device_type()));
        }
        let mut balloon = Self {
            guest: Guest { allocator, config, direct_map },
            transport,
            session: None,
            running: false,
            config_changed: false,
            statistics: Statistics::default(),
            reported: 0,
        };
        balloon.reset()?;
        Ok(balloon)
    }

    /// Acknowledges the device's interrupt. Call [`poll`](Self::poll) afterwards.
    ///
    /// This is how the driver learns of a new target, so a kernel that does not use interrupts
    /// calls it from time to time.
    pub fn ack_interrupt(&mut self) {
        // An interrupt status bit that is set between the read and the acknowledgement keeps the
        // IRQ asserted, and produces no new edge. So read until the status is empty. The bound
        // protects against a misbehaving device.
        for _ in 0..8 {
            let causes = self.transport.ack_interrupt();
            if causes.is_empty() {
                break;
            }
            self.config_changed |= causes.contains(InterruptStatus::DEVICE_CONFIGURATION_INTERRUPT);
        }
    }

    /// Does any pending work, and returns the deadline for the next call, if there is one. The
    /// deadline may be `now`. Call it earlier after an interrupt, and when
    /// [`Allocator::needs_poll`] is true. `now` is the time since any fixed moment.
    ///
    /// After an error the device has been reset and the allocator has its pages back, unless the
    /// error is [`DeviceError::ResetIgnored`]. The driver then stays stopped until
    /// [`reset`](Self::reset).
    pub fn poll(&mut self, now: Duration) -> Result<Option<Duration>, DeviceError> {
        self.step(now).or_else(|error| self.stop().and(Err(error)))
    }

    /// Resets the device, gives the allocator all its pages back, and starts afresh.
    pub fn reset(&mut self) -> Result<(), DeviceError> {
        self.stop()?;
        let session = Session::open(&mut self.transport, &self.guest.config);
        let session = session.inspect_err(|_| self.transport.set_status(DeviceStatus::FAILED))?;
        self.guest.allocator.lock().set_deflates_on_oom(session.deflates_on_oom);
        self.session = Some(session);
        self.running = true;
        self.config_changed = true;
        Ok(())
    }

    /// Sets a value that is sent whenever the host asks for statistics. A device may expect the
    /// same set of statistics every time, so set each one before the first [`poll`](Self::poll).
    pub fn set_statistic(&mut self, statistic: Statistic, value: u64) {
        self.statistics.set(statistic, value);
    }

    /// Whether the driver is running and has negotiated free page reporting.
    pub fn is_reporting(&self) -> bool {
        self.running && self.session.as_ref().is_some_and(|session| session.reporter.is_some())
    }

    /// Pages that the host wants in the balloon, as last read.
    pub fn target_pages(&self) -> u32 {
        self.session.as_ref().map_or(0, |session| session.resizer.target())
    }

    /// The total number of pages in the reports that the device has completed.
    pub fn reported_pages(&self) -> u64 {
        self.reported
    }

    fn step(&mut self, now: Duration) -> Result<Option<Duration>, DeviceError> {
        let oom_order = self.guest.allocator.lock().begin_poll();
        let Some(session) = self.session.as_mut().filter(|_| self.running) else {
            return Ok(None);
        };
        let guest = &self.guest;
        let transport = &mut self.transport;
        if core::mem::take(&mut self.config_changed) {
            if transport.get_status().contains(DeviceStatus::DEVICE_NEEDS_RESET) {
                return Err(DeviceError::NeedsReset);
            }
            session.resizer.read_target(transport)?;
        }

        let resize = session.resizer.poll(guest, transport, now, oom_order)?;
        let report = match &mut session.reporter {
            Some(reporter) => reporter.poll(guest, transport, now, &mut self.reported)?,
            None => None,
        };
        // The device holds the statistics buffer until it wants new values, so there is no
        // deadline.
        if let Some(queue) = &mut session.statistics
            && queue.is_free(now)?
        {
            queue.send(transport, self.statistics.records(guest.allocator.counts()), None)?;
        }
        Ok(earliest([resize, report]))
    }

    /// Resets the device, and returns its pages to the allocator if the reset took effect.
    fn stop(&mut self) -> Result<(), DeviceError> {
        self.running = false;
        self.transport.set_status(DeviceStatus::empty());
        // A device may finish its reset after the write has returned.
        let is_reset = (0..1000).any(|_| self.transport.get_status().is_empty());
        let mut buddy = self.guest.allocator.lock();
        buddy.set_deflates_on_oom(false);
        buddy.set_device_lost(!is_reset);
        drop(buddy);
        if !is_reset {
            return Err(DeviceError::ResetIgnored);
        }
        if let Some(session) = self.session.take() {
            session.resizer.release_pages(&self.guest);
            if let Some(reporter) = session.reporter {
                reporter.release_pages(&self.guest);
            }
        }
        Ok(())
    }
}

impl<R: RawMutex, H: Hal, T: Transport> Drop for Balloon<'_, '_, R, H, T> {
    fn drop(&mut self) {
        if self.stop().is_err() {
            // The device may still write to its rings, so they can never be reused.
            core::mem::forget(self.session.take());
            self.guest.allocator.lock().leak_isolated_pages();
        }
    }
}

/// Whether a transport belongs to a balloon device, for which virtio-drivers has two device types.
pub fn is_balloon(transport: &impl Transport) -> bool {
    matches!(transport.device_type(), DeviceType::MemoryBalloon | DeviceType::MemoryBallooning)
}

fn earliest<const N: usize>(times: [Option<Duration>; N]) -> Option<Duration> {
    times.into_iter().flatten().min()
}
