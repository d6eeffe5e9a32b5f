//! The `probe` workload, with which the benchmark times a device rather than a driver.
//!
//! It sends requests as Linux would: reports of 32 blocks of 4 MiB, and balloon requests of 256
//! frames, with one request in flight. It busy-polls the used ring. The benchmark controls it over
//! the console: after a command letter it prints `armed`, any further byte starts the command, and
//! it prints `took N us` when done.
//!
//! | Letter | Command |
//! |---|---|
//! | `w`, `p` | write to every page, or to one page in every 2 MiB |
//! | `r` | report the memory |
//! | `i`, `s` | inflate the balloon with it, in order or scattered |
//! | `d` | deflate the balloon |
//! | `k` | leave the first 64 MiB that is still in use out of later commands |
//! | any other | exit |

use core::time::Duration;

use ebb_guest::Spec;
use ebb_guest_driver::{Frame, Order};
use rand::SeedableRng;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use virtio_drivers::queue::VirtQueue;
use virtio_drivers::transport::mmio::MmioTransport;
use virtio_drivers::transport::{DeviceStatus, Transport};

use crate::clock::Clock;
use crate::memory::Ram;
use crate::ports::read_console;
use crate::virtio::IdentityHal;

const MUST_TELL_HOST: u64 = 1 << 0;
const STATISTICS: u64 = 1 << 1;
const REPORTING: u64 = 1 << 5;
const VERSION_1: u64 = 1 << 32;

const BLOCK_PAGES: u32 = Order::MAX.pages();
/// Scattered inflation is in a random order within each 64 MiB.
const WINDOW_PAGES: u32 = 16 * BLOCK_PAGES;

type Queue = VirtQueue<IdentityHal, 32>;
type Outcome = Result<(), virtio_drivers::Error>;

struct Probe<'a> {
    transport: MmioTransport<'static>,
    inflate: Queue,
    deflate: Queue,
    reports: Queue,
    ram: &'a Ram,
    /// The number of 64 MiB windows that the workload's size covers.
    windows: usize,
    /// The number of windows at the start that the commands leave alone.
    kept: usize,
}

pub fn run(
    mut transport: MmioTransport<'static>,
    ram: &Ram,
    clock: &Clock,
    spec: &Spec,
) -> Outcome {
    transport.set_status(DeviceStatus::ACKNOWLEDGE);
    transport.set_status(DeviceStatus::ACKNOWLEDGE | DeviceStatus::DRIVER);
    let features =
        transport.read_device_features() & (MUST_TELL_HOST | STATISTICS | REPORTING | VERSION_1);
    transport.write_driver_features(features);
    transport
        .set_status(DeviceStatus::ACKNOWLEDGE | DeviceStatus::DRIVER | DeviceStatus::FEATURES_OK);
    let mut queue = |index| {
        let mut queue = Queue::new(&mut transport, index, false, false)?;
        queue.set_dev_notify(false);
        Ok::<_, virtio_drivers::Error>(queue)
    };
    let inflate = queue(0)?;
    let deflate = queue(1)?;
    let statistics = (features & STATISTICS != 0).then(|| queue(2)).transpose()?;
    let reports = queue(2 + u16::from(statistics.is_some()))?;
    transport.finish_init();

    let bytes = spec.size.unwrap_or_default().0;
    let windows =
        usize::try_from(bytes.div_ceil(Frame(WINDOW_PAGES).address())).unwrap_or(usize::MAX);
    let mut probe = Probe { transport, inflate, deflate, reports, ram, windows, kept: 0 };
    assert!(probe.windows().count() == windows, "the guest has too little memory for that size");

    let mut shuffled: [u16; WINDOW_PAGES as usize] =
        core::array::from_fn(|n| n.try_into().unwrap_or(0));
    shuffled.shuffle(&mut SmallRng::seed_from_u64(1));
    println!("probe: ready");
    loop {
        let command = loop {
            match read_console() {
                Some(command) => break command,
                None => clock.wait_for_interrupt(Some(clock.now() + Duration::from_millis(5))),
            }
        };
        println!("probe: armed");
        while read_console().is_none() {}
        let started = clock.now();
        match command {
            b'w' => probe.write(1),
            b'p' => probe.write(Order::PAGEBLOCK.pages() as usize),
            b'k' => probe.kept += 1,
            b'r' => probe.report()?,
            b'i' => probe.send_frames(true, |n| n)?,
            b's' => probe.send_frames(true, |n| shuffled[n as usize].into())?,
            b'd' => probe.send_frames(false, |n| n)?,
            _ => return Ok(()),
        }
        println!("probe: took {} us", (clock.now() - started).as_micros());
    }
}

impl<'a> Probe<'a> {
    /// The first frame of each 64 MiB that the probe works on.
    fn windows(&self) -> impl Iterator<Item = u32> + use<'a> {
        let aligned = self.ram.iter().flat_map(|frames| {
            let first = frames.start.0.next_multiple_of(BLOCK_PAGES);
            (first..frames.end.0.saturating_sub(WINDOW_PAGES - 1)).step_by(WINDOW_PAGES as usize)
        });
        aligned.take(self.windows).skip(self.kept)
    }

    fn write(&self, stride: usize) {
        for first in self.windows() {
            for frame in (first..first + WINDOW_PAGES).step_by(stride) {
                // SAFETY: the frame is unused RAM.
                unsafe { (Frame(frame).address() as *mut u32).write_volatile(frame) };
            }
        }
    }

    fn report(&mut self) -> Outcome {
        let blocks = self
            .windows()
            .flat_map(|first| (first..first + WINDOW_PAGES).step_by(BLOCK_PAGES as usize));
        // SAFETY: each block is unused RAM, and is made into a slice once.
        let mut blocks = blocks.map(|frame| unsafe {
            core::slice::from_raw_parts_mut(Frame(frame).address() as *mut u8, Order::MAX.bytes())
        });
        loop {
            let mut batch: [&mut [u8]; 32] =
                core::array::from_fn(|_| blocks.next().unwrap_or_default());
            match batch.iter().take_while(|block| !block.is_empty()).count() {
                0 => return Ok(()),
                count => self.reports.add_notify_wait_pop(
                    &[],
                    &mut batch[..count],
                    &mut self.transport,
                )?,
            };
        }
    }

    /// Inflates or deflates every window. `page_at(n)` is the page of a window that is sent `n`th.
    fn send_frames(&mut self, inflates: bool, page_at: impl Fn(u32) -> u32) -> Outcome {
        for first in self.windows() {
            let mut frames = (0..WINDOW_PAGES).map(|n| (first + page_at(n)).to_le_bytes());
            for _ in 0..WINDOW_PAGES / 256 {
                let buffer: [_; 256] = core::array::from_fn(|_| frames.next().unwrap_or_default());
                let queue = if inflates { &mut self.inflate } else { &mut self.deflate };
                queue.add_notify_wait_pop(
                    &[buffer.as_flattened()],
                    &mut [],
                    &mut self.transport,
                )?;
            }
        }
        Ok(())
    }
}
