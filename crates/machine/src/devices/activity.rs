//! Tracks when the guest last did I/O that shows it to be active. The background I/O of an idle
//! guest does not count.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// A disk counts as active once it has transferred this many bytes within a second. An idle guest
/// writes less than that, for its journal and its logs.
const BUSY_DISK_BYTES: usize = 256 << 10;
/// The start of an Ethernet frame, up to the "next header" field of an IPv6 packet.
pub(super) const FRAME_HEAD_BYTES: usize = 21;

/// The time of the guest's last activity, which all of its devices update.
pub struct Activity {
    epoch: Instant,
    /// Microseconds from the epoch to the last activity.
    last: AtomicU64,
}

impl Default for Activity {
    fn default() -> Self {
        Self { epoch: Instant::now(), last: AtomicU64::new(0) }
    }
}

impl Activity {
    /// Records that the guest is active, or has been given input that will make it so.
    pub fn record(&self) {
        self.last.store(self.epoch.elapsed().as_micros().try_into().unwrap_or(u64::MAX), Relaxed);
    }

    /// The time since the last activity, or since the machine was built.
    pub fn idle_time(&self) -> Duration {
        self.epoch.elapsed().saturating_sub(Duration::from_micros(self.last.load(Relaxed)))
    }

    /// Records an Ethernet frame in either direction, unless it is background traffic.
    pub(super) fn record_frame(&self, head: [u8; FRAME_HEAD_BYTES]) {
        if shows_activity(head) {
            self.record();
        }
    }
}

/// Whether a frame shows that the guest is active. Broadcasts, multicasts, ARP and ICMPv6 do not,
/// since they go on whether or not a guest has work.
fn shows_activity(head: [u8; FRAME_HEAD_BYTES]) -> bool {
    let is_unicast = head[0] & 1 == 0;
    let ether_type = i32::from(u16::from_be_bytes([head[12], head[13]]));
    let is_icmpv6 = ether_type == libc::ETH_P_IPV6 && i32::from(head[20]) == libc::IPPROTO_ICMPV6;
    is_unicast && ether_type != libc::ETH_P_ARP && !is_icmpv6
}

/// The start of a one-second window, and the bytes that one disk has transferred within it.
#[derive(Default)]
pub(super) struct DiskRate(Option<(Instant, usize)>);

impl DiskRate {
    /// Counts a request, and returns whether the disk is active.
    pub fn add(&mut self, bytes: usize, now: Instant) -> bool {
        self.0.take_if(|(start, _)| now >= *start + Duration::from_secs(1));
        let (_, moved) = self.0.get_or_insert((now, 0));
        *moved = moved.saturating_add(bytes);
        *moved >= BUSY_DISK_BYTES
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_unicast_frames_other_than_neighbour_discovery_are_activity() {
        let frame = |first: u8, ether_type: u16, next_header: u8| {
            let mut head = [0; FRAME_HEAD_BYTES];
            head[0] = first;
            head[12..14].copy_from_slice(&ether_type.to_be_bytes());
            head[20] = next_header;
            shows_activity(head)
        };
        assert!(frame(0x06, 0x0800, 58) && frame(0x06, 0x86dd, 6));
        assert!(!frame(0xff, 0x0800, 0) && !frame(0x33, 0x86dd, 17));
        assert!(!frame(0x06, 0x0806, 0) && !frame(0x06, 0x86dd, 58));
    }

    #[test]
    fn a_trickle_of_writes_is_not_activity_and_a_burst_is() {
        let mut rate = DiskRate::default();
        let start = Instant::now();
        let at = |millis| start + Duration::from_millis(millis);
        assert!((0..100).all(|step| !rate.add(16 << 10, at(step * 100))));
        assert!((0..16).any(|_| rate.add(16 << 10, at(20_000))));
    }
}
