//! The simulated host, as the service's traits see it.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use ebb_api::{ClientError, Name, Status};
use ebb_cgroup::Cgroup;
use ebb_host::{Discovery, Gap, HostMemory, Kernel, Measurement, Pool, Process, Usage, Vmm};
use ebb_reclaim::{FetchLimit, Swap};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use super::guest::Machine;
use crate::MIB;

/// Everything outside the service. A guest's index is also its process ID.
pub(super) struct World {
    pub machines: Vec<Machine>,
    pub memory: u64,
    pub limit: Option<u64>,
    pub swap: u64,
    /// The percentage of what is in swap that it takes up in RAM.
    pub compressed: u64,
    pub latency: Duration,
    pub has_mglru: bool,
}

impl World {
    fn swap(&self) -> Swap {
        let used: u64 = self.machines.iter().map(|machine| machine.pages.swapped * 4096).sum();
        Swap { total: self.swap, free: self.swap.saturating_sub(used), latency: self.latency }
    }

    /// The kernel keeps the guests under their cgroup's limit. It takes from the one that is furthest above its
    /// `memory.low`.
    pub fn enforce_limit(&mut self) {
        let Some(limit) = self.limit else { return };
        while self.machines.iter().map(Machine::held).sum::<u64>() > limit {
            let exposure = |machine: &&mut Machine| {
                i128::from(machine.held()) - i128::from(machine.protection_lease)
            };
            if self.machines.iter_mut().max_by_key(exposure).unwrap().evict(MIB) == 0 {
                return;
            }
        }
    }
}

#[derive(Clone)]
pub(super) struct Adapter(pub Arc<Mutex<World>>);

/// One guest's VMM and process.
pub(super) struct Handle(pub Adapter, pub usize);

pub(super) fn index_of(name: &Name) -> usize {
    name.to_string().parse().unwrap()
}

impl Handle {
    pub fn machine(&self) -> MappedMutexGuard<'_, Machine> {
        MutexGuard::map(self.0.0.lock(), |world| &mut world.machines[self.1])
    }
}

impl Discovery for Adapter {
    fn guests(&self) -> Vec<Name> {
        (0..self.0.lock().machines.len())
            .map(|index| format!("{index:06}").parse().unwrap())
            .collect()
    }

    fn connect(&self, name: &Name) -> Arc<dyn Vmm> {
        Arc::new(Handle(self.clone(), index_of(name)))
    }
}

impl Kernel for Adapter {
    fn gaps(&self) -> Vec<Gap> {
        Vec::new()
    }

    fn has_mglru(&self) -> bool {
        self.0.lock().has_mglru
    }

    fn memory(&self, _: Option<&Cgroup>) -> Option<HostMemory> {
        let world = self.0.lock();
        Some(HostMemory { total: world.memory, available: u64::MAX, limit: world.limit })
    }

    fn swap(&self) -> Swap {
        self.0.lock().swap()
    }

    fn pool(&self) -> Pool {
        let world = self.0.lock();
        let swapped = world.swap - world.swap().free;
        Pool { bytes: swapped * world.compressed / 100, swapped }
    }

    fn oom_kills(&self) -> u64 {
        0
    }

    fn open(&self, pid: u32) -> io::Result<Arc<dyn Process>> {
        Ok(Arc::new(Handle(self.clone(), pid as usize)))
    }
}

#[async_trait]
impl Vmm for Handle {
    fn pid(&self) -> Result<Option<i32>, ClientError> {
        Ok(self.1.try_into().ok())
    }

    async fn status(&self) -> Result<Status, ClientError> {
        Ok(self.machine().status())
    }

    async fn lease_balloon(&self, bytes: u64) -> Result<(), ClientError> {
        self.machine().balloon_lease = bytes;
        Ok(())
    }

    async fn lease_protection(&self, bytes: u64) -> Result<(), ClientError> {
        self.machine().protection_lease = bytes;
        Ok(())
    }

    fn start_trim(&self) {
        self.machine().drop_cache();
    }

    async fn drop_lazy(&self) -> Result<(), ClientError> {
        self.machine().guest.lazy = 0;
        Ok(())
    }

    async fn page_out(&self) -> Result<(), ClientError> {
        let room = self.0.swap().free;
        self.machine().page_out(room);
        Ok(())
    }

    async fn limit_fetching(&self, limit: Option<FetchLimit>) -> Result<(), ClientError> {
        self.machine().fetch_limit = limit;
        Ok(())
    }

    fn was_killed(&self) -> bool {
        false
    }
}

#[async_trait]
impl Process for Handle {
    fn resident(&self) -> Option<u64> {
        Some(self.machine().measure().usage.total)
    }

    fn cpu(&self) -> Option<Duration> {
        Some(self.machine().measure().cpu)
    }

    fn held(&self) -> Option<u64> {
        Some(self.machine().held())
    }

    fn usage(&self) -> Option<Usage> {
        Some(self.machine().measure().usage)
    }

    fn measure(&self) -> Option<Measurement> {
        Some(self.machine().measure())
    }

    async fn reclaim(&self, bytes: u64) -> io::Result<u64> {
        let bytes = bytes.min(self.0.swap().room());
        Ok(self.machine().evict(bytes))
    }

    async fn drop_cache(&self, bytes: u64) -> io::Result<u64> {
        let guest = &mut self.machine().guest;
        let dropped = guest.image.min(bytes.div_ceil(MIB));
        guest.image -= dropped;
        Ok(dropped * MIB)
    }

    fn set_oom_score(&self, score: Option<u16>) -> io::Result<()> {
        self.machine().oom_score = score;
        Ok(())
    }
}
