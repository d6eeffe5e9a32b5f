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
use crate::ledger::HeldPages;
use crate::pages::{Page, Run};

/// The handler's thread ends when this is dropped, and the kernel then handles faults again.
pub(crate) struct FaultAround {
    _alive: PipeWriter,
}

impl FaultAround {
    pub fn start(ram: Arc<GuestRam>, ballooned: Arc<HeldPages>) -> io::Result<Self> {
        let faults = Userfault::new(&ram)?;
        let (hangup, alive) = io::pipe()?;
        let handler = move || handle(&ram, &ballooned, &faults, &hangup);
        thread::Builder::new().name("fault-around".into()).spawn(handler)?;
        Ok(Self { _alive: alive })
    }
}

/// This takes no lock, since the thread that faulted may hold any.
fn handle(ram: &GuestRam, ballooned: &HeldPages, faults: &Userfault, hangup: &PipeReader) {
    let mut windows = Windows::new(ram.options().fault_around as usize);
    loop {
        while let Some(page) = faults.next_fault(ram) {
            // The next block may have been reported, and must then stay returned, as must the balloon.
            let room = ram.block_run(page.block()).end - page.0;
            let limit = page.0 + windows.fault(page.0, room);
            let end = (page.0 + 1..limit).find(|&next| ballooned.contains(Page(next)));
            faults.fill(ram, Run { start: page.0, end: end.unwrap_or(limit) });
        }
        let mut events = [PollFd::new(faults, PollFlags::IN), PollFd::new(hangup, PollFlags::IN)];
        if poll(&mut events, None).is_ok() && !events[1].revents().is_empty() {
            return;
        }
    }
}
