//! Every constant of the policy, each with its reason. None is a price: those are measured.

use std::time::Duration;

// Time.

/// A guest is idle after this long without activity. By then Linux has begun to report what its job freed, and a
/// step of reclaim has shown its effect.
pub const SETTLE_TIME: Duration = Duration::from_secs(3);
/// A guest that has been idle for this long is sleeping, and not just between two steps of a job.
pub const SLEEP_TIME: Duration = Duration::from_secs(30);
/// What a guest has done counts half as much after this long. It is about the length of a short job.
pub(crate) const HALF_LIFE: Duration = Duration::from_secs(60);
/// A guest that has been woken counts as working for this long, since its job may have to wait in a queue.
pub(crate) const WAKE_TIME: Duration = HALF_LIFE.saturating_mul(2);
/// The longest that the policy remembers anything: a surge, or an action that failed. Jobs may be many minutes apart.
pub(crate) const LONG_MEMORY: Duration = Duration::from_secs(15 * 60);
/// The time that it takes to notice a need and meet it. So headroom has to cover this much of the guests' growth, and a
/// balloon that has not moved in this time is of no use.
pub(crate) const REACTION_TIME: Duration = Duration::from_secs(5);
/// A lease that a guest could feel lapses after this long. That outlasts a slow reply, but not a dead service.
pub const LEASE_TIME: Duration = Duration::from_secs(10);
/// One order does about this much work, so that the loop soon sees whether the host is still idle and in need.
pub(crate) const SLICE: Duration = Duration::from_millis(250);

// Amounts.

/// Less is not worth an action. It also covers the VMM's own memory above a guest's minimum.
pub(crate) const MIN_GAIN: u64 = 8 << 20;
/// An idle guest's timers and daemons use this much, so it is not taken, by a trim or by swapping.
pub(crate) const MIN_HELD: u64 = 16 << 20;
/// A twentieth of the host's memory, of the budget and of swap is kept back, for what happens between two steps.
pub const RESERVE_DIVISOR: u64 = 20;
/// Nothing that might be in use gets more than an eighth: the host's cache of images in the budget, the balloon that
/// is left in a guest, and one step of offloading in a working guest.
pub(crate) const SHARE_DIVISOR: u64 = 8;

// Activity.

/// A guest that uses more of a CPU is at work. An idle Linux guest uses under a tenth of this.
pub const ACTIVE_CPU: f64 = 0.05;
/// A guest that stalls on memory for this share of its time is being harmed.
pub(crate) const STALL_LIMIT: f64 = 0.01;
/// What a stall costs, relative to the same CPU time of the host, rises by this factor from a sleeping guest to a
/// streaming one, and again to a working one.
pub(crate) const ACTIVITY_FACTOR: f64 = 4.0;

// Risk.

/// The chance that memory comes back, in a guest that has shown no sign of it. It is above 0 so that weights count.
pub(crate) const LEAST_CHANCE: f64 = 1.0 / 64.0;
/// For headroom alone, an offer is refused if getting the memory back would probably cost more than this share of
/// taking it. So a guest that keeps coming back is left in memory.
pub(crate) const MAX_RISK: f64 = 0.5;
/// Swap that takes longer over a read would stop a guest for a minute for each 10 MiB.
pub(crate) const SLOW_SWAP: Duration = Duration::from_millis(25);

// First guesses, in seconds of CPU time for each byte, until the host has measured its own.

/// Swapping is guessed high, so that what can be dropped is tried first.
pub(crate) const FIRST_SWAP_COST: f64 = 8e-3 / (1 << 20) as f64;
/// Any other action only unmaps and frees pages.
pub(crate) const FIRST_DROP_COST: f64 = 1e-3 / (1 << 20) as f64;
