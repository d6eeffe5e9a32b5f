//! A VM that has been booted, and is running or paused.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use ebb_api::firecracker::State;
use ebb_api::{BalloonStatus, CachedImage, Driver, Ending, Status};
use ebb_balloon::feature;
use ebb_reclaim::mechanisms::Mover;
use ebb_stats::GuestStats;
use ebb_units::Size;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use crate::config::Config;
use crate::firecracker::MetricsFile;
use crate::http::Refusal;
use crate::init::InitState;
use crate::leases::Leases;
use crate::shutdown::ShutdownState;
use ebb_machine::{Machine, MachineConfig};

/// Cached statistics older than this are refreshed on the next request.
const STATISTICS_MAX_AGE: Duration = Duration::from_millis(200);
/// How long a request waits for the guest to send new statistics.
const STATISTICS_TIMEOUT: Duration = Duration::from_millis(50);

/// The settings that the API can change at run time.
pub(crate) struct Settings {
    /// The operator's target for the balloon.
    pub balloon_target: u64,
    pub leases: Leases,
    pub statistics_interval: Option<u16>,
    /// The devices' current images and rate limits.
    pub machine: MachineConfig,
}

impl Settings {
    /// The largest of the operator's target and the leases.
    fn effective_target(&self) -> u64 {
        self.balloon_target.max(self.leases.balloon.target())
    }
}

/// A VM that has been booted. Every route works on this.
pub struct Vm {
    /// The configuration that it was booted with.
    pub config: Config,
    /// The virtual hardware.
    pub machine: Machine,
    pub(crate) mover: Mover,
    metrics_file: Option<MetricsFile>,
    /// Whether the API's threads may open and create the files that a request names.
    pub(crate) may_use_any_file: bool,
    /// The CPU time that [`Self::status`] has taken, in microseconds.
    status_cpu_us: AtomicU64,
    /// What its init has said, if it has ebb's.
    pub(crate) init: watch::Sender<InitState>,
    pub(crate) shutdown: ShutdownState,
    /// How the guest has ended, once that is known.
    pub(crate) ending: watch::Sender<Option<Ending>>,
    /// Whether a save has paused the guest, and will resume it.
    pub(crate) is_saving: watch::Sender<bool>,
    started: Instant,
    settings: Mutex<Settings>,
    settings_changed: Notify,
    transition: tokio::sync::Mutex<()>,
}

impl Vm {
    /// Wraps a booted machine, and starts its timers.
    pub(crate) fn new(
        config: Config,
        machine: Machine,
        metrics_file: Option<MetricsFile>,
        may_use_any_file: bool,
    ) -> Arc<Self> {
        let settings = Mutex::new(Settings {
            balloon_target: config.balloon_target.0,
            leases: Leases::default(),
            statistics_interval: config.statistics_interval,
            machine: config.machine.clone(),
        });
        let vm = Arc::new(Self {
            config,
            machine,
            mover: Mover::default(),
            metrics_file,
            may_use_any_file,
            status_cpu_us: AtomicU64::new(0),
            init: watch::Sender::default(),
            shutdown: ShutdownState::default(),
            ending: watch::Sender::new(None),
            is_saving: watch::Sender::new(false),
            started: Instant::now(),
            settings,
            settings_changed: Notify::new(),
            transition: tokio::sync::Mutex::new(()),
        });
        vm.change(|_| ());
        tokio::spawn(Arc::clone(&vm).run_timers());
        if vm.metrics_file.is_some() {
            tokio::spawn(MetricsFile::flush_regularly(Arc::clone(&vm)));
        }
        vm
    }

    pub(crate) fn state(&self) -> State {
        if self.machine.is_running() { State::Running } else { State::Paused }
    }

    /// Waits for the end of any save that has paused the guest.
    pub(crate) async fn wait_for_save(&self) {
        let _ = self.is_saving.subscribe().wait_for(|is_saving| !is_saving).await;
    }

    /// The state, and whether that is a pause for a save. The lock keeps a save from starting or ending in between.
    pub(crate) fn state_and_saving(&self) -> (State, bool) {
        let is_saving = self.is_saving.borrow();
        (self.state(), *is_saving)
    }

    /// The configuration, with what the API has changed since the boot.
    pub(crate) fn current_config(&self) -> Config {
        let settings = self.settings.lock();
        Config {
            machine: settings.machine.clone(),
            balloon_target: Size(settings.balloon_target),
            statistics_interval: settings.statistics_interval,
            ..self.config.clone()
        }
    }

    pub(crate) fn flush_metrics(&self) {
        self.metrics_file.iter().for_each(|file| file.write(&self.machine));
    }

    pub(crate) fn change<T>(&self, change: impl FnOnce(&mut Settings) -> T) -> T {
        let mut settings = self.settings.lock();
        let outcome = change(&mut settings);
        self.machine.balloon.set_target(settings.effective_target());
        self.settings_changed.notify_one();
        outcome
    }

    pub(crate) fn check_target(&self, bytes: u64) -> Result<u64, Refusal> {
        let size = self.config.machine.memory.size;
        if bytes > size {
            let wanted = bytes.div_ceil(Size::mib(1).0);
            let size = size >> 20;
            return Err(Refusal(format!(
                "a balloon of {wanted} MiB is larger than the guest's {size} MiB"
            )));
        }
        Ok(bytes)
    }

    /// Runs `work` on a blocking thread, since it may wait for a page table walk, the guest or a device.
    pub(crate) async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> T {
        let vm = Arc::clone(self);
        tokio::task::spawn_blocking(move || work(&vm)).await.expect("a panic ends the process")
    }

    /// Makes a change that waits for the machine's devices. Such changes are serialized, so that they
    /// neither interleave nor use up the threads that the other routes need.
    pub(crate) async fn in_turn<T: Send + 'static>(
        self: Arc<Self>,
        change: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> T {
        // The lock must be held until the change is made, even if the client hangs up.
        let turn = async move {
            let _turn = self.transition.lock().await;
            self.blocking(change).await
        };
        tokio::spawn(turn).await.expect("a panic ends the process")
    }

    /// Pauses or resumes the machine.
    pub(crate) async fn transition(self: Arc<Self>, change: fn(&Machine)) {
        self.in_turn(move |vm| change(&vm.machine)).await;
    }

    /// Blocks briefly for the guest's reply.
    pub(crate) fn statistics(&self) -> Option<GuestStats> {
        let timeout = if self.machine.is_running() { STATISTICS_TIMEOUT } else { Duration::ZERO };
        self.machine.balloon.statistics(STATISTICS_MAX_AGE, timeout)
    }

    /// Call this on the thread that serves the API, whose CPU time it includes.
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

    /// Blocks briefly for the guest's statistics, and while the kernel walks the page tables.
    fn measure(&self) -> Status {
        let config = &self.config;
        let machine = &self.machine;
        let statistics = self.statistics();
        let balloon = &machine.balloon;
        let residency = machine.ram.residency().ok();
        let disks = (!config.machine.disks.is_empty()).then_some(&machine.disk_totals);
        let images = machine
            .cached_images()
            .map(|((device, inode), cached_bytes)| CachedImage { device, inode, cached_bytes })
            .collect();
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
            locked_bytes: machine.locked,
            min_memory_bytes: settings
                .leases
                .operator_protection()
                .clamp(config.min_memory.0, config.machine.memory.size),
            weight: config.weight,
            protected_bytes: settings.leases.protection(),
            disk_read_bytes: disks.map(|totals| totals.read.load(Relaxed)),
            disk_written_bytes: disks.map(|totals| totals.written.load(Relaxed)),
            disk_full: Some(machine.disk_health.waiting().is_some()),
            saving,
            flushing: self.shutdown.is_flushing(),
            api_cpu_ms: 0,
            idle_ms: machine.activity.idle_time().as_millis().try_into().ok(),
            images,
            paging: self.paging_status(),
            discards: balloon.discards(),
            balloon: self.balloon_status(settings.balloon_target),
            statistics,
            has_init: config.has_init,
            managed: None,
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

    /// Expires leases, and polls statistics if an interval is set. With no lease and no interval,
    /// this task never wakes.
    async fn run_timers(self: Arc<Self>) {
        let mut last_asked = Instant::now();
        loop {
            let now = Instant::now();
            let due = {
                let mut settings = self.settings.lock();
                let next_expiry = settings.leases.expire();
                self.machine.balloon.set_target(settings.effective_target());
                let interval =
                    settings.statistics_interval.map(|seconds| Duration::from_secs(seconds.into()));
                if interval.is_some_and(|interval| now >= last_asked + interval) {
                    self.machine.balloon.statistics(Duration::ZERO, Duration::ZERO);
                    last_asked = now;
                }
                interval.map(|interval| last_asked + interval).into_iter().chain(next_expiry).min()
            };
            let changed = self.settings_changed.notified();
            match due {
                Some(due) => tokio::time::timeout_at(due.into(), changed).await.unwrap_or(()),
                None => changed.await,
            }
        }
    }
}

/// This goes through libc, since rustix looks for the vDSO with a call that the seccomp filter forbids.
fn thread_cpu_us() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call fills in the structure that it is given.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &raw mut time) };
    (time.tv_sec * 1_000_000 + time.tv_nsec / 1000).cast_unsigned()
}
