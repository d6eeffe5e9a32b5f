//! A deterministic host for the reclaim policy, which runs an hour in seconds.

mod guest;
mod lru;

use std::time::{Duration, Instant};

use ebb_reclaim::{Action, Controller, Decision, Plan, Reason, Surroundings, Swap, share};

use self::guest::Machine;
pub use self::guest::{Driver, Guest};
use crate::lab::host::Lru;
use crate::{GIB, MIB};

/// A guest, and the policy's dealings with it. Amounts are in MiB.
pub struct Simulated {
    machine: Machine,
    /// Its policy.
    pub controller: Controller,
    /// The last plan.
    pub plan: Plan,
    /// Each decision, with its second.
    pub decisions: Vec<(u64, Decision)>,
    look_at: Duration,
    /// What it held at the last look.
    held: u64,
}

impl Simulated {
    /// What it is and does.
    pub fn guest(&mut self) -> &mut Guest {
        &mut self.machine.guest
    }

    /// Host memory.
    pub fn held(&self) -> u64 {
        self.machine.held() / MIB
    }

    /// Its page cache.
    pub fn cache(&self) -> u64 {
        self.machine.cache
    }

    /// What its balloon holds.
    pub fn balloon(&self) -> u64 {
        self.machine.balloon
    }

    /// Pages that have come back from swap.
    pub fn refaults(&self) -> u64 {
        self.machine.pages.faults.refaults
    }

    /// The seconds at which an action was decided on.
    pub fn times(&self, action: Action) -> Vec<u64> {
        let decisions = self.decisions.iter().filter(|(_, decision)| decision.action == action);
        decisions.map(|&(second, _)| second).collect()
    }

    /// The reasons for which it was.
    pub fn reasons(&self, action: Action) -> Vec<Reason> {
        let decisions = self.decisions.iter().filter(|(_, decision)| decision.action == action);
        decisions.map(|(_, decision)| decision.reason).collect()
    }

    fn carry_out(&mut self, is_new: bool, swap: &Swap) {
        let (machine, plan) = (&mut self.machine, &self.plan);
        if is_new && plan.drop_lazy {
            machine.guest.lazy = 0;
        }
        let excess = plan.ceiling.map_or(0, |ceiling| machine.held().saturating_sub(ceiling));
        let bytes = excess.max(if is_new { plan.offload } else { 0 }).min(swap.room());
        machine.offloaded += machine.pages.evict(bytes / 4096) * 4096;
    }
}

/// A host.
pub struct Host {
    /// Its guests.
    pub guests: Vec<Simulated>,
    /// In MiB.
    pub budget: u64,
    /// The size of its swap, in bytes.
    pub swap: u64,
    /// How long a read from that takes.
    pub latency: Duration,
    /// The simulated second.
    pub now: u64,
    /// The real time that the policy took in the last second, and the guests that it looked at.
    pub effort: (Duration, usize),
    /// The kind of LRU that the policy is told of.
    pub lru: Lru,
}

impl Host {
    /// With plenty of memory and of fast swap.
    pub fn new(lru: Lru, guests: &[Guest]) -> Self {
        let start = |&guest| {
            let machine = Machine::new(guest, lru);
            Simulated {
                controller: Controller::new(Duration::ZERO, &machine.observe()),
                machine,
                plan: Plan::default(),
                decisions: Vec::new(),
                look_at: Duration::ZERO,
                held: 0,
            }
        };
        Self {
            guests: guests.iter().map(start).collect(),
            budget: 1 << 20,
            swap: 64 * GIB,
            latency: Duration::ZERO,
            now: 0,
            effort: (Duration::ZERO, 0),
            lru,
        }
    }

    /// Runs for so many seconds.
    pub fn run(&mut self, seconds: u64) {
        (0..seconds).for_each(|_| self.second());
    }

    /// Runs until a condition holds, which it must within an hour.
    #[track_caller]
    pub fn run_until(&mut self, holds: impl Fn(&Self) -> bool) {
        let deadline = self.now + 3600;
        while !holds(self) {
            assert!(self.now < deadline, "{:?}", self.guests[0].decisions);
            self.second();
        }
    }

    fn swap(&self) -> Swap {
        let used: u64 = self.guests.iter().map(|guest| guest.machine.pages.swapped * 4096).sum();
        Swap { total: self.swap, free: self.swap.saturating_sub(used), latency: self.latency }
    }

    fn second(&mut self) {
        self.now += 1;
        let (now, budget, swap) = (Duration::from_secs(self.now), self.budget * MIB, self.swap());
        for guest in &mut self.guests {
            guest.machine.run(guest.plan.balloon / MIB);
        }
        let observations: Vec<_> =
            self.guests.iter().map(|guest| guest.machine.observe()).collect();

        let (started, has_mglru) = (Instant::now(), self.lru == Lru::Generations);
        let claims: Vec<_> = self.guests.iter().map(|guest| guest.controller.claim()).collect();
        let shares = share(budget, None, &claims);
        let looks =
            self.guests.iter_mut().zip(&observations).zip(&claims).map(|((guest, seen), claim)| {
                let ceiling = shares.ceiling(claim);
                let is_alarmed = seen.held.abs_diff(guest.held) >= 4 * MIB
                    || ceiling.is_some_and(|ceiling| seen.held > ceiling);
                let is_due = now >= guest.look_at || is_alarmed;
                if is_due {
                    let around = Surroundings {
                        budget,
                        is_tight: shares.is_tight,
                        is_kernels: false,
                        spares_streamers: shares.spares_streamers,
                        ceiling,
                        swap,
                        has_mglru,
                        is_dry_run: false,
                    };
                    guest.plan = guest.controller.step(now, seen, &around);
                    (guest.look_at, guest.held) = (now + guest.plan.next_look, seen.held);
                }
                is_due
            });
        let looks: Vec<_> = looks.collect();
        self.effort = (started.elapsed(), looks.iter().filter(|&&is_new| is_new).count());

        for (guest, is_new) in self.guests.iter_mut().zip(looks) {
            let decisions = guest.plan.decisions.iter().filter(|_| is_new);
            guest.decisions.extend(decisions.map(|&decision| (self.now, decision)));
            guest.carry_out(is_new, &swap);
        }
    }
}
