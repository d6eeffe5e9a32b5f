//! Everything outside the service: the guests, and the host's CPUs, memory and swap. Amounts are in
//! bytes.

use std::time::Duration;

use ebb_reclaim::Swap;

use super::machine::Machine;
use super::{STEP, costs};
use crate::MIB;

/// What a test may change about the host between two runs.
#[derive(Clone, Copy, Debug)]
pub struct Hardware {
    /// The number of CPUs.
    pub cpus: usize,
    /// The service's budget, in MiB.
    pub budget: u64,
    /// The RAM that the guests and zram can have, in MiB. Beyond it, jobs have to wait for direct
    /// reclaim.
    pub ram: Option<u64>,
    /// `memory.max` above the guests, in MiB.
    pub limit: Option<u64>,
    /// The size of the host's swap, in MiB.
    pub swap: u64,
    /// The RAM that swapped memory takes up, as in zram, as a percentage of its size.
    pub compressed: u64,
    /// How long a read from swap takes.
    pub latency: Duration,
}

impl Default for Hardware {
    /// Plenty of everything.
    fn default() -> Self {
        Self {
            cpus: 16,
            budget: 1 << 20,
            ram: None,
            limit: None,
            swap: 64 << 10,
            compressed: 0,
            latency: Duration::ZERO,
        }
    }
}

/// The state that all the simulated parts share. A guest's index is also its process ID.
#[derive(Default)]
pub(super) struct World {
    pub hardware: Hardware,
    pub machines: Vec<Machine>,
    /// The seconds of CPU time that the service has used for reclaim.
    pub service_cpu: f64,
    /// What the kernel has had to reclaim by itself.
    pub evicted_by_kernel: u64,
}

impl World {
    fn swapped(&self) -> u64 {
        self.machines.iter().map(|machine| machine.pages.swapped * 4096).sum()
    }

    pub fn swap(&self) -> Swap {
        let total = self.hardware.swap * MIB;
        Swap { total, free: total.saturating_sub(self.swapped()), latency: self.hardware.latency }
    }

    /// zram's own memory.
    pub fn pool(&self) -> u64 {
        self.swapped() * self.hardware.compressed / 100
    }

    pub fn runnable(&self) -> usize {
        self.machines.iter().map(Machine::runnable).sum()
    }

    /// Runs every guest for one step. The runnable threads share the CPUs equally.
    pub fn step(&mut self) {
        let share =
            (self.hardware.cpus as f64 / self.runnable() as f64).min(1.0) * STEP.as_secs_f64();
        let swap_room = self.swap().free;
        self.machines.iter_mut().for_each(|machine| machine.step(share, swap_room));
        self.reclaim_directly();
    }

    fn is_short(&self) -> bool {
        let held = || self.machines.iter().map(Machine::held).sum::<u64>();
        let image =
            || self.machines.iter().map(|machine| machine.guest.image * MIB).max().unwrap_or(0);
        self.hardware.limit.is_some_and(|limit| held() > limit * MIB)
            || self.hardware.ram.is_some_and(|ram| held() + image() + self.pool() > ram * MIB)
    }

    /// The kernel takes from the guest that is furthest above its `memory.low`, and the jobs wait
    /// for that.
    fn reclaim_directly(&mut self) {
        while self.is_short() {
            let exposure = |machine: &&mut Machine| {
                i128::from(machine.held()) - i128::from(machine.protection.get().unwrap_or(0))
            };
            if self.machines.iter_mut().max_by_key(exposure).unwrap().evict(MIB) == 0 {
                return;
            }
            self.evicted_by_kernel += MIB;
            let waiting = self.machines.iter_mut().filter(|machine| machine.has_job());
            if let Some(machine) =
                waiting.min_by(|one, other| one.backlog.total_cmp(&other.backlog))
            {
                machine.backlog += costs::SWAP_OUT;
            }
        }
    }
}
