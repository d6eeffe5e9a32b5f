//! The `flood` workload: a hostile driver, which fills every queue of every device with garbage.
//!
//! The guest must survive its own requests, so every address in them is either in a scratch area or
//! outside RAM.

use core::ops::Range;

use ebb_guest_driver::Frame;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use virtio_drivers::transport::mmio::MmioTransport;
use virtio_drivers::transport::{DeviceStatus, Transport};

use crate::memory::Ram;

const MAX_DEVICES: usize = 4;
const QUEUES: u16 = 5;
const ENTRIES: u16 = 128;
/// The rings of all the queues start here, each with three pages.
const RINGS: u64 = 8 << 20;
const SCRATCH_START: u64 = 12 << 20;
/// Most buffers lie in this first part of the scratch area, which is filled with generated data.
const DATA_BYTES: u64 = 64 << 10;
/// A progress line is printed after every this many requests.
const REQUESTS_PER_LINE: u64 = 1 << 16;

struct Flood {
    random: SmallRng,
    scratch: Range<u64>,
}

fn write<T>(address: u64, value: T) {
    // SAFETY: every caller passes an aligned address in the rings or the scratch area, which are
    // unused RAM.
    unsafe { (address as *mut T).write_volatile(value) };
}

pub fn run(mut devices: impl Iterator<Item = MmioTransport<'static>>, ram: &Ram) -> ! {
    let mut devices: [_; MAX_DEVICES] = core::array::from_fn(|_| devices.next());
    let frames = ram
        .iter()
        .find(|frames| frames.end.address() > SCRATCH_START)
        .expect("RAM reaches the scratch area");
    let mut flood =
        Flood { random: SmallRng::seed_from_u64(1), scratch: SCRATCH_START..frames.end.address() };
    let mut requests = 0;
    loop {
        for (number, device) in (0..).zip(devices.iter_mut().flatten()) {
            let before = requests / REQUESTS_PER_LINE;
            requests += flood.session(device, RINGS + number * 0x1_0000);
            if requests / REQUESTS_PER_LINE > before {
                println!("flood: {requests} requests");
            }
        }
    }
}

impl Flood {
    /// Resets the device, and sends requests until it needs a reset or a random limit is reached.
    /// Returns the number of requests.
    fn session(&mut self, device: &mut MmioTransport<'static>, rings: u64) -> u64 {
        let features_ok =
            DeviceStatus::ACKNOWLEDGE | DeviceStatus::DRIVER | DeviceStatus::FEATURES_OK;
        let table = |queue: u16| rings + u64::from(queue) * 0x3000;
        device.set_status(DeviceStatus::empty());
        let features = device.read_device_features() & (self.random.random::<u64>() | 1 << 32);
        device.write_driver_features(features);
        device.set_status(features_ok);
        for queue in 0..QUEUES {
            let table = table(queue);
            write(table + 0x1000, 0u32);
            device.queue_set(queue, ENTRIES.into(), table, table + 0x1000, table + 0x2000);
        }
        device.finish_init();

        let mut avail_index = [0u16; QUEUES as usize];
        let mut requests = 0;
        for _ in 0..self.random.random_range(1..200) {
            let queue = self.random.random_range(0..QUEUES);
            let table = table(queue);
            let count = self.random.random_range(1..=ENTRIES / 4);
            let avail_index = &mut avail_index[usize::from(queue)];
            for _ in 0..count {
                let head = self.descriptor(table);
                write(table + 0x1004 + 2 * u64::from(*avail_index % ENTRIES), head);
                *avail_index = avail_index.wrapping_add(1);
            }
            // Once in a while, publish a random index, which breaks the ring.
            let is_corrupt = self.random.random_ratio(1, 500);
            write(table + 0x1002, if is_corrupt { self.random.random() } else { *avail_index });
            device.notify(queue);
            requests += u64::from(count);
            if device.get_status().contains(DeviceStatus::DEVICE_NEEDS_RESET) {
                break;
            }
        }
        requests
    }

    /// Writes a descriptor and some of its buffer, and returns its index.
    fn descriptor(&mut self, table: u64) -> u16 {
        // This flag is never set, because a random indirect table could point at the kernel's own
        // memory.
        const INDIRECT: u16 = 4;
        let random = &mut self.random;
        let data = SCRATCH_START + random.random_range(0..DATA_BYTES / 4 - 64) * 4;
        let address = match random.random_range(0..16) {
            0 => random.random::<u64>() | 1 << 40,
            1..4 => random.random_range(self.scratch.clone()) & !3,
            _ => data,
        };
        let flags: u16 = random.random();
        let length = random.random::<u32>() >> random.random_range(0..32) & !3;
        let frames = Frame::containing(SCRATCH_START).zip(Frame::containing(self.scratch.end));
        let frames = frames.map_or(0..1, |(first, end)| first.0..end.0);
        for word in 0..16 {
            let value = match random.random_range(0..4) {
                0 => random.random_range(0..9),
                1 => random.random::<u32>() | 1 << 20,
                _ => random.random_range(frames.clone()),
            };
            write(data + 4 * word, value);
        }
        let index = random.random_range(0..ENTRIES);
        let next = random.random_range(0..=ENTRIES);
        let entry = table + 16 * u64::from(index);
        write(entry, address);
        write(
            entry + 8,
            u64::from(length) | u64::from(flags & !INDIRECT) << 32 | u64::from(next) << 48,
        );
        index
    }
}
