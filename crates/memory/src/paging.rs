//! Requests to move guest RAM to swap or back. Any thread may make them, and the [`Discarder`](crate::Discarder)
//! carries them out.

use std::time::Instant;

use parking_lot::Mutex;

/// Which way guest RAM is to move.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// To swap.
    Out,
    /// Back from swap.
    In,
}

/// A limit on what is fetched from swap ahead of the guest's own faults.
#[derive(Clone, Copy, Debug)]
pub struct FetchLimit {
    /// What may still be fetched.
    pub bytes: u64,
    /// Whether a burst of refaults starts a fetch.
    pub on_refault: bool,
    /// When the limit ends.
    pub expires: Instant,
}

/// What has been moved so far, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Paged {
    /// Paged out on request.
    pub out: u64,
    /// Fetched on request, or after a burst of refaults.
    pub fetched: u64,
}

#[derive(Clone, Copy)]
pub(crate) struct Request {
    pub direction: Direction,
    pub bytes: u64,
}

#[derive(Default)]
pub(crate) struct Shared {
    /// A request that the discarder has yet to see.
    pub request: Option<Request>,
    /// Whether the discarder is working on one.
    pub is_serving: bool,
    pub limit: Option<FetchLimit>,
    pub paged: Paged,
}

/// The handle for such requests. The thread that owns the discarder must be woken after each.
#[derive(Default)]
pub struct Paging(pub(crate) Mutex<Shared>);

impl Paging {
    /// Starts to move up to this many bytes of the guest's RAM, in place of any earlier request. So a request for
    /// no bytes ends the one in progress.
    pub fn request(&self, direction: Direction, bytes: u64) {
        self.0.lock().request = Some(Request { direction, bytes });
    }

    /// Whether a request has yet to be finished.
    pub fn is_busy(&self) -> bool {
        let shared = self.0.lock();
        shared.request.is_some() || shared.is_serving
    }

    /// Replaces the limit. Without one, fetching stops only when the host is short of memory.
    pub fn set_limit(&self, limit: FetchLimit) {
        self.0.lock().limit = Some(limit);
    }

    /// The running totals.
    pub fn paged(&self) -> Paged {
        self.0.lock().paged
    }

    pub(crate) fn limit(&self, now: Instant) -> Option<FetchLimit> {
        self.0.lock().limit.filter(|limit| now < limit.expires)
    }

    pub(crate) fn add_fetched(&self, bytes: u64) {
        let mut shared = self.0.lock();
        shared.paged.fetched += bytes;
        if let Some(limit) = &mut shared.limit {
            limit.bytes = limit.bytes.saturating_sub(bytes);
        }
    }
}
