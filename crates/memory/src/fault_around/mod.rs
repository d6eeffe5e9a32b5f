//! Fault-around for 4 KiB backings: a fault on missing memory brings in the pages after it too.

mod userfault;
mod window;

use std::io::{self, PipeReader, PipeWriter};
use std::sync::Arc;
use std::thread;

use rustix::event::{PollFd, PollFlags, poll};

use self::userfault::Userfault;
use self::window::Windows;
use crate::GuestRam;
use crate::ledger::BalloonBitmap;
use crate::pages::{Page, Run};

/// A running fault-around thread. The thread ends when this is dropped, and the kernel then handles
/// faults again.
pub(crate) struct FaultAround {
    /// The thread polls the other end of this pipe, and exits when this end is closed.
    _alive: PipeWriter,
}

impl FaultAround {
    pub fn start(ram: Arc<GuestRam>, ballooned: Arc<BalloonBitmap>) -> io::Result<Self> {
        let faults = Userfault::new(&ram)?;
        let (hangup, alive) = io::pipe()?;
        let handler = move || handle(&ram, &ballooned, &faults, &hangup);
        thread::Builder::new().name("fault-around".into()).spawn(handler)?;
        Ok(Self { _alive: alive })
    }
}

/// The fault handler. It takes no locks, since the faulting thread may hold any of them.
fn handle(ram: &GuestRam, ballooned: &BalloonBitmap, faults: &Userfault, hangup: &PipeReader) {
    let mut windows = Windows::new(ram.options().fault_around as usize);
    // A window stops at the end of its block, since the next block may have been reported free, and
    // at the first ballooned page.
    let room = |page: Page| ram.block_run(page.block()).end - page.0;
    let end_of = |page: Page, window: usize| {
        let limit = page.0 + window.min(room(page));
        (page.0 + 1..limit).find(|&next| ballooned.contains(Page(next))).unwrap_or(limit)
    };
    loop {
        while let Some(page) = faults.next_fault(ram) {
            let window = windows.fault(page.0, room(page));
            faults.fill(ram, Run { start: page.0, end: end_of(page, window) });
            // Prefault the next window while the guest uses this one. Its first page stays
            // unmapped, so that a fault signals when the guest reaches it.
            if let Some((next, window)) = windows.ahead()
                && let Some(next) = u32::try_from(next).ok().and_then(|next| ram.page(next))
                && end_of(next, window) > next.0 + 1
            {
                faults.fill(ram, Run { start: next.0 + 1, end: end_of(next, window) });
            }
        }
        let mut events = [PollFd::new(faults, PollFlags::IN), PollFd::new(hangup, PollFlags::IN)];
        if poll(&mut events, None).is_ok() && !events[1].revents().is_empty() {
            return;
        }
    }
}
