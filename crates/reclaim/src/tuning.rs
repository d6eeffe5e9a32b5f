//! Every constant of the policy.

use std::time::Duration;

const fn seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub(crate) const PAGE: u64 = 4096;
pub(crate) const MIB: u64 = 1 << 20;

// Polling. A PSI event, or a change in the guest's resident size or CPU use, brings the next poll forward.

/// For a sleeping guest whose balloon has less than [`SHORT_TRIM_STEP`] to go.
pub(crate) const TRIM_POLL_PERIOD: Duration = Duration::from_millis(500);
pub(crate) const BUSY_POLL_PERIOD: Duration = seconds(1);
pub(crate) const IDLE_POLL_PERIOD: Duration = seconds(10);
/// A guest that has slept for this long with nothing to decide is polled less often, down to [`CALM_POLL_PERIOD`].
pub(crate) const CALM_DELAY: Duration = seconds(60);
pub(crate) const CALM_POLL_PERIOD: Duration = seconds(120);
/// How long a VMM keeps a lease that is not renewed.
pub const LEASE_TIME: Duration = seconds(10);

// Harm. A refault rate is the fraction of the guest's memory that comes back from swap in a second.

/// Rates are measured over at least this long, and each step is given this long to show its effect.
pub(crate) const WINDOW: Duration = seconds(2);
/// Above this refault rate, offloading slows down.
pub(crate) const REFAULT_SLOW_RATE: f64 = 0.0001;
/// Above this refault rate, all reclaim stops.
pub(crate) const REFAULT_STOP_RATE: f64 = 0.003;
/// The refault rate of a smaller guest is computed as if it held this much.
pub(crate) const MIN_SCALE: u64 = 64 * MIB;
/// The weight of a refault that the kernel does not activate.
pub(crate) const SCAN_WEIGHT: f64 = 0.25;
/// The fraction of its time that a guest may stall on memory.
pub(crate) const STALL_LIMIT: f64 = 0.01;
/// The longest that one refault is assumed to stall for, not counting the read from swap.
pub(crate) const FAULT_TIME: Duration = Duration::from_millis(1);
/// Up to this many bytes a second, a guest's disks are idle, and its reads are no sign that it misses its cache.
pub(crate) const IDLE_DISK_RATE: f64 = 256.0 * 1024.0;

// Waiting.

/// A guest is left alone until it has neither grown nor been harmed for this long.
pub(crate) const SETTLE_TIME: Duration = seconds(10);
/// A guest has grown if it holds this fraction more than before, and at least [`DEAD_BAND`] more.
pub(crate) const GROWTH_DIVISOR: u64 = 32;
/// Smaller amounts are not worth an action.
pub(crate) const DEAD_BAND: u64 = 8 * MIB;
/// The cooldown after a back-off. It doubles with each further back-off that has gained nothing.
pub(crate) const MIN_COOLDOWN: Duration = seconds(3 * 60);
pub(crate) const MAX_COOLDOWN: Duration = seconds(24 * 60);
/// This is longer than the 15 s for which the VMM keeps lazily freed memory on purpose.
pub(crate) const LAZY_DROP_DELAY: Duration = seconds(20);

// Trimming.

/// A trim starts if it could reclaim this fraction of the guest's size, and at least [`MIN_TRIM`].
pub(crate) const TRIM_DIVISOR: u64 = 64;
pub(crate) const MIN_TRIM: u64 = 16 * MIB;
/// In a parked guest it must be this many times as much.
pub(crate) const PARKED_TRIM_FACTOR: u64 = 4;
/// A trim leaves a hundredth of the guest's size available, and at least this.
pub(crate) const MIN_RESERVE: u64 = 16 * MIB;
pub(crate) const SHORT_TRIM_STEP: u64 = 64 * MIB;
/// A trim ends when less than this is left to take.
pub(crate) const MIN_TRIM_STEP: u64 = 4 * MIB;
/// A balloon that has not grown by [`MIN_STEP`] in this time is stuck.
pub(crate) const BALLOON_STALL_TIMEOUT: Duration = seconds(5);
/// Older statistics are not acted on.
pub(crate) const MAX_STATISTICS_AGE: Duration = seconds(30);
/// The cooldown after a trim. Disk reads during it are still attributed to that trim.
pub(crate) const TRIM_COOLDOWN: Duration = seconds(60);
/// How long a trim may try to meet a ceiling before swap is used, whatever the guest's statistics say.
pub(crate) const TRIM_GRACE_PERIOD: Duration = seconds(5);

// Parking.

/// A sleeping guest is parked if it holds this much more than its last park left.
pub(crate) const MIN_PARK: u64 = 16 * MIB;
/// Under a tight budget a parked guest keeps up to this much.
pub(crate) const PARKED_FLOOR: u64 = 32 * MIB;
/// A park that ends sooner than this was not worth it, and starts a cooldown.
pub(crate) const SHORT_PARK: Duration = seconds(45);
/// How long a guest may refault after a park without that counting as harm.
pub(crate) const WAKING_TIME: Duration = seconds(20);
/// How long a guest is left alone after `ebb wake`, unless it is over its ceiling.
pub(crate) const WAKE_GRACE_PERIOD: Duration = seconds(120);

// Offloading. A step is a fraction of what the guest holds.

/// One huge page, which is the least that the kernel evicts.
pub(crate) const MIN_STEP: u64 = 2 * MIB;
pub(crate) const MIN_STEP_DIVISOR: u64 = 256;
pub(crate) const STEP_DIVISOR: u64 = 32;
pub(crate) const TIGHT_STEP_DIVISOR: u64 = 8;
/// The kernel's LRU lists are in no useful order until it has scanned them once, so the first pages that it
/// evicts may be hot. This many back-offs before any gain get only a short cooldown.
pub(crate) const FIRST_PASS_TRIES: u32 = 10;
pub(crate) const FIRST_PASS_TRIES_WITH_MGLRU: u32 = 2;
/// Offloading gives up after this many steps in a row that free nothing. The classic LRU's first often frees nothing.
pub(crate) const MAX_EMPTY_STEPS: u32 = 3;
/// A guest is cheaper to trim and park once its job is done. So while there is room, it is not offloaded for this
/// long after it has slept, or after it has grown with a cache worth trimming.
pub(crate) const JOB_TIME: Duration = seconds(3 * 60);
/// A guest over its ceiling is taken to be unevictable once offloading has freed nothing for this long.
pub(crate) const OFFLOAD_STALL_TIMEOUT: Duration = seconds(5);
/// No guest is taken below this.
pub(crate) const MIN_HELD: u64 = 16 * MIB;
/// This is added to a guest's minimum, for the VMM's own memory and the kernel's rounding to huge pages.
pub(crate) const MINIMUM_MARGIN: u64 = 8 * MIB;
/// Swap counts as full when less than this fraction is free. The rest is left for the kernel's own reclaim.
pub(crate) const SWAP_RESERVE_DIVISOR: u64 = 10;
/// Swap counts as slow when a read takes longer than this.
pub(crate) const SLOW_SWAP: Duration = Duration::from_millis(25);

// Sharing.

/// Ceilings add up to this fraction less than the budget, since a guest grows between two polls.
pub(crate) const HEADROOM_DIVISOR: u64 = 20;
/// A guest's weight is multiplied by the factor for its activity.
pub(crate) const WORKING_FACTOR: u64 = 16;
pub(crate) const STREAMING_FACTOR: u64 = 4;
pub(crate) const SLEEPING_FACTOR: u64 = 1;
/// A guest has shown that it needs its memory if this fraction of it has refaulted recently.
pub(crate) const RECENT_REFAULT_DIVISOR: u64 = 8;
/// A guest sleeps once its disks have been idle, and it has used less than this fraction of a CPU, for
/// [`SLEEP_DELAY`].
pub(crate) const SLEEPING_CPU: f64 = 0.05;
pub(crate) const SLEEP_DELAY: Duration = seconds(30);
/// It stays so until it uses this fraction.
pub const WAKING_CPU: f64 = 0.1;
/// A trim hides a guest's own use of its CPU. Then this many of its own page faults in a second wake it.
pub(crate) const WAKING_FAULT_RATE: f64 = 2000.0;
/// A guest is streaming if less than this fraction of its refaults is activated.
pub(crate) const STREAMING_ACTIVATIONS: f64 = 0.25;
/// That fraction is averaged over about this long.
pub(crate) const ACTIVITY_WINDOW: Duration = seconds(10);
