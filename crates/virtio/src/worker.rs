//! The thread that serves one device.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::notifiers::take;
use crate::{Device, Fault, Notifiers, Ring};

/// A guest can cause any number of faults, so only the first few are logged.
const LOGGED_FAULTS: u32 = 5;
/// The minimum and maximum delay before a device rechecks a masked IRQ, with exponential backoff.
/// It must recheck because a guest also masks an IRQ briefly while handling it.
const MASKED_RETRY: (Duration, Duration) = (Duration::from_micros(100), Duration::from_secs(1));

pub(crate) struct State<D: ?Sized> {
    pub device: Box<D>,
    /// Empty while the device is inactive.
    pub rings: Vec<Ring>,
    pub paused: bool,
    /// Whether the driver had its IRQ unmasked when it started the device.
    pub uses_irq: bool,
    name: String,
    notifiers: Arc<Notifiers>,
    faults: u32,
    stopping: bool,
}

impl<D: Device + ?Sized> State<D> {
    /// Whether the rings may belong to a kernel that kexec has replaced. See [`Notifiers::set_irq_probe`].
    pub fn is_driver_absent(&self) -> bool {
        self.uses_irq && !self.notifiers.is_irq_unmasked()
    }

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
    let mut retry = MASKED_RETRY.0;
    loop {
        let mut state = state.lock();
        if state.stopping {
            return;
        }
        let (due, input) = if state.paused || was_kicked || !state.is_driver_absent() {
            retry = MASKED_RETRY.0;
            let due = state.serve();
            (due, state.device.input().filter(|_| !state.paused && !state.rings.is_empty()))
        } else {
            retry = (retry * 2).min(MASKED_RETRY.1);
            (Some(Instant::now() + retry), None)
        };
        // A guest that keeps its queues full must not keep a reset or a pause waiting.
        MutexGuard::unlock_fair(state);
        // Work that continues without a sleep still counts as triggered by the kick.
        let continues = was_kicked && due.is_some_and(|due| due <= Instant::now());
        was_kicked = sleep(notifiers, input.as_deref(), due) || continues;
    }
}

/// Returns whether the driver has kicked the device.
fn sleep(notifiers: &Notifiers, input: Option<&OwnedFd>, until: Option<Instant>) -> bool {
    let timeout = until.map(|until| until.saturating_duration_since(Instant::now()));
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    let watched = [
        notifiers.kick_fd(),
        notifiers.wakeup.as_fd(),
        input.map_or(notifiers.kick_fd(), AsFd::as_fd),
    ];
    let mut events = watched.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
    // Waking early is harmless, and the eventfds do not block.
    let _ = poll(&mut events[..2 + usize::from(input.is_some())], timeout.as_ref());
    let [was_kicked, _] = [0, 1].map(|n| !events[n].revents().is_empty() && take(watched[n]));
    was_kicked
}
