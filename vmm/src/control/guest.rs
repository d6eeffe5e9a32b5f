//! A running guest, as every route sees it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ebb_api::firecracker::State;
use ebb_balloon::{Statistics, Tag};
use ebb_metrics::{GuestFigures, GuestSample};
use ebb_units::Size;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::http::Refusal;
use super::targets::Targets;
use crate::config::Config;
use crate::machine::Machine;

/// Statistics older than this are asked for again when somebody wants them.
const STATISTICS_MAX_AGE: Duration = Duration::from_millis(200);
/// How long a reply waits for them.
const STATISTICS_PATIENCE: Duration = Duration::from_millis(50);

/// What a request can change, beside the machine itself.
pub struct Settings {
    pub targets: Targets,
    pub statistics_interval: Option<u16>,
}

pub struct Guest {
    pub config: Config,
    pub machine: Machine,
    pub started: Instant,
    settings: Mutex<Settings>,
    settings_changed: Notify,
    transition: tokio::sync::Mutex<()>,
}

impl Guest {
    /// Takes charge of a machine, and starts its timers.
    pub fn new(config: Config, machine: Machine) -> Arc<Self> {
        let settings = Mutex::new(Settings {
            targets: Targets::default(),
            statistics_interval: config.statistics_interval,
        });
        let guest = Arc::new(Self {
            config,
            machine,
            started: Instant::now(),
            settings,
            settings_changed: Notify::new(),
            transition: tokio::sync::Mutex::new(()),
        });
        guest.change(|settings| settings.targets.operator = guest.config.balloon_target.0);
        tokio::spawn(Arc::clone(&guest).keep_time());
        guest
    }

    pub fn state(&self) -> State {
        if self.machine.is_running() { State::Running } else { State::Paused }
    }

    pub fn operator_target(&self) -> u64 {
        self.settings.lock().targets.operator
    }

    pub fn statistics_interval(&self) -> Option<u16> {
        self.settings.lock().statistics_interval
    }

    pub fn change(&self, change: impl FnOnce(&mut Settings)) {
        let mut settings = self.settings.lock();
        change(&mut settings);
        self.machine.balloon.set_target(settings.targets.effective(Instant::now()));
        self.settings_changed.notify_one();
    }

    pub fn check_target(&self, bytes: u64) -> Result<u64, Refusal> {
        let size = self.config.memory.size;
        if bytes > size {
            let (wanted, size) = (bytes.div_ceil(Size::mib(1).0), size >> 20);
            return Err(Refusal(format!(
                "a balloon of {wanted} MiB is larger than the guest's {size} MiB"
            )));
        }
        Ok(bytes)
    }

    /// Runs `work` where it may block: on the kernel's page tables, the guest, or a device.
    pub async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> T {
        let guest = Arc::clone(self);
        tokio::task::spawn_blocking(move || work(&guest)).await.expect("a panic ends the process")
    }

    /// Pauses or resumes the machine, which waits for its devices. Requests take turns, so that they
    /// neither cross nor use up the threads that the other routes need.
    pub async fn transition(self: Arc<Self>, change: fn(&Machine)) {
        // The turn must last until the change is made, even if the client hangs up.
        let turn = async move {
            let _turn = self.transition.lock().await;
            self.blocking(move |guest| change(&guest.machine)).await;
        };
        tokio::spawn(turn).await.expect("a panic ends the process");
    }

    /// This blocks a little for the guest's answer.
    pub fn statistics(&self) -> Option<Statistics> {
        let patience = if self.machine.is_running() { STATISTICS_PATIENCE } else { Duration::ZERO };
        self.machine.balloon.statistics(STATISTICS_MAX_AGE, patience)
    }

    /// This blocks likewise, and while the kernel walks the page tables.
    pub fn sample(&self) -> GuestSample {
        let balloon = &self.machine.balloon;
        GuestSample {
            name: self.config.name.to_string(),
            memory: self.config.memory.size,
            figures: self.statistics().map(|statistics| GuestFigures {
                free: statistics.get(Tag::FreeMemory),
                available: statistics.get(Tag::AvailableMemory),
                cache: statistics.get(Tag::DiskCaches),
                age: statistics.received.elapsed(),
            }),
            residency: self.machine.ram.residency().ok(),
            balloon_target: balloon.target(),
            balloon_actual: balloon.actual(),
            discards: balloon.discards(),
        }
    }

    /// Lets leases lapse, and asks for statistics at the interval if one was set. With neither, it
    /// never wakes.
    async fn keep_time(self: Arc<Self>) {
        let mut last_asked = Instant::now();
        loop {
            let now = Instant::now();
            let due = {
                let settings = self.settings.lock();
                self.machine.balloon.set_target(settings.targets.effective(now));
                let interval =
                    settings.statistics_interval.map(|seconds| Duration::from_secs(seconds.into()));
                if interval.is_some_and(|interval| now >= last_asked + interval) {
                    self.machine.balloon.statistics(Duration::ZERO, Duration::ZERO);
                    last_asked = now;
                }
                interval
                    .map(|interval| last_asked + interval)
                    .into_iter()
                    .chain(settings.targets.next_lapse(now))
                    .min()
            };
            let changed = self.settings_changed.notified();
            match due {
                Some(due) => tokio::time::timeout_at(due.into(), changed).await.unwrap_or(()),
                None => changed.await,
            }
        }
    }
}
