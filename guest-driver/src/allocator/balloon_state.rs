//! What the allocator records for the balloon driver.

use super::AllocError;
use super::list::List;
use crate::Order;

/// The allocator's state for reporting and ballooning, which the driver reads and updates.
pub(super) struct BalloonState {
    /// Pages that are isolated for a report in flight.
    pub reporting: u32,
    /// Pages in the balloon, or in an inflate or deflate request.
    pub ballooned: u32,
    /// The blocks in the balloon, with one list for each order.
    pub balloon: [List; Order::COUNT],
    /// The driver has negotiated `DEFLATE_ON_OOM`.
    pub deflates_on_oom: bool,
    /// The device ignored a reset, so the pages that it holds may never be returned.
    pub device_lost: bool,
    /// The largest order of an allocation that has failed since the driver's last poll.
    pub oom_order: Option<Order>,
    /// See [`Allocator::needs_poll`](crate::Allocator::needs_poll).
    pub needs_poll: bool,
    /// The number of allocations and frees so far that consumed or produced a reportable block.
    pub activity: u64,
    /// The number of reported pages that have been allocated again so far.
    pub reused: u64,
    /// The lowest number of reportable pages since the driver last reset this measurement.
    pub surplus: u32,
}

impl BalloonState {
    pub const fn new() -> Self {
        Self {
            reporting: 0,
            ballooned: 0,
            balloon: [List::EMPTY; Order::COUNT],
            deflates_on_oom: false,
            device_lost: false,
            oom_order: None,
            needs_poll: false,
            activity: 0,
            reused: 0,
            surplus: 0,
        }
    }

    /// Records an allocation that was split from a free block of a reportable `order`.
    #[inline]
    pub fn record_allocation(&mut self, order: Order, was_reported: bool, reportable: u32) {
        self.activity += 1;
        self.reused += if was_reported { order.pages().into() } else { 0 };
        self.surplus = self.surplus.min(reportable);
    }

    /// Chooses the error for an allocation that found no free block. The caller should wait if a
    /// report in flight will return blocks, or if the balloon can deflate, which this then
    /// requests.
    #[cold]
    pub fn allocation_failed(&mut self, order: Order) -> AllocError {
        if self.reporting == 0 || self.device_lost {
            if !self.deflates_on_oom || self.ballooned == 0 {
                return AllocError::OutOfMemory;
            }
            self.oom_order = self.oom_order.max(Some(order));
            self.needs_poll = true;
        }
        AllocError::WouldBlock
    }
}
