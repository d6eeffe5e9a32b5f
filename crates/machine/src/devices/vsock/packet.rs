//! The header of a vsock packet.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The size of a [`Header`].
pub const HEADER_BYTES: usize = size_of::<Header>();
/// The host's address.
pub const HOST_CID: u64 = 2;
/// The only socket type that the device offers.
pub const STREAM: u16 = 1;

/// The flag of a shutdown packet that says that its sender will receive no more data.
pub const SHUTDOWN_RECEIVE: u32 = 1;
/// The flag of a shutdown packet that says that its sender will send no more data.
pub const SHUTDOWN_SEND: u32 = 2;
pub(super) const SHUTDOWN_BOTH: u32 = SHUTDOWN_RECEIVE | SHUTDOWN_SEND;

/// The `op` field of a packet: the specification's `VIRTIO_VSOCK_OP_*` values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
#[repr(u16)]
#[expect(missing_docs, reason = "these are the specification's")]
pub enum Operation {
    Request = 1,
    Response,
    Reset,
    Shutdown,
    Data,
    CreditUpdate,
    CreditRequest,
}

/// `virtio_vsock_hdr`.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
#[expect(missing_docs, reason = "these are the specification's")]
pub struct Header {
    pub src_cid: U64,
    pub dst_cid: U64,
    pub src_port: U32,
    pub dst_port: U32,
    pub len: U32,
    pub kind: U16,
    pub op: U16,
    pub flags: U32,
    pub buf_alloc: U32,
    pub fwd_cnt: U32,
}

/// The pair of ports that identifies a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Ports {
    pub host: u32,
    pub guest: u32,
}

impl Header {
    /// The packet's operation, or `None` if its `op` field is invalid.
    pub fn operation(&self) -> Option<Operation> {
        Operation::from_repr(self.op.get())
    }

    /// The ports of a packet from the guest.
    pub(super) fn ports(&self) -> Ports {
        Ports { host: self.dst_port.get(), guest: self.src_port.get() }
    }

    /// A packet for the guest. The device fills in the guest's address.
    pub(super) fn to_guest(ports: Ports, operation: Operation) -> Self {
        Self {
            src_cid: HOST_CID.into(),
            src_port: ports.host.into(),
            dst_port: ports.guest.into(),
            kind: STREAM.into(),
            op: (operation as u16).into(),
            ..Self::default()
        }
    }

    /// The reset that answers this packet from the guest.
    pub(super) fn reset_reply(&self) -> Self {
        let reset = Self::to_guest(self.ports(), Operation::Reset);
        Self { src_cid: self.dst_cid, kind: self.kind, ..reset }
    }
}
