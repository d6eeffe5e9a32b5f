//! Property tests that check the allocator against a model which tracks the role of every page.

use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::isolate::{Batch, Scope};
use super::list::End;
use super::map::State;
use super::*;

type TestAllocator<'m> = Allocator<'m, spin::Mutex<()>>;

/// Unaligned edges, a hole inside one pageblock, and two adjacent regions.
const REGIONS: [Range<u32>; 4] = [3..2148, 2200..5120, 5120..7168, 20480..24577];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Role {
    Absent,
    Free,
    /// Free, and not allocated since the device acknowledged it.
    Reported,
    Allocated,
    Isolated,
}

#[derive(Clone, Debug)]
enum Action {
    Allocate { order: u8, movable: bool, count: u8 },
    Free { start: usize, stride: usize },
    BadFree { frame: u32, order: u8 },
    BeginReport(Scope),
    EndReport { completed: bool },
    Inflate(u32),
    Deflate(u32),
    Compact { steps: u32, refuse_every: u32 },
    AddRegion,
}

fn action() -> impl Strategy<Value = Action> {
    let scope = prop_oneof![
        Just(Scope::Everything),
        Just(Scope::Sixteenth),
        (0..4000u32).prop_map(Scope::Surplus)
    ];
    prop_oneof![
        6 => (0..=10u8, any::<bool>(), 1..60u8)
            .prop_map(|(order, movable, count)| Action::Allocate { order, movable, count }),
        5 => (0..8usize, 1..4usize).prop_map(|(start, stride)| Action::Free { start, stride }),
        2 => (0..8000u32, 0..=10u8).prop_map(|(frame, order)| Action::BadFree { frame, order }),
        2 => scope.prop_map(Action::BeginReport),
        3 => prop::bool::weighted(0.8).prop_map(|completed| Action::EndReport { completed }),
        1 => (1..3000u32).prop_map(Action::Inflate),
        1 => (1..3000u32).prop_map(Action::Deflate),
        2 => (1..200u32, 1..50u32)
            .prop_map(|(steps, refuse_every)| Action::Compact { steps, refuse_every }),
        1 => Just(Action::AddRegion),
    ]
}

struct Model<'m> {
    allocator: TestAllocator<'m>,
    spare_regions: Vec<(Range<u32>, &'m mut [u8])>,
    regions: Vec<Range<u32>>,
    roles: Vec<Role>,
    /// Allocations by the index in their mapping.
    live: BTreeMap<u32, Block>,
    next_index: u32,
    report: Option<Batch>,
}

fn frames(block: Block) -> Range<usize> {
    block.frame.0 as usize..(block.frame.0 + block.order.pages()) as usize
}

fn change_role(roles: &mut [Role], block: Block, from: &[Role], to: Role) {
    assert!(block.frame.0.is_multiple_of(block.order.pages()), "{block:?} is misaligned");
    for role in &mut roles[frames(block)] {
        assert!(from.contains(role), "{block:?} has a page that is {role:?}, not {from:?}");
        *role = to;
    }
}

const UNUSED: &[Role] = &[Role::Free, Role::Reported];

impl Model<'_> {
    fn apply(&mut self, action: Action) {
        let Self { allocator, roles, live, .. } = self;
        let mut change_all_roles = |batch: &Batch, from: &[Role], to| {
            batch.blocks().iter().for_each(|&block| change_role(roles, block, from, to));
        };
        match action {
            Action::Allocate { order, movable, count } => {
                (0..count).for_each(|_| self.allocate(Order(order), movable));
            }
            Action::Free { start, stride } => {
                let indexes: Vec<_> = live.keys().copied().skip(start).step_by(stride).collect();
                for block in indexes.iter().filter_map(|index| live.remove(index)) {
                    allocator.free(block).unwrap();
                    change_role(roles, block, &[Role::Allocated], Role::Free);
                    assert!(allocator.free(block).is_err(), "{block:?} was freed twice");
                }
            }
            Action::BadFree { frame, order } => {
                let block = Block::at(frame, Order(order));
                if !live.values().any(|&other| other == block) {
                    assert!(allocator.free(block).is_err(), "{block:?} was never allocated");
                }
            }
            Action::BeginReport(scope) if self.report.is_none() => {
                let mut buddy = allocator.lock();
                let mut pass = buddy.plan(scope);
                self.report = buddy.isolate_for_report(&mut pass);
                if let Some(batch) = &self.report {
                    change_all_roles(batch, UNUSED, Role::Isolated);
                    assert!(buddy.free >= buddy.settings.watermark);
                    let least = buddy.settings.reporting_order;
                    assert!(batch.blocks().iter().all(|block| block.order >= least));
                }
            }
            Action::BeginReport(_) => {}
            Action::EndReport { completed } => {
                if let Some(batch) = self.report.take() {
                    allocator.lock().end_report(&batch, completed);
                    let role = if completed { Role::Reported } else { Role::Free };
                    change_all_roles(&batch, &[Role::Isolated], role);
                }
            }
            Action::Inflate(pages) => {
                let mut buddy = allocator.lock();
                if let Some(batch) = buddy.isolate_for_inflation(pages) {
                    assert!(batch.pages() <= pages);
                    change_all_roles(&batch, UNUSED, Role::Isolated);
                    buddy.end_inflation(&batch);
                }
            }
            Action::Deflate(pages) => {
                let mut buddy = allocator.lock();
                if let Some(batch) = buddy.take_for_deflation(pages) {
                    assert!(batch.pages() <= pages);
                    change_all_roles(&batch, &[Role::Isolated], Role::Free);
                    buddy.end_deflation(&batch);
                }
            }
            Action::Compact { steps, refuse_every } => {
                let mut asked = 0;
                allocator.compact(steps, |Move { mapping, from, to }| {
                    asked += 1;
                    assert_eq!((mapping.owner, live[&mapping.index]), (7, from));
                    let moves = asked % refuse_every != 0;
                    change_role(
                        roles,
                        to,
                        UNUSED,
                        if moves { Role::Allocated } else { Role::Free },
                    );
                    if moves {
                        change_role(roles, from, &[Role::Allocated], Role::Free);
                        live.insert(mapping.index, to);
                    }
                    moves
                });
                assert!(asked <= steps);
            }
            Action::AddRegion => {
                if let Some((range, metadata)) = self.spare_regions.pop() {
                    allocator.add_region(Frame(range.start)..Frame(range.end), metadata).unwrap();
                    roles[range.start as usize..range.end as usize].fill(Role::Free);
                    self.regions.push(range);
                }
            }
        }
    }

    fn allocate(&mut self, order: Order, movable: bool) {
        self.next_index += 1;
        let mapping = Mapping { owner: 7, index: self.next_index };
        let usage = if movable { Usage::Movable(mapping) } else { Usage::Pinned };
        match self.allocator.allocate(order, usage) {
            Ok(block) => {
                assert_eq!(block.order, order);
                change_role(&mut self.roles, block, UNUSED, Role::Allocated);
                self.live.insert(mapping.index, block);
            }
            Err(error) => {
                assert_eq!(error == AllocError::WouldBlock, self.report.is_some());
                assert!(!self.has_gap(order), "order {order} failed although there is room");
            }
        }
    }

    fn has_gap(&self, order: Order) -> bool {
        self.regions.iter().any(|region| {
            let first = region.start.next_multiple_of(order.pages()).min(region.end);
            let mut blocks =
                self.roles[first as usize..region.end as usize].chunks_exact(1 << order.0);
            blocks.any(|block| block.iter().all(|role| UNUSED.contains(role)))
        })
    }

    /// Checks that each unused page is on exactly one free list, and that a block marked as
    /// reported contains only reported pages.
    fn check(&self) {
        let counts = self.allocator.counts();
        let mut buddy = self.allocator.lock();
        let mut roles = self.roles.clone();
        let mut free = 0;
        let mut reported = 0;
        let mut reportable = 0;
        for order in Order::PAGE.up_to(Order::MAX) {
            for lists in buddy.lists[order.index()] {
                for (list, is_reported) in [(lists.unreported, false), (lists.reported, true)] {
                    let mut next = list.peek(End::Head);
                    for _ in 0..list.len() {
                        let (block, state) = buddy.map.block_at(next.unwrap());
                        assert!(block.order == order && (state == State::REPORTED) == is_reported);
                        let allowed = if is_reported { &[Role::Reported] } else { UNUSED };
                        change_role(&mut roles, block, allowed, Role::Absent);
                        next = Some(buddy.map.page(block.frame.0).links.next);
                    }
                    let pages = list.len() * order.pages();
                    free += pages;
                    if is_reported {
                        reported += pages;
                    } else if order >= buddy.settings.reporting_order {
                        reportable += pages;
                    }
                }
            }
        }
        assert!(!roles.iter().any(|role| UNUSED.contains(role)), "a free page is on no list");
        assert_eq!((counts.free, counts.reported, counts.reportable), (free, reported, reportable));
        let isolated = roles.iter().filter(|&&role| role == Role::Isolated).count();
        assert_eq!(isolated, (counts.reporting + counts.ballooned) as usize);
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 200,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_block_is_lost_handed_out_twice_or_wrongly_marked(
        actions in prop::collection::vec(action(), 1..80),
        reporting_order in prop_oneof![Just(9u8), 0..=10u8],
        shuffle in prop::option::of((0..=10u8, any::<u64>())),
        garbage in any::<u8>(),
    ) {
        let mut metadata = REGIONS
            .map(|range| vec![garbage; metadata_bytes(Frame(range.start)..Frame(range.end))]);
        let mut model = Model {
            allocator: Allocator::new(Settings {
                reporting_order: Order(reporting_order),
                watermark: 100,
                shuffle: shuffle.map(|(order, seed)| Shuffle { order: Order(order), seed }),
            }),
            spare_regions: REGIONS.into_iter().zip(metadata.iter_mut().map(|m| &mut m[..])).collect(),
            regions: Vec::new(),
            roles: vec![Role::Absent; 25000],
            live: BTreeMap::new(),
            next_index: 0,
            report: None,
        };
        let drain = [Action::EndReport { completed: true }, Action::Free { start: 0, stride: 1 }];
        for action in [Action::AddRegion, Action::AddRegion].into_iter().chain(actions).chain(drain) {
            model.apply(action);
            model.check();
        }
        let counts = model.allocator.counts();
        prop_assert_eq!(counts.free + counts.ballooned, counts.total);
    }
}

fn with_blocks(blocks: u32, test: impl FnOnce(&TestAllocator<'_>)) {
    let frames = Frame(0)..Frame(blocks * Order::MAX.pages());
    let mut metadata = vec![0; metadata_bytes(frames.clone())];
    let allocator = Allocator::new(Settings { watermark: 0, ..Settings::DEFAULT });
    allocator.add_region(frames, &mut metadata).unwrap();
    test(&allocator);
}

/// Runs one pass in which every report completes at once, and returns the number of blocks
/// reported.
fn report(allocator: &TestAllocator<'_>, scope: Scope) -> usize {
    let mut buddy = allocator.lock();
    let mut pass = buddy.plan(scope);
    let mut blocks = 0;
    while let Some(batch) = buddy.isolate_for_report(&mut pass) {
        blocks += batch.blocks().len();
        buddy.end_report(&batch, true);
    }
    blocks
}

#[test]
fn allocating_splitting_and_merging_clear_the_reported_state() {
    with_blocks(1, |allocator| {
        report(allocator, Scope::Everything);
        assert_eq!(allocator.counts().reported, 1024);
        let half = allocator.allocate(Order::PAGEBLOCK, Usage::Pinned).unwrap();
        assert_eq!(allocator.counts().reported, 0, "the other half was split off");

        report(allocator, Scope::Everything);
        assert_eq!(allocator.counts().reported, 512);
        allocator.free(half).unwrap();
        assert_eq!(allocator.counts().reported, 0, "the halves merged");

        report(allocator, Scope::Everything);
        allocator.free(allocator.allocate(Order::MAX, Usage::Pinned).unwrap()).unwrap();
        assert_eq!(allocator.counts().reported, 0, "the block was allocated");
    });
}

#[test]
fn a_linux_pass_covers_a_sixteenth_in_whole_batches() {
    with_blocks(1024, |allocator| {
        let passes = std::iter::repeat_with(|| report(allocator, Scope::Sixteenth));
        assert_eq!(passes.take_while(|&blocks| blocks > 0).collect::<Vec<_>>(), [64; 16]);
    });
    with_blocks(40, |allocator| assert_eq!(report(allocator, Scope::Sixteenth), 32));
}

#[test]
fn a_pass_sends_only_new_blocks_and_those_are_allocated_first() {
    with_blocks(64, |allocator| {
        report(allocator, Scope::Everything);
        let block = allocator.allocate(Order::MAX, Usage::Pinned).unwrap();
        allocator.free(block).unwrap();
        assert_eq!(allocator.allocate(Order::MAX, Usage::Pinned), Ok(block));
        let other = allocator.allocate(Order::MAX, Usage::Pinned).unwrap();
        allocator.free(block).unwrap();
        assert_eq!(report(allocator, Scope::Everything), 1);
        allocator.free(other).unwrap();
        let next = [(); 2].map(|()| allocator.allocate(Order::MAX, Usage::Pinned).unwrap());
        assert_eq!(next, [other, block], "the unreported one, and then the last to be reported");
    });
}

#[test]
fn no_pass_starts_without_a_batch_above_the_watermark() {
    with_blocks(16, |allocator| assert!(!allocator.lock().signals().can_report));
    with_blocks(17, |allocator| assert!(allocator.lock().signals().can_report));
}
