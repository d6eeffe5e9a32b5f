//! The state of a virtio-mmio transport. The rings themselves are in guest RAM.

use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub struct Transport {
    /// The kind of device, as the virtio specification numbers them.
    pub device_id: u32,
    pub status: u32,
    pub device_features_select: u32,
    pub driver_features_select: u32,
    pub driver_features: u64,
    pub queue_select: u32,
    pub queues: Vec<Queue>,
    pub interrupt_status: u32,
    pub config_generation: u32,
    pub needs_reset: bool,
    pub uses_irq: bool,
    pub has_had_driver: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Queue {
    pub size: u16,
    pub ready: bool,
    pub desc_table: u64,
    pub avail_ring: u64,
    pub used_ring: u64,
    pub next_avail: u16,
    pub next_used: u16,
}
