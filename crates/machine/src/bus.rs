//! Dispatches a vCPU's MMIO and port accesses to devices. Unmapped reads return all ones, and
//! unmapped writes are ignored.

use std::sync::Arc;

use ebb_virtio::{MMIO_SIZE, Mmio};

use crate::allocator::Slot;
use crate::arch::Ports;
use crate::devices::Console;
use crate::exit::{Event, Exit};

pub struct Bus {
    pub console: Arc<Console>,
    pub ports: Ports,
    pub virtio: Vec<(Slot, Mmio)>,
}

impl Bus {
    pub fn devices(&self) -> impl Iterator<Item = &Mmio> {
        self.virtio.iter().map(|(_, device)| device)
    }

    pub fn read_mmio(&self, address: u64, data: &mut [u8]) {
        match self.device_at(address) {
            Some((device, offset)) => device.read(offset, data),
            None => data.fill(0xff),
        }
    }

    pub fn write_mmio(&self, address: u64, data: &[u8]) {
        if let Some((device, offset)) = self.device_at(address) {
            device.write(offset, data);
        }
    }

    /// Classifies the guest's exit from the event, its last console message and whether it started
    /// a device.
    pub fn exit_for(&self, event: Event) -> Exit {
        event.classify(self.console.last_message(), self.devices().any(Mmio::has_had_driver))
    }

    fn device_at(&self, address: u64) -> Option<(&Mmio, u64)> {
        self.virtio.iter().find_map(|(slot, device)| {
            let offset = address.checked_sub(slot.address.into())?;
            (offset < MMIO_SIZE.into()).then_some((device, offset))
        })
    }
}
