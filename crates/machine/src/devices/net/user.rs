//! The user-mode network as the device's link. It runs on the device's thread.

use std::net::SocketAddrV4;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ebb_network::{Flow, Network};
use ebb_snapshot::format::DeviceState;
use ebb_virtio::Buffers;
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_net::*;

use super::header::{self, Negotiated};
use super::link::{Link, Offer, Received, copy_from_guest, deliver};

/// Linux keeps the receive queue full of buffers that each hold the large MTU, so a long queue
/// would cost every guest megabytes. Frames that do not fit wait in the network.
const RECEIVE_QUEUE_SIZE: u16 = 16;
/// How long after the guest's last packet unused memory goes back to the host. The network has freed its
/// own by then.
const IDLE_TIME: Duration = Duration::from_secs(2);

/// The link's state as snapshots store it. A variant that has been released must not change.
#[derive(Serialize, Deserialize)]
enum Saved {
    /// The guest's port and the peer of each TCP connection.
    V1 { connections: Vec<(u16, SocketAddrV4)> },
}

pub struct UserLink {
    network: Network,
    /// A copy of the packet that is being sent, which the guest cannot change once it is judged.
    packet: Vec<u8>,
    /// When to give unused memory back, unless the guest sends a packet before then.
    idle_at: Option<Instant>,
}

impl UserLink {
    pub fn new(mut network: Network, mac: [u8; 6]) -> Self {
        network.set_guest_mac(mac);
        Self { network, packet: Vec::new(), idle_at: None }
    }

    /// Gives the host the memory of closed connections, which the allocator would otherwise keep.
    fn release_memory(&mut self) {
        self.packet = Vec::new();
        // SAFETY: the call only gives the kernel pages that hold no allocation.
        unsafe { libc::malloc_trim(0) };
    }
}

impl Link for UserLink {
    fn offer(&self) -> Offer {
        Offer {
            name: "net user".into(),
            offloads: vec![VIRTIO_NET_F_CSUM, VIRTIO_NET_F_HOST_TSO4, VIRTIO_NET_F_GUEST_CSUM],
            receive_queue_size: RECEIVE_QUEUE_SIZE,
        }
    }

    fn can_send(&self) -> bool {
        self.network.can_send()
    }

    fn send(&mut self, packet: &Buffers<'_>, now: Instant) {
        self.idle_at = Some(now + IDLE_TIME);
        self.packet.resize(self.packet.len().max(packet.len()), 0);
        let length = copy_from_guest(packet, &mut self.packet);
        // The header only asks for offloads, and the network needs neither checksums nor segments.
        if let Some(frame) = self.packet.get(header::BYTES..length) {
            self.network.send(frame, now);
        }
    }

    fn poll(&mut self, now: Instant) -> bool {
        self.network.poll(now);
        if self.idle_at.take_if(|idle_at| now >= *idle_at).is_some() {
            self.release_memory();
        }
        self.network.has_frames()
    }

    fn receive(
        &mut self,
        header: Buffers<'_>,
        buffers: &Buffers<'_>,
        negotiated: &Negotiated,
    ) -> Received {
        let received = self.network.receive(|frame| deliver(frame, header, buffers, negotiated));
        received.unwrap_or(Received::Nothing)
    }

    fn next_poll(&mut self) -> Option<Instant> {
        self.network.next_poll().into_iter().chain(self.idle_at).min()
    }

    fn input(&self) -> Option<Arc<OwnedFd>> {
        Some(self.network.events())
    }

    fn save(&self) -> anyhow::Result<Option<DeviceState>> {
        let flows = self.network.connections().into_iter();
        let connections = flows.map(|flow| (flow.guest_port, flow.peer)).collect();
        DeviceState::encode(&Saved::V1 { connections }).map(Some)
    }

    fn restore(&mut self, state: &DeviceState) -> anyhow::Result<()> {
        let Saved::V1 { connections } = state.decode()?;
        let flows = connections.into_iter().map(|(guest_port, peer)| Flow { guest_port, peer });
        self.network.reset_lost_connections(flows);
        Ok(())
    }

    fn shut_down(&mut self) {
        self.network.shut_down();
    }
}
