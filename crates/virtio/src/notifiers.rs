//! The notifications between a driver and a device.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rustix::event::{EventfdFlags, eventfd};
use virtio_bindings::virtio_mmio::{VIRTIO_MMIO_INT_CONFIG, VIRTIO_MMIO_INT_VRING};

type IrqProbe = Box<dyn Fn() -> bool + Send + Sync>;

/// The eventfds for a device's queue notification (its kick) and for its interrupt. All of the
/// device's queues share one kick.
pub struct Notifiers {
    kick: OwnedFd,
    /// Wakes the device's thread on the host's behalf. This is separate from `kick`, because only a
    /// kick proves that the driver is alive.
    pub(crate) wakeup: OwnedFd,
    interrupt: OwnedFd,
    irq_probe: OnceLock<IrqProbe>,
    config_interrupt: Mutex<ConfigInterrupt>,
    /// The `InterruptStatus` register.
    pub(crate) interrupt_status: AtomicU32,
    /// The `ConfigGeneration` register.
    pub(crate) config_generation: AtomicU32,
    /// The `DEVICE_NEEDS_RESET` bit of the `Status` register.
    pub(crate) needs_reset: AtomicBool,
}

/// A driver is told of configuration changes only once it has set `DRIVER_OK`.
#[derive(PartialEq)]
enum ConfigInterrupt {
    /// The driver is not ready, and the configuration has not changed.
    Disabled,
    /// The driver is not ready, and will be interrupted once it is.
    Deferred,
    /// The driver is ready.
    Enabled,
}

impl Notifiers {
    /// Creates the eventfds.
    pub fn new() -> io::Result<Arc<Self>> {
        let event = || eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        Ok(Arc::new(Self {
            kick: event()?,
            wakeup: event()?,
            interrupt: event()?,
            irq_probe: OnceLock::new(),
            config_interrupt: Mutex::new(ConfigInterrupt::Disabled),
            interrupt_status: AtomicU32::new(0),
            config_generation: AtomicU32::new(0),
            needs_reset: AtomicBool::new(false),
        }))
    }

    /// The eventfd that the driver's queue notifications go to.
    pub fn kick_fd(&self) -> BorrowedFd<'_> {
        self.kick.as_fd()
    }

    /// The eventfd that interrupts the driver.
    pub fn interrupt_fd(&self) -> BorrowedFd<'_> {
        self.interrupt.as_fd()
    }

    /// Sets the function that says whether the guest has the device's IRQ unmasked. Only the first
    /// call has an effect.
    ///
    /// Linux 6.1 does not reset virtio-mmio devices before a kexec, and the next kernel reuses the
    /// memory of their rings and of the balloon. It does mask every IRQ. So while an IRQ that the
    /// driver once used is masked, the device touches guest memory only when the driver kicks it.
    pub fn set_irq_probe(&self, is_unmasked: impl Fn() -> bool + Send + Sync + 'static) {
        let _ = self.irq_probe.set(Box::new(is_unmasked));
    }

    pub(crate) fn is_irq_unmasked(&self) -> bool {
        self.irq_probe.get().is_some_and(|is_unmasked| is_unmasked())
    }

    pub(crate) fn kick(&self) {
        signal(&self.kick);
    }

    /// Wakes the device's thread on the host's behalf.
    pub fn wake(&self) {
        signal(&self.wakeup);
    }

    /// Tells the driver that the configuration space has changed, now or when it is ready.
    pub fn config_changed(&self) {
        self.config_generation.fetch_add(1, SeqCst);
        match &mut *self.config_interrupt.lock() {
            ConfigInterrupt::Enabled => self.raise(VIRTIO_MMIO_INT_CONFIG),
            state => *state = ConfigInterrupt::Deferred,
        }
    }

    /// Enables configuration interrupts, and raises one if it was deferred.
    pub(crate) fn driver_ready(&self) {
        let state = &mut *self.config_interrupt.lock();
        if std::mem::replace(state, ConfigInterrupt::Enabled) == ConfigInterrupt::Deferred {
            self.raise(VIRTIO_MMIO_INT_CONFIG);
        }
    }

    pub(crate) fn reset(&self) {
        *self.config_interrupt.lock() = ConfigInterrupt::Disabled;
        self.needs_reset.store(false, SeqCst);
        self.interrupt_status.store(0, SeqCst);
    }

    pub(crate) fn signal_used_queue(&self) {
        self.raise(VIRTIO_MMIO_INT_VRING);
    }

    /// Sets the `cause` bits in `InterruptStatus`, and interrupts the driver.
    pub(crate) fn raise(&self, cause: u32) {
        self.interrupt_status.fetch_or(cause, SeqCst);
        signal(&self.interrupt);
    }
}

fn signal(event: &OwnedFd) {
    // This fails only when the counter is full, and then the reader is awake anyway.
    let _ = rustix::io::write(event, &1u64.to_ne_bytes());
}

/// Clears an eventfd, and returns whether it had been signalled.
pub(crate) fn take_signal(event: impl AsFd) -> bool {
    rustix::io::read(event, &mut [0; 8]).is_ok()
}
