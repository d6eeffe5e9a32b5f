//! A tap with MMDS in front of it, as the device's link.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use ebb_network::mmds::{JUDGED_BYTES, Server};
use ebb_virtio::Buffers;

use super::header::{self, Negotiated};
use super::link::{Link, Offer, Received, copy_from_guest, deliver};
use super::tap::TapLink;

pub struct MmdsLink {
    tap: TapLink,
    server: Server,
    /// The time of the last poll.
    now: Instant,
    /// What the tap's last poll has returned.
    may_read_tap: bool,
}

impl MmdsLink {
    pub fn new(tap: TapLink, server: Server) -> Self {
        Self { tap, server, now: Instant::now(), may_read_tap: false }
    }
}

impl Link for MmdsLink {
    fn offer(&self) -> Offer {
        self.tap.offer()
    }

    fn activate(&mut self, negotiated: &Negotiated) {
        self.tap.activate(negotiated);
    }

    fn send(&mut self, packet: &Buffers<'_>, now: Instant) {
        let mut head = [0; header::BYTES + JUDGED_BYTES];
        let length = copy_from_guest(packet, &mut head);
        if self.server.claims(head.get(header::BYTES..length).unwrap_or_default()) {
            let mut whole = vec![0; packet.len()];
            copy_from_guest(packet, &mut whole);
            self.server.send(&whole[header::BYTES..], now);
        } else {
            // The tap gets the copy that was judged, since the guest can still change its buffer.
            self.tap.send_with_head(&mut head[..length], packet);
        }
    }

    fn poll(&mut self, now: Instant) -> bool {
        self.now = now;
        self.may_read_tap = self.tap.poll(now);
        self.server.poll(now) || self.may_read_tap
    }

    fn receive(
        &mut self,
        header: Buffers<'_>,
        buffers: &Buffers<'_>,
        negotiated: &Negotiated,
    ) -> Received {
        match self.server.receive() {
            Some(frame) => deliver(frame, header, buffers, negotiated),
            None if self.may_read_tap => self.tap.receive(header, buffers, negotiated),
            None => Received::Nothing,
        }
    }

    fn next_poll(&mut self) -> Option<Instant> {
        self.server.next_poll(self.now)
    }

    fn input(&self) -> Option<Arc<OwnedFd>> {
        self.tap.input()
    }
}
