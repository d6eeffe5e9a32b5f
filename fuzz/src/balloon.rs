//! The fuzz target for the balloon. It sends well-formed requests with any contents, and checks the
//! result against a model of which pages the guest has freed.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use arbitrary::Arbitrary;
use ebb_balloon::{Balloon, Control, OfferedFeatures, feature};
use ebb_memory::{Advice, Backing, Discarder, GuestRam, Options};
use ebb_stats::Tag;
use ebb_virtio::Notifiers;
use strum::VariantArray;
use vm_memory::{Bytes, GuestAddress};

use crate::driver::{Driver, Number, RAM_BYTES, RING_BYTES};

const PAGE: usize = 4096;
const PAGES: u32 = RAM_BYTES / 4096;
/// The pages for the driver's rings, plus one for its frame lists and statistics. They are never
/// ballooned or reported.
const OWN_PAGES: u32 = RING_BYTES / 4096 + 1;
const INFLATE_QUEUE: u8 = 0;
const DEFLATE_QUEUE: u8 = 1;
const STATISTICS_QUEUE: u8 = 2;
const REPORTING_QUEUE: u8 = 4;
/// `VIRTIO_BALLOON_F_PAGE_REPORTING`, which this guest always negotiates.
const REPORTING_FEATURE: u32 = 1 << 5;

#[derive(Arbitrary, Debug)]
struct Setup {
    backing: u8,
    advice: u8,
    features: u8,
}

#[derive(Arbitrary, Debug)]
enum Step {
    Report(Vec<(Number, Number)>),
    Inflate(Frames),
    Deflate(Frames),
    /// The guest uses pages that are not in the balloon.
    Write(Frames),
    Statistics(Vec<(u8, u64)>, u8),
    Poison(u8),
    Reset(u8),
    DropLazy,
    Wait(u16),
}

#[derive(Arbitrary, Debug)]
enum Frames {
    Run { first: u16, count: u16, step: u8 },
    Block(u8),
    Any([u32; 2]),
}

impl Frames {
    fn list(&self) -> Vec<u32> {
        let frames: Vec<_> = match *self {
            Self::Run { first, count, step } => (u32::from(first % 1536)..)
                .step_by(usize::from(step % 3) + 1)
                .take(usize::from(count % 1024))
                .collect(),
            Self::Block(number) => (u32::from(number % 3) * 512..).take(512).collect(),
            Self::Any(frames) => frames.into(),
        };
        frames.into_iter().filter(|&frame| frame >= OWN_PAGES).collect()
    }
}

/// What the guest expects to find in a page.
#[derive(Clone, Copy, Default)]
struct Page {
    /// The byte that the guest last filled the page with.
    byte: u8,
    /// Whether the guest has reported or ballooned the page since, so that it may read as zeros.
    is_freed: bool,
}

struct Guest {
    driver: Driver,
    control: Arc<Control>,
    features: u64,
    is_poisoned: bool,
    pages: Vec<Page>,
    ballooned: BTreeSet<u32>,
}

impl Guest {
    fn start(&mut self, features: u8) {
        self.features = self.driver.start(u32::from(features) | REPORTING_FEATURE).into();
        self.is_poisoned = false;
        self.ballooned = BTreeSet::new();
    }

    fn write(&mut self, frames: impl IntoIterator<Item = u32>) {
        for frame in
            frames.into_iter().filter(|frame| *frame < PAGES && !self.ballooned.contains(frame))
        {
            let page = &mut self.pages[frame as usize];
            *page = Page { byte: page.byte % 255 + 1, is_freed: false };
            self.driver.put(u64::from(frame) * 4096, &[page.byte; PAGE]);
        }
    }

    fn mark_freed(&mut self, frames: Range<u64>) {
        let [first, end] = [frames.start, frames.end]
            .map(|frame| usize::try_from(frame.min(PAGES.into())).unwrap());
        self.pages[first..end.max(first)].iter_mut().for_each(|page| page.is_freed = true);
    }

    fn request(&mut self, queue: u8, chain: &[(u64, u32, u16)]) {
        self.driver.offer(queue, chain, None);
        self.driver.serve(0);
        // The device holds on to a statistics buffer until it wants new figures.
        assert!(
            queue == STATISTICS_QUEUE || self.driver.is_completed(queue),
            "queue {queue} was not completed"
        );
    }

    fn send(&mut self, queue: u8, bytes: &[u8]) {
        self.driver.put(RING_BYTES.into(), bytes);
        self.request(queue, &[(RING_BYTES.into(), bytes.len().try_into().unwrap(), 0)]);
    }

    fn report(&mut self, ranges: &[(Number, Number)]) {
        // The lengths of a chain must add up to less than 4 GiB.
        let chain = ranges
            .iter()
            .take(8)
            .map(|(address, length)| (address.wide(), length.narrow() & 0x0fff_ffff, 2));
        let chain: Vec<_> =
            chain.filter(|&(address, ..)| address >= u64::from(OWN_PAGES) * 4096).collect();
        for &(address, length, _) in &chain {
            if let Some(end) = address.checked_add(length.into()).filter(|_| !self.is_poisoned) {
                self.mark_freed(address.div_ceil(4096)..end / 4096);
            }
        }
        if !chain.is_empty() {
            self.request(REPORTING_QUEUE, &chain);
        }
    }

    fn resize(&mut self, frames: &Frames, inflates: bool) {
        let frames = frames.list();
        for &frame in frames.iter().filter(|&&frame| frame < PAGES) {
            if inflates {
                self.ballooned.insert(frame);
                self.mark_freed(frame.into()..u64::from(frame) + 1);
            } else {
                self.ballooned.remove(&frame);
            }
        }
        self.send(
            if inflates { INFLATE_QUEUE } else { DEFLATE_QUEUE },
            &frames.into_iter().flat_map(u32::to_le_bytes).collect::<Vec<_>>(),
        );
        assert_eq!(self.control.actual(), self.ballooned.len() as u64 * 4096);
    }

    fn statistics(&mut self, records: &[(u8, u64)], cut: u8) {
        let bytes = records
            .iter()
            .take(40)
            .flat_map(|&(tag, value)| [&[tag % 20, 0][..], &value.to_le_bytes()].concat());
        let mut bytes: Vec<_> = bytes.collect();
        bytes.truncate(bytes.len().saturating_sub(usize::from(cut % 16)));
        if self.features & feature::STATISTICS != 0 {
            self.send(STATISTICS_QUEUE, &bytes);
            let whole = &records[..bytes.len() / 10];
            let reported = whole
                .iter()
                .rfind(|record| record.0 % 20 == Tag::FreeMemory as u8)
                .map(|record| record.1);
            assert_eq!(
                self.control
                    .statistics(Duration::MAX, Duration::ZERO)
                    .unwrap()
                    .get(Tag::FreeMemory),
                reported
            );
        }
    }

    fn check(&self) {
        let mut found = [0; PAGE];
        for (frame, &Page { byte, is_freed }) in
            (0..PAGES).zip(&self.pages).skip(OWN_PAGES as usize)
        {
            self.driver
                .ram
                .memory()
                .read_slice(&mut found, GuestAddress(u64::from(frame) * 4096))
                .unwrap();
            assert!(
                found == [byte; PAGE] || is_freed && found == [0; PAGE],
                "frame {frame} has changed"
            );
        }
    }
}

/// Fuzzes the balloon's queues and statistics, under each backing and advice. A byte may change
/// only in a whole page that the guest has freed and not written since, and the balloon's
/// accounting must be exact.
pub fn balloon(input: &[u8]) {
    let Some((setup, steps)) = crate::script::<Setup, Step>(input) else { return };
    let backing = [Backing::Thp, Backing::Small, Backing::Memfd][usize::from(setup.backing % 3)];
    let advice = Advice::VARIANTS[usize::from(setup.advice) % Advice::VARIANTS.len()];
    let Ok(ram) =
        GuestRam::new(Options { size: RAM_BYTES.into(), backing, advice, fault_around: 0 })
    else {
        return;
    };
    let ram = Arc::new(ram);
    let notifiers = Notifiers::new().unwrap();
    let device = Balloon::new(
        Discarder::new(Arc::clone(&ram)).unwrap(),
        OfferedFeatures::default(),
        Arc::clone(&notifiers),
    );
    let mut guest = Guest {
        control: device.control(),
        driver: Driver::new(ram, device, notifiers),
        features: 0,
        is_poisoned: false,
        pages: vec![Page::default(); PAGES as usize],
        ballooned: BTreeSet::new(),
    };
    guest.start(setup.features);
    guest.write(OWN_PAGES..PAGES);
    for step in steps {
        match step {
            Step::Report(ranges) => guest.report(&ranges),
            Step::Inflate(frames) => guest.resize(&frames, true),
            Step::Deflate(frames) => guest.resize(&frames, false),
            Step::Write(frames) => guest.write(frames.list()),
            Step::Statistics(records, cut) => guest.statistics(&records, cut),
            Step::Poison(value) => {
                guest.driver.mmio.write(0x10c, &[value & 1, 0, 0, 0]);
                guest.is_poisoned = value & 1 != 0 && guest.features & feature::PAGE_POISON != 0;
            }
            Step::Reset(features) => guest.start(features),
            Step::DropLazy => guest.control.drop_lazy(),
            Step::Wait(millis) => guest.driver.serve(millis),
        }
    }
    // Advance the clock so that all deferred work runs.
    guest.driver.serve(u16::MAX);
    guest.driver.serve(u16::MAX);
    guest.check();
}
