//! A deterministic host for the real service and the real mechanisms. Every action takes CPU time,
//! which the guests' jobs have to share. The clock is tokio's, paused, so an hour takes seconds.

mod costs;
pub mod fleet;
mod guest;
mod kernel;
mod lru;
mod machine;
mod vmm;
mod world;

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use ebb_api::{Explanation, GuestReport, HostReport};
use ebb_host::{Budget, Options, Service};
use ebb_reclaim::mechanisms::{self, Operations};
use ebb_reclaim::{Action, Decision, Reason};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use tokio::runtime::{self, Runtime};

pub use self::guest::{Driver, Guest, Job};
use self::machine::Machine;
use self::vmm::{Adapter, Handle, index_of, name_of};
pub use self::world::Hardware;
use self::world::World;
use crate::MIB;
use crate::lab::host::Lru;

/// The simulation's time step. The guests do a step's work in an instant, and the service then runs
/// for a step of simulated time.
pub const STEP: Duration = Duration::from_millis(100);

/// What the service decides, each with the index of its guest.
type Decisions = mpsc::Receiver<(usize, Decision)>;

/// A guest, and what the service has done about it. Amounts are in MiB.
pub struct Simulated {
    handle: Arc<Handle>,
    runtime: runtime::Handle,
    /// The service's latest report of the guest.
    pub report: GuestReport,
    /// Each decision about the guest, with the second at which it was made.
    pub decisions: Vec<(u64, Decision)>,
}

impl Simulated {
    /// Accesses the machine inside the runtime, because leases expire by the runtime's simulated
    /// clock.
    fn with_clock<T>(&self, read: impl FnOnce(&mut Machine) -> T) -> T {
        let _clock = self.runtime.enter();
        read(&mut self.handle.machine())
    }

    /// The guest's configuration and workload, which a test may change.
    pub fn guest(&self) -> MappedMutexGuard<'_, Guest> {
        MappedMutexGuard::map(self.handle.machine(), |machine| &mut machine.guest)
    }

    /// The host memory that the guest holds.
    pub fn held(&self) -> u64 {
        self.handle.machine().held() / MIB
    }

    /// What the guest has in the host's swap.
    pub fn swapped(&self) -> u64 {
        self.handle.machine().pages.swapped * 4096 / MIB
    }

    /// The size of the guest's page cache.
    pub fn cache(&self) -> u64 {
        self.handle.machine().cache
    }

    /// What the guest's balloon holds.
    pub fn balloon(&self) -> u64 {
        self.handle.machine().balloon
    }

    /// What the guest's balloon is asked to hold.
    pub fn balloon_target(&self) -> u64 {
        self.with_clock(|machine| machine.balloon_leases.target() / MIB)
    }

    /// The service's lease on the guest's `memory.low`.
    pub fn protection(&self) -> u64 {
        self.with_clock(|machine| machine.protection.get().unwrap_or(0) / MIB)
    }

    /// The service's lease on the guest's `memory.high`.
    pub fn limit(&self) -> Option<u64> {
        self.with_clock(|machine| machine.limit.get().map(|bytes| bytes / MIB))
    }

    /// What the service lets the guest's VMM fetch from swap.
    pub fn fetch_limit(&self) -> Option<u64> {
        self.with_clock(|machine| machine.fetch_limit.get().map(|bytes| bytes / MIB))
    }

    /// The `oom_score_adj` that the service has given the guest.
    pub fn oom_score(&self) -> Option<u64> {
        self.with_clock(|machine| machine.oom_score.get())
    }

    /// Whether the service has leased drop-behind.
    pub fn drops_behind(&self) -> bool {
        self.with_clock(|machine| machine.drop_behind.get().is_some())
    }

    /// Does what `ebb wake` does.
    pub fn wake(&self) {
        self.runtime.spawn(mechanisms::wake(Arc::clone(&self.handle)));
    }

    /// Starts a job, as a command would.
    pub fn start_job(&self, job: Job) {
        self.with_clock(|machine| machine.start_job(job));
    }

    /// Whether the guest's last job is still running.
    pub fn has_job(&self) -> bool {
        self.handle.machine().has_job()
    }

    /// The seconds that each of the guest's jobs has taken.
    pub fn job_times(&self) -> Vec<f64> {
        self.handle.machine().job_times.clone()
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

/// A simulated host, with its guests and optionally the service.
pub struct Host {
    /// The guests, in the order in which [`Host::new`] was given them.
    pub guests: Vec<Simulated>,
    /// The service's latest report. The guests' reports are moved to [`Simulated::report`].
    pub report: HostReport,
    /// The simulated time.
    pub now: Duration,
    /// The real time that the service has taken.
    pub effort: Duration,
    adapter: Adapter,
    service: Option<(Arc<Service>, Decisions)>,
    runtime: Runtime,
}

impl Host {
    /// A host with no service yet.
    pub fn new(lru: Lru, guests: &[Guest]) -> Self {
        let runtime = runtime::Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .build()
            .unwrap();
        let machines = runtime
            .block_on(async { guests.iter().map(|&guest| Machine::new(guest, lru)).collect() });
        let world = Arc::new(Mutex::new(World { machines, ..World::default() }));
        let handle = |index| {
            Arc::new(Handle { world: Arc::clone(&world), index, operations: Operations::default() })
        };
        let handles: Arc<[_]> = (0..guests.len()).map(handle).collect();
        let simulated = |handle: &Arc<Handle>| Simulated {
            handle: Arc::clone(handle),
            runtime: runtime.handle().clone(),
            report: GuestReport::default(),
            decisions: Vec::new(),
        };
        Self {
            guests: handles.iter().map(simulated).collect(),
            report: HostReport::default(),
            now: Duration::ZERO,
            effort: Duration::ZERO,
            adapter: Adapter { world, handles },
            service: None,
            runtime,
        }
    }

    /// The same host with `ebb host` running, which may have `--reclaim-idle`.
    pub fn with_service(mut self, reclaim_idle: Option<Duration>) -> Self {
        let budget = Budget::Share(1_000_000);
        let options = Options {
            budget,
            reclaim_idle,
            is_dry_run: false,
            parent_cgroup: None,
            eviction_threshold: None,
        };
        let adapter = || Box::new(self.adapter.clone());
        let service = Arc::new(
            self.runtime.block_on(async { Service::new(adapter(), adapter(), &options).unwrap() }),
        );
        let (sender, decisions) = mpsc::channel();
        service.on_decision(move |name, decision| sender.send((index_of(name), decision)).unwrap());
        self.service = Some((Arc::clone(&service), decisions));
        self.runtime.spawn(async move {
            loop {
                service.tick();
                service.until_next_tick().await;
            }
        });
        self
    }

    /// The host's resources, which a test may change.
    pub fn hardware(&self) -> MappedMutexGuard<'_, Hardware> {
        MutexGuard::map(self.adapter.world.lock(), |world| &mut world.hardware)
    }

    /// The seconds of CPU time that the guests, their VMMs and reclaim have used.
    pub fn cpu_seconds(&self) -> f64 {
        let world = self.adapter.world.lock();
        world.machines.iter().map(|it| it.counters.vcpu + it.counters.vmm).sum::<f64>()
            + world.service_cpu
    }

    /// The MiB that the host's kernel has had to reclaim by itself.
    pub fn evicted_by_kernel(&self) -> u64 {
        self.adapter.world.lock().evicted_by_kernel / MIB
    }

    /// What `ebb why` would show.
    pub fn explain(&self, guest: usize) -> Explanation {
        let (service, _) = self.service.as_ref().unwrap();
        self.runtime.block_on(async { service.explain(&name_of(guest)).unwrap() })
    }

    /// Runs for `seconds` of simulated time.
    pub fn run(&mut self, seconds: u64) {
        let end = self.now + Duration::from_secs(seconds);
        while self.now < end {
            self.step();
        }
        self.ask_for_report();
    }

    /// Runs until a condition holds, which it must within an hour.
    #[track_caller]
    pub fn run_until(&mut self, holds: impl Fn(&Self) -> bool) {
        let deadline = self.now + Duration::from_secs(3600);
        while !holds(self) {
            assert!(self.now < deadline, "{:?}", self.guests[0].decisions);
            self.step();
        }
        self.ask_for_report();
    }

    /// Runs for one [`STEP`].
    pub fn step(&mut self) {
        self.now += STEP;
        self.runtime.block_on(async {
            self.adapter.world.lock().step();
            let started = Instant::now();
            tokio::time::sleep(STEP).await;
            self.effort += started.elapsed();
        });
        for (index, decision) in self.service.iter().flat_map(|(_, decisions)| decisions.try_iter())
        {
            self.guests[index].decisions.push((self.now.as_secs(), decision));
        }
    }

    fn ask_for_report(&mut self) {
        let Some((service, _)) = &self.service else { return };
        self.report = self.runtime.block_on(async { service.report() });
        for (guest, report) in self.guests.iter_mut().zip(std::mem::take(&mut self.report.guests)) {
            guest.report = report;
        }
    }
}
