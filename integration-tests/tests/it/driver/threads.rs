//! Several CPUs allocate, write, free and compact, while another drives the real device.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::thread;

use ebb_guest_driver::{Block, Config, Mapping, Move, Order, Settings, Usage};
use ebb_integration_tests::MIB;
use ebb_loopback::Machine;
use ebb_memory::{Method, Source};
use parking_lot::Mutex;
use vm_memory::{Bytes, GuestAddress};

use super::{Kernel, Pages, pages};

const CPUS: u32 = 4;
const SLOTS: usize = 600;

/// A block, and what was written to it.
type Slot = Option<(Block, u64)>;

struct Shared<'a> {
    machine: &'a Machine,
    pages: &'a Pages,
    /// The slots of each CPU. A CPU's number is the owner in its blocks' mappings.
    owners: Vec<Mutex<Vec<Slot>>>,
    moved: AtomicU32,
}

impl Shared<'_> {
    fn addresses(block: Block) -> impl Iterator<Item = GuestAddress> {
        (0..u64::from(block.order.pages()))
            .map(move |page| GuestAddress(block.frame.address() + page * 4096))
    }

    fn write(&self, block: Block, value: u64) {
        Self::addresses(block)
            .for_each(|address| self.machine.ram.memory().write_obj(value, address).unwrap());
    }

    fn check(&self, block: Block, value: u64) {
        for address in Self::addresses(block) {
            assert_eq!(
                self.machine.ram.memory().read_obj::<u64>(address).unwrap(),
                value,
                "{block:?}"
            );
        }
    }

    fn release(&self, owner: u32, index: usize) {
        let entry = self.owners[owner as usize].lock()[index].take();
        if let Some((block, value)) = entry {
            self.check(block, value);
            self.pages.free(block).unwrap();
        }
    }

    fn relocate(&self, Move { mapping, from, to, .. }: Move) -> bool {
        let slot = &mut self.owners[mapping.owner as usize].lock()[mapping.index as usize];
        let Some((block, value)) = slot.as_mut().filter(|(block, _)| *block == from) else {
            return false;
        };
        self.check(from, *value);
        self.write(to, *value);
        *block = to;
        true
    }

    fn work(&self, owner: u32) {
        let mut random = fastrand::Rng::with_seed(owner.into());
        for step in 0..30_000 {
            let index = random.usize(..SLOTS);
            self.release(owner, index);
            let order = if random.u8(..60) == 0 { random.u8(6..=10) } else { random.u8(..3) };
            let mapping = Mapping { owner, index: index.try_into().unwrap() };
            let usage = if random.u8(..10) == 0 { Usage::Pinned } else { Usage::Movable(mapping) };
            if let Some(block) =
                self.pages.allocate_or_wait(Order::new(order).unwrap(), usage, thread::yield_now)
            {
                let value = random.u64(1..);
                self.write(block, value);
                self.owners[owner as usize].lock()[index] = Some((block, value));
            }
            if step % 50 == 0 {
                self.moved.fetch_add(
                    self.pages.compact(20, |request| self.relocate(request)).moved,
                    Relaxed,
                );
            }
        }
        (0..SLOTS).for_each(|index| self.release(owner, index));
    }
}

#[test]
fn no_page_and_no_write_is_lost() {
    // A reset would hide an allocation that waits for ever, so one run has no resets.
    [false, true].into_iter().for_each(stress);
}

fn stress(resets: bool) {
    let machine = Machine::with_defaults(256 * MIB).unwrap();
    let mut settings = Settings::DEFAULT;
    settings.reporting_order = Order::new(7).unwrap();
    let pages = pages(&machine, settings);
    let owners = (0..CPUS).map(|_| Mutex::new(vec![None; SLOTS])).collect();
    let shared = &Shared { machine: &machine, pages: &pages, owners, moved: AtomicU32::new(0) };
    let is_done = AtomicBool::new(false);

    thread::scope(|scope| {
        let mut kernel = Kernel::new(&machine, &pages, machine.transport(), Config::default());
        let is_done = &is_done;
        let machine = &machine;
        scope.spawn(move || {
            let mut random = fastrand::Rng::with_seed(99);
            while !is_done.load(Relaxed) {
                match random.u16(..400) {
                    0 if resets => kernel.driver.reset().unwrap(),
                    1..5 => machine.control.set_target(random.u64(..256 * MIB) >> random.u32(..6)),
                    _ => kernel.step().unwrap(),
                }
            }
        });
        let cpus: Vec<_> = (0..CPUS).map(|owner| scope.spawn(move || shared.work(owner))).collect();
        let failures = cpus.into_iter().filter_map(|cpu| cpu.join().err()).count();
        is_done.store(true, Relaxed);
        assert_eq!(failures, 0);
    });

    let counts = pages.counts();
    assert_eq!(counts.free, counts.total);
    assert_eq!(
        std::iter::from_fn(|| pages.allocate(Order::MAX, Usage::Pinned).ok()).count(),
        63,
        "all free blocks have merged"
    );
    let totals = machine.control.discards();
    let discarded =
        [Source::Report, Source::Balloon].map(|source| totals.discarded(source, Method::DontNeed));
    assert!(
        discarded.iter().all(|&bytes| bytes > 0) && shared.moved.load(Relaxed) > 0,
        "{totals:?}"
    );
}
