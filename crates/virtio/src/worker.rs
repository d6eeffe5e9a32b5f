//! The thread that serves one device.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, JoinHandle};
use std::time::Instant;

use parking_lot::{Mutex, MutexGuard};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::{Device, Fault, Link, Ring};

/// A guest can make faults at will, so only its first few reach the log.
const LOGGED_FAULTS: u32 = 5;

pub(crate) struct State {
    pub device: Box<dyn Device>,
    /// Empty while the device is inactive.
    pub rings: Vec<Ring>,
    pub paused: bool,
    name: String,
    link: Arc<Link>,
    faults: u32,
    stopping: bool,
}

impl State {
    pub fn serve(&mut self) -> Option<Instant> {
        let rings = if self.paused { &mut [] } else { &mut self.rings[..] };
        let now = Instant::now();
        self.device.serve(rings, now).unwrap_or_else(|fault| {
            self.fail(fault);
            Some(now)
        })
    }

    /// Stops serving the queues, and asks the driver for a reset.
    pub fn fail(&mut self, fault: Fault) {
        self.rings.clear();
        self.link.needs_reset.store(true, SeqCst);
        self.link.config_changed();
        if self.faults < LOGGED_FAULTS {
            self.faults += 1;
            let last =
                if self.faults == LOGGED_FAULTS { "; no more of these are logged" } else { "" };
            tracing::warn!("{} has stopped until the guest resets it: {fault}{last}", self.name);
        }
    }
}

/// Dropping this ends the thread, once the work in hand is done.
pub(crate) struct Worker {
    state: Arc<Mutex<State>>,
    thread: Option<JoinHandle<()>>,
}

impl Worker {
    pub fn start(name: String, device: Box<dyn Device>, link: Arc<Link>) -> io::Result<Self> {
        let builder = thread::Builder::new().name(name.clone());
        let state = Arc::new(Mutex::new(State {
            device,
            rings: Vec::new(),
            paused: false,
            name,
            link: Arc::clone(&link),
            faults: 0,
            stopping: false,
        }));
        let shared = Arc::clone(&state);
        Ok(Self { state, thread: Some(builder.spawn(move || run(&shared, &link))?) })
    }

    /// Changes the state between two turns of the device, and has it take another.
    pub fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let outcome = change(&mut state);
        state.link.kick();
        outcome
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.update(|state| state.stopping = true);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

fn run(state: &Mutex<State>, link: &Link) {
    loop {
        let mut state = state.lock();
        if state.stopping {
            return;
        }
        let due = state.serve();
        let input = state.device.input().filter(|_| !state.paused && !state.rings.is_empty());
        // A guest that keeps its queues full must not keep a reset or a pause waiting.
        MutexGuard::unlock_fair(state);
        sleep(link, input.as_deref(), due);
    }
}

fn sleep(link: &Link, input: Option<&OwnedFd>, until: Option<Instant>) {
    let timeout = until.map(|until| until.saturating_duration_since(Instant::now()));
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    let watched = [link.kick_fd(), input.map_or(link.kick_fd(), AsFd::as_fd)];
    let mut events = watched.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
    // Waking early is harmless, and the eventfd does not block.
    let _ = poll(&mut events[..=usize::from(input.is_some())], timeout.as_ref());
    if !events[0].revents().is_empty() {
        let _ = rustix::io::read(link.kick_fd(), &mut [0; 8]);
    }
}
