//! The virtio-net header, and filtering of received packets by the negotiated features.

use virtio_bindings::virtio_net::*;

/// The size of `virtio_net_hdr_v1`.
pub const BYTES: usize = 12;

// The offsets of the header's `flags`, `gso_type` and `num_buffers` fields.
const FLAGS: usize = 0;
const GSO_TYPE: usize = 1;
const BUFFER_COUNT: usize = 10;

const ETHERNET_HEADER_BYTES: usize = 14;
const VLAN_TAG_BYTES: usize = 4;
const VLAN_TYPES: [u16; 2] = [0x8100, 0x88a8];

/// The features and the MTU that the driver has accepted.
#[derive(Default)]
pub struct Negotiated {
    features: u64,
    mtu: Option<u16>,
}

impl Negotiated {
    pub fn new(features: u64, mtu: Option<u16>) -> Self {
        Self { features, mtu: mtu.filter(|_| features & 1 << VIRTIO_NET_F_MTU != 0) }
    }

    /// The tap's header as the driver should see it, or `None` if the packet must be dropped.
    ///
    /// The tap marks checksums as valid regardless of its offload settings. It may also still hold
    /// packets that were queued for an earlier driver, which negotiated more offloads.
    pub fn header_for(
        &self,
        mut header: [u8; BYTES],
        frame_bytes: usize,
        ether_type: Option<u16>,
    ) -> Option<[u8; BYTES]> {
        let has = |feature: u32| self.features & 1 << feature != 0;
        let has_tag = ether_type.is_some_and(|kind| VLAN_TYPES.contains(&kind));
        let link_header = ETHERNET_HEADER_BYTES + if has_tag { VLAN_TAG_BYTES } else { 0 };
        let is_acceptable = match u32::from(header[GSO_TYPE]) {
            VIRTIO_NET_HDR_GSO_NONE => {
                self.mtu.is_none_or(|mtu| frame_bytes <= usize::from(mtu) + link_header)
            }
            VIRTIO_NET_HDR_GSO_TCPV4 => has(VIRTIO_NET_F_GUEST_TSO4),
            VIRTIO_NET_HDR_GSO_TCPV6 => has(VIRTIO_NET_F_GUEST_TSO6),
            _ => false,
        };
        if !has(VIRTIO_NET_F_GUEST_CSUM) {
            if u32::from(header[FLAGS]) & VIRTIO_NET_HDR_F_NEEDS_CSUM != 0 {
                return None;
            }
            header[FLAGS] = 0;
        }
        header[BUFFER_COUNT..].copy_from_slice(&1u16.to_le_bytes());
        is_acceptable.then_some(header)
    }
}
