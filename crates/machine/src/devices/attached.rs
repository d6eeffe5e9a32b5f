//! A virtio device on the machine's bus.

use std::sync::Arc;

use anyhow::ensure;
use ebb_snapshot::format;
use ebb_virtio::{Mmio, MmioState, Notifiers, QueueState};
use parking_lot::Mutex;

use super::{Backend, DeviceId, ImageFile, MachineDevice};
use crate::allocator::DeviceSlot;

/// A device with its transport, its thread, its address and its IRQ.
pub struct AttachedDevice {
    pub id: DeviceId,
    pub slot: DeviceSlot,
    pub mmio: Mmio<dyn MachineDevice>,
    /// A copy of [`MachineDevice::image`], which can be read while the device is stuck in host I/O.
    image: Mutex<Option<Arc<ImageFile>>>,
}

impl AttachedDevice {
    /// Starts the device's thread.
    pub fn new(
        device: Box<dyn MachineDevice>,
        notifiers: Arc<Notifiers>,
        slot: DeviceSlot,
    ) -> anyhow::Result<Self> {
        let id = device.id();
        let image = Mutex::new(device.image());
        Ok(Self { id, slot, mmio: Mmio::from_box(device, notifiers)?, image })
    }

    pub fn image(&self) -> Option<Arc<ImageFile>> {
        self.image.lock().clone()
    }

    pub fn set_backend(&self, backend: Backend) -> anyhow::Result<()> {
        self.mmio.update(|device| {
            device.set_backend(backend, self.mmio.notifiers())?;
            *self.image.lock() = device.image();
            Ok(())
        })
    }

    /// Saves the device and its transport. The device and the vCPUs must be paused.
    pub fn save(&self) -> anyhow::Result<format::Device> {
        Ok(format::Device {
            id: self.id.clone(),
            transport: save_transport(self.mmio.state()),
            state: self.mmio.update(MachineDevice::save)?,
        })
    }

    /// Restores the device and its transport, and leaves it paused. The interrupt controllers must
    /// have been restored already, since this may raise an interrupt.
    pub fn restore(&self, saved: &format::Device) -> anyhow::Result<()> {
        ensure!(saved.id == self.id, "the snapshot has {} in its place", saved.id);
        self.mmio.restore(&restore_transport(&saved.transport))?;
        self.mmio.update(|device| device.restore(saved.state.as_ref()))
    }
}

fn save_transport(state: MmioState) -> format::Transport {
    let queue = |queue: QueueState| format::Queue {
        size: queue.size,
        ready: queue.ready,
        desc_table: queue.desc_table,
        avail_ring: queue.avail_ring,
        used_ring: queue.used_ring,
        next_avail: queue.next_avail,
        next_used: queue.next_used,
    };
    format::Transport {
        device_id: state.device_id,
        status: state.status,
        device_features_select: state.device_features_select,
        driver_features_select: state.driver_features_select,
        driver_features: state.driver_features,
        queue_select: state.queue_select,
        queues: state.queues.into_iter().map(queue).collect(),
        interrupt_status: state.interrupt_status,
        config_generation: state.config_generation,
        needs_reset: state.needs_reset,
        uses_irq: state.uses_irq,
        has_had_driver: state.has_had_driver,
    }
}

fn restore_transport(saved: &format::Transport) -> MmioState {
    let queue = |saved: &format::Queue| QueueState {
        size: saved.size,
        ready: saved.ready,
        desc_table: saved.desc_table,
        avail_ring: saved.avail_ring,
        used_ring: saved.used_ring,
        next_avail: saved.next_avail,
        next_used: saved.next_used,
        ..QueueState::default()
    };
    MmioState {
        device_id: saved.device_id,
        status: saved.status,
        device_features_select: saved.device_features_select,
        driver_features_select: saved.driver_features_select,
        driver_features: saved.driver_features,
        queue_select: saved.queue_select,
        queues: saved.queues.iter().map(queue).collect(),
        interrupt_status: saved.interrupt_status,
        config_generation: saved.config_generation,
        needs_reset: saved.needs_reset,
        uses_irq: saved.uses_irq,
        has_had_driver: saved.has_had_driver,
    }
}
