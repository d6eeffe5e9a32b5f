//! Saving a paused device's registers and queues, and restoring them.

use std::sync::atomic::Ordering::SeqCst;

use virtio_bindings::virtio_config::VIRTIO_CONFIG_S_DRIVER_OK;
use virtio_queue::QueueState;

use super::{Mmio, Registers};
use crate::{Device, Fault, Ring};

/// The state of a transport. The rings themselves are in guest RAM.
#[derive(Clone, Debug)]
pub struct MmioState {
    /// The `DeviceID` register, which gives the kind of device.
    pub device_id: u32,
    /// The `Status` register, without `DEVICE_NEEDS_RESET`.
    pub status: u32,
    /// The `DeviceFeaturesSel` register.
    pub device_features_select: u32,
    /// The `DriverFeaturesSel` register.
    pub driver_features_select: u32,
    /// The features that the driver has accepted.
    pub driver_features: u64,
    /// The `QueueSel` register.
    pub queue_select: u32,
    /// Each queue's addresses and positions. A restore takes the maximum size from the device.
    pub queues: Vec<QueueState>,
    /// The `InterruptStatus` register.
    pub interrupt_status: u32,
    /// The `ConfigGeneration` register.
    pub config_generation: u32,
    /// Whether a driver error has stopped the device until the next reset.
    pub needs_reset: bool,
    /// Whether the driver had its IRQ unmasked when it started the device.
    pub uses_irq: bool,
    /// See [`Mmio::has_had_driver`].
    pub has_had_driver: bool,
}

impl<D: Device + ?Sized> Mmio<D> {
    /// Reads the transport's state. The device and the vCPUs must be paused.
    pub fn state(&self) -> MmioState {
        let registers = self.registers.lock();
        let (queues, uses_irq) = self.worker.update(|state| {
            // The registers hold only a queue's configuration. An active ring also knows its
            // `next_avail` and `next_used`, so its state is preferred.
            let queues = registers.queues.iter().enumerate().map(|(index, &configured)| {
                state.rings.get(index).and_then(Ring::state).unwrap_or(configured)
            });
            (queues.collect(), state.uses_irq)
        });
        MmioState {
            device_id: self.description.id,
            status: registers.status,
            device_features_select: registers.device_features_select,
            driver_features_select: registers.driver_features_select,
            driver_features: registers.driver_features,
            queue_select: registers.queue_select,
            queues,
            interrupt_status: self.notifiers.interrupt_status.load(SeqCst),
            config_generation: self.notifiers.config_generation.load(SeqCst),
            needs_reset: self.notifiers.needs_reset.load(SeqCst),
            uses_irq,
            has_had_driver: self.has_had_driver(),
        }
    }

    /// Puts a new device into a saved state, and leaves it paused. Restore the interrupt
    /// controllers first.
    pub fn restore(&self, saved: &MmioState) -> Result<(), Fault> {
        let is_started = saved.status & VIRTIO_CONFIG_S_DRIVER_OK != 0;
        let is_active = is_started && !saved.needs_reset;
        if saved.device_id != self.description.id
            || saved.queues.len() != self.description.queue_sizes.len()
            || is_active && saved.driver_features & !self.description.features != 0
        {
            return Err(Fault::StateMismatch);
        }
        let queues = saved.queues.iter().zip(&self.description.queue_sizes);
        let queues = queues.map(|(&queue, &max_size)| QueueState { max_size, ..queue });
        let registers = &mut *self.registers.lock();
        *registers = Registers {
            status: saved.status,
            device_features_select: saved.device_features_select,
            driver_features_select: saved.driver_features_select,
            driver_features: saved.driver_features,
            queue_select: saved.queue_select,
            queues: queues.collect(),
        };
        self.has_had_driver.store(saved.has_had_driver, SeqCst);
        self.notifiers.needs_reset.store(saved.needs_reset, SeqCst);
        self.notifiers.config_generation.store(saved.config_generation, SeqCst);
        if is_started {
            self.notifiers.driver_ready();
        }
        // When the snapshot was taken, the interrupt may not have reached the interrupt controller
        // yet. So it is raised again, which is harmless if it had.
        if saved.interrupt_status != 0 {
            self.notifiers.raise(saved.interrupt_status);
        }
        self.worker.update(|state| {
            state.paused = true;
            state.uses_irq = saved.uses_irq;
            if is_active {
                self.activate(registers, state)?;
                state.rings.iter_mut().for_each(|ring| ring.assume_busy_polling());
            }
            Ok(())
        })
    }
}
