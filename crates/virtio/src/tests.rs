//! Tests of the transport, the rings and the device thread, with a device that echoes requests.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::time::{Duration, Instant};

use virtio_bindings::virtio_config::*;
use virtio_bindings::virtio_mmio::*;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use crate::notifiers::take_signal;
use crate::{Description, Device, Fault, Mmio, Notifiers, Request, Ring};

const AVAILABLE: u64 = 0x1000;
const USED: u64 = 0x2000;
const DATA: u64 = 0x3000;
const RAM_BYTES: usize = 0x4000;
const FEATURE: u32 = 1 << 3;
/// Long enough for a device thread to act, when a test checks that it does not.
const QUIET_TIME: Duration = Duration::from_millis(50);

/// Copies four bytes of each request into its reply, and always has a timer running.
struct Echo {
    memory: GuestMemoryMmap,
    /// The number of calls of `serve`.
    batches: Arc<AtomicU32>,
}

impl Device for Echo {
    fn describe(&self) -> Description {
        let config = Arc::new(vec![1, 2, 3]);
        Description {
            name: "echo".into(),
            id: 99,
            features: FEATURE.into(),
            queue_sizes: vec![8],
            config,
        }
    }

    fn memory(&self) -> &GuestMemoryMmap {
        &self.memory
    }

    fn serve(&mut self, rings: &mut [Ring], now: Instant) -> Result<Option<Instant>, Fault> {
        self.batches.fetch_add(1, SeqCst);
        for ring in rings {
            ring.drain(&self.memory, 8, |chain| {
                let echo = |mut request: Request<'_>| {
                    Some(request.writable.write(&request.readable.read::<4>()?))
                };
                Request::new(&self.memory, chain)
                    .and_then(echo)
                    .map_or(0, |bytes| bytes.try_into().unwrap())
            })?;
        }
        Ok(Some(now + Duration::from_millis(1)))
    }
}

struct Driver {
    memory: GuestMemoryMmap,
    mmio: Mmio,
    batches: Arc<AtomicU32>,
}

impl Driver {
    fn new() -> Self {
        let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), RAM_BYTES)]).unwrap();
        let batches = Arc::default();
        let mmio = Mmio::new(
            Echo { memory: memory.clone(), batches: Arc::clone(&batches) },
            Notifiers::new().unwrap(),
        )
        .unwrap();
        Self { memory, mmio, batches }
    }

    fn set(&self, register: u32, value: u32) {
        self.mmio.write(register.into(), &value.to_le_bytes());
    }

    fn get(&self, register: u32) -> u32 {
        let mut value = [0; 4];
        self.mmio.read(register.into(), &mut value);
        u32::from_le_bytes(value)
    }

    /// Resets the device and starts it with these feature words and this address for the used ring.
    /// Returns the device's status.
    fn start_with(&self, features: [u32; 2], used_ring: u32) -> u32 {
        self.set(VIRTIO_MMIO_STATUS, 0);
        for (half, bits) in (0..).zip(features) {
            self.set(VIRTIO_MMIO_DRIVER_FEATURES_SEL, half);
            self.set(VIRTIO_MMIO_DRIVER_FEATURES, bits);
        }
        self.set(VIRTIO_MMIO_STATUS, 0xb);
        self.set(VIRTIO_MMIO_QUEUE_AVAIL_LOW, 0x1000);
        self.set(VIRTIO_MMIO_QUEUE_USED_LOW, used_ring);
        self.set(VIRTIO_MMIO_QUEUE_READY, 1);
        self.set(VIRTIO_MMIO_STATUS, 0xf);
        self.get(VIRTIO_MMIO_STATUS)
    }

    fn start(self) -> Self {
        assert_eq!(self.start_with([FEATURE, 1], 0x2000), 0xf);
        self
    }

    /// Queues a chain of (address, length, is writable), without notifying the device.
    fn offer(&self, chain: &[(u64, u32, bool)]) {
        for (index, &(address, length, is_writable)) in (0u64..).zip(chain) {
            let flags = u64::from(index + 1 < chain.len() as u64) | u64::from(is_writable) << 1;
            let descriptor = [address, u64::from(length) | flags << 32 | (index + 1) << 48];
            self.memory.write_obj(descriptor, GuestAddress(16 * index)).unwrap();
        }
        let offered: u16 = self.memory.read_obj(GuestAddress(AVAILABLE + 2)).unwrap();
        self.memory.write_obj(offered + 1, GuestAddress(AVAILABLE + 2)).unwrap();
    }

    fn used(&self) -> u16 {
        self.memory.read_obj(GuestAddress(USED + 2)).unwrap()
    }

    /// Lets the device serve all that is queued.
    fn drain_queues(&self) {
        self.mmio.pause();
        self.mmio.resume();
    }

    fn was_interrupted(&self) -> bool {
        take_signal(self.mmio.notifiers().interrupt_fd())
    }
}

#[track_caller]
fn wait_until(holds: impl Fn() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < Duration::from_secs(60));
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn a_request_is_one_sequence_of_bytes_however_its_descriptors_divide_it() {
    let driver = Driver::new().start();
    driver.memory.write_slice(b"abcd", GuestAddress(DATA)).unwrap();
    driver.offer(&[
        (DATA, 1, false),
        (0, 0, false),
        (DATA + 1, 3, false),
        (DATA + 8, 3, true),
        (DATA + 11, 9, true),
    ]);
    driver.drain_queues();
    assert_eq!(driver.memory.read_obj::<[u8; 5]>(GuestAddress(DATA + 8)).unwrap(), *b"abcd\0");
    assert_eq!(
        (driver.used(), driver.memory.read_obj::<u32>(GuestAddress(USED + 8)).unwrap()),
        (1, 4)
    );
    assert!(
        driver.was_interrupted()
            && driver.get(VIRTIO_MMIO_INTERRUPT_STATUS) == VIRTIO_MMIO_INT_VRING
    );
}

#[test]
fn a_buffer_outside_ram_is_never_touched_and_a_suppressed_interrupt_is_not_sent() {
    let driver = Driver::new().start();
    driver.memory.write_obj(1u16, GuestAddress(AVAILABLE)).unwrap();
    driver.offer(&[(DATA, 4, false), (RAM_BYTES as u64 - 2, 4, true)]);
    driver.drain_queues();
    assert_eq!(
        (driver.used(), driver.memory.read_obj::<u32>(GuestAddress(USED + 8)).unwrap()),
        (1, 0)
    );
    assert!(!driver.was_interrupted());
}

#[test]
fn bad_features_a_bad_queue_or_a_bad_index_stop_the_device_until_a_reset() {
    let driver = Driver::new();
    let failed = VIRTIO_CONFIG_S_NEEDS_RESET;
    assert_eq!(
        driver.start_with([FEATURE << 1, 1], 0x2000),
        failed | 0x7,
        "a feature that was not offered"
    );
    assert_eq!(driver.start_with([FEATURE, 0], 0x2000), failed | 0x7, "a legacy driver");
    assert_eq!(driver.start_with([0, 1], 0x4000), failed | 0xf, "a used ring outside RAM");
    let driver = driver.start();
    driver.memory.write_obj(9u16, GuestAddress(AVAILABLE + 2)).unwrap();
    driver.drain_queues();
    assert_eq!((driver.get(VIRTIO_MMIO_STATUS), driver.used()), (failed | 0xf, 0));
}

#[test]
fn a_configuration_change_interrupts_only_a_driver_that_is_ready_and_is_not_lost() {
    let driver = Driver::new();
    driver.mmio.notifiers().config_changed();
    assert!(!driver.was_interrupted());
    assert_eq!(
        [VIRTIO_MMIO_CONFIG_GENERATION, VIRTIO_MMIO_CONFIG].map(|register| driver.get(register)),
        [1, 0x03_0201]
    );
    driver.set(VIRTIO_MMIO_STATUS, VIRTIO_CONFIG_S_DRIVER_OK);
    assert!(driver.was_interrupted());
    driver.set(VIRTIO_MMIO_STATUS, 0);
    driver.mmio.notifiers().config_changed();
    assert!(!driver.was_interrupted() && driver.get(VIRTIO_MMIO_INTERRUPT_STATUS) == 0);
}

#[test]
fn a_paused_device_does_nothing_at_all() {
    let driver = Driver::new().start();
    driver.mmio.pause();
    let batches = driver.batches.load(SeqCst);
    driver.offer(&[(DATA, 4, false)]);
    driver.set(VIRTIO_MMIO_QUEUE_NOTIFY, 0);
    driver.mmio.notifiers().wake();
    std::thread::sleep(QUIET_TIME);
    driver.mmio.pause();
    assert_eq!((driver.batches.load(SeqCst), driver.used()), (batches, 0));
    driver.mmio.resume();
    wait_until(|| driver.used() == 1);
}

#[test]
fn while_its_irq_is_masked_a_device_acts_only_on_the_drivers_notification() {
    let driver = Driver::new();
    let is_unmasked = Arc::new(AtomicBool::new(true));
    let probed = Arc::clone(&is_unmasked);
    driver.mmio.notifiers().set_irq_probe(move || probed.load(SeqCst));
    let driver = driver.start();
    is_unmasked.store(false, SeqCst);
    for served in 0..2 {
        driver.drain_queues();
        driver.offer(&[(DATA, 4, false)]);
        driver.drain_queues();
        std::thread::sleep(QUIET_TIME);
        assert_eq!(driver.used(), served);
        match served {
            0 => driver.set(VIRTIO_MMIO_QUEUE_NOTIFY, 0),
            _ => is_unmasked.store(true, SeqCst),
        }
        wait_until(|| driver.used() == served + 1);
    }
}
