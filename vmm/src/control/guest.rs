//! A running guest, as every route sees it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use ebb_api::firecracker::State;
use ebb_api::{BalloonStatus, Driver, GuestStatistics, Status};
use ebb_balloon::{Statistics, Tag, feature};
use ebb_units::Size;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::http::Refusal;
use super::protection::ProtectionLease;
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
    pub protection: ProtectionLease,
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
            protection: ProtectionLease::default(),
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

    pub fn change<T>(&self, change: impl FnOnce(&mut Settings) -> T) -> T {
        let mut settings = self.settings.lock();
        let outcome = change(&mut settings);
        self.machine.balloon.set_target(settings.targets.effective(Instant::now()));
        self.settings_changed.notify_one();
        outcome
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
    pub fn status(&self) -> Status {
        let (config, machine, statistics) = (&self.config, &self.machine, self.statistics());
        let (balloon, residency) = (&machine.balloon, machine.ram.residency().ok());
        let mut settings = self.settings.lock();
        Status {
            name: config.name.to_string(),
            pid: std::process::id(),
            state: self.state(),
            uptime_seconds: self.started.elapsed().as_secs(),
            cpus: config.cpus,
            memory_bytes: config.memory.size,
            resident_bytes: residency.map(|residency| residency.resident),
            lazy_free_bytes: residency.map(|residency| residency.lazy_free),
            can_drop_lazy: residency
                .filter(|residency| residency.lazy_free > 0)
                .map(|_| ebb_memory::can_drop_lazy()),
            huge_page_bytes: residency.map(|residency| residency.huge_pages),
            swapped_bytes: residency.map(|residency| residency.swapped),
            locked_bytes: machine.locked,
            min_memory_bytes: settings
                .protection
                .operators()
                .clamp(config.min_memory.0, config.memory.size),
            weight: config.weight,
            protected_bytes: settings.protection.bytes(),
            disk_read_bytes: (!config.disks.is_empty()).then(|| machine.disk_reads.load(Relaxed)),
            discards: balloon.discards(),
            balloon: BalloonStatus {
                operator_bytes: settings.targets.operator,
                target_bytes: balloon.target(),
                actual_bytes: balloon.actual(),
                driver: balloon.driver_features().map(|features| Driver {
                    reporting: features & feature::REPORTING != 0,
                    statistics: features & feature::STATISTICS != 0,
                    deflate_on_oom: features & feature::DEFLATE_ON_OOM != 0,
                }),
            },
            statistics: statistics.map(|statistics| GuestStatistics {
                age_ms: statistics.received.elapsed().as_millis().try_into().unwrap_or(u64::MAX),
                free_bytes: statistics.get(Tag::FreeMemory),
                available_bytes: statistics.get(Tag::AvailableMemory),
                cache_bytes: statistics.get(Tag::DiskCaches),
                swap_out_bytes: statistics.get(Tag::SwapOut),
                oom_kills: statistics.get(Tag::OomKills),
            }),
        }
    }

    /// Lets leases lapse, and asks for statistics at the interval if one was set. With neither, it
    /// never wakes.
    async fn keep_time(self: Arc<Self>) {
        let mut last_asked = Instant::now();
        loop {
            let now = Instant::now();
            let due = {
                let mut settings = self.settings.lock();
                self.machine.balloon.set_target(settings.targets.effective(now));
                let protection_lapses = settings.protection.lapse(now);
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
                    .chain(protection_lapses)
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
