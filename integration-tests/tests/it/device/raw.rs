//! A driver that writes its rings by hand, so that it can send anything.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Instant;

use ebb_balloon::{OfferedFeatures, feature};
use ebb_integration_tests::process::Memory;
use ebb_integration_tests::{MIB, TIMEOUT, eventually};
use ebb_loopback::Machine;
use ebb_memory::{Advice, Backing, GuestRam, Options};
use virtio_drivers::transport::{DeviceStatus, Transport};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend};

pub const PAGE: u64 = 4096;
/// Pages in a block. The first block holds the rings.
pub const BLOCK: u32 = 512;
pub const INFLATE: u16 = 0;
pub const DEFLATE: u16 = 1;
pub const STATISTICS: u16 = 2;
pub const VERSION_1: u64 = 1 << 32;
/// The features that Linux's driver negotiates.
pub const LINUX: u64 =
    feature::MUST_TELL_HOST | feature::STATISTICS | feature::DEFLATE_ON_OOM | feature::REPORTING;

pub const NEXT: u16 = 1;
pub const WRITE: u16 = 2;
const QUEUE_SIZE: u16 = 128;

/// An entry of a descriptor table.
pub struct Descriptor {
    address: u64,
    len: u32,
    flags: u16,
    next: u16,
}

pub fn descriptor(address: u64, len: u32, flags: u16, next: u16) -> Descriptor {
    Descriptor { address, len, flags, next }
}

pub fn address(frame: u32) -> u64 {
    u64::from(frame) * PAGE
}

/// The frames of a range of 2 MiB blocks.
pub fn blocks(numbers: Range<u32>) -> Range<u32> {
    numbers.start * BLOCK..numbers.end * BLOCK
}

pub fn options(mib: u64, backing: Backing, advice: Advice) -> Options {
    Options { size: mib * MIB, backing, advice, fault_around: 0 }
}

/// RAM as a real guest has it, with the hole below 4 GiB.
pub fn x86_ram(options: Options) -> GuestRam {
    GuestRam::with_layout(options, ebb_machine::arch::ram_ranges(options.size)).unwrap()
}

/// The payload of a panic for too few huge pages.
struct HugePageLost;

/// Runs a test that counts huge pages exactly on this machine, whose own reclaim may split one at
/// any moment. That is rare, so a failure of [`check_huge`] gets three tries. Any other failure is
/// final.
pub fn retry_if_huge_pages_are_lost(test: fn()) {
    for _ in 0..3 {
        match std::panic::catch_unwind(test) {
            Ok(()) => return,
            Err(payload) if payload.is::<HugePageLost>() => {}
            Err(payload) => std::panic::resume_unwind(payload),
        }
    }
    panic!("there were too few huge pages, three times in a row");
}

/// Asserts that `expected` bytes are on huge pages. A lower figure may be the work of the host's
/// reclaim, so it panics in the way that [`retry_if_huge_pages_are_lost`] retries.
#[track_caller]
pub fn check_huge(bytes: u64, expected: u64) {
    if bytes < expected {
        eprintln!("{bytes} bytes are on huge pages, and not {expected}");
        std::panic::panic_any(HugePageLost);
    }
    assert_eq!(bytes, expected);
}

/// Waits until this many bytes are on huge pages, and then checks that as [`check_huge`] does.
#[track_caller]
pub fn wait_for_huge(ram: &impl Pages, expected: u64) {
    let started = Instant::now();
    while ram.host_memory().huge != expected && started.elapsed() < TIMEOUT / 8 {
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    check_huge(ram.host_memory().huge, expected);
}

/// A guest's view of its RAM: one word on each page.
pub trait Pages {
    fn ram(&self) -> &GuestRam;

    fn write(&self, frames: impl IntoIterator<Item = u32>, value: u64) {
        for frame in frames {
            self.ram().memory().write_obj(value, GuestAddress(address(frame))).unwrap();
        }
    }

    fn read(&self, frame: u32) -> u64 {
        self.ram().memory().read_obj(GuestAddress(address(frame))).unwrap()
    }

    fn holds(&self, frames: impl IntoIterator<Item = u32>, value: u64) -> bool {
        frames.into_iter().all(|frame| self.read(frame) == value)
    }

    /// The host kernel's memory counters for the whole of this RAM.
    fn host_memory(&self) -> Memory {
        let base = self.ram().host_base() as u64;
        Memory::own(base..base + self.ram().memory().last_addr().0)
    }

    /// How many of these pages the kernel has in memory.
    fn present(&self, frames: Range<u32>) -> usize {
        let mut flags = vec![0u8; frames.len()];
        let start =
            self.ram().memory().get_host_address(GuestAddress(address(frames.start))).unwrap();
        // SAFETY: there is one byte for each page of the range.
        let result = unsafe { libc::mincore(start.cast(), flags.len() * 4096, flags.as_mut_ptr()) };
        assert_eq!(result, 0);
        flags.iter().filter(|&&flags| flags & 1 != 0).count()
    }
}

impl Pages for GuestRam {
    fn ram(&self) -> &GuestRam {
        self
    }
}

pub struct RawDriver {
    pub machine: Machine,
    pub transport: ebb_loopback::Transport,
    pub reporting_queue: u16,
    sent: [u16; 5],
}

impl Pages for RawDriver {
    fn ram(&self) -> &GuestRam {
        &self.machine.ram
    }
}

impl RawDriver {
    /// A device that has not been started.
    pub fn new(options: Options) -> Self {
        let machine = Machine::with_ram(x86_ram(options), OfferedFeatures::default()).unwrap();
        Self { transport: machine.transport(), machine, reporting_queue: 3, sent: [0; 5] }
    }

    /// A device that has been started as Linux would.
    pub fn linux(options: Options) -> Self {
        let mut raw = Self::new(options);
        raw.start(LINUX, &[0, 1, 2, 3]);
        raw
    }

    /// 64 MiB on huge pages, all of it written with ones.
    pub fn filled() -> Self {
        let raw = Self::linux(options(64, Backing::Thp, Advice::DontNeed));
        raw.write(blocks(1..32), 1);
        raw
    }

    /// Resets the device and starts it. The last of `queues` is the reporting queue.
    pub fn start(&mut self, features: u64, queues: &[u16]) {
        self.prepare(features, queues);
        self.transport.finish_init();
    }

    /// Resets the device and sets it up as [`Self::start`] does, but does not set `DRIVER_OK`.
    pub fn prepare(&mut self, features: u64, queues: &[u16]) {
        self.transport.set_status(DeviceStatus::empty());
        self.transport.write_driver_features(features | VERSION_1);
        self.transport.set_status(
            DeviceStatus::ACKNOWLEDGE | DeviceStatus::DRIVER | DeviceStatus::FEATURES_OK,
        );
        for &queue in queues {
            let table = Self::table(queue);
            self.put(table, &[0; 0x3000]);
            self.transport.queue_set(
                queue,
                QUEUE_SIZE.into(),
                table,
                table + 0x1000,
                table + 0x2000,
            );
        }
        self.sent = [0; 5];
        self.reporting_queue = *queues.last().unwrap();
    }

    /// The address of a queue's descriptor table. Its available and used rings are in the next two
    /// pages.
    pub fn table(queue: u16) -> u64 {
        0x1_0000 * (u64::from(queue) + 1)
    }

    pub fn put(&self, address: u64, bytes: &[u8]) {
        self.ram().memory().write_slice(bytes, GuestAddress(address)).unwrap();
    }

    /// Writes descriptors from entry 0 on, and makes entry 0 available, without notifying the
    /// device.
    pub fn add_request(&mut self, queue: u16, descriptors: &[Descriptor]) {
        for (index, Descriptor { address, len, flags, next }) in (0..).zip(descriptors) {
            let fields = [
                &address.to_le_bytes()[..],
                &len.to_le_bytes(),
                &flags.to_le_bytes(),
                &next.to_le_bytes(),
            ];
            self.put(Self::table(queue) + 16 * index, &fields.concat());
        }
        let sent = &mut self.sent[usize::from(queue)];
        *sent = sent.wrapping_add(1);
        self.machine
            .ram
            .memory()
            .store(*sent, GuestAddress(Self::table(queue) + 0x1002), Release)
            .unwrap();
    }

    /// Whether every request that was sent on a queue is in its used ring.
    pub fn is_completed(&self, queue: u16) -> bool {
        let used: u16 =
            self.ram().memory().load(GuestAddress(Self::table(queue) + 0x2002), Acquire).unwrap();
        used == self.sent[usize::from(queue)]
    }

    /// Sends a request, and waits until the device has completed it.
    pub fn request(&mut self, queue: u16, descriptors: &[Descriptor]) {
        self.add_request(queue, descriptors);
        self.transport.notify(queue);
        let deadline = Instant::now() + TIMEOUT;
        while !self.is_completed(queue) {
            assert!(Instant::now() < deadline, "queue {queue} did not complete its request");
            self.machine.wait(Some(deadline));
        }
    }

    /// Puts `bytes` in a buffer, and returns a descriptor of it.
    pub fn buffer(&self, queue: u16, bytes: &[u8]) -> Descriptor {
        let address = 0x10_0000 + 0x3_0000 * u64::from(queue);
        self.put(address, bytes);
        descriptor(address, bytes.len().try_into().unwrap(), 0, 0)
    }

    /// Inflates or deflates, 256 frames at a time.
    pub fn send(&mut self, queue: u16, frames: impl IntoIterator<Item = u32>) {
        let bytes: Vec<_> = frames.into_iter().flat_map(u32::to_le_bytes).collect();
        bytes.chunks(1024).for_each(|bytes| self.request(queue, &[self.buffer(queue, bytes)]));
    }

    /// Reports ranges of bytes in one request.
    pub fn report_bytes(&mut self, ranges: &[(u64, u32)]) {
        let flags = |next| if usize::from(next) < ranges.len() { WRITE | NEXT } else { WRITE };
        let chain: Vec<_> = (1..)
            .zip(ranges)
            .map(|(next, &(start, len))| descriptor(start, len, flags(next), next))
            .collect();
        self.request(self.reporting_queue, &chain);
    }

    pub fn report(&mut self, frames: Range<u32>) {
        self.report_bytes(&[(address(frames.start), (frames.end - frames.start) * 4096)]);
    }

    #[track_caller]
    pub fn wait_until_present(&self, frames: Range<u32>, count: usize) {
        eventually("pages to leave", || self.present(frames.clone()), |&present| present == count);
    }

    /// Waits until the device has done all the discards that it has deferred so far. They are done
    /// in order, so this inflates the last page of RAM and waits until that has been discarded.
    pub fn wait_for_deferred_discards(&mut self) {
        let last = u32::try_from(self.ram().memory().last_addr().0 / PAGE).unwrap();
        // The page's block may still be queued from an earlier call, with an earlier deadline, so
        // only the second round proves anything.
        for _ in 0..2 {
            self.write([last], 1);
            self.send(INFLATE, [last]);
            self.wait_until_present(last..last + 1, 0);
            self.send(DEFLATE, [last]);
        }
    }
}
