//! A VM that has been booted, and is running or paused.

mod devices;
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
use crate::firecracker::MetricsFile;
use crate::http::Refusal;
use crate::leases::Leases;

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
    operations: Operations,
    metrics_file: Option<MetricsFile>,
    /// Whether the API's threads may open and create the files that a request names.
    pub(crate) may_use_any_file: bool,
    /// The CPU time that [`Self::status`] has taken, in microseconds.
    status_cpu_us: AtomicU64,
    /// What its init has said, if it has ebb's.
    init: watch::Sender<InitState>,
    shutdown: ShutdownState,
    /// How the guest has ended, once that is known.
    ending: watch::Sender<Option<Ending>>,
    /// Whether a save has paused the guest, and will resume it.
    is_saving: watch::Sender<bool>,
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
            operations: Operations::default(),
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
            tokio::spawn(Arc::clone(&vm).flush_metrics_regularly());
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

    async fn flush_metrics_regularly(self: Arc<Self>) {
        loop {
            self.flush_metrics();
            tokio::time::sleep(MetricsFile::PERIOD).await;
        }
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
