//! The allocator through its public interface.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use ebb_guest_driver::*;

type Pages = Allocator<'static, spin::Mutex<()>>;

const MOVABLE: Usage = Usage::Movable(Mapping { owner: 0, index: 0 });

fn add(pages: &Pages, frames: Range<u32>) -> Result<(), RegionError> {
    let frames = Frame(frames.start)..Frame(frames.end);
    pages.add_region(frames.clone(), vec![0xff; metadata_bytes(frames)].leak())
}

fn with_pageblocks(count: u32, shuffle_seed: Option<u64>) -> Pages {
    let mut settings = Settings::DEFAULT;
    settings.shuffle = shuffle_seed.map(|seed| Shuffle { order: Order::MAX, seed });
    let pages = Pages::new(settings);
    add(&pages, 0..count * 512).unwrap();
    pages
}

fn drain(pages: &Pages, order: Order, usage: Usage) -> Vec<Block> {
    std::iter::from_fn(|| pages.allocate(order, usage).ok()).collect()
}

#[test]
fn a_bad_free_is_an_error_that_changes_nothing() {
    let pages = with_pageblocks(4, None);
    let order = Order::new(2).unwrap();
    let block = pages.allocate(order, Usage::Pinned).unwrap();
    let before = pages.counts();
    let frame = block.frame;
    let free = |frame, order| pages.free(Block { frame, order });

    assert_eq!(
        free(frame, Order::PAGE),
        Err(FreeError::WrongOrder { frame, allocated: order, given: Order::PAGE })
    );
    for frame in [Frame(frame.0 + 1), Frame(frame.0 + 4), Frame(1024), Frame(1500)] {
        assert_eq!(free(frame, Order::PAGE), Err(FreeError::NotAllocated(frame)));
    }
    for frame in [Frame(2048), Frame(u32::MAX)] {
        assert_eq!(free(frame, Order::MAX), Err(FreeError::OutsideMemory(frame)));
    }
    assert_eq!(pages.counts(), before);
    assert_eq!(
        [pages.free(block), pages.free(block)],
        [Ok(()), Err(FreeError::NotAllocated(frame))]
    );
    assert_eq!(drain(&pages, Order::MAX, Usage::Pinned).len(), 2);
}

#[test]
fn a_bad_region_is_refused_and_the_top_of_memory_is_usable() {
    let pages = with_pageblocks(2, None);
    assert_eq!(add(&pages, 5000..5000), Err(RegionError::Empty));
    assert_eq!(add(&pages, 1023..2000), Err(RegionError::Overlap(Frame(0))));
    let short = pages.add_region(Frame(2048)..Frame(4096), vec![0; 100].leak());
    assert!(matches!(short, Err(RegionError::MetadataTooSmall { given: 100, .. })));

    add(&pages, u32::MAX - 700..u32::MAX).unwrap();
    (2..32).for_each(|n| add(&pages, n * 1000..n * 1000 + 1).unwrap());
    assert_eq!(add(&pages, 90_000..90_001), Err(RegionError::TooMany));
    let all = drain(&pages, Order::PAGE, MOVABLE);
    assert_eq!(all.len(), 1024 + 700 + 30);
    all.into_iter().for_each(|block| pages.free(block).unwrap());
}

#[test]
fn metadata_takes_at_most_16_bytes_a_page() {
    assert!(metadata_bytes(Frame(0)..Frame(1 << 18)) <= 16 << 18);
}

#[test]
fn pinned_pages_keep_to_few_pageblocks_even_when_they_must_fall_back() {
    let pages = with_pageblocks(32, None);
    let pageblocks = |blocks: &[Block]| {
        blocks.iter().map(|block| block.frame.0 / 512).collect::<BTreeSet<_>>().len()
    };
    let mut pinned = Vec::new();
    let mut movable = Vec::new();
    for _ in 0..400 {
        pinned.push(pages.allocate(Order::PAGE, Usage::Pinned).unwrap());
        movable.extend((0..30).map(|_| pages.allocate(Order::PAGE, MOVABLE).unwrap()));
    }
    assert_eq!(pageblocks(&pinned), 1);

    // Fill the rest with movable pages, even in the pinned pageblock, and then free half of them.
    movable.extend(drain(&pages, Order::PAGE, MOVABLE));
    assert_eq!(pages.counts().free, 0);
    let mut random = fastrand::Rng::with_seed(1);
    random.shuffle(&mut movable);
    movable.iter().step_by(2).for_each(|&block| pages.free(block).unwrap());
    pinned.extend((0..400).map(|_| pages.allocate(Order::PAGE, Usage::Pinned).unwrap()));
    assert_eq!(pageblocks(&pinned), 3);
}

/// Fills every page, and keeps `kept[n]` of those in pageblock `n`.
fn fragment(pages: &Pages, kept: &[u32]) -> BTreeMap<u32, Block> {
    let blocks = (0..).map_while(|index| {
        Some((
            index,
            pages.allocate(Order::PAGE, Usage::Movable(Mapping { owner: 3, index })).ok()?,
        ))
    });
    let mut blocks: BTreeMap<_, _> = blocks.collect();
    blocks.retain(|_, block| {
        block.frame.0 % 512 < kept[block.frame.0 as usize / 512] || pages.free(*block).is_err()
    });
    blocks
}

#[test]
fn compaction_clears_the_emptiest_pageblocks_first_in_bounded_steps() {
    let pages = with_pageblocks(4, None);
    let mut blocks = fragment(&pages, &[100, 400, 20, 200]);
    let mut moves = Vec::new();
    let mut owner = |request: Move| {
        assert_eq!(blocks.insert(request.mapping.index, request.to), Some(request.from));
        moves.push((request.from.frame.0 / 512, request.to.frame.0 / 512));
        true
    };
    assert!(matches!(pages.compact(20, &mut owner), Compaction { moved: 20, finished: false, .. }));
    assert_eq!(pages.counts().reportable, 512);
    assert!(matches!(
        pages.compact(1000, &mut owner),
        Compaction { moved: 100, finished: true, .. }
    ));
    moves.dedup();
    assert_eq!(moves, [(2, 1), (0, 1), (0, 3)]);
    assert_eq!(pages.counts().reportable, 1024);
}

#[test]
fn compaction_survives_an_owner_that_refuses_or_frees() {
    let pages = with_pageblocks(4, None);
    fragment(&pages, &[1, 400, 20, 40]);
    let free = pages.counts().free;
    let outcome = pages.compact(1000, |request| match request.from.frame.0 / 512 {
        0 => pages.free(request.from).is_err(),
        pageblock => pageblock == 3,
    });
    assert!(matches!(outcome, Compaction { moved: 40, finished: true, .. }));
    assert_eq!((pages.counts().free, pages.counts().reportable), (free + 1, 1024));

    // The next round retries the blocks that were refused.
    assert_eq!((outcome.refused, pages.compact(1000, |_| true).moved), (2, 20));
    assert_eq!(pages.counts().reportable, 1536);
}

#[test]
fn a_block_can_be_pinned_and_given_to_another_owner() {
    let pages = with_pageblocks(2, None);
    let lone = *fragment(&pages, &[1, 400]).values().find(|block| block.frame.0 == 0).unwrap();
    assert_eq!(pages.set_usage(lone, Usage::Pinned), Ok(true));
    assert_eq!(pages.compact(10, |_| true).moved, 0);

    let mapping = Mapping { owner: 8, index: 9 };
    assert_eq!(pages.set_usage(lone, Usage::Movable(mapping)), Ok(true));
    let owner = |request: Move| {
        request.mapping == mapping && pages.set_usage(lone, Usage::Pinned) == Ok(false)
    };
    assert_eq!(pages.compact(10, owner).moved, 1);
    assert_eq!(pages.set_usage(lone, Usage::Pinned), Err(FreeError::NotAllocated(lone.frame)));
}

#[test]
fn shuffling_can_start_after_the_memory_was_added() {
    let [early, late] = [Some(5), None].map(|seed| with_pageblocks(64, seed));
    late.set_shuffle(Some(Shuffle { order: Order::MAX, seed: 5 }));
    let [early, late] = [early, late].map(|pages| drain(&pages, Order::MAX, Usage::Pinned));
    assert!(early == late && !late.is_sorted());
}

fn chi_squared(counts: impl ExactSizeIterator<Item = u32>, draws: u32) -> f64 {
    let expected = f64::from(draws) / counts.len() as f64;
    counts.map(|count| (f64::from(count) - expected).powi(2) / expected).sum()
}

#[test]
fn the_shuffle_is_uniform_over_old_and_added_memory() {
    let mut seeds = fastrand::Rng::with_seed(1);
    let mut orders = BTreeMap::<_, u32>::new();
    let draws = 12_000;
    let mut metadata = [0, 1].map(|_| vec![0; metadata_bytes(Frame(0)..Frame(3072))]);
    for _ in 0..draws {
        let mut settings = Settings::DEFAULT;
        settings.shuffle = Some(Shuffle { order: Order::MAX, seed: seeds.u64(..) });
        let pages = Allocator::<spin::Mutex<()>>::new(settings);
        for (frames, metadata) in
            [Frame(0)..Frame(3072), Frame(8192)..Frame(10240)].into_iter().zip(&mut metadata)
        {
            pages.add_region(frames, metadata).unwrap();
        }
        let order: Vec<_> =
            std::iter::from_fn(|| pages.allocate(Order::MAX, Usage::Pinned).ok()).collect();
        *orders.entry(order).or_default() += 1;
    }
    assert_eq!(orders.len(), 120, "every order of five blocks");
    // The 0.1% and 99.9% points for 119 degrees of freedom.
    let statistic = chi_squared(orders.into_values(), draws);
    assert!((76.9..172.4).contains(&statistic), "{statistic}");
}

#[test]
fn a_shuffled_free_picks_head_and_tail_evenly() {
    let heads = |pages: Pages| {
        let mut block = pages.allocate(Order::MAX, Usage::Pinned).unwrap();
        let is_back_at_once = |_: &u32| {
            pages.free(block).unwrap();
            let next = pages.allocate(Order::MAX, Usage::Pinned).unwrap();
            std::mem::replace(&mut block, next) == next
        };
        u32::try_from((0..10_000).filter(is_back_at_once).count()).unwrap()
    };
    assert_eq!(heads(with_pageblocks(16, None)), 10_000);
    let heads = heads(with_pageblocks(16, Some(1)));
    // The 99.9% point for one degree of freedom.
    assert!(chi_squared([heads, 10_000 - heads].into_iter(), 10_000) < 10.83, "{heads}");
}

#[test]
fn a_block_that_is_likely_to_merge_goes_to_the_tail() {
    let pages = with_pageblocks(2, None);
    let all = drain(&pages, Order::PAGE, Usage::Pinned);
    // Frames 2 and 3 are the buddy of the pair that frame 0 is in. Nothing near 100 or 200 is free.
    for frame in [2, 3, 100, 0, 200] {
        pages.free(*all.iter().find(|block| block.frame.0 == frame).unwrap()).unwrap();
    }
    let order = drain(&pages, Order::PAGE, Usage::Pinned).into_iter().map(|block| block.frame.0);
    assert_eq!(order.collect::<Vec<_>>(), [200, 100, 0, 2, 3]);
}
