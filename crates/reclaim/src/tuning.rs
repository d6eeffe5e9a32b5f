//! Every constant of the policy.

use std::time::Duration;

const fn seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub(crate) const PAGE: u64 = 4096;
pub(crate) const MIB: u64 = 1 << 20;

// How often a guest is looked at. A stall, or a change in its size, brings the next look forward.

pub(crate) const BUSY_LOOK: Duration = seconds(1);
pub(crate) const IDLE_LOOK: Duration = seconds(10);
/// How long the monitor keeps a lease that is not renewed.
pub const LEASE_TIME: Duration = seconds(10);

// Pain. Refaults are measured as the share of the guest's memory that comes back in a second.

/// Rates are taken over at least this long, and a step is given this long to show its effect.
pub(crate) const WINDOW: Duration = seconds(2);
/// Above this, offloading slows down.
pub(crate) const TRICKLE: f64 = 0.0001;
/// Above this, everything stops.
pub(crate) const FLOOD: f64 = 0.003;
/// A smaller guest is judged as if it had this much.
pub(crate) const LEAST_SCALE: u64 = 64 * MIB;
/// What a refault counts for if the kernel does not activate it.
pub(crate) const SCAN_WEIGHT: f64 = 0.25;
/// The share of its time that a guest may stall.
pub(crate) const STALL_LIMIT: f64 = 0.01;
/// The most that one refault is taken to stall for, beside the read from swap.
pub(crate) const FAULT_TIME: Duration = Duration::from_millis(1);
/// Disk reads, in bytes a second, that say nothing about the guest's cache.
pub(crate) const READ_TRICKLE: f64 = 256.0 * 1024.0;

// Patience.

/// A guest is left alone until it has neither grown nor hurt for this long.
pub(crate) const CALM: Duration = seconds(10);
/// It has grown if it holds this fraction more, and at least [`DEAD_BAND`].
pub(crate) const GROWTH_DIVISOR: u64 = 32;
/// Smaller amounts are not worth an action.
pub(crate) const DEAD_BAND: u64 = 8 * MIB;
/// The first rest after a back-off. Each that follows with no gain between is twice as long.
pub(crate) const FIRST_COOLDOWN: Duration = seconds(3 * 60);
pub(crate) const LAST_COOLDOWN: Duration = seconds(24 * 60);
/// The monitor keeps lazily freed memory for 15 s on purpose.
pub(crate) const LAZY_PATIENCE: Duration = seconds(20);

// Trimming.

/// A trim starts if it could win this fraction of the guest's size, and at least [`LEAST_TRIM`].
pub(crate) const TRIM_DIVISOR: u64 = 32;
pub(crate) const LEAST_TRIM: u64 = 32 * MIB;
/// The guest keeps a hundredth of its size available, and at least this.
pub(crate) const LEAST_RESERVE: u64 = 16 * MIB;
/// Bites out of the cache start at [`DEAD_BAND`], and double up to this fraction of what is left.
pub(crate) const BITE_DIVISOR: u64 = 4;
/// A balloon that has not moved by [`LEAST_STEP`] for this long is stuck.
pub(crate) const BALLOON_PATIENCE: Duration = seconds(5);
/// Older statistics are not acted on.
pub(crate) const STALE: Duration = seconds(30);
/// The rest after a trim, during which disk reads are still blamed on it.
pub(crate) const AFTER_TRIM: Duration = seconds(60);
/// How long a trim may try to meet a ceiling before swap is used, whatever the guest promises.
pub(crate) const TRIM_HEAD_START: Duration = seconds(5);

// Offloading. A step is a fraction of what the guest holds.

/// One huge page, which is the least that the kernel evicts.
pub(crate) const LEAST_STEP: u64 = 2 * MIB;
pub(crate) const LEAST_STEP_DIVISOR: u64 = 256;
pub(crate) const STEP_DIVISOR: u64 = 32;
pub(crate) const TIGHT_STEP_DIVISOR: u64 = 8;
/// The kernel's lists are in no useful order until it has been through them, so its first victims may
/// be hot. This many back-offs before any gain are followed by only a short rest.
pub(crate) const FIRST_PASS_TRIES: u32 = 10;
pub(crate) const FIRST_PASS_TRIES_WITH_MGLRU: u32 = 2;
/// Steps in a row that free nothing, before offloading gives up. The classic LRU's first often does.
pub(crate) const DRY_STEPS: u32 = 3;
/// No guest is taken below this.
pub(crate) const LEAST_HELD: u64 = 16 * MIB;
/// Kept above a minimum, for the monitor's own memory and the kernel's rounding to huge pages.
pub(crate) const MINIMUM_MARGIN: u64 = 8 * MIB;
/// Swap is full when less than this fraction is free. The rest is the kernel's, for emergencies.
pub(crate) const SWAP_RESERVE_DIVISOR: u64 = 10;
/// Swap is slow when a read takes longer.
pub(crate) const SLOW_SWAP: Duration = Duration::from_millis(25);

// Sharing.

/// Ceilings add up to this fraction less than the budget, since a guest grows between two looks.
pub(crate) const HEADROOM_DIVISOR: u64 = 20;
/// What a weight is multiplied by.
pub(crate) const WORKING_FACTOR: u64 = 16;
pub(crate) const STREAMING_FACTOR: u64 = 4;
pub(crate) const SLEEPING_FACTOR: u64 = 1;
/// A guest has shown that it needs its memory if this fraction of that has come back from swap lately.
pub(crate) const RECALL_DIVISOR: u64 = 8;
/// One that has not, and uses less than this share of a CPU, sleeps.
pub(crate) const SLEEPING_CPU: f64 = 0.05;
/// A guest streams if less than this share of its refaults is activated.
pub(crate) const STREAMING_ACTIVATIONS: f64 = 0.25;
/// That share is an average over about this long.
pub(crate) const HABIT_TIME: Duration = seconds(10);
