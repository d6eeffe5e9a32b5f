//! Hands out the machine's limited resources: device addresses, IRQs and KVM memory slots.

use std::iter::StepBy;
use std::ops::{Range, RangeFrom};

use anyhow::Context;
use ebb_virtio::MMIO_SIZE;

use crate::arch;

/// The address of a virtio device's registers, and its IRQ.
#[derive(Clone, Copy)]
pub struct DeviceSlot {
    pub address: u32,
    pub irq: u32,
}

impl DeviceSlot {
    /// The offset of `address` among the slot's registers, if it is one of them.
    pub fn offset_of(self, address: u64) -> Option<u64> {
        address.checked_sub(self.address.into()).filter(|&offset| offset < MMIO_SIZE.into())
    }
}

/// The resources that are still free. Allocation is deterministic: the same sequence of calls gives
/// the same resources, so a clone's devices are where the saved guest had them.
#[derive(Clone)]
pub struct Allocator {
    addresses: StepBy<Range<u32>>,
    irqs: Range<u32>,
    memory_slots: RangeFrom<u32>,
}

impl Allocator {
    pub fn new() -> Self {
        Self {
            addresses: arch::VIRTIO_ADDRESSES.step_by(MMIO_SIZE as usize),
            irqs: arch::VIRTIO_IRQS,
            memory_slots: 0..,
        }
    }

    pub fn device_slot(&mut self) -> anyhow::Result<DeviceSlot> {
        let (address, irq) = self
            .addresses
            .next()
            .zip(self.irqs.next())
            .context("the machine has no room for another device")?;
        Ok(DeviceSlot { address, irq })
    }

    /// Every slot that a machine has, in order.
    pub fn all_device_slots() -> impl Iterator<Item = DeviceSlot> {
        let mut allocator = Self::new();
        std::iter::from_fn(move || allocator.device_slot().ok())
    }

    /// The number of the next KVM memory slot. There is no limit check here, since KVM rejects a
    /// number that is too high.
    pub fn memory_slot(&mut self) -> u32 {
        self.memory_slots.next().unwrap_or(u32::MAX)
    }
}
