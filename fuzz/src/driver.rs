//! A driver that writes a device's registers and rings by hand.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use arbitrary::Arbitrary;
use ebb_memory::GuestRam;
use ebb_virtio::{Description, Device, Fault, Mmio, Notifiers, Ring};
use virtio_bindings::virtio_mmio::*;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

/// The guest's RAM, which is two whole 2 MiB blocks and a part of a third.
pub const RAM_BYTES: u32 = 5 << 20;
pub const QUEUES: u8 = 5;
pub const ENTRIES: u16 = 16;
/// Each queue has a page for its rings.
pub const RING_BYTES: u32 = QUEUES as u32 * 4096;

/// A fuzzed number, biased towards values that are interesting as an address or a length.
#[derive(Arbitrary, Clone, Copy, Debug)]
pub enum Number {
    Tiny(u8),
    Small(u16),
    Sectors(u8),
    Pages(u16),
    Blocks(u8),
    InRam(u32),
    NearTheTop(u16),
    Any(u64),
}

impl Number {
    pub fn wide(self) -> u64 {
        match self {
            Self::Tiny(number) => number.into(),
            Self::Small(number) => number.into(),
            Self::Sectors(count) => u64::from(count) * 512,
            Self::Pages(count) => u64::from(count % 1536) * 4096,
            Self::Blocks(count) => u64::from(count % 4) << 21,
            Self::InRam(number) => (number % RAM_BYTES).into(),
            Self::NearTheTop(distance) => u64::MAX - u64::from(distance),
            Self::Any(number) => number,
        }
    }

    pub fn narrow(self) -> u32 {
        u32::try_from(self.wide() & 0xffff_ffff).unwrap()
    }
}

/// Wraps a device so that its clock can be advanced.
struct FastForward<D>(D, Arc<AtomicU64>);

impl<D: Device> Device for FastForward<D> {
    fn describe(&self) -> Description {
        self.0.describe()
    }

    fn memory(&self) -> &GuestMemoryMmap {
        self.0.memory()
    }

    fn activate(&mut self, features: u64, rings: &[Ring]) {
        self.0.activate(features, rings);
    }

    fn serve(&mut self, rings: &mut [Ring], now: Instant) -> Result<Option<Instant>, Fault> {
        let lead = Duration::from_millis(self.1.load(SeqCst));
        Ok(self.0.serve(rings, now + lead)?.map(|due| due - lead))
    }

    fn reset(&mut self) {
        self.0.reset();
    }
}

/// The device is paused except during [`Driver::serve`], so that runs are reproducible.
pub struct Driver {
    pub ram: Arc<GuestRam>,
    pub mmio: Mmio,
    clock_offset_ms: Arc<AtomicU64>,
    offered: [u16; QUEUES as usize],
}

impl Driver {
    pub fn new(ram: Arc<GuestRam>, device: impl Device, notifiers: Arc<Notifiers>) -> Self {
        let clock_offset_ms = Arc::default();
        let mmio = Mmio::new(FastForward(device, Arc::clone(&clock_offset_ms)), notifiers).unwrap();
        mmio.pause();
        Self { ram, mmio, clock_offset_ms, offered: Default::default() }
    }

    fn set(&self, register: u32, value: u32) {
        self.mmio.write(register.into(), &value.to_le_bytes());
    }

    pub fn get(&self, register: u32) -> u32 {
        let mut value = [0; 4];
        self.mmio.read(register.into(), &mut value);
        u32::from_le_bytes(value)
    }

    /// Writes to guest RAM. Bytes outside RAM are dropped.
    pub fn put(&self, address: u64, bytes: &[u8]) {
        let _ = self.ram.memory().write(bytes, GuestAddress(address));
    }

    /// Resets the device, and starts it with the subset of `features` that it offers. Returns that
    /// subset.
    pub fn start(&mut self, features: u32) -> u32 {
        self.set(VIRTIO_MMIO_STATUS, 0);
        let features = features & self.get(VIRTIO_MMIO_DEVICE_FEATURES);
        for (half, bits) in [(0, features), (1, 1)] {
            self.set(VIRTIO_MMIO_DRIVER_FEATURES_SEL, half);
            self.set(VIRTIO_MMIO_DRIVER_FEATURES, bits);
        }
        self.set(VIRTIO_MMIO_STATUS, 0xb);
        self.put(0, &[0; RING_BYTES as usize]);
        self.offered = Default::default();
        for queue in 0..u32::from(QUEUES) {
            self.set(VIRTIO_MMIO_QUEUE_SEL, queue);
            self.set(VIRTIO_MMIO_QUEUE_NUM, ENTRIES.into());
            self.set(VIRTIO_MMIO_QUEUE_DESC_LOW, queue * 4096);
            self.set(VIRTIO_MMIO_QUEUE_AVAIL_LOW, queue * 4096 + 1024);
            self.set(VIRTIO_MMIO_QUEUE_USED_LOW, queue * 4096 + 2048);
            self.set(VIRTIO_MMIO_QUEUE_READY, 1);
        }
        self.set(VIRTIO_MMIO_STATUS, 0xf);
        features
    }

    /// Queues a chain of (address, length, flags) from descriptor 0. `last_next` sets the last
    /// descriptor's `next`.
    pub fn offer(&mut self, queue: u8, chain: &[(u64, u32, u16)], last_next: Option<u16>) {
        let table = u64::from(queue) * 4096;
        let chain = &chain[..chain.len().min(ENTRIES.into())];
        for (index, &(address, length, flags)) in (0u16..).zip(chain) {
            let next =
                if usize::from(index) + 1 < chain.len() { Some(index + 1) } else { last_next };
            let flags = flags & !1 | u16::from(next.is_some());
            let next = next.unwrap_or(0);
            let fields = [
                &address.to_le_bytes()[..],
                &length.to_le_bytes(),
                &flags.to_le_bytes(),
                &next.to_le_bytes(),
            ];
            self.put(table + 16 * u64::from(index), &fields.concat());
        }
        let offered = &mut self.offered[usize::from(queue)];
        *offered = offered.wrapping_add(1);
        let index = offered.to_le_bytes();
        self.put(table + 1026, &index);
    }

    pub fn is_completed(&self, queue: u8) -> bool {
        let used = self.ram.memory().read_obj::<u16>(GuestAddress(u64::from(queue) * 4096 + 2050));
        used.unwrap() == self.offered[usize::from(queue)]
    }

    /// Advances the clock, and lets the device process everything that is pending.
    pub fn serve(&self, millis: u16) {
        self.clock_offset_ms.fetch_add(millis.into(), SeqCst);
        self.mmio.resume();
        self.mmio.pause();
    }
}
