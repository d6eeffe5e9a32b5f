//! What earlier trims have shown about a guest.

/// The memory that the last trim could not reach. Later offers leave it out, because the next trim
/// would not reach it either.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Leftover {
    /// Whether a trim of this guest has completed. Until one has, `free` is a guess from the other
    /// guests, which the amount alone cannot show.
    pub is_measured: bool,
    /// Memory that is free in the guest, but that the host still holds for it.
    pub free: u64,
    /// The part of `free` that was left even by a trim with no limit on its size.
    pub free_after_full_trim: u64,
    /// The page cache that was left by a trim with no limit on its size.
    pub cache: u64,
}

impl Leftover {
    /// The free memory that a small balloon has missed because the guest's driver took other pages
    /// first. A full trim may still reach it.
    pub fn missed_by_small_balloon(&self) -> u64 {
        self.free.saturating_sub(self.free_after_full_trim)
    }
}

/// The page cache that the last trim took. The guest's later disk reads count as rereads of it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct TrimmedCache {
    taken: u64,
    /// The part of `taken` that the guest has not read again.
    unread: u64,
    /// The bytes that the guest has recently reread. The sum decays like its refaults, and carries
    /// over from one trim to the next.
    pub recent_rereads: f64,
}

impl TrimmedCache {
    pub fn record_trim(&mut self, taken: u64) {
        self.taken = taken;
        self.unread = taken;
    }

    /// Counts the guest's new disk reads. Returns `true` once for each trim, when half of what it
    /// took has been read again.
    pub fn record_reads(&mut self, bytes: u64) -> bool {
        let reread = bytes.min(self.unread);
        let half = self.taken / 2;
        let was_over_half = self.unread > half;
        self.unread -= reread;
        self.recent_rereads += reread as f64;
        was_over_half && self.unread <= half
    }

    /// The recent rereads as a fraction of what the last trim took.
    pub fn reread_fraction(&self) -> f64 {
        self.recent_rereads / self.taken.max(1) as f64
    }
}
