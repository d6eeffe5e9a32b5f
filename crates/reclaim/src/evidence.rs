//! What was measured when a decision was made, and what it was compared with. Only people read this.

use std::time::Duration;

use strum::{EnumMessage, IntoStaticStr};

use crate::signals::{Rates, bytes};
use crate::tuning::*;
use crate::{Action, HostState, Observation, Reason};

/// What a figure measures. It converts to its name in the API, and displays as a part of a sentence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr, EnumMessage)]
#[strum(serialize_all = "snake_case")]
#[expect(missing_docs, reason = "the messages are the documentation")]
pub enum Measure {
    #[strum(message = "time with idle CPU and disks")]
    IdleTime,
    #[strum(message = "time without growth or harm")]
    QuietTime,
    #[strum(message = "use of a CPU")]
    Cpu,
    #[strum(message = "disk I/O")]
    DiskIo,
    #[strum(message = "disk reads")]
    DiskReads,
    #[strum(message = "memory held")]
    Held,
    #[strum(message = "memory that a trim could take")]
    Reclaimable,
    #[strum(message = "lazily freed memory")]
    Lazy,
    #[strum(message = "the guest's available memory")]
    Available,
    #[strum(message = "the balloon's size")]
    Balloon,
    #[strum(message = "age of the guest's statistics")]
    StatisticsAge,
    #[strum(message = "refaults")]
    Refaults,
    #[strum(message = "time stalled on memory")]
    Stall,
    #[strum(message = "the guest's cache on the host")]
    HostCache,
    #[strum(message = "shared cache in the guest's cgroup")]
    SharedCache,
    #[strum(message = "room in swap")]
    SwapRoom,
    #[strum(message = "time to read from swap")]
    SwapLatency,
}

/// The unit of a [`Measure`]. It converts to its name in the API.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
#[expect(missing_docs, reason = "the names are the documentation")]
pub enum Unit {
    Bytes,
    BytesPerSecond,
    Milliseconds,
    Thousandths,
}

impl Measure {
    /// Its unit.
    pub fn unit(self) -> Unit {
        match self {
            Self::IdleTime | Self::QuietTime | Self::StatisticsAge | Self::SwapLatency => {
                Unit::Milliseconds
            }
            Self::Cpu | Self::Stall => Unit::Thousandths,
            Self::DiskIo | Self::DiskReads | Self::Refaults => Unit::BytesPerSecond,
            _ => Unit::Bytes,
        }
    }
}

impl std::fmt::Display for Measure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.get_message().unwrap_or_default())
    }
}

/// A measured value beside its threshold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Evidence {
    /// What was measured.
    pub measure: Measure,
    /// The value, in the measure's unit.
    pub value: u64,
    /// What the policy compares that with.
    pub threshold: u64,
}

/// All that one poll has found.
pub(crate) struct Facts<'a> {
    pub observation: &'a Observation,
    pub rates: &'a Rates,
    pub host: &'a HostState,
    pub idle_time: Duration,
    pub quiet_time: Duration,
    pub reclaimable: u64,
    /// The balloon's lease before this poll.
    pub lease: u64,
}

fn of(measure: Measure, value: u64, threshold: u64) -> Evidence {
    Evidence { measure, value, threshold }
}

fn time(measure: Measure, value: Duration, threshold: Duration) -> Evidence {
    let millis = |time: Duration| time.as_millis().try_into().unwrap_or(u64::MAX);
    of(measure, millis(value), millis(threshold))
}

fn share(measure: Measure, value: f64, threshold: f64) -> Evidence {
    of(measure, bytes(value * 1000.0), bytes(threshold * 1000.0))
}

impl Facts<'_> {
    fn refaults(&self, rate: f64) -> Evidence {
        let scale = self.observation.held.max(MIN_SCALE) as f64;
        of(Measure::Refaults, bytes(self.rates.weighted_refaults()), bytes(rate * scale))
    }

    fn ceiling(&self) -> Option<Evidence> {
        Some(of(Measure::Held, self.observation.held, self.host.ceiling?))
    }

    /// The figures that decide whether anything is done next.
    pub fn checks(&self) -> [Option<Evidence>; 6] {
        let Self { observation, rates, .. } = self;
        [
            Some(share(Measure::Cpu, rates.cpu, SLEEPING_CPU)),
            Some(of(Measure::DiskIo, bytes(rates.reads + rates.writes), bytes(IDLE_DISK_RATE))),
            Some(time(Measure::IdleTime, self.idle_time, SLEEP_DELAY)),
            observation
                .balloon
                .map(|_| of(Measure::Reclaimable, self.reclaimable, observation.min_trim())),
            Some(self.refaults(REFAULT_STOP_RATE)),
            self.ceiling(),
        ]
    }

    /// Nothing is measured for a reason that is a setting of the host.
    pub fn evidence(&self, action: Action, reason: Reason) -> Option<Evidence> {
        let Self { observation, rates, host, .. } = self;
        Some(match (action, reason) {
            (Action::DropLazy, _) => of(Measure::Lazy, observation.lazy, DEAD_BAND),
            (Action::DropCache, _) => of(
                Measure::HostCache,
                observation.cache,
                observation.cache.saturating_sub(host.excess_cache),
            ),
            (Action::Offload, Reason::Idle) => {
                time(Measure::QuietTime, self.quiet_time, SETTLE_TIME)
            }
            (_, Reason::Idle | Reason::Busy) => {
                time(Measure::IdleTime, self.idle_time, SLEEP_DELAY)
            }
            (_, Reason::Budget | Reason::Fits) => self.ceiling()?,
            (Action::Release, Reason::Done) => {
                of(Measure::Reclaimable, self.reclaimable, MIN_TRIM_STEP)
            }
            (_, Reason::Done | Reason::Minimum) => {
                of(Measure::Held, observation.held, observation.floor())
            }
            (Action::Slow | Action::Hold, Reason::Refaults) => self.refaults(REFAULT_SLOW_RATE),
            (_, Reason::Refaults) => self.refaults(REFAULT_STOP_RATE),
            (_, Reason::Stall) => share(Measure::Stall, rates.stall, STALL_LIMIT),
            (_, Reason::DiskReads) => {
                of(Measure::DiskReads, bytes(rates.reads), bytes(IDLE_DISK_RATE))
            }
            (_, Reason::Distress) => {
                of(Measure::Available, observation.balloon?.available(), observation.reserve() / 2)
            }
            (_, Reason::NoProgress) => {
                of(Measure::Balloon, observation.balloon?.actual, self.lease)
            }
            (_, Reason::Unresponsive) => {
                time(Measure::StatisticsAge, observation.balloon?.stats.age(), MAX_STATISTICS_AGE)
            }
            (_, Reason::SharedCache) => of(Measure::SharedCache, observation.shared_cache, 0),
            (_, Reason::NoSwap | Reason::SwapFull) => {
                of(Measure::SwapRoom, host.swap.room(), MIN_STEP)
            }
            (_, Reason::SwapSlow) => time(Measure::SwapLatency, host.swap.latency, SLOW_SWAP),
            (_, Reason::Refilled) => {
                of(Measure::Reclaimable, self.reclaimable, observation.min_trim())
            }
            (
                _,
                Reason::NoCgroup
                | Reason::SwapForbidden
                | Reason::Woken
                | Reason::Operator
                | Reason::Migrating
                | Reason::Pinned,
            ) => return None,
        })
    }
}
