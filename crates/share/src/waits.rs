//! Requests that wait for a lock. They are parked and tried again, so that the server never blocks.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::{Result, read, write};
use tokio::sync::watch;

use crate::protocol::{InHeader, LockIn};

/// The number by which a transport recognises a parked request when its reply is ready.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(pub(crate) u64);

/// A parked request.
pub struct Wait {
    pub ticket: Ticket,
    pub header: InHeader,
    pub request: LockIn,
}

/// The guest's threads that wait for a lock, and a way to interrupt them.
///
/// Linux's virtio-fs driver does not tell the server when such a thread gets a signal, and the
/// thread cannot even be killed until its request is answered. So the VMM must find that out.
pub struct LockWaits {
    threads: watch::Sender<Vec<u32>>,
    interrupted: Mutex<BTreeSet<u32>>,
    /// An eventfd that is readable while `interrupted` may have entries.
    wakeup: Arc<OwnedFd>,
}

impl LockWaits {
    pub(crate) fn new() -> Result<Self> {
        let wakeup = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?.into();
        Ok(Self { threads: watch::Sender::default(), interrupted: Mutex::default(), wakeup })
    }

    /// Resolves as soon as any thread waits for a lock, with the IDs of those threads in the guest.
    pub async fn threads(&self) -> Vec<u32> {
        let mut receiver = self.threads.subscribe();
        let threads = receiver.wait_for(|threads| !threads.is_empty()).await;
        threads.map(|threads| threads.clone()).unwrap_or_default()
    }

    /// Answers this thread's request with `EINTR`, if it still waits.
    pub fn interrupt(&self, thread: u32) {
        if self.threads.borrow().contains(&thread) {
            let mut interrupted = self.interrupted.lock();
            interrupted.insert(thread);
            // A write fails only if the eventfd is readable already.
            let _ = write(&self.wakeup, &1u64.to_ne_bytes());
        }
    }

    /// A descriptor that becomes readable when [`Server::finish_waits`](crate::Server) has an
    /// interrupted request to answer.
    pub fn wakeup(&self) -> Arc<OwnedFd> {
        Arc::clone(&self.wakeup)
    }

    pub(crate) fn take_interrupted(&self) -> BTreeSet<u32> {
        let mut interrupted = self.interrupted.lock();
        if !interrupted.is_empty() {
            let _ = read(&self.wakeup, &mut [0; 8]);
        }
        std::mem::take(&mut interrupted)
    }

    pub(crate) fn publish(&self, waits: &[Wait]) {
        self.threads.send_replace(waits.iter().map(|wait| wait.header.pid).collect());
    }
}
