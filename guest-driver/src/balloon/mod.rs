//! The virtio-balloon driver.

mod channel;
mod guest;
mod pacing;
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
    /// The value that the kernel fills free pages with, if it does. Reported pages then keep it, and
    /// the driver writes it to pages that leave the balloon. Reporting stays off with a device that
    /// cannot promise that.
    pub poison: Option<u32>,
    /// How long the device may take over one request. The default is 30 s.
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
    /// The transport leads to another kind of device.
    #[error("the device is not a balloon, but of type {0:?}")]
    NotABalloon(DeviceType),
    /// The device refused features that it had offered.
    #[error("the device refused the features that it offered")]
    FeaturesRefused,
    /// A request went unanswered for [`Config::timeout`].
    #[error("the device did not answer in time")]
    NoAnswer,
    /// The device answered a request that was never made.
    #[error("the device answered a request that was never made")]
    WrongAnswer,
    /// The device says that it has failed.
    #[error("the device asks to be reset")]
    NeedsReset,
    /// The device ignored a reset. It may still discard the pages that it has, so they stay out of
    /// the allocator until a later [`Balloon::reset`] succeeds.
    #[error("the device ignored a reset")]
    ResetIgnored,
    /// A queue or the configuration space could not be used.
    #[error(transparent)]
    Virtio(#[from] virtio_drivers::Error),
}

/// The driver. It never blocks: the kernel calls [`poll`](Self::poll), and sleeps in between.
///
/// An allocator has at most one driver at a time. Dropping it resets the device and gives the
/// allocator all its pages back. Those of a device that ignores the reset are lost for good.
pub struct Balloon<'a, 'm, R: RawMutex, H: Hal, T: Transport> {
    guest: Guest<'a, 'm, R>,
    transport: T,
    /// Kept after a failure only if the device would not let go of its queues.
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
        // A cause that is raised between reading and clearing the other keeps the line high, and
        // makes no new edge. Reading until nothing is left finds it; the bound is for a mad device.
        for _ in 0..8 {
            let causes = self.transport.ack_interrupt();
            if causes.is_empty() {
                break;
            }
            self.config_changed |= causes.contains(InterruptStatus::DEVICE_CONFIGURATION_INTERRUPT);
        }
    }

    /// Does what is due, and returns the time by which it wants to be called again, if any. That may
    /// be `now`. Call it sooner after an interrupt and when [`Allocator::needs_poll`] says so. `now`
    /// is the time since any fixed moment.
    ///
    /// After an error the device has been reset and the allocator has its pages back, unless the
    /// error is [`DeviceError::ResetIgnored`]. The driver then rests until [`reset`](Self::reset).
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
        (self.running, self.config_changed) = (true, true);
        Ok(())
    }

    /// Sets a figure that is sent whenever the host asks for statistics. A device may expect the
    /// same figures every time, so set each once before the first [`poll`](Self::poll).
    pub fn set_statistic(&mut self, statistic: Statistic, value: u64) {
        self.statistics.set(statistic, value);
    }

    /// Whether free blocks are being reported: the driver is running, and both sides want it.
    pub fn is_reporting(&self) -> bool {
        self.running && self.session.as_ref().is_some_and(|session| session.reporter.is_some())
    }

    /// Pages that the host wants in the balloon, as last read.
    pub fn target_pages(&self) -> u32 {
        self.session.as_ref().map_or(0, |session| session.resizer.target())
    }

    /// Pages that the device has acknowledged as reported, in all.
    pub fn reported_pages(&self) -> u64 {
        self.reported
    }

    fn step(&mut self, now: Duration) -> Result<Option<Duration>, DeviceError> {
        let starved = self.guest.allocator.lock().begin_poll();
        let Some(session) = self.session.as_mut().filter(|_| self.running) else {
            return Ok(None);
        };
        let (guest, transport) = (&self.guest, &mut self.transport);
        if core::mem::take(&mut self.config_changed) {
            if transport.get_status().contains(DeviceStatus::DEVICE_NEEDS_RESET) {
                return Err(DeviceError::NeedsReset);
            }
            session.resizer.read_target(transport)?;
        }

        let resize = session.resizer.poll(guest, transport, now, starved)?;
        let report = match &mut session.reporter {
            Some(reporter) => reporter.poll(guest, transport, now, &mut self.reported)?,
            None => None,
        };
        // The device keeps the last figures until it wants new ones, so there is no deadline.
        if let Some(mailbox) = &mut session.statistics
            && mailbox.is_free(now)?
        {
            mailbox.send(transport, self.statistics.records(guest.allocator.counts()), None)?;
        }
        Ok(earliest([resize, report]))
    }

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
            session.resizer.abandon(&self.guest);
            if let Some(reporter) = session.reporter {
                reporter.abandon(&self.guest);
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
            self.guest.allocator.lock().write_off_loans();
        }
    }
}

/// Whether a transport leads to a balloon, which virtio-drivers knows by two names.
pub fn is_balloon(transport: &impl Transport) -> bool {
    matches!(transport.device_type(), DeviceType::MemoryBalloon | DeviceType::MemoryBallooning)
}

fn earliest<const N: usize>(times: [Option<Duration>; N]) -> Option<Duration> {
    times.into_iter().flatten().min()
}
