//! One stream between a guest's socket and a host's Unix socket: its credit, its buffer and its
//! shutdown.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Write};
use std::net::Shutdown;
use std::num::Wrapping;
use std::os::unix::net::UnixStream;

use ebb_virtio::Buffers;
use vm_memory::VolatileSlice;

use super::packet::*;
use crate::devices::vectored::{Direction, fault_in, transfer, transfer_slices};

/// How far a connection's handshake has got.
#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    /// A host program has connected, and the request has not been sent to the guest yet.
    MustSendRequest,
    /// The request has been sent to the guest, which has not responded yet.
    AwaitingResponse,
    /// The guest has connected, and the response has not been sent to it yet.
    MustSendResponse,
    Established,
}

/// The guest has broken the protocol, and the connection must be reset.
pub struct ProtocolError;

fn is_efault(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::EFAULT)
}

pub struct Connection {
    stream: UnixStream,
    pub ports: Ports,
    phase: Phase,
    /// The `buf_alloc` that is advertised to the guest, which is the most that `tx_buffer` can
    /// hold.
    pub buf_alloc: u32,
    /// Data from the guest that the host's socket has had no room for yet.
    tx_buffer: VecDeque<u8>,
    /// The number of bytes from the guest that have left the VMM.
    fwd_cnt: Wrapping<u32>,
    /// The value of `fwd_cnt` in the last packet that was sent to the guest.
    last_sent_fwd_cnt: Wrapping<u32>,
    /// The number of bytes that have been sent to the guest.
    rx_cnt: Wrapping<u32>,
    /// How many of those bytes the guest has consumed, according to its last packet.
    guest_fwd_cnt: Wrapping<u32>,
    /// The size of the guest's receive buffer, according to its last packet.
    guest_buf_alloc: u32,
    /// Whether the guest has sent a credit request that has not been answered.
    is_credit_requested: bool,
    /// The socket's events are edge-triggered, so this stays set until a read finds nothing.
    is_readable: bool,
    /// The `SHUTDOWN_*` flags of the guest's end.
    guest_shutdown: u32,
    /// The `SHUTDOWN_*` flags of the host's end.
    host_shutdown: u32,
    /// The flags in the last shutdown packet that was sent to the guest.
    sent_shutdown: u32,
}

impl Connection {
    pub fn new(stream: UnixStream, ports: Ports, phase: Phase, buf_alloc: u32) -> Self {
        Self {
            stream,
            ports,
            phase,
            buf_alloc,
            tx_buffer: VecDeque::new(),
            fwd_cnt: Wrapping(0),
            last_sent_fwd_cnt: Wrapping(0),
            rx_cnt: Wrapping(0),
            guest_fwd_cnt: Wrapping(0),
            guest_buf_alloc: 0,
            is_credit_requested: false,
            is_readable: true,
            guest_shutdown: 0,
            host_shutdown: 0,
            sent_shutdown: 0,
        }
    }

    /// Whether the guest will neither send nor receive any more.
    pub fn is_closed_by_guest(&self) -> bool {
        self.guest_shutdown == SHUTDOWN_BOTH
    }

    /// Whether the guest has closed the connection, and all of its data has been passed on.
    pub fn is_finished(&self) -> bool {
        self.is_closed_by_guest() && self.tx_buffer.is_empty()
    }

    /// Whether the host program has hung up before the guest has responded to its request.
    pub fn is_abandoned(&self) -> bool {
        self.phase == Phase::AwaitingResponse && self.host_shutdown != 0
    }

    /// Records the credit information that every packet from the guest carries.
    pub fn update_guest_credit(&mut self, header: &Header) {
        self.guest_buf_alloc = header.buf_alloc.get();
        self.guest_fwd_cnt = Wrapping(header.fwd_cnt.get());
    }

    /// The number of bytes that the guest has room to receive.
    pub fn credit(&self) -> usize {
        let in_flight = (self.rx_cnt - self.guest_fwd_cnt).0;
        self.guest_buf_alloc.saturating_sub(in_flight) as usize
    }

    /// Handles a packet from the guest.
    pub fn receive(
        &mut self,
        header: &Header,
        mut payload: Buffers<'_>,
    ) -> Result<(), ProtocolError> {
        self.update_guest_credit(header);
        match (self.phase, header.operation().ok_or(ProtocolError)?) {
            (_, Operation::Reset) => self.shut_down(SHUTDOWN_BOTH),
            (Phase::AwaitingResponse, Operation::Response) => {
                self.phase = Phase::Established;
                // A new socket's buffer has room for this line. If the host program has gone, the
                // next read or write reports that.
                let _ = self.stream.write_all(format!("OK {}\n", self.ports.host).as_bytes());
            }
            (Phase::Established, Operation::Data) if self.guest_shutdown & SHUTDOWN_SEND == 0 => {
                let length = header.len.get() as usize;
                if length > payload.len() || self.tx_buffer.len() + length > self.buf_alloc as usize
                {
                    return Err(ProtocolError);
                }
                self.forward(payload.split_off_front(length));
            }
            (Phase::Established, Operation::Shutdown) => self.shut_down(header.flags.get()),
            (Phase::Established, Operation::CreditRequest) => self.is_credit_requested = true,
            (_, Operation::CreditUpdate) => {}
            _ => return Err(ProtocolError),
        }
        Ok(())
    }

    /// Records the guest's shutdown flags. The host program sees the end of the stream only after
    /// all buffered data has been written.
    pub fn shut_down(&mut self, flags: u32) {
        self.guest_shutdown |= flags & SHUTDOWN_BOTH;
        if flags & SHUTDOWN_RECEIVE != 0 {
            let _ = self.stream.shutdown(Shutdown::Read);
        }
        self.flush();
    }

    /// Passes the guest's data to the host's socket. It is written straight from guest RAM, and
    /// only what the socket does not take is copied into `tx_buffer`.
    fn forward(&mut self, mut data: Buffers<'_>) {
        if self.tx_buffer.is_empty() && !data.is_empty() {
            let outcome = transfer(&self.stream, Direction::FromGuest, &data, None);
            data.split_off_front(self.count_written(outcome, data.len()));
        }
        if data.is_empty() {
            return;
        }
        self.tx_buffer.reserve_exact(self.buf_alloc as usize - self.tx_buffer.len());
        for slice in data.slices() {
            let mut bytes = vec![0; slice.len()];
            slice.copy_to(&mut bytes);
            self.tx_buffer.extend(bytes);
        }
        self.flush();
    }

    /// Accounts for a write of `offered` bytes to the socket, and returns how many of them need not
    /// be kept. If the host program has stopped reading, all of them are discarded.
    fn count_written(&mut self, outcome: io::Result<usize>, offered: usize) -> usize {
        let count = match outcome {
            Ok(count) => count,
            // `EFAULT` means that the hugetlb pool had no page for the guest's buffer. The caller
            // then copies the data, and that access waits for a page.
            Err(error) if error.kind() == ErrorKind::WouldBlock || is_efault(&error) => 0,
            Err(_) => {
                self.host_shutdown |= SHUTDOWN_RECEIVE;
                offered
            }
        };
        self.fwd_cnt += crate::devices::used_length(count);
        count
    }

    /// Writes as much of `tx_buffer` as the socket takes. Once it is empty, this frees it, and
    /// passes on the guest's shutdown.
    fn flush(&mut self) {
        while !self.tx_buffer.is_empty() {
            let (bytes, _) = self.tx_buffer.as_slices();
            let outcome = (&self.stream).write(bytes);
            let offered = bytes.len();
            match self.count_written(outcome, offered) {
                0 => return,
                count => drop(self.tx_buffer.drain(..count)),
            }
        }
        self.tx_buffer = VecDeque::new();
        if self.guest_shutdown & SHUTDOWN_SEND != 0 {
            let _ = self.stream.shutdown(Shutdown::Write);
        }
    }

    /// Handles an event on the socket.
    pub fn handle_event(&mut self, is_readable: bool, has_hung_up: bool) {
        self.is_readable |= is_readable || has_hung_up;
        if has_hung_up {
            self.host_shutdown |= SHUTDOWN_RECEIVE;
        }
        if !self.tx_buffer.is_empty() {
            self.flush();
        }
    }

    /// Whether the socket may have data that the guest wants.
    fn has_input(&self) -> bool {
        self.phase == Phase::Established
            && self.is_readable
            && self.host_shutdown & SHUTDOWN_SEND == 0
            && self.guest_shutdown & SHUTDOWN_RECEIVE == 0
    }

    /// The kind of packet that the guest is to get next, if any.
    pub fn next_operation(&self) -> Option<Operation> {
        let unsent_flags = self.shutdown_flags() & !self.sent_shutdown;
        match self.phase {
            _ if self.is_closed_by_guest() => None,
            Phase::MustSendRequest => Some(Operation::Request),
            Phase::MustSendResponse => Some(Operation::Response),
            Phase::AwaitingResponse => None,
            Phase::Established if self.has_input() && self.credit() > 0 => Some(Operation::Data),
            Phase::Established if unsent_flags != 0 => Some(Operation::Shutdown),
            Phase::Established => self.needs_credit_update().then_some(Operation::CreditUpdate),
        }
    }

    /// Whether to send the guest a credit update. Linux never asks for one, and has no more data in
    /// flight than its own buffer holds, whatever credit it was given. So an update is sent once a
    /// quarter of the smaller buffer has been forwarded.
    fn needs_credit_update(&self) -> bool {
        let unreported = (self.fwd_cnt - self.last_sent_fwd_cnt).0;
        self.is_credit_requested || unreported > self.buf_alloc.min(self.guest_buf_alloc) / 4
    }

    /// The host's shutdown flags, as the guest is to see them. Once the guest has stopped
    /// receiving, the socket is not read any more, so its end of file would never be seen. Any
    /// shutdown by the host is then taken to include `SHUTDOWN_SEND`.
    fn shutdown_flags(&self) -> u32 {
        let is_unwanted = self.guest_shutdown & SHUTDOWN_RECEIVE != 0 && self.host_shutdown != 0;
        self.host_shutdown | if is_unwanted { SHUTDOWN_SEND } else { 0 }
    }

    /// Reads from the socket into the guest's buffers, which must not be empty. Returns the bytes
    /// read.
    pub fn read(&mut self, buffers: &[VolatileSlice<'_>]) -> usize {
        match transfer_slices(&self.stream, Direction::ToGuest, buffers.iter().copied(), None) {
            Ok(count @ 1..) => return count,
            Err(error) if is_efault(&error) => fault_in(buffers.iter().copied()),
            Err(error) if error.kind() == ErrorKind::WouldBlock => self.is_readable = false,
            _ => self.host_shutdown |= SHUTDOWN_SEND,
        }
        0
    }

    /// Records that a packet is being sent to the guest, and returns its header. Every packet also
    /// carries a credit update.
    pub fn send(&mut self, operation: Operation, length: u32) -> Header {
        match operation {
            Operation::Request => self.phase = Phase::AwaitingResponse,
            Operation::Response => self.phase = Phase::Established,
            Operation::Shutdown => self.sent_shutdown = self.shutdown_flags(),
            _ => self.rx_cnt += length,
        }
        self.last_sent_fwd_cnt = self.fwd_cnt;
        self.is_credit_requested = false;
        let flags = if operation == Operation::Shutdown { self.sent_shutdown } else { 0 };
        Header {
            len: length.into(),
            flags: flags.into(),
            buf_alloc: self.buf_alloc.into(),
            fwd_cnt: self.fwd_cnt.0.into(),
            ..Header::to_guest(self.ports, operation)
        }
    }
}
