//! The thread that serves one device.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::notifiers::take_signal;
use crate::{Device, Fault, Notifiers, Ring};

/// A guest can cause any number of faults, so only the first few are logged.
const LOGGED_FAULTS: u32 = 5;
/// The minimum and maximum delay before a device rechecks a masked IRQ, with exponential backoff.
/// It must recheck because a guest also masks an IRQ briefly while handling it.
const MIN_MASKED_RETRY: Duration = Duration::from_micros(100);
const MAX_MASKED_RETRY: Duration = Duration::from_secs(1);

/// The device, and the state that its thread shares with the transport under one lock.
pub(crate) struct State<D: ?Sized> {
    pub device: Box<D>,
    /// The device's queues. This is empty while the device is inactive.
    pub rings: Vec<Ring>,
    pub paused: bool,
    /// Whether the driver had its IRQ unmasked when it started the device.
    pub uses_irq: bool,
    name: String,
    notifiers: Arc<Notifiers>,
    /// The number of faults that have been logged.
    faults: u32,
    stopping: bool,
}

impl<D: Device + ?Sized> State<D> {
    /// Whether the rings may belong to a kernel that kexec has replaced. See
    /// [`Notifiers::set_irq_probe`].
    pub fn may_have_lost_driver(&self) -> bool {
        self.uses_irq && !self.notifiers.is_irq_unmasked()
    }

    /// Runs one batch of the device's work, unless it is paused. Returns when the next is due.
    pub fn serve(&mut self) -> Option<Instant> {
        if self.paused {
            return None;
        }
        let now = Instant::now();
        self.device.serve(&mut self.rings, now).unwrap_or_else(|fault| {
            self.fail(fault);
            Some(now)
        })
    }

    /// Stops serving the queues, and asks the driver for a reset.
    pub fn fail(&mut self, fault: Fault) {
        self.rings.clear();
        self.notifiers.needs_reset.store(true, SeqCst);
        self.notifiers.config_changed();
        if self.faults < LOGGED_FAULTS {
            self.faults += 1;
            let last =
                if self.faults == LOGGED_FAULTS { "; no more of these are logged" } else { "" };
            tracing::warn!("{} has stopped until the guest resets it: {fault}{last}", self.name);
        }
    }
}

/// The device's thread. Dropping this stops the thread after its current work.
pub(crate) struct Worker<D: Device + ?Sized> {
    state: Arc<Mutex<State<D>>>,
    thread: Option<JoinHandle<()>>,
}

impl<D: Device + ?Sized> Worker<D> {
    pub fn start(name: String, device: Box<D>, notifiers: Arc<Notifiers>) -> io::Result<Self> {
        let builder = thread::Builder::new().name(name.clone());
        let state = Arc::new(Mutex::new(State {
            device,
            rings: Vec::new(),
            paused: false,
            uses_irq: false,
            name,
            notifiers: Arc::clone(&notifiers),
            faults: 0,
            stopping: false,
        }));
        let shared = Arc::clone(&state);
        Ok(Self { state, thread: Some(builder.spawn(move || run(&shared, &notifiers))?) })
    }

    /// Changes the state while the device is not serving, and then wakes it.
    pub fn update<T>(&self, change: impl FnOnce(&mut State<D>) -> T) -> T {
        let mut state = self.state.lock();
        let outcome = change(&mut state);
        state.notifiers.wake();
        outcome
    }
}

impl<D: Device + ?Sized> Drop for Worker<D> {
    fn drop(&mut self) {
        self.update(|state| state.stopping = true);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

fn run<D: Device + ?Sized>(state: &Mutex<State<D>>, notifiers: &Notifiers) {
    let mut was_kicked = false;
    let mut retry = MIN_MASKED_RETRY;
    loop {
        let mut state = state.lock();
        if state.stopping {
            return;
        }
        let due;
        let mut input = None;
        if state.paused || was_kicked || !state.may_have_lost_driver() {
            retry = MIN_MASKED_RETRY;
            due = state.serve();
            if !state.paused && !state.rings.is_empty() {
                input = state.device.input();
            }
        } else {
            // The IRQ is masked, so leave the guest's memory alone and check again later.
            retry = (retry * 2).min(MAX_MASKED_RETRY);
            due = Some(Instant::now() + retry);
        }
        // A fair unlock hands the lock to a waiting reset or pause. Otherwise a guest that keeps
        // its queues full could make those wait indefinitely.
        MutexGuard::unlock_fair(state);
        // If the work that a kick asked for takes several batches, all of them count as kicked.
        // They then run even while the IRQ is masked.
        let continues = was_kicked && due.is_some_and(|due| due <= Instant::now());
        was_kicked = sleep(notifiers, input.as_deref(), due) || continues;
    }
}

/// Waits for a kick, a wake-up, readable `input`, or the time `until`. Returns whether the driver
/// has kicked the device.
fn sleep(notifiers: &Notifiers, input: Option<&OwnedFd>, until: Option<Instant>) -> bool {
    let timeout = until.map(|until| until.saturating_duration_since(Instant::now()));
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    let kick = notifiers.kick_fd();
    let wakeup = notifiers.wakeup.as_fd();
    // A fixed array avoids an allocation. Without an input, its last entry is not polled.
    let watched = [kick, wakeup, input.map_or(kick, AsFd::as_fd)];
    let count = if input.is_some() { 3 } else { 2 };
    let mut events = watched.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
    // An error is ignored, since waking early is harmless and the eventfds do not block.
    let _ = poll(&mut events[..count], timeout.as_ref());

    let [kick_event, wakeup_event, _] = events;
    let was_kicked = !kick_event.revents().is_empty() && take_signal(kick);
    if !wakeup_event.revents().is_empty() {
        take_signal(wakeup);
    }
    was_kicked
}
