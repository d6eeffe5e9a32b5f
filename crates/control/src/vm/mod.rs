//! A VM that has been booted, and is running or paused.

mod devices;
mod drop_behind;
mod ending;
mod init;
mod reclaim;
mod shutdown;
mod snapshot;
mod status;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use ebb_api::Ending;
use ebb_api::firecracker::State;
use ebb_machine::{Machine, MachineConfig};
use ebb_reclaim::mechanisms::Operations;
use ebb_units::Size;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

pub(crate) use self::devices::find_device;
pub use self::init::InitState;
pub(crate) use self::shutdown::STOPPED_BY_FORCE;
use self::shutdown::ShutdownState;
pub use self::shutdown::{PRESS_PERIOD, fall_back_to_ctrl_alt_del};
use crate::config::Config;
use crate::confine::Reach;
use crate::firecracker::MetricsFile;
use crate::http::ApiError;
use crate::leases::Leases;

/// The settings that the API can change at run time.
pub(crate) struct Settings {
    /// The operator's target for the balloon.
    pub balloon_target: u64,
    pub leases: Leases,
    pub statistics_interval: Option<u16>,
    pub min_memory: Size,
    pub weight: u32,
    /// The devices' current images and rate limits.
    pub machine: MachineConfig,
}

impl Settings {
    /// The balloon's target: the largest of the operator's target and the leases.
    fn effective_target(&self) -> u64 {
        self.balloon_target.max(self.leases.balloon.target())
    }
}

/// A VM that has been booted. Every route works on this.
pub struct Vm {
    /// The configuration that the VM was booted with.
    pub config: Config,
    /// The virtual hardware.
    pub machine: Machine,
    /// The state of any trim, park or wake.
    operations: Operations,
    metrics_file: Option<MetricsFile>,
    /// Where the API's threads may open and create the files that a request names.
    pub(crate) reach: Reach,
    /// The CPU time that [`Self::status`] has taken, in microseconds.
    status_cpu_us: AtomicU64,
    /// What ebb's init has reported, if the guest runs it.
    init: watch::Sender<InitState>,
    shutdown: ShutdownState,
    /// How the guest has ended, once that is known.
    ending: watch::Sender<Option<Ending>>,
    /// Whether the guest is paused only for a snapshot, and will be resumed after it.
    is_saving: watch::Sender<bool>,
    /// Whether drop-behind is leased.
    drops_behind: watch::Sender<bool>,
    started: Instant,
    settings: Mutex<Settings>,
    /// Wakes [`Self::run_timers`].
    settings_changed: Notify,
    /// Held during each [`Self::run_exclusive`].
    exclusive: tokio::sync::Mutex<()>,
}

impl Vm {
    /// Wraps a booted machine, and starts its timers.
    pub(crate) fn new(
        config: Config,
        machine: Machine,
        metrics_file: Option<MetricsFile>,
        reach: Reach,
    ) -> Arc<Self> {
        let settings = Mutex::new(Settings {
            balloon_target: config.balloon_target.0,
            leases: Leases::default(),
            statistics_interval: config.statistics_interval,
            min_memory: config.min_memory,
            weight: config.weight,
            machine: config.machine.clone(),
        });
        let vm = Arc::new(Self {
            config,
            machine,
            operations: Operations::default(),
            metrics_file,
            reach,
            status_cpu_us: AtomicU64::new(0),
            init: watch::Sender::default(),
            shutdown: ShutdownState::default(),
            ending: watch::Sender::new(None),
            is_saving: watch::Sender::new(false),
            drops_behind: watch::Sender::new(false),
            started: Instant::now(),
            settings,
            settings_changed: Notify::new(),
            exclusive: tokio::sync::Mutex::new(()),
        });
        // This gives the balloon its initial target.
        vm.change_settings(|_| ());
        tokio::spawn(Arc::clone(&vm).run_timers());
        tokio::spawn(Arc::clone(&vm).run_drop_behind());
        if vm.metrics_file.is_some() {
            tokio::spawn(Arc::clone(&vm).flush_metrics_regularly());
        }
        vm
    }

    pub(crate) fn state(&self) -> State {
        if self.machine.is_running() { State::Running } else { State::Paused }
    }

    /// Waits until the guest is no longer paused for a snapshot.
    pub(crate) async fn wait_for_save(&self) {
        let _ = self.is_saving.subscribe().wait_for(|is_saving| !is_saving).await;
    }

    /// Returns the run state, and whether the guest is paused for a snapshot. The borrow of
    /// `is_saving` is a lock, which keeps a snapshot from starting or ending between the two reads.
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

    /// Writes a line to Firecracker's metrics file, if there is one.
    pub(crate) fn flush_metrics(&self) {
        if let Some(file) = &self.metrics_file {
            file.write(&self.machine);
        }
    }

    async fn flush_metrics_regularly(self: Arc<Self>) {
        loop {
            self.flush_metrics();
            tokio::time::sleep(MetricsFile::PERIOD).await;
        }
    }

    /// Changes the settings, and then updates the balloon's target and the timers to match.
    pub(crate) fn change_settings<T>(&self, change: impl FnOnce(&mut Settings) -> T) -> T {
        let mut settings = self.settings.lock();
        let outcome = change(&mut settings);
        self.machine.balloon.set_target(settings.effective_target());
        self.settings_changed.notify_one();
        outcome
    }

    /// Replaces [`Config::min_memory`] and [`Config::weight`].
    pub fn set_priority(&self, min_memory: Size, weight: u32) {
        let mut settings = self.settings.lock();
        settings.min_memory = min_memory.min(Size(self.config.machine.memory.size));
        settings.weight = weight;
    }

    /// Returns `bytes`, unless a balloon of that size would be larger than the guest.
    pub(crate) fn check_balloon_target(&self, bytes: u64) -> Result<u64, ApiError> {
        let size = self.config.machine.memory.size;
        if bytes > size {
            let wanted = bytes.div_ceil(Size::mib(1).0);
            let size = size >> 20;
            return Err(ApiError(format!(
                "a balloon of {wanted} MiB is larger than the guest's {size} MiB"
            )));
        }
        Ok(bytes)
    }

    /// Runs `work` on a blocking thread, since it may wait for a page table walk, the guest or a
    /// device.
    pub(crate) async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> T {
        let vm = Arc::clone(self);
        tokio::task::spawn_blocking(move || work(&vm)).await.expect("a panic ends the process")
    }

    /// Runs an operation that waits for the machine's devices, on a blocking thread. Such
    /// operations run one at a time, so that they neither interleave nor use up the threads that
    /// the other routes need.
    pub(crate) async fn run_exclusive<T: Send + 'static>(
        self: Arc<Self>,
        operation: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> T {
        // A request's future is dropped if its client hangs up. A task of its own holds the lock
        // until the operation has finished.
        let task = async move {
            let _guard = self.exclusive.lock().await;
            self.blocking(operation).await
        };
        tokio::spawn(task).await.expect("a panic ends the process")
    }

    /// Pauses, resumes or shuts down the machine, through [`Self::run_exclusive`].
    pub(crate) async fn change_run_state(self: Arc<Self>, change: fn(&Machine)) {
        self.run_exclusive(move |vm| change(&vm.machine)).await;
    }

    /// Expires leases, and polls statistics if an interval is set. With no lease and no interval,
    /// this task never wakes.
    async fn run_timers(self: Arc<Self>) {
        let mut last_poll = Instant::now();
        loop {
            let now = Instant::now();
            let due = {
                let mut settings = self.settings.lock();
                let next_expiry = settings.leases.expire();
                self.machine.balloon.set_target(settings.effective_target());
                self.drops_behind.send_replace(settings.leases.drop_behind.get().is_some());
                let interval =
                    settings.statistics_interval.map(|seconds| Duration::from_secs(seconds.into()));
                if interval.is_some_and(|interval| now >= last_poll + interval) {
                    self.machine.balloon.statistics(Duration::ZERO, Duration::ZERO);
                    last_poll = now;
                }
                let next_poll = interval.map(|interval| last_poll + interval);
                next_poll.into_iter().chain(next_expiry).min()
            };
            let changed = self.settings_changed.notified();
            match due {
                Some(due) => tokio::time::timeout_at(due.into(), changed).await.unwrap_or(()),
                None => changed.await,
            }
        }
    }
}
