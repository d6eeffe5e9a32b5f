//! Requests to move guest RAM to swap or back. Any thread may make them, and the
//! [`Discarder`](crate::Discarder) carries them out.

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
    /// The bytes that may still be fetched.
    pub bytes: u64,
    /// Whether a burst of refaults starts a fetch.
    pub on_refault: bool,
    /// The time after which the limit does not apply.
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
    /// Whether the discarder is working on a request.
    pub is_serving: bool,
    pub limit: Option<FetchLimit>,
    pub paged: Paged,
}

/// The handle through which other threads ask for the guest to be paged out or in. After each
/// request or new limit, the caller must wake the thread that owns the discarder.
#[derive(Default)]
pub struct Paging(pub(crate) Mutex<Shared>);

impl Paging {
    /// Asks for up to this many bytes of the guest's RAM to be moved. The request replaces any
    /// earlier one, so a request for 0 bytes cancels the one in progress.
    pub fn request(&self, direction: Direction, bytes: u64) {
        self.0.lock().request = Some(Request { direction, bytes });
    }

    /// Whether a request has yet to be finished.
    pub fn is_busy(&self) -> bool {
        let shared = self.0.lock();
        shared.request.is_some() || shared.is_serving
    }

    /// Replaces the limit on fetching. While there is no limit, fetching stops only when the host
    /// is short of memory.
    pub fn set_limit(&self, limit: FetchLimit) {
        self.0.lock().limit = Some(limit);
    }

    /// How much has been paged out and fetched so far.
    pub fn paged(&self) -> Paged {
        self.0.lock().paged
    }

    pub(crate) fn limit(&self, now: Instant) -> Option<FetchLimit> {
        self.0.lock().limit.filter(|limit| now < limit.expires)
    }

    /// Counts fetched bytes, and charges them to the limit.
    pub(crate) fn add_fetched(&self, bytes: u64) {
        let mut shared = self.0.lock();
        shared.paged.fetched += bytes;
        if let Some(limit) = &mut shared.limit {
            limit.bytes = limit.bytes.saturating_sub(bytes);
        }
    }
}
