//! The policy's constants, each with its reason. Prices are not among them, because the policy
//! measures those.

use std::time::Duration;

// Time.

/// A guest is idle after this long without activity. By then Linux has begun to report what its job
/// freed, and a step of reclaim has shown its effect.
pub const SETTLE_TIME: Duration = Duration::from_secs(3);
/// A guest that has been idle for this long is sleeping, and not just between two steps of a job.
pub const SLEEP_TIME: Duration = Duration::from_secs(30);
/// The half-life of a guest's history of refaults, stalls and rereads. It is about the length of a
/// short job.
pub(crate) const HALF_LIFE: Duration = Duration::from_secs(60);
/// A guest that has been woken counts as active for this long, because its job may have to wait in
/// a queue.
pub(crate) const WAKE_TIME: Duration = HALF_LIFE.saturating_mul(2);
/// The half-life of the headroom that jobs have needed, and the longest cooldown of an action that
/// has failed. It is long because jobs may be many minutes apart.
pub(crate) const LONG_MEMORY: Duration = Duration::from_secs(15 * 60);
/// The time that it takes to notice a need and meet it. The headroom has to cover the guests'
/// growth in this time, and a trim gives up on a balloon that has not moved for this long.
pub(crate) const REACTION_TIME: Duration = Duration::from_secs(5);
/// A lease that can slow a guest down expires after this long. That is long enough to survive a
/// slow reply, and short enough to free the guest soon if the service dies.
pub const LEASE_TIME: Duration = Duration::from_secs(10);
/// One order does about this much work, so that the loop soon sees whether the host is still idle
/// and in need.
pub(crate) const SLICE: Duration = Duration::from_millis(250);

// Amounts.

/// The kernel counts refaults in pages of this size.
pub(crate) const PAGE_SIZE: u64 = 4096;
/// One page holds Linux's records of this many pages.
pub(crate) const PAGES_PER_RECORD_PAGE: u64 = 64;
/// The least memory that is worth an action. It is also the allowance for the VMM's own memory
/// above a guest's minimum.
pub(crate) const MIN_GAIN: u64 = 8 << 20;
/// An idle guest's timers and daemons use this much, so neither a trim nor swapping takes it.
pub(crate) const MIN_HELD: u64 = 16 << 20;
/// A twentieth of the host's memory and of the budget, and two twentieths of swap, are kept in
/// reserve for what happens between two steps.
pub const RESERVE_DIVISOR: u64 = 20;
/// Three amounts are limited to an eighth: the host's page cache as a part of the budget, the free
/// memory that stays in a guest's balloon, and one offload as a part of an active guest.
pub(crate) const SHARE_DIVISOR: u64 = 8;

// Activity.

/// A guest that uses more than this fraction of a CPU is active. An idle Linux guest uses under a
/// tenth of this.
pub const ACTIVE_CPU: f64 = 0.05;
/// The policy reports a back-off for a guest that stalls on memory for more than this fraction of
/// its time.
pub(crate) const STALL_LIMIT: f64 = 0.01;
/// The cost of a guest's stall, relative to the same CPU time of the host, rises by this factor
/// from a sleeping guest to an idle or streaming one, and again to a working one.
pub(crate) const ACTIVITY_FACTOR: f64 = 4.0;

// Risk.

/// The chance that a guest needs memory again, if it has shown no sign of that. The chance is above
/// 0 so that weights still affect prices.
pub(crate) const LEAST_CHANCE: f64 = 1.0 / 64.0;
/// An offer is not taken for headroom if its chance times its guest's urgency is above this, nor
/// for `--reclaim-idle` if its chance is. So a guest whose memory keeps refaulting stays in RAM.
pub(crate) const MAX_RISK: f64 = 0.5;
/// The policy does not use swap with a higher read latency, which would stop a guest for over a
/// minute for each 10 MiB.
pub(crate) const SLOW_SWAP: Duration = Duration::from_millis(25);

// First guesses, in seconds of CPU time for each byte, until the host has measured its own.

/// The guess for swapping is high, so that memory which can be dropped is tried first.
pub(crate) const FIRST_SWAP_COST: f64 = 8e-3 / (1 << 20) as f64;
/// The guess for every other action is low, because those only unmap and free pages.
pub(crate) const FIRST_DROP_COST: f64 = 1e-3 / (1 << 20) as f64;
