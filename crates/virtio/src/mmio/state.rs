//! Saving a paused device's registers and queues, and restoring them.

use std::sync::atomic::Ordering::SeqCst;

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_config::VIRTIO_CONFIG_S_DRIVER_OK;
use virtio_queue::QueueState;

use super::{Mmio, Registers};
use crate::Fault;

/// The transport's part of a snapshot. The rings themselves are in guest RAM.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MmioState {
    device_id: u32,
    status: u32,
    device_features_select: u32,
    driver_features_select: u32,
    driver_features: u64,
    queue_select: u32,
    queues: Vec<SavedQueue>,
    interrupt_status: u32,
    config_generation: u32,
    needs_reset: bool,
    uses_irq: bool,
    has_had_driver: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct SavedQueue {
    size: u16,
    ready: bool,
    desc_table: u64,
    avail_ring: u64,
    used_ring: u64,
    next_avail: u16,
    next_used: u16,
}

impl Mmio {
    /// The device and the vCPUs must be paused.
    pub fn state(&self) -> MmioState {
        let registers = self.registers.lock();
        let (queues, uses_irq) = self.worker.update(|state| {
            let queues = registers.queues.iter().enumerate().map(|(index, &configured)| {
                let running = state.rings.get(index).and_then(crate::Ring::state);
                let QueueState {
                    size,
                    ready,
                    desc_table,
                    avail_ring,
                    used_ring,
                    next_avail,
                    next_used,
                    ..
                } = running.unwrap_or(configured);
                SavedQueue { size, ready, desc_table, avail_ring, used_ring, next_avail, next_used }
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
            interrupt_status: self.notifiers.causes.load(SeqCst),
            config_generation: self.notifiers.config_generation.load(SeqCst),
            needs_reset: self.notifiers.needs_reset.load(SeqCst),
            uses_irq,
            has_had_driver: self.has_had_driver(),
        }
    }

    /// Puts a new device into a saved state, and leaves it paused. Restore the interrupt controllers first.
    pub fn restore(&self, saved: &MmioState) -> Result<(), Fault> {
        let is_started = saved.status & VIRTIO_CONFIG_S_DRIVER_OK != 0;
        let is_active = is_started && !saved.needs_reset;
        if saved.device_id != self.description.id
            || saved.queues.len() != self.description.queue_sizes.len()
            || is_active && saved.driver_features & !self.description.features != 0
        {
            return Err(Fault::NotNegotiated);
        }
        let queues =
            saved.queues.iter().zip(&self.description.queue_sizes).map(|(&queue, &max_size)| {
                let SavedQueue {
                    size,
                    ready,
                    desc_table,
                    avail_ring,
                    used_ring,
                    next_avail,
                    next_used,
                } = queue;
                QueueState {
                    max_size,
                    size,
                    ready,
                    desc_table,
                    avail_ring,
                    used_ring,
                    next_avail,
                    next_used,
                    event_idx_enabled: false,
                }
            });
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
        // The interrupt may have been on its way to the controller. A second one is harmless.
        if saved.interrupt_status != 0 {
            self.notifiers.raise(saved.interrupt_status);
        }
        self.worker.update(|state| {
            state.paused = true;
            state.uses_irq = saved.uses_irq;
            if is_active {
                self.activate(registers, state)?;
                state.rings.iter_mut().for_each(|ring| ring.assume_busy());
            }
            Ok(())
        })
    }
}
