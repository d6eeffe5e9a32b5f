//! When the devices of another VMM's guest were last at work, from the counters that can be read
//! from outside.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::process::VmmProcess;

/// A guest that sends no more than one packet in this time is idle. Even an idle guest answers its
/// neighbours' probes.
const IDLE_PACKET_PERIOD: Duration = Duration::from_secs(10);
/// A guest that reads and writes no more than this many bytes a second is idle. Even an idle guest
/// writes its journal and its logs.
const IDLE_DISK_RATE: f64 = 256.0 * 1024.0;

pub(super) struct DeviceActivity {
    taps: Vec<String>,
    state: Mutex<State>,
}

struct State {
    last_active: Instant,
    /// The packets that the guest has sent, and when that was read.
    packets: Option<(u64, Instant)>,
    /// The bytes that the guest has read and written, and when that was read.
    disk_bytes: Option<(u64, Instant)>,
}

/// Stores a new reading of a counter. Returns its increase since the last, and the time between the
/// two.
fn increase(last: &mut Option<(u64, Instant)>, count: u64) -> (u64, Duration) {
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

    /// Returns the time since the guest's devices were last at work. Any activity since the last
    /// call counts as happening at this moment. `disk_io` is what the guest has read and written,
    /// if the caller knows that.
    pub fn idle_time(&self, process: &VmmProcess, disk_io: Option<(u64, u64)>) -> Duration {
        let state = &mut *self.state.lock();
        let earlier = state.packets;
        let (packets, time) = increase(&mut state.packets, process.packets_sent(&self.taps));
        let is_sending = packets as f64 > time.div_duration_f64(IDLE_PACKET_PERIOD).max(1.0);
        // The earlier reading is kept until a whole period has passed, so that frequent calls
        // cannot hide packets by seeing one at a time.
        if !is_sending && time < IDLE_PACKET_PERIOD {
            state.packets = earlier.or(state.packets);
        }
        let is_disk_busy = disk_io.is_some_and(|(read, written)| {
            let (bytes, time) = increase(&mut state.disk_bytes, read.saturating_add(written));
            bytes as f64 > IDLE_DISK_RATE * time.as_secs_f64().max(1.0)
        });
        if is_disk_busy || is_sending {
            state.last_active = Instant::now();
        }
        state.last_active.elapsed()
    }
}
