//! Which reported blocks `--advice auto` frees lazily (`MADV_FREE`), and when those are reclaimed.
//!
//! The guest may write to a reported block at any time without telling us. So a lazy block is never
//! discarded later: it is left to the kernel's reclaim, which keeps whatever has been written.

use ebb_cgroup::Swapping;
use zerocopy::FromZeros;

use crate::hint::Hint;
use crate::millis::Millis;
use crate::pages::Block;
use crate::zeroed::zeroed;
use crate::{BLOCK_SIZE, GuestRam, host};

/// A block that is reused and reported again within this time is freed lazily. It is reclaimed
/// after the same time.
const REUSE_WINDOW: Millis = 15_000;
/// How often the host's free memory is checked, while any block is lazy.
const CHECK_PERIOD: Millis = 1000;
/// The most blocks that are dropped before the device gets to serve its queues again.
const BLOCKS_PER_DROP: usize = 128;
/// `memory.reclaim` is retried, because it may reclaim page cache before the lazily freed pages.
const RECLAIM_ROUNDS: usize = 4;

/// What is remembered of a block's last report.
#[derive(Clone, Copy, FromZeros)]
pub(crate) struct History {
    /// A report before this time counts as a repeat. A lazy block is reclaimed at this time.
    expires: Millis,
    /// The block was freed with `MADV_FREE`, and we have not had it reclaimed since.
    lazy: bool,
}

pub(crate) struct LazyBlocks {
    history: Box<[History]>,
    /// When to look for expired blocks next. It is `None` while no block is lazy.
    next_check: Option<Millis>,
    /// The cached result of [`host::has_spare_memory`].
    has_spare_memory: bool,
    /// When that result has to be read again.
    spare_memory_expires: Millis,
}

impl LazyBlocks {
    pub fn new(blocks: usize) -> Self {
        Self {
            history: zeroed(blocks),
            next_check: None,
            has_spare_memory: false,
            spare_memory_expires: 0,
        }
    }

    /// Notes the report of a whole, resident block, and returns whether to free it lazily.
    pub fn report(&mut self, block: Block, now: Millis) -> bool {
        let lazy = now < self.history[block.0].expires && self.host_has_spare_memory(now);
        self.history[block.0] = History { expires: now + REUSE_WINDOW, lazy };
        if lazy {
            self.next_check.get_or_insert(now + CHECK_PERIOD);
        }
        lazy
    }

    /// Records a block that `--advice free` freed lazily. It expires only through
    /// [`Self::expire_all`].
    pub fn record_lazy_free(&mut self, block: Block) {
        self.history[block.0] = History { expires: Millis::MAX, lazy: true };
    }

    /// Makes every lazily freed block due for reclaim.
    pub fn expire_all(&mut self, now: Millis) {
        for history in self.history.iter_mut().filter(|history| history.lazy) {
            history.expires = now;
            self.next_check = Some(now);
        }
    }

    pub fn next_due(&self) -> Option<Millis> {
        self.next_check
    }

    /// Asks the kernel to reclaim the lazy blocks that have expired, and returns them. If the host
    /// is short of memory, every lazy block counts as expired.
    pub fn drop_due(&mut self, ram: &GuestRam, now: Millis) -> Vec<Block> {
        if self.next_check.is_none_or(|due| now < due) {
            return Vec::new();
        }
        let is_host_short = !self.host_has_spare_memory(now);
        let mut due = Vec::new();
        let mut kept = 0;
        for (index, history) in
            self.history.iter_mut().enumerate().filter(|(_, history)| history.lazy)
        {
            if due.len() < BLOCKS_PER_DROP && (is_host_short || now >= history.expires) {
                history.lazy = false;
                due.push(Block(index));
            } else {
                kept += 1;
            }
        }
        let pause = if due.len() == BLOCKS_PER_DROP { 0 } else { CHECK_PERIOD };
        self.next_check = (kept > 0).then_some(now + pause);

        // `MADV_PAGEOUT` is the fallback only on a host without swap. With swap, it would also
        // evict the pages that the guest has written since its report.
        if !due.is_empty() && !reclaim_through_cgroup(ram, kept * BLOCK_SIZE) && !host::has_swap() {
            for &block in &due {
                // If this fails, the kernel can still reclaim the pages under memory pressure.
                let _ = ram.hint(ram.block_run(block), Hint::PageOut);
            }
        }
        due
    }

    pub fn host_has_spare_memory(&mut self, now: Millis) -> bool {
        if now >= self.spare_memory_expires {
            self.has_spare_memory = host::has_spare_memory();
            self.spare_memory_expires = now + CHECK_PERIOD;
        }
        self.has_spare_memory
    }
}

/// Reclaims lazily freed memory through `memory.reclaim`, without swapping. Returns whether at most
/// `keep` bytes of it are left.
fn reclaim_through_cgroup(ram: &GuestRam, keep: u64) -> bool {
    let Some(cgroup) = host::reclaimable_cgroup() else {
        return false;
    };
    for _ in 0..RECLAIM_ROUNDS {
        let Ok(residency) = ram.residency() else { break };
        if residency.lazy_free <= keep {
            return true;
        }
        if cgroup.reclaim(residency.lazy_free - keep, Swapping::Never).is_err() {
            break;
        }
    }
    false
}
