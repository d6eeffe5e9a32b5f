//! Adding a pmem image to a machine that has started.

use std::sync::Arc;

use anyhow::Context;
use ebb_virtio::Notifiers;

use super::Machine;
use crate::devices::{AttachedDevice, Pmem, map_pmem};
use crate::{PmemImage, kvm};

impl Machine {
    /// Puts the image in the first empty slot, and returns the number of that slot. The guest is not
    /// told, and can probe the slot only if its firmware
    /// [lists it](crate::MachineConfig::lists_empty_slots).
    pub fn add_pmem(&self, image: &PmemImage) -> anyhow::Result<usize> {
        let mut allocator = self.allocator.lock();
        let mapped = map_pmem(image, &self.ram)?;
        let region = self.ram.pmem().last().context("the image has not been mapped")?;
        // SAFETY: each vCPU's thread holds a reference to the RAM, which has the region.
        unsafe { kvm::register_pmem(&self.vm, region, &mut allocator) }?;

        // The slot is taken only with the device, since a gap would give later ones the wrong number.
        let mut with_slot = allocator.clone();
        let device = Box::new(Pmem::new(mapped, Arc::clone(&self.ram)));
        let device = AttachedDevice::new(device, Notifiers::new()?, with_slot.device_slot()?)?;
        kvm::register_device(&self.vm, device.mmio.notifiers(), device.slot)?;
        *allocator = with_slot;
        self.bus.devices.push(device);
        Ok(self.bus.devices.len() - 1)
    }

    /// How many more devices the machine has slots for.
    pub fn empty_slots(&self) -> usize {
        let mut allocator = self.allocator.lock().clone();
        std::iter::from_fn(|| allocator.device_slot().ok()).count()
    }
}
