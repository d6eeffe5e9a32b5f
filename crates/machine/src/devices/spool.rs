//! Buffers the guest's console output, so that a stalled or closed reader can neither block the
//! guest for long nor make the VMM's memory grow.

use std::io::{self, Write};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

const CAPACITY: usize = 64 << 10;
/// How long a full buffer blocks the guest. After that, output is dropped until the reader is back.
const STALL_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
struct State {
    pending: Vec<u8>,
    /// Whether the thread is writing bytes that it has taken from `pending`.
    is_writing: bool,
    /// Whether a wait for room has timed out. Until the thread's write returns, the guest does not
    /// wait again.
    is_stalled: bool,
    is_closed: bool,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    filled: Condvar,
    drained: Condvar,
}

/// A bounded buffer, and the thread that writes it to the console's destination.
#[derive(Clone)]
pub struct Spool(Arc<Shared>);

impl Spool {
    pub fn start(mut output: Box<dyn Write + Send>) -> io::Result<Self> {
        let shared = Arc::<Shared>::default();
        let spool = Self(Arc::clone(&shared));
        thread::Builder::new().name("console-out".into()).spawn(move || {
            let mut bytes = Vec::new();
            loop {
                let mut state = shared.state.lock();
                state.is_writing = false;
                state.is_stalled = false;
                shared.drained.notify_all();
                shared
                    .filled
                    .wait_while(&mut state, |state| state.pending.is_empty() && !state.is_closed);
                if state.pending.is_empty() {
                    return;
                }
                bytes.clear();
                std::mem::swap(&mut bytes, &mut state.pending);
                state.is_writing = true;
                drop(state);
                shared.drained.notify_all();
                // Errors are ignored, so that the guest keeps running after its console is closed.
                let _ = output.write_all(&bytes).and_then(|()| output.flush());
            }
        })?;
        Ok(spool)
    }

    /// Ends the thread once it has written what is pending.
    pub fn close(&self) {
        self.0.state.lock().is_closed = true;
        self.0.filled.notify_one();
    }

    /// Waits up to [`STALL_TIMEOUT`] for all pending output to be written.
    pub fn drain(&self) {
        let is_busy = |state: &mut State| state.is_writing || !state.pending.is_empty();
        self.0.drained.wait_while_for(&mut self.0.state.lock(), is_busy, STALL_TIMEOUT);
    }
}

impl Write for Spool {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut state = self.0.state.lock();
        let is_full = |state: &mut State| state.pending.len() >= CAPACITY;
        if !state.is_stalled {
            state.is_stalled =
                self.0.drained.wait_while_for(&mut state, is_full, STALL_TIMEOUT).timed_out();
        }
        if !is_full(&mut state) {
            state.pending.extend_from_slice(bytes);
            self.0.filled.notify_one();
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
