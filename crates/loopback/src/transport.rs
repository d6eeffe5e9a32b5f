//! virtio-drivers' `Transport`, as calls into the device's registers.

use std::sync::Arc;

use ebb_virtio::Mmio;
use virtio_bindings::virtio_mmio::*;
use virtio_drivers::transport::{DeviceStatus, DeviceType, InterruptStatus};
use virtio_drivers::{PhysAddr, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::hal::DmaPool;

/// The virtio transport from a driver to the balloon of a [`Machine`](crate::Machine).
pub struct Transport {
    mmio: Arc<Mmio>,
    pool: Arc<DmaPool>,
}

impl Transport {
    pub(crate) fn new(mmio: Arc<Mmio>, pool: Arc<DmaPool>) -> Self {
        Self { mmio, pool }
    }

    fn read(&self, register: u32) -> u32 {
        let mut bytes = [0; 4];
        self.mmio.read(register.into(), &mut bytes);
        u32::from_le_bytes(bytes)
    }

    fn write(&self, register: u32, value: u32) {
        self.pool.make_current();
        self.mmio.write(register.into(), &value.to_le_bytes());
    }

    fn select(&self, queue: u16) -> &Self {
        self.write(VIRTIO_MMIO_QUEUE_SEL, queue.into());
        self
    }
}

/// The low and the high 32 bits of a value, each with its index.
fn halves(value: u64) -> impl Iterator<Item = (u32, u32)> {
    let [low, high]: [u32; 2] = zerocopy::transmute!(value);
    [(0, low), (1, high)].into_iter()
}

impl virtio_drivers::transport::Transport for Transport {
    fn device_type(&self) -> DeviceType {
        self.read(VIRTIO_MMIO_DEVICE_ID).try_into().expect("the device is a balloon")
    }

    fn read_device_features(&mut self) -> u64 {
        let half = |which| {
            self.write(VIRTIO_MMIO_DEVICE_FEATURES_SEL, which);
            u64::from(self.read(VIRTIO_MMIO_DEVICE_FEATURES))
        };
        half(0) | half(1) << 32
    }

    fn write_driver_features(&mut self, features: u64) {
        for (which, bits) in halves(features) {
            self.write(VIRTIO_MMIO_DRIVER_FEATURES_SEL, which);
            self.write(VIRTIO_MMIO_DRIVER_FEATURES, bits);
        }
    }

    fn max_queue_size(&mut self, queue: u16) -> u32 {
        self.select(queue).read(VIRTIO_MMIO_QUEUE_NUM_MAX)
    }

    fn notify(&mut self, queue: u16) {
        self.write(VIRTIO_MMIO_QUEUE_NOTIFY, queue.into());
    }

    fn get_status(&self) -> DeviceStatus {
        DeviceStatus::from_bits_retain(self.read(VIRTIO_MMIO_STATUS))
    }

    fn set_status(&mut self, status: DeviceStatus) {
        self.write(VIRTIO_MMIO_STATUS, status.bits());
    }

    fn set_guest_page_size(&mut self, _: u32) {}

    fn requires_legacy_layout(&self) -> bool {
        false
    }

    fn queue_set(
        &mut self,
        queue: u16,
        size: u32,
        table: PhysAddr,
        avail: PhysAddr,
        used: PhysAddr,
    ) {
        self.select(queue).write(VIRTIO_MMIO_QUEUE_NUM, size);
        let registers =
            [VIRTIO_MMIO_QUEUE_DESC_LOW, VIRTIO_MMIO_QUEUE_AVAIL_LOW, VIRTIO_MMIO_QUEUE_USED_LOW];
        for (low, address) in registers.into_iter().zip([table, avail, used]) {
            halves(address).for_each(|(which, bits)| self.write(low + 4 * which, bits));
        }
        self.write(VIRTIO_MMIO_QUEUE_READY, 1);
    }

    fn queue_unset(&mut self, queue: u16) {
        self.select(queue).write(VIRTIO_MMIO_QUEUE_READY, 0);
    }

    fn queue_used(&mut self, queue: u16) -> bool {
        self.select(queue).read(VIRTIO_MMIO_QUEUE_READY) != 0
    }

    fn ack_interrupt(&mut self) -> InterruptStatus {
        let causes = self.read(VIRTIO_MMIO_INTERRUPT_STATUS);
        self.write(VIRTIO_MMIO_INTERRUPT_ACK, causes);
        InterruptStatus::from_bits_truncate(causes)
    }

    fn read_config_generation(&self) -> u32 {
        self.read(VIRTIO_MMIO_CONFIG_GENERATION)
    }

    fn read_config_space<T: FromBytes + IntoBytes>(&self, offset: usize) -> Result<T> {
        let mut value = T::new_zeroed();
        self.mmio.read(u64::from(VIRTIO_MMIO_CONFIG) + offset as u64, value.as_mut_bytes());
        Ok(value)
    }

    fn write_config_space<T: IntoBytes + Immutable>(
        &mut self,
        offset: usize,
        value: T,
    ) -> Result<()> {
        self.mmio.write(u64::from(VIRTIO_MMIO_CONFIG) + offset as u64, value.as_bytes());
        Ok(())
    }
}
