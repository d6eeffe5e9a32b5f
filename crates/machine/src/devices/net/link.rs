//! What the device needs of the network behind it.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use ebb_network::Frame;
use ebb_snapshot::format::DeviceState;
use ebb_virtio::Buffers;

use virtio_bindings::virtio_net::VIRTIO_NET_F_GUEST_CSUM;

use super::header::{self, Negotiated};

/// What a link has done with a receive buffer.
pub enum Received {
    /// It has written a packet of this length, which includes the virtio-net header.
    Packet(usize),
    /// It has no packet for now.
    Nothing,
    /// It has dropped a packet that the driver could not take, and may have another.
    Dropped,
    /// It cannot use the buffer.
    Failed,
}

/// The part of the device's description that depends on its link.
pub struct Offer {
    pub name: String,
    /// The feature bits of the offloads.
    pub offloads: Vec<u32>,
    pub receive_queue_size: u16,
}

/// A tap, or the user-mode network. Packets in both directions start with a virtio-net header.
///
/// In each batch the device sends, polls, receives, and then asks for the next poll.
pub trait Link: Send {
    fn offer(&self) -> Offer;

    /// Called when a driver starts the device.
    fn activate(&mut self, _negotiated: &Negotiated) {}

    /// Whether the link takes another packet. If not, it does once the guest has received some.
    fn can_send(&self) -> bool {
        true
    }

    fn send(&mut self, packet: &Buffers<'_>, now: Instant);

    /// Does the link's own work. Returns whether it may have a packet for the guest.
    fn poll(&mut self, now: Instant) -> bool;

    /// Writes one packet to a receive buffer, which has been split after its header.
    fn receive(
        &mut self,
        header: Buffers<'_>,
        frame: &Buffers<'_>,
        negotiated: &Negotiated,
    ) -> Received;

    /// When the link needs a batch even if nothing happens.
    fn next_poll(&mut self) -> Option<Instant> {
        None
    }

    /// A descriptor that is readable when the link needs a batch.
    fn input(&self) -> Option<Arc<OwnedFd>>;

    /// Saves what the link of a clone needs to know.
    fn save(&self) -> anyhow::Result<Option<DeviceState>> {
        Ok(None)
    }

    fn restore(&mut self, _state: &DeviceState) -> anyhow::Result<()> {
        Ok(())
    }

    /// Called when the guest has ended.
    fn shut_down(&mut self) {}
}

/// Copies the start of `buffers` to `bytes` without advancing. Returns the number of bytes copied.
pub fn copy_from_guest(buffers: &Buffers<'_>, bytes: &mut [u8]) -> usize {
    let mut copied = 0;
    for slice in buffers.slices() {
        if copied == bytes.len() {
            break;
        }
        copied += slice.copy_to(&mut bytes[copied..]);
    }
    copied
}

/// Writes a frame that the VMM has made to a receive buffer.
pub fn deliver(
    mut frame: Frame<'_>,
    mut header: Buffers<'_>,
    buffers: &Buffers<'_>,
    negotiated: &Negotiated,
) -> Received {
    if frame.bytes.len() > buffers.len() {
        return Received::Dropped;
    }
    if !negotiated.has(VIRTIO_NET_F_GUEST_CSUM) {
        frame.complete_checksum();
    }
    header.write(&header::with_checksum(frame.partial_checksum));
    let mut rest = &*frame.bytes;
    for slice in buffers.slices() {
        slice.copy_from(rest);
        let Some(later) = rest.get(slice.len()..) else { break };
        rest = later;
    }
    Received::Packet(header::BYTES + frame.bytes.len())
}
