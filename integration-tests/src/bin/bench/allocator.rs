//! Benchmarks of the guest driver's page allocator, in this process and without a guest.

use std::collections::HashMap;
use std::hint::black_box;
use std::ops::Range;
use std::time::{Duration, Instant};

use buddy_system_allocator::FrameAllocator;
use ebb_guest_driver::{
    Allocator, Balloon, Block, Config, Frame, Mapping, Order, Settings, Shuffle, Usage,
    metadata_bytes,
};
use ebb_integration_tests::report::Goal::{AtLeast, AtMost};
use ebb_integration_tests::report::Section;
use ebb_loopback::{Hal, Machine};

use crate::Args;

type Pages<'m> = Allocator<'m, spin::Mutex<()>>;

const MOVABLE: Usage = Usage::Movable(Mapping { owner: 0, index: 0 });
const GIB_PAGES: u32 = 1 << 18;

fn with_pages<T>(frames: Range<u32>, settings: Settings, test: impl FnOnce(&Pages<'_>) -> T) -> T {
    let frames = Frame(frames.start)..Frame(frames.end);
    let mut metadata = vec![0; metadata_bytes(frames.clone())];
    let pages = Pages::new(settings);
    pages.add_region(frames, &mut metadata).unwrap();
    test(&pages)
}

/// A sequence of operations. Each names a slot and an order: it frees the block that is in the
/// slot, or if the slot is empty, allocates a block of that order into it.
type Script = Vec<(usize, Order)>;

fn scripts() -> [(&'static str, Script); 4] {
    let mut random = fastrand::Rng::with_seed(1);
    let slots = || (0..200_000).map(|slot| (slot, Order::PAGE));
    let mut shuffled: Script = slots().collect();
    random.shuffle(&mut shuffled);
    let mixed =
        (0..1_000_000).map(|_| (random.usize(..20_000), Order::new(random.u8(..=4)).unwrap()));
    [
        ("one page, over and over", vec![(0, Order::PAGE); 1_000_000]),
        ("fill, and free in order", slots().chain(slots()).collect()),
        ("fill, and free at random", slots().chain(shuffled).collect()),
        ("mixed orders at random", mixed.collect()),
    ]
}

/// Runs a script, and returns the mean nanoseconds for each operation.
fn time_script(script: &Script, allocate: impl Fn(Order) -> Block, free: impl Fn(Block)) -> f64 {
    let mut slots = vec![None; 200_000];
    let started = Instant::now();
    for &(slot, order) in script {
        match slots[slot].take() {
            Some(block) => free(block),
            None => slots[slot] = Some(black_box(allocate(order))),
        }
    }
    started.elapsed().as_secs_f64() * 1e9 / script.len() as f64
}

pub fn speed(args: &Args) -> Section {
    const PEER: &str = "buddy_system_allocator";
    let mut section = Section::new("Nanoseconds to allocate or free, behind the same spin lock");
    let scripts = scripts();
    for _ in section.rounds(3 * args.rounds) {
        for (row, script) in &scripts {
            let ours = with_pages(0..GIB_PAGES, Settings::DEFAULT, |pages| {
                time_script(
                    script,
                    |order| pages.allocate(order, MOVABLE).unwrap(),
                    |block| pages.free(block).unwrap(),
                )
            });
            section.add(row, "ebb", ours);

            // The peer allocator gets the same maximum order.
            let peer = spin::Mutex::new(FrameAllocator::<11>::new());
            peer.lock().add_frame(0, GIB_PAGES as usize);
            let allocate = |order: Order| {
                let frame = peer.lock().alloc(order.pages() as usize).unwrap();
                Block { frame: Frame(frame.try_into().unwrap()), order }
            };
            let free = |block: Block| {
                peer.lock().dealloc(block.frame.0 as usize, block.order.pages() as usize)
            };
            section.add(row, PEER, time_script(script, allocate, free));
        }
    }
    let ratios =
        scripts.iter().map(|(row, _)| section.median(row, PEER) / section.median(row, "ebb"));
    section.target("peer ÷ ebb, at its least", ratios.fold(f64::INFINITY, f64::min), AtLeast(1.0));
    let metadata = metadata_bytes(Frame(0)..Frame(GIB_PAGES)) as f64 / f64::from(GIB_PAGES);
    section.target("bytes of metadata for each page", metadata, AtMost(16.0));
    section
}

/// Times a reporting pass. Only the driver's own time is counted, not its waits for the device.
pub fn pass(args: &Args) -> Section {
    let mut section = Section::new("Microseconds of the driver's time in a reporting pass");
    for (column, gib) in [("2 GiB free", 2), ("128 GiB free", 128)] {
        let machine = Machine::with_defaults(u64::from(4 + gib) << 30).unwrap();
        with_pages(4 * GIB_PAGES..(4 + gib) * GIB_PAGES, Settings::DEFAULT, |pages| {
            // SAFETY: the frames are the machine's RAM above 4 GiB, and this is the only driver.
            let driver = unsafe {
                Balloon::<_, Hal, _>::new(
                    machine.transport(),
                    pages,
                    machine.direct_map(),
                    Config::default(),
                )
            };
            let mut driver = driver.unwrap();
            let mut now = Duration::ZERO;
            let mut report = || {
                let mut spent = Duration::ZERO;
                while pages.counts().reported < pages.counts().total {
                    // Run the device now, so that it does not compete for a CPU while the driver is
                    // being timed.
                    machine.mmio.pause();
                    now += Duration::from_secs(4);
                    let started = Instant::now();
                    driver.poll(now).unwrap();
                    spent += started.elapsed();
                    machine.mmio.resume();
                }
                spent.as_secs_f64() * 1e6
            };
            report();
            for _ in 0..10 * args.rounds {
                for count in [32, 256] {
                    let blocks: Vec<_> =
                        (0..count).map(|_| pages.allocate(Order::MAX, MOVABLE).unwrap()).collect();
                    blocks.into_iter().for_each(|block| pages.free(block).unwrap());
                    section.add(&format!("{count} new blocks"), column, report());
                }
            }
        });
    }
    let growth = section.median("256 new blocks", "128 GiB free")
        / section.median("256 new blocks", "2 GiB free");
    section.target("256 new blocks: 128 GiB ÷ 2 GiB", growth, AtMost(1.5));
    section
}

/// Simulates 16 GiB behind a direct-mapped cache of 4 GiB, and a job that takes 1 GiB in 4 MiB
/// blocks. Between jobs, a generation of 16 processes fills three quarters of memory together, and
/// exits.
pub fn cache() -> Section {
    const CACHE_BLOCKS: u32 = 1024;
    const JOB_BLOCKS: usize = 256;
    let mut section =
        Section::new("Per cent of a job's blocks that conflict in a direct-mapped cache");
    for seed in 0..21 {
        for (column, shuffle) in
            [("in order", None), ("shuffled", Some(Shuffle { order: Order::MAX, seed }))]
        {
            let mut settings = Settings::DEFAULT;
            settings.shuffle = shuffle;
            let mut random = fastrand::Rng::with_seed(!seed);
            with_pages(0..16 * GIB_PAGES, settings, |pages| {
                let take = || pages.allocate(Order::MAX, MOVABLE).unwrap();
                let give = |blocks: Vec<Block>| {
                    blocks.into_iter().rev().for_each(|block| pages.free(block).unwrap())
                };
                for age in 0..=100 {
                    if [0, 1, 10, 100].contains(&age) {
                        let job: Vec<_> = std::iter::repeat_with(take).take(JOB_BLOCKS).collect();
                        let mut sets = HashMap::<_, usize>::new();
                        for block in &job {
                            let set = block.frame.0 / Order::MAX.pages() % CACHE_BLOCKS;
                            *sets.entry(set).or_default() += 1;
                        }
                        let conflicts: usize =
                            sets.into_values().filter(|&sharers| sharers > 1).sum();
                        section.add(
                            &format!("generation {age}"),
                            column,
                            conflicts as f64 * 100.0 / JOB_BLOCKS as f64,
                        );
                        give(job);
                    }
                    let mut processes = vec![Vec::new(); 16];
                    (0..3072).for_each(|_| processes[random.usize(..16)].push(take()));
                    processes.into_iter().for_each(give);
                }
            });
        }
    }
    section
}
