//! A simulated guest's VMM. It runs the real mechanisms, as ebb's own does.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use ebb_api::firecracker::State;
use ebb_api::{
    BalloonStatus, CachedImage, ClientError, Ended, Holder, Name, Order, PagingStatus, Status,
};
use ebb_host::{Discovery, Setting, Vmm};
use ebb_reclaim::mechanisms::{self, Controls, Operations, Refusal};
use ebb_reclaim::{Balloon, Reason};
use ebb_stats::{GuestStats, Tag};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use tokio::time::sleep;

use super::machine::{Machine, Paging, to_u64};
use super::world::World;
use super::{Driver, STEP, costs};
use crate::MIB;

/// The service's view of the simulated host: its `Discovery` and its `Kernel`.
#[derive(Clone)]
pub(super) struct Adapter {
    pub world: Arc<Mutex<World>>,
    pub handles: Arc<[Arc<Handle>]>,
}

/// One guest's VMM and process.
pub(super) struct Handle {
    pub world: Arc<Mutex<World>>,
    pub index: usize,
    pub operations: Operations,
}

pub(super) fn name_of(index: usize) -> Name {
    format!("{index:06}").parse().unwrap()
}

pub(super) fn index_of(name: &Name) -> usize {
    name.to_string().parse().unwrap()
}

impl Discovery for Adapter {
    fn guests(&self) -> Vec<Name> {
        (0..self.handles.len()).map(name_of).collect()
    }

    fn connect(&self, name: &Name) -> Arc<dyn Vmm> {
        self.handles[index_of(name)].clone()
    }
}

/// Ends the paging in progress when it is dropped.
struct PagingGuard<'a>(&'a Handle);

impl Drop for PagingGuard<'_> {
    fn drop(&mut self) {
        self.0.machine().paging = Paging::None;
    }
}

impl Handle {
    pub fn machine(&self) -> MappedMutexGuard<'_, Machine> {
        MutexGuard::map(self.world.lock(), |world| &mut world.machines[self.index])
    }

    async fn page(&self, paging: Paging) {
        let _guard = PagingGuard(self);
        self.machine().paging = paging;
        while self.machine().paging != Paging::None {
            sleep(STEP / 4).await;
        }
    }

    fn describe(&self) -> Status {
        let machine = self.machine();
        let guest = machine.guest;
        let counters = &machine.counters;
        let seconds = machine.steps / 10;
        let mut statistics = match guest.driver {
            Driver::Absent => None,
            Driver::Lying => Some(GuestStats {
                available_bytes: Some(u64::MAX),
                cache_bytes: Some(u64::MAX),
                oom_kills: Some(seconds / 30),
                ..GuestStats::default()
            }),
            _ => Some(GuestStats {
                available_bytes: Some(machine.available() * MIB),
                free_bytes: Some(machine.available().saturating_sub(machine.cache) * MIB),
                cache_bytes: Some((machine.cache + guest.tmpfs) * MIB),
                oom_kills: Some(if guest.is_crash_looping { seconds } else { 0 }),
                ..GuestStats::default()
            }),
        };
        if let Some(stats) = &mut statistics {
            stats.set(Tag::MinorFaults, to_u64(counters.own_faults));
        }
        let driver = statistics.map(|_| ebb_api::Driver {
            reporting: true,
            statistics: true,
            deflate_on_oom: true,
        });
        let image = CachedImage {
            device: 1,
            inode: 1,
            cached_bytes: guest.image * MIB,
            is_template: false,
        };
        let millis = |time: Duration| time.as_millis().try_into().unwrap();
        Status {
            images: Vec::from_iter((guest.image > 0).then_some(image)),
            paging: PagingStatus {
                busy: self.operations.is_busy(),
                paged_out_bytes: counters.paged_out,
                fetched_bytes: counters.fetched,
                woken_ms_ago: self.operations.woken_ago().map(millis),
            },
            disk_full: None,
            saving: false,
            flushing: false,
            api_cpu_ms: to_u64(counters.api * 1000.0),
            idle_ms: Some(millis(machine.last_io.elapsed())),
            has_init: guest.has_init,
            init_version: None,
            cgroup_obstacle: None,
            managed: None,
            pod: None,
            name: String::new(),
            pid: 0,
            state: State::Running,
            uptime_seconds: seconds,
            cpus: 1,
            memory_bytes: guest.size * MIB,
            resident_bytes: Some(machine.held()),
            lazy_free_bytes: Some(guest.lazy * MIB),
            can_drop_lazy: Some(true),
            huge_page_bytes: None,
            swapped_bytes: Some(machine.pages.swapped * 4096),
            locked_bytes: 0,
            min_memory_bytes: guest.minimum * MIB,
            weight: guest.weight,
            protected_bytes: machine.protection.get().unwrap_or(0),
            disk_read_bytes: Some(counters.reads),
            disk_written_bytes: Some(counters.written),
            discards: Default::default(),
            balloon: BalloonStatus {
                operator_bytes: 0,
                target_bytes: machine.balloon_leases.target(),
                actual_bytes: machine.balloon * MIB,
                driver,
            },
            statistics,
        }
    }
}

#[async_trait]
impl Vmm for Handle {
    fn pid(&self) -> Result<Option<i32>, ClientError> {
        Ok(self.index.try_into().ok())
    }

    async fn status(&self) -> Result<Status, ClientError> {
        self.machine().counters.vmm += costs::POLL;
        self.machine().counters.api += costs::POLL;
        Ok(self.describe())
    }

    async fn lease(
        &self,
        setting: Setting,
        value: Option<u64>,
        time: Duration,
    ) -> Result<(), ClientError> {
        let machine = &mut *self.machine();
        match setting {
            Setting::Balloon => {
                machine.balloon_leases.set(Holder::Policy, value.unwrap_or(0), time)
            }
            Setting::Protection => machine.protection.set(value, time),
            Setting::MemoryHigh => {
                let usage = machine.held().min(machine.limit.get().unwrap_or(u64::MAX));
                machine.limit.set(value.map(|bytes| bytes.max(usage)), time);
            }
            Setting::OomScore => machine.oom_score.set(value, time),
            Setting::DropBehind => machine.drop_behind.set(value, time),
            Setting::Fetch => {
                machine.fetch_limit.set(value, time);
                machine.fetched_under_limit = 0;
            }
        }
        Ok(())
    }

    async fn carry_out(&self, order: Order) -> Result<Ended, ClientError> {
        let ended = mechanisms::carry_out(self, order).await;
        ended.map_err(|cause| ClientError::Refused(name_of(self.index), cause))
    }

    async fn drop_lazy(&self) -> Result<(), ClientError> {
        self.machine().guest.lazy = 0;
        Ok(())
    }

    fn was_killed(&self) -> bool {
        false
    }

    fn uid(&self) -> Option<u32> {
        self.machine().guest.user
    }
}

#[async_trait]
impl Controls for Handle {
    fn operations(&self) -> &Operations {
        &self.operations
    }

    fn poll_period(&self) -> Duration {
        STEP / 2
    }

    async fn check(&self) -> Result<(), Refusal> {
        Ok(())
    }

    async fn residency(&self) -> Option<(u64, u64)> {
        let machine = self.machine();
        Some((machine.held(), machine.pages.swapped * 4096))
    }

    async fn balloon(&self) -> Result<Balloon, Reason> {
        self.describe().trimmable_balloon()
    }

    async fn balloon_excess(&self) -> u64 {
        let machine = self.machine();
        (machine.balloon * MIB).saturating_sub(machine.balloon_leases.target())
    }

    fn lease(&self, holder: Holder, bytes: u64, time: Duration) {
        self.machine().balloon_leases.set(holder, bytes, time);
    }

    fn cpu_time(&self) -> Duration {
        Duration::from_secs_f64(self.machine().counters.vcpu)
    }

    fn idle_time(&self) -> Duration {
        self.machine().last_io.elapsed()
    }

    async fn trim_by_init(&self) -> Option<Result<(), Refusal>> {
        if !self.machine().guest.has_init {
            return None;
        }
        self.machine().drop_cache();
        while self.machine().backlog > 0.0 {
            sleep(STEP).await;
        }
        Some(Ok(()))
    }

    async fn page_out(&self, bytes: u64) -> Result<Duration, Refusal> {
        self.page(Paging::Out(bytes)).await;
        Ok(Duration::ZERO)
    }

    async fn fetch(&self) -> Result<(), Refusal> {
        self.page(Paging::In(0)).await;
        Ok(())
    }

    fn swap_obstacle(&self) -> Option<String> {
        None
    }
}
