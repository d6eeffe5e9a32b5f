//! A deterministic host for the real service. Its clock is tokio's, paused, so an hour takes seconds.

mod adapter;
mod guest;
mod lru;

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use ebb_api::GuestReport;
use ebb_host::{Budget, Options, Service};
use ebb_reclaim::{Action, Decision, FetchLimit, Reason};
use parking_lot::{MappedMutexGuard, Mutex};
use tokio::runtime::Runtime;

use self::adapter::{Adapter, Handle, World, index_of};
use self::guest::Machine;
pub use self::guest::{Driver, Guest};
use crate::lab::host::Lru;
use crate::{GIB, MIB};

/// A guest, and what the service has done about it. Amounts are in MiB unless they say otherwise.
pub struct Simulated {
    handle: Handle,
    /// What the service says of it.
    pub report: GuestReport,
    /// Each decision, with its second.
    pub decisions: Vec<(u64, Decision)>,
}

impl Simulated {
    /// What it is and does.
    pub fn guest(&self) -> MappedMutexGuard<'_, Guest> {
        MappedMutexGuard::map(self.handle.machine(), |machine| &mut machine.guest)
    }

    /// Its host memory.
    pub fn held(&self) -> u64 {
        self.handle.machine().held() / MIB
    }

    /// Its page cache.
    pub fn cache(&self) -> u64 {
        self.handle.machine().cache
    }

    /// What its balloon holds.
    pub fn balloon(&self) -> u64 {
        self.handle.machine().balloon
    }

    /// The service's lease on its balloon, in bytes.
    pub fn balloon_lease(&self) -> u64 {
        self.handle.machine().balloon_lease
    }

    /// The service's lease on its `memory.low`, in bytes.
    pub fn protection(&self) -> u64 {
        self.handle.machine().protection_lease
    }

    /// What the service lets its VMM fetch from swap.
    pub fn fetch_limit(&self) -> Option<FetchLimit> {
        self.handle.machine().fetch_limit
    }

    /// The `oom_score_adj` that the service has given it.
    pub fn oom_score(&self) -> Option<u16> {
        self.handle.machine().oom_score
    }

    /// Does what `ebb wake` does.
    pub fn wake(&self) {
        self.handle.machine().wake();
    }

    /// Pages that have come back from swap.
    pub fn refaults(&self) -> u64 {
        self.handle.machine().pages.faults.refaults
    }

    /// The seconds at which an action was decided on.
    pub fn times(&self, action: Action) -> Vec<u64> {
        let decisions = self.decisions.iter().filter(|(_, decision)| decision.action == action);
        decisions.map(|&(second, _)| second).collect()
    }

    /// The reasons for which an action was decided on.
    pub fn reasons(&self, action: Action) -> Vec<Reason> {
        let decisions = self.decisions.iter().filter(|(_, decision)| decision.action == action);
        decisions.map(|(_, decision)| decision.reason).collect()
    }
}

/// A host. A test may change its budget and its swap between runs.
pub struct Host {
    /// Its guests.
    pub guests: Vec<Simulated>,
    /// In MiB.
    pub budget: u64,
    /// The size of its swap, in bytes.
    pub swap: u64,
    /// `memory.max` above the guests, in MiB.
    pub limit: Option<u64>,
    /// The percentage of what is in swap that it takes up in RAM, as in zram.
    pub compressed: u64,
    /// What the service says that the guests cost, in MiB.
    pub charged: u64,
    /// How long a read from swap takes.
    pub latency: Duration,
    /// The simulated second.
    pub now: u64,
    /// The real time that the service took in the last second.
    pub effort: Duration,
    adapter: Adapter,
    service: Service,
    decisions: mpsc::Receiver<(usize, Decision)>,
    runtime: Runtime,
}

impl Host {
    /// A host with plenty of memory and of fast swap.
    pub fn new(lru: Lru, guests: &[Guest]) -> Self {
        let machines = guests.iter().map(|&guest| Machine::new(guest, lru)).collect();
        let world = World {
            machines,
            memory: 0,
            limit: None,
            compressed: 0,
            swap: 0,
            latency: Duration::ZERO,
            has_mglru: lru == Lru::Generations,
        };
        let adapter = Adapter(Arc::new(Mutex::new(world)));
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .build()
            .unwrap();
        // The budget is all of the host's memory, so changing that changes the budget.
        let options =
            Options { budget: Budget::Share(1_000_000), is_dry_run: false, parent_cgroup: None };
        let start =
            async { Service::new(Box::new(adapter.clone()), Box::new(adapter.clone()), &options) };
        let (service, (sender, decisions)) = (runtime.block_on(start).unwrap(), mpsc::channel());
        service.on_decision(move |name, decision| sender.send((index_of(name), decision)).unwrap());
        let simulated = |index| Simulated {
            handle: Handle(adapter.clone(), index),
            report: GuestReport::default(),
            decisions: Vec::new(),
        };
        Self {
            guests: (0..guests.len()).map(simulated).collect(),
            budget: 1 << 20,
            swap: 64 * GIB,
            limit: None,
            compressed: 0,
            charged: 0,
            latency: Duration::ZERO,
            now: 0,
            effort: Duration::ZERO,
            adapter,
            service,
            decisions,
            runtime,
        }
    }

    /// The same host with this many bytes of swap, which takes this long over a read.
    pub fn with_swap(self, swap: u64, latency: Duration) -> Self {
        Self { swap, latency, ..self }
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

    /// The guests do a second's work in an instant, and then the service runs for a second.
    fn second(&mut self) {
        self.now += 1;
        {
            let world = &mut *self.adapter.0.lock();
            (world.memory, world.swap, world.latency) =
                (self.budget * MIB, self.swap, self.latency);
            (world.limit, world.compressed) =
                (self.limit.map(|limit| limit * MIB), self.compressed);
            world.machines.iter_mut().for_each(Machine::run);
            world.enforce_limit();
        }
        let (service, started) = (&self.service, Instant::now());
        let report = self.runtime.block_on(async {
            service.tick();
            tokio::time::sleep(Service::TICK).await;
            self.effort = started.elapsed();
            service.report()
        });
        self.charged = report.charged / MIB;
        self.guests.iter_mut().zip(report.guests).for_each(|(guest, report)| guest.report = report);
        for (index, decision) in self.decisions.try_iter() {
            self.guests[index].decisions.push((self.now, decision));
        }
    }
}
