//! A vsock device, with a driver on one side and host programs' sockets on the other.

use std::io::{self, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, mpsc};

use ebb_machine::devices::vsock::packet::{HEADER_BYTES, HOST_CID, Header, STREAM};
use ebb_machine::devices::vsock::{Device, Host};
use ebb_memory::{Backing, GuestRam, Options};
use ebb_virtio::Notifiers;
use vm_memory::{Bytes, GuestAddress};
use zerocopy::IntoBytes;

use crate::driver::{Driver, RAM_BYTES};

pub const CID: u32 = 7;
/// No host program listens on this port.
pub const CLOSED_PORT: u32 = 2;
const RX: u8 = 0;
const TX: u8 = 1;
const RX_BUFFER: u64 = 1 << 20;
const TX_BUFFER: u64 = 2 << 20;
const WRITABLE: u16 = 2;

/// The header of a packet from the guest. It advertises plenty of credit.
pub fn header(guest_port: u32, host_port: u32, op: u16) -> Header {
    Header {
        src_cid: u64::from(CID).into(),
        dst_cid: HOST_CID.into(),
        src_port: guest_port.into(),
        dst_port: host_port.into(),
        kind: STREAM.into(),
        op: op.into(),
        buf_alloc: (1 << 30).into(),
        ..Header::default()
    }
}

pub struct Harness {
    pub driver: Driver,
    /// The host's end of each connection that the guest has made, with its port.
    pub accepted: mpsc::Receiver<(u32, UnixStream)>,
    /// While this is set, the guest's connections fail as if the host's listen backlog were full.
    #[cfg_attr(not(test), expect(dead_code))]
    pub is_backlog_full: Arc<AtomicBool>,
    address: SocketAddr,
    /// Whether a receive buffer is in the queue.
    has_rx_buffer: bool,
}

impl Harness {
    pub fn new() -> Self {
        static INSTANCES: AtomicU64 = AtomicU64::new(0);
        let name = format!("ebb-fuzz-{}-{}", std::process::id(), INSTANCES.fetch_add(1, SeqCst));
        let address = SocketAddr::from_abstract_name(name).unwrap();
        let listener = UnixListener::bind_addr(&address).unwrap();
        listener.set_nonblocking(true).unwrap();
        let (sender, accepted) = mpsc::channel();
        let is_backlog_full = Arc::<AtomicBool>::default();
        let is_full = Arc::clone(&is_backlog_full);
        let connect = move |port| match port {
            CLOSED_PORT => Err(io::ErrorKind::ConnectionRefused.into()),
            _ if is_full.load(SeqCst) => Err(io::ErrorKind::WouldBlock.into()),
            _ => {
                let (ours, theirs) = UnixStream::pair()?;
                theirs.set_nonblocking(true)?;
                drop(sender.send((port, theirs)));
                Ok(ours.into())
            }
        };
        let options =
            Options { size: RAM_BYTES.into(), backing: Backing::Small, ..Options::default() };
        let ram = Arc::new(GuestRam::new(options).unwrap());
        let device = Device::new(
            CID,
            Host { listener: Some(listener), connect: Box::new(connect) },
            Arc::clone(&ram),
            &Default::default(),
        );
        let driver = Driver::new(ram, device.unwrap(), Notifiers::new().unwrap());
        let mut harness = Self { driver, accepted, is_backlog_full, address, has_rx_buffer: false };
        harness.reset();
        harness
    }

    pub fn reset(&mut self) {
        self.driver.start(0);
        self.has_rx_buffer = false;
    }

    /// Sends a packet from the guest. Returns whether the device has taken it from the queue.
    pub fn send(&mut self, header: Header, payload: &[u8]) -> bool {
        let packet = [header.as_bytes(), payload].concat();
        self.driver.put(TX_BUFFER, &packet);
        self.driver.offer(TX, &[(TX_BUFFER, packet.len().try_into().unwrap(), 0)], None);
        self.driver.serve(0);
        self.driver.is_completed(TX)
    }

    /// The next packet for the guest, if there is one. A buffer that stays unused is kept for the
    /// next call.
    pub fn receive(&mut self, room: u32) -> Option<(Header, Vec<u8>)> {
        if !std::mem::replace(&mut self.has_rx_buffer, true) {
            let length = u32::try_from(HEADER_BYTES).unwrap() + room;
            self.driver.offer(RX, &[(RX_BUFFER, length, WRITABLE)], None);
        }
        // The device runs twice, since the first run may only accept a connection, and the second
        // read its `CONNECT` line.
        (0..2).for_each(|_| self.driver.serve(0));
        self.has_rx_buffer = !self.driver.is_completed(RX);
        (!self.has_rx_buffer).then(|| {
            let memory = self.driver.ram.memory();
            let mut header = Header::default();
            memory.read_slice(header.as_mut_bytes(), GuestAddress(RX_BUFFER)).unwrap();
            let mut payload = vec![0; header.len.get() as usize];
            memory.read_slice(&mut payload, GuestAddress(RX_BUFFER + HEADER_BYTES as u64)).unwrap();
            (header, payload)
        })
    }

    /// Connects as a host program, and writes `text`.
    pub fn connect_from_host(&self, text: &[u8]) -> UnixStream {
        let mut stream = UnixStream::connect_addr(&self.address).unwrap();
        stream.set_nonblocking(true).unwrap();
        drop(stream.write(text));
        self.driver.serve(0);
        stream
    }
}
