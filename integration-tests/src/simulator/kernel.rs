//! The simulated host, as the service sees its kernel.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use ebb_cgroup::Cgroup;
use ebb_host::{Freed, Gap, HostMemory, Kernel, Measurement, Pool, Process, Usage};
use ebb_reclaim::{Reason, Swap};
use tokio::time::sleep;

use super::vmm::{Adapter, Handle};
use super::{STEP, costs};
use crate::MIB;

impl Kernel for Adapter {
    fn gaps(&self) -> Vec<Gap> {
        Vec::new()
    }

    fn cpus(&self) -> (usize, usize) {
        let world = self.world.lock();
        (world.hardware.cpus, world.hardware.cpus.saturating_sub(world.runnable()))
    }

    /// The service's budget is 100% of this total, so a test changes the budget by changing the
    /// total.
    fn memory(&self, _: Option<&Cgroup>) -> Option<HostMemory> {
        let hardware = self.world.lock().hardware;
        let limit = hardware.limit.map(|limit| limit * MIB);
        Some(HostMemory { total: hardware.budget * MIB, available: u64::MAX, limit })
    }

    fn swap(&self) -> Swap {
        self.world.lock().swap()
    }

    fn pool(&self) -> Pool {
        let world = self.world.lock();
        Pool { bytes: world.pool(), swapped: world.swap().total - world.swap().free }
    }

    fn oom_kills(&self) -> u64 {
        0
    }

    fn open(&self, pid: u32) -> io::Result<Arc<dyn Process>> {
        Ok(self.handles[pid as usize].clone())
    }
}

impl Handle {
    /// The host's page cache that is charged to the guest.
    fn cache(&self) -> u64 {
        let world = self.world.lock();
        let image = world.machines[self.index].guest.image;
        let is_first = || {
            world.machines.iter().position(|machine| machine.guest.image > 0) == Some(self.index)
        };
        if image > 0 && is_first() { image * MIB } else { 0 }
    }

    /// Charges the service for freeing `bytes` at `cost` seconds for each MiB, and returns once it
    /// has had that CPU time.
    async fn spend_cpu(&self, bytes: u64, cost: f64) -> io::Result<Freed> {
        let seconds = bytes as f64 / MIB as f64 * cost;
        self.world.lock().service_cpu += seconds;
        self.machine().service_backlog += seconds;
        while self.machine().service_backlog > STEP.as_secs_f64() {
            sleep(STEP / 4).await;
        }
        Ok(Freed { bytes, cpu: Duration::from_secs_f64(seconds) })
    }
}

#[async_trait]
impl Process for Handle {
    fn resident(&self) -> Option<u64> {
        let cache = self.cache();
        Some(self.machine().held() + cache)
    }

    fn cpu(&self) -> Option<Duration> {
        let machine = self.machine();
        Some(Duration::from_secs_f64(machine.counters.vcpu + machine.counters.vmm))
    }

    fn measure(&self) -> Option<Measurement> {
        let cache = self.cache();
        let machine = self.machine();
        let held = machine.held();
        let has_no_cgroup = machine.guest.has_no_cgroup;
        Some(Measurement {
            held,
            usage: Usage { total: held + cache, cache, swapped: machine.pages.swapped * 4096 },
            faults: machine.pages.faults,
            out_of_reach: if has_no_cgroup { held } else { 0 },
            has_own_cgroup: !has_no_cgroup,
            offload_obstacle: has_no_cgroup.then_some(Reason::NoCgroup),
            ..Measurement::default()
        })
    }

    async fn offload(&self, bytes: u64) -> io::Result<Freed> {
        let bytes = bytes.min(self.world.lock().swap().room());
        let freed = self.machine().evict(bytes);
        self.spend_cpu(freed, costs::SWAP_OUT).await
    }

    async fn drop_cache(&self, bytes: u64) -> io::Result<Freed> {
        let dropped = self.machine().guest.image.min(bytes.div_ceil(MIB));
        self.machine().guest.image -= dropped;
        self.spend_cpu(dropped * MIB, costs::DROP).await
    }
}
