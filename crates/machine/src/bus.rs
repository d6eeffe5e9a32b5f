//! Dispatches a vCPU's MMIO and port accesses to devices. Unmapped reads return all ones, and
//! unmapped writes are ignored.

use std::sync::{Arc, OnceLock};

use anyhow::Context;

use crate::allocator::Allocator;
use crate::arch::Ports;
use crate::devices::{AttachedDevice, Console, DeviceId};
use crate::exit::{Event, Exit};

pub struct Bus {
    pub console: Arc<Console>,
    pub ports: Ports,
    pub devices: Devices,
}

/// The virtio devices, in the order of their addresses. One can be added while vCPUs use the others.
pub struct Devices(Vec<OnceLock<AttachedDevice>>);

impl Devices {
    pub fn new() -> Self {
        Self(Allocator::all_device_slots().map(|_| OnceLock::new()).collect())
    }

    pub fn iter(&self) -> impl Iterator<Item = &AttachedDevice> {
        self.0.iter().map_while(OnceLock::get)
    }

    pub fn len(&self) -> usize {
        self.iter().count()
    }

    /// Adds the device that the allocator has given the next slot.
    pub fn push(&self, device: AttachedDevice) {
        self.0[self.len()].get_or_init(|| device);
    }
}

impl Bus {
    pub fn device(&self, id: &DeviceId) -> anyhow::Result<&AttachedDevice> {
        let device = self.devices.iter().find(|device| device.id == *id);
        device.with_context(|| format!("the machine has no device {id}"))
    }

    pub fn read_mmio(&self, address: u64, data: &mut [u8]) {
        match self.device_at(address) {
            Some((device, offset)) => device.mmio.read(offset, data),
            None => match Allocator::all_device_slots().find_map(|slot| slot.offset_of(address)) {
                Some(offset) => ebb_virtio::read_empty_slot(offset, data),
                None => data.fill(0xff),
            },
        }
    }

    pub fn write_mmio(&self, address: u64, data: &[u8]) {
        if let Some((device, offset)) = self.device_at(address) {
            device.mmio.write(offset, data);
        }
    }

    /// Classifies the guest's exit from the event, its last console message and whether it started
    /// a device.
    pub fn exit_for(&self, event: Event) -> Exit {
        let has_had_driver = self.devices.iter().any(|device| device.mmio.has_had_driver());
        event.classify(self.console.last_message(), has_had_driver)
    }

    fn device_at(&self, address: u64) -> Option<(&AttachedDevice, u64)> {
        self.devices.iter().find_map(|device| Some((device, device.slot.offset_of(address)?)))
    }
}
