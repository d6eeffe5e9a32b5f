//! One cgroup's anonymous pages: active and inactive lists, and refault distances.

use std::collections::VecDeque;

use ebb_reclaim::Faults;

use crate::lab::host::Lru;

#[derive(Clone, Copy, Default, PartialEq)]
enum Place {
    #[default]
    Absent,
    Inactive,
    Active,
    /// The page is in swap. The value is the clock's reading at its eviction.
    Swapped(u64),
}

#[derive(Clone, Copy, Default)]
struct Page {
    place: Place,
    is_referenced: bool,
    was_active: bool,
}

pub(super) enum Fault {
    Minor,
    Major,
}

pub(super) struct Pages {
    kind: Lru,
    pages: Vec<Page>,
    /// The active and the inactive list each have their oldest page first.
    active: VecDeque<usize>,
    inactive: VecDeque<usize>,
    /// Evictions and activations so far. The difference of two readings is a refault distance.
    clock: u64,
    pub swapped: u64,
    pub faults: Faults,
}

impl Pages {
    pub fn new(kind: Lru, count: usize) -> Self {
        Self {
            kind,
            pages: vec![Page::default(); count],
            active: VecDeque::new(),
            inactive: VecDeque::new(),
            clock: 0,
            swapped: 0,
            faults: Faults::default(),
        }
    }

    pub fn resident(&self) -> u64 {
        (self.active.len() + self.inactive.len()) as u64
    }

    fn put(&mut self, index: usize, place: Place) {
        let page = &mut self.pages[index];
        page.place = place;
        page.is_referenced = false;
        page.was_active |= place == Place::Active;
        let list = if place == Place::Active { &mut self.active } else { &mut self.inactive };
        list.push_back(index);
    }

    pub fn is_swapped(&self, index: usize) -> bool {
        matches!(self.pages[index].place, Place::Swapped(_))
    }

    pub fn len(&self) -> usize {
        self.pages.len()
    }

    /// Accesses a page, and returns the fault that the access took, if any.
    pub fn touch(&mut self, index: usize) -> Option<Fault> {
        let place = self.pages[index].place;
        match place {
            Place::Absent => self.put(index, Place::Inactive),
            Place::Swapped(evicted) => self.refault(index, self.clock - evicted),
            Place::Active | Place::Inactive => {}
        }
        self.pages[index].is_referenced = true;
        match place {
            Place::Absent => Some(Fault::Minor),
            Place::Swapped(_) => Some(Fault::Major),
            Place::Active | Place::Inactive => None,
        }
    }

    fn refault(&mut self, index: usize, distance: u64) {
        self.swapped -= 1;
        self.faults.refaults += 1;
        self.faults.major += 1;
        if distance > self.resident() {
            self.pages[index].was_active = false;
            return self.put(index, Place::Inactive);
        }
        self.faults.activations += 1;
        self.faults.restores +=
            u64::from(self.kind == Lru::Generations || self.pages[index].was_active);
        self.clock += 1;
        self.put(index, Place::Active);
    }

    /// Evicts up to `count` of the coldest pages, and returns how many were evicted.
    pub fn evict(&mut self, count: u64) -> u64 {
        let count = count.min(self.resident());
        let goal = self.swapped + count;
        while self.swapped < goal {
            let Some(index) = self.inactive.pop_front() else {
                let index = self.active.pop_front().expect("something is resident");
                // The classic LRU demotes an active page whether or not it has been referenced.
                // This models the worst case, in which the page is evicted before its next use.
                let is_spared = self.kind == Lru::Generations && self.pages[index].is_referenced;
                self.put(index, if is_spared { Place::Active } else { Place::Inactive });
                continue;
            };
            self.clock += 1;
            if self.pages[index].is_referenced {
                self.put(index, Place::Active);
            } else {
                self.pages[index].place = Place::Swapped(self.clock);
                self.swapped += 1;
            }
        }
        count
    }

    /// Evicts up to `count` pages in the order of their addresses, starting after `hand`, and
    /// returns how many were evicted. Pages below the index `locked` stay.
    pub fn page_out(&mut self, hand: &mut usize, count: u64, locked: usize) -> u64 {
        let before = self.swapped;
        for _ in 0..self.pages.len() {
            if self.swapped - before == count {
                break;
            }
            *hand = (*hand + 1) % self.pages.len();
            if *hand >= locked && matches!(self.pages[*hand].place, Place::Active | Place::Inactive)
            {
                self.clock += 1;
                self.swapped += 1;
                self.pages[*hand].place = Place::Swapped(self.clock);
            }
        }
        for list in [&mut self.active, &mut self.inactive] {
            list.retain(|&index| !matches!(self.pages[index].place, Place::Swapped(_)));
        }
        self.swapped - before
    }

    /// Frees a range of pages, in RAM and in swap. The next access to one is a minor fault, and not
    /// a refault.
    pub fn discard(&mut self, range: std::ops::Range<usize>) {
        if range.is_empty() {
            return;
        }
        for page in &mut self.pages[range.clone()] {
            self.swapped -= u64::from(matches!(std::mem::take(page).place, Place::Swapped(_)));
        }
        self.active.retain(|index| !range.contains(index));
        self.inactive.retain(|index| !range.contains(index));
    }
}
