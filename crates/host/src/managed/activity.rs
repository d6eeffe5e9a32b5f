//! When the devices of another VMM's guest were last at work, from the counters that can be read from outside.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::process::VmmProcess;

/// An idle guest answers its neighbours' probes, with no more than a packet in this time.
const IDLE_PACKET_PERIOD: Duration = Duration::from_secs(10);
/// It also moves less than this in a second, for its journal and its logs.
const IDLE_DISK_RATE: f64 = 256.0 * 1024.0;

pub(super) struct DeviceActivity {
    taps: Vec<String>,
    state: Mutex<State>,
}

struct State {
    last_active: Instant,
    /// Each is a counter, and when it was read.
    packets: Option<(u64, Instant)>,
    disk_bytes: Option<(u64, Instant)>,
}

/// Stores a counter, and returns how far it has risen, and in what time.
fn rise(last: &mut Option<(u64, Instant)>, count: u64) -> (u64, Duration) {
    let before = last.replace((count, Instant::now()));
    before.map_or_else(Default::default, |(before, then)| {
        (count.saturating_sub(before), then.elapsed())
    })
}

impl DeviceActivity {
    pub fn new(process: &VmmProcess) -> Self {
        let state = State { last_active: Instant::now(), packets: None, disk_bytes: None };
        Self { taps: process.taps(), state: Mutex::new(state) }
    }

    /// Activity since the last call counts as if it were now. `disk_io` is what the guest has read and written, if the
    /// caller knows that.
    pub fn idle_time(&self, process: &VmmProcess, disk_io: Option<(u64, u64)>) -> Duration {
        let state = &mut *self.state.lock();
        let window = state.packets;
        let (packets, time) = rise(&mut state.packets, process.packets_sent(&self.taps));
        let is_sending = packets as f64 > time.div_duration_f64(IDLE_PACKET_PERIOD).max(1.0);
        if !is_sending && time < IDLE_PACKET_PERIOD {
            state.packets = window.or(state.packets);
        }
        let is_disk_busy = disk_io.is_some_and(|(read, written)| {
            let (bytes, time) = rise(&mut state.disk_bytes, read.saturating_add(written));
            bytes as f64 > IDLE_DISK_RATE * time.as_secs_f64().max(1.0)
        });
        if is_disk_busy || is_sending {
            state.last_active = Instant::now();
        }
        state.last_active.elapsed()
    }
}
