//! The simulated host, as the service's traits see it.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use ebb_api::{ClientError, Name, Status};
use ebb_cgroup::Cgroup;
use ebb_host::{Discovery, Gap, HostMemory, Kernel, Measurement, Process, Vmm};
use ebb_reclaim::Swap;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use super::guest::Machine;

/// Everything outside the service. A guest's index is also its process ID.
pub(super) struct World {
    pub machines: Vec<Machine>,
    pub memory: u64,
    pub swap: u64,
    pub latency: Duration,
    pub has_mglru: bool,
}

impl World {
    fn swap(&self) -> Swap {
        let used: u64 = self.machines.iter().map(|machine| machine.pages.swapped * 4096).sum();
        Swap { total: self.swap, free: self.swap.saturating_sub(used), latency: self.latency }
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
        Some(HostMemory { total: self.0.lock().memory, available: u64::MAX, limit: None })
    }

    fn swap(&self) -> Swap {
        self.0.lock().swap()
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

    async fn drop_lazy(&self) -> Result<(), ClientError> {
        self.machine().guest.lazy = 0;
        Ok(())
    }
}

#[async_trait]
impl Process for Handle {
    fn resident(&self) -> Option<u64> {
        self.held()
    }

    fn held(&self) -> Option<u64> {
        Some(self.machine().held())
    }

    fn measure(&self) -> Option<Measurement> {
        Some(self.machine().measure())
    }

    async fn reclaim(&self, bytes: u64) -> io::Result<u64> {
        let bytes = bytes.min(self.0.swap().room());
        Ok(self.machine().evict(bytes))
    }
}
