//! What the guest has cached of a regular file, and how to make it drop that in time.
//!
//! virtio-fs has no way to tell a guest of a change. Linux drops a file's pages when it next asks
//! for the attributes and finds another size or mtime. Programs that share a file expect its
//! present contents as soon as they have opened or locked it, which may be sooner than that.

use std::num::NonZeroI64;
use std::time::{Duration, Instant};

use crate::host::{Status, is_settled};
use crate::protocol::Attr;

/// How long the guest may cache a name, its absence, or a file's attributes.
pub const CACHE_SECONDS: u64 = 1;
/// The guest starts to count that time only when it gets the reply.
const REPLY_DELAY: Duration = Duration::from_millis(200);

/// The attributes by which the guest notices a change.
#[derive(Clone, Copy)]
struct Told {
    size: u64,
    modified: i64,
    /// When the guest will ask again.
    expires: Instant,
}

#[derive(Default)]
pub struct GuestCache {
    /// `None` if the guest will ask for the attributes before it next reads.
    told: Option<Told>,
    /// The file's ctime when it was last opened.
    changed_at_open: Option<NonZeroI64>,
    /// Whether others may be changing the file, so that the guest must not cache its attributes.
    is_shared: bool,
    /// Whether the guest has ever locked the file.
    is_locked: bool,
    /// Whether the guest has read the file while a change could still have kept its mtime.
    has_doubtful_pages: bool,
    /// The bits of the mtime that were last flipped.
    flipped_bits: u8,
}

impl GuestCache {
    pub fn of_shared_file() -> Self {
        Self { is_shared: true, ..Self::default() }
    }

    /// Prepares `attr` for the guest, and returns the seconds for which it may be cached.
    pub fn tell(&mut self, status: &Status, attr: &mut Attr, now: Instant) -> u64 {
        if !self.is_shared {
            let expires = now + Duration::from_secs(CACHE_SECONDS) + REPLY_DELAY;
            self.told = Some(Told { size: attr.size, modified: status.modified(), expires });
            return CACHE_SECONDS;
        }
        self.told = None;
        if self.is_locked
            && (std::mem::take(&mut self.has_doubtful_pages) || may_change_unseen(status))
        {
            self.disguise(attr);
        }
        0
    }

    /// Gives `attr` an mtime that is a few nanoseconds from the true one, and from the last such one.
    pub fn disguise(&mut self, attr: &mut Attr) {
        self.told = None;
        self.flipped_bits = self.flipped_bits % u8::MAX + 1;
        attr.mtimensec ^= u32::from(self.flipped_bits);
    }

    /// Whether the file may have a change that the guest has yet to notice.
    pub fn may_be_outdated(&self, status: &Status) -> bool {
        self.is_shared || self.told.is_some_and(|told| told.modified != status.modified())
    }

    pub fn note_read(&mut self, status: &Status) {
        self.has_doubtful_pages |= may_change_unseen(status);
    }

    /// Records a change by the guest, after which it asks for the attributes by itself.
    pub fn note_change(&mut self) {
        self.told = None;
    }

    /// Whether the guest would read the file up to a size that it no longer has. This is true only
    /// once, so that a file that keeps growing can be opened.
    pub fn take_wrong_size(&mut self, status: &Status, now: Instant) -> bool {
        let is_wrong = !self.is_shared
            && self.told.is_some_and(|told| now < told.expires && told.size != status.0.stx_size);
        self.is_shared |= is_wrong;
        is_wrong
    }

    /// Records an open, and returns whether the guest may keep the pages that it has. The ctime
    /// also shows a change that has left the size and the mtime.
    pub fn note_open(&mut self, status: &Status) -> bool {
        let changed = NonZeroI64::new(status.changed()).filter(|time| is_settled(time.get()));
        let is_unchanged = std::mem::replace(&mut self.changed_at_open, changed) == changed;
        let keeps_pages = is_unchanged && changed.is_some();
        self.has_doubtful_pages &= keeps_pages;
        keeps_pages
    }

    /// Records a lock, and returns whether the guest's next read will get the present contents. If
    /// not, that will be so within [`CACHE_SECONDS`] or a little more.
    pub fn note_lock(&mut self, status: &Status, now: Instant) -> bool {
        self.is_shared = true;
        self.is_locked = true;
        self.told.filter(|told| now < told.expires).is_none_or(|told| {
            told.size == status.0.stx_size
                && told.modified == status.modified()
                && !self.has_doubtful_pages
        })
    }
}

/// Whether the next change could leave both the size and the mtime as they are.
fn may_change_unseen(status: &Status) -> bool {
    status.0.stx_size > 0 && !is_settled(status.modified())
}
