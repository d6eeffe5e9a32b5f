//! Measuring a VM for its status and its statistics.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ebb_api::{BalloonStatus, CachedImage, Driver, Status};
use ebb_balloon::feature;
use ebb_stats::GuestStats;

use super::Vm;
use crate::Origin;

/// Cached statistics older than this are refreshed on the next request.
const STATISTICS_MAX_AGE: Duration = Duration::from_millis(200);
/// How long a request waits for the guest to send new statistics.
const STATISTICS_TIMEOUT: Duration = Duration::from_millis(50);

impl Vm {
    /// Returns the guest's statistics. If they are stale, this blocks briefly while the guest sends
    /// new ones.
    pub(crate) fn statistics(&self) -> Option<GuestStats> {
        let timeout = if self.machine.is_running() { STATISTICS_TIMEOUT } else { Duration::ZERO };
        self.machine.balloon.statistics(STATISTICS_MAX_AGE, timeout)
    }

    /// Measures the VM for `GET /ebb/v1/guest`. Call this on the thread that serves the API,
    /// because `api_cpu_ms` includes the calling thread's CPU time.
    pub(crate) async fn status(self: &Arc<Self>) -> Status {
        let measure = |vm: &Self| {
            let before = thread_cpu_us();
            let status = vm.measure();
            vm.status_cpu_us.fetch_add(thread_cpu_us() - before, Relaxed);
            status
        };
        let status = self.blocking(measure).await;
        Status { api_cpu_ms: (thread_cpu_us() + self.status_cpu_us.load(Relaxed)) / 1000, ..status }
    }

    /// Gathers the status, except for `api_cpu_ms`. This blocks briefly for the guest's statistics,
    /// and while the kernel walks the page tables.
    fn measure(&self) -> Status {
        let config = &self.config;
        let machine = &self.machine;
        let statistics = self.statistics();
        let balloon = &machine.balloon;
        let residency = machine.ram.residency().ok();
        let disks = (!config.machine.disks.is_empty()).then_some(&machine.io.disk_totals);
        let template =
            machine.memory_file_id().filter(|_| matches!(config.origin, Origin::Template(_)));
        let describe = |(id @ (device, inode), cached_bytes)| CachedImage {
            device,
            inode,
            cached_bytes,
            is_template: Some(id) == template,
        };
        let images = machine.cached_images().map(describe).collect();
        let (state, saving) = self.state_and_saving();
        let mut settings = self.settings.lock();
        Status {
            name: config.name.to_string(),
            pid: std::process::id(),
            state,
            uptime_seconds: self.started.elapsed().as_secs(),
            cpus: config.machine.cpus,
            memory_bytes: config.machine.memory.size,
            resident_bytes: residency.map(|residency| residency.resident),
            lazy_free_bytes: residency.map(|residency| residency.lazy_free),
            can_drop_lazy: residency
                .filter(|residency| residency.lazy_free > 0)
                .map(|_| machine.is_running() && ebb_memory::can_drop_lazy()),
            huge_page_bytes: residency.map(|residency| residency.huge_pages),
            swapped_bytes: residency.map(|residency| residency.swapped),
            locked_bytes: machine.code_lock.bytes(),
            min_memory_bytes: settings
                .leases
                .operator_protection()
                .clamp(settings.min_memory.0, config.machine.memory.size),
            weight: settings.weight,
            protected_bytes: settings.leases.protection(),
            disk_read_bytes: disks.map(|totals| totals.read.load(Relaxed)),
            disk_written_bytes: disks.map(|totals| totals.written.load(Relaxed)),
            disk_full: Some(machine.io.disk_health.waiting().is_some()),
            saving,
            flushing: self.shutdown.is_flushing(),
            api_cpu_ms: 0,
            idle_ms: machine.io.activity.idle_time().as_millis().try_into().ok(),
            images,
            paging: self.paging_status(),
            discards: balloon.discards(),
            balloon: self.balloon_status(settings.balloon_target),
            statistics,
            has_init: config.has_init(),
            init_version: config.init.map(ebb_init::Version::number),
            cgroup_obstacle: config.cgroup_obstacle.clone(),
            managed: None,
            pod: config.pod.clone(),
        }
    }

    pub(crate) fn balloon_status(&self, operator_bytes: u64) -> BalloonStatus {
        let balloon = &self.machine.balloon;
        BalloonStatus {
            operator_bytes,
            target_bytes: balloon.target(),
            actual_bytes: balloon.actual(),
            driver: balloon.driver_features().map(|features| Driver {
                reporting: features & feature::REPORTING != 0,
                statistics: features & feature::STATISTICS != 0,
                deflate_on_oom: features & feature::DEFLATE_ON_OOM != 0,
            }),
        }
    }
}

/// The CPU time of the calling thread, in microseconds. This uses libc, because rustix looks for
/// the vDSO with a system call that the seccomp filter forbids.
fn thread_cpu_us() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes only to `time`, which is a valid `timespec`.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &raw mut time) };
    (time.tv_sec * 1_000_000 + time.tv_nsec / 1000).cast_unsigned()
}
