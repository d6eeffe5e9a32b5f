//! The virtio-net header, and filtering of received packets by the negotiated features.

use ebb_network::PartialChecksum;
use virtio_bindings::virtio_net::*;

/// The size of `virtio_net_hdr_v1`.
pub const BYTES: usize = 12;

// The offsets of the header's fields.
const FLAGS: usize = 0;
const GSO_TYPE: usize = 1;
const CHECKSUM_START: usize = 6;
const CHECKSUM_OFFSET: usize = 8;
const BUFFER_COUNT: usize = 10;

pub const ETHERNET_HEADER_BYTES: usize = 14;
const VLAN_TAG_BYTES: usize = 4;
const VLAN_TYPES: [u16; 2] = [0x8100, 0x88a8];

/// The header of a received packet that needs no segmentation.
pub fn with_checksum(partial: Option<PartialChecksum>) -> [u8; BYTES] {
    let mut header = [0; BYTES];
    let mut set =
        |field: usize, value: u16| header[field..][..2].copy_from_slice(&value.to_le_bytes());
    set(BUFFER_COUNT, 1);
    if let Some(PartialChecksum { start, offset }) = partial {
        set(CHECKSUM_START, start);
        set(CHECKSUM_OFFSET, offset);
        header[FLAGS] = VIRTIO_NET_HDR_F_NEEDS_CSUM.to_le_bytes()[0];
    }
    header
}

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

    pub fn has(&self, feature: u32) -> bool {
        self.features & 1 << feature != 0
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
        let has_tag = ether_type.is_some_and(|kind| VLAN_TYPES.contains(&kind));
        let link_header = ETHERNET_HEADER_BYTES + if has_tag { VLAN_TAG_BYTES } else { 0 };
        let is_acceptable = match u32::from(header[GSO_TYPE]) {
            VIRTIO_NET_HDR_GSO_NONE => {
                self.mtu.is_none_or(|mtu| frame_bytes <= usize::from(mtu) + link_header)
            }
            VIRTIO_NET_HDR_GSO_TCPV4 => self.has(VIRTIO_NET_F_GUEST_TSO4),
            VIRTIO_NET_HDR_GSO_TCPV6 => self.has(VIRTIO_NET_F_GUEST_TSO6),
            _ => false,
        };
        if !self.has(VIRTIO_NET_F_GUEST_CSUM) {
            if u32::from(header[FLAGS]) & VIRTIO_NET_HDR_F_NEEDS_CSUM != 0 {
                return None;
            }
            header[FLAGS] = 0;
        }
        header[BUFFER_COUNT..].copy_from_slice(&1u16.to_le_bytes());
        is_acceptable.then_some(header)
    }
}
