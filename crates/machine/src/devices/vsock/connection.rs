//! One stream between a guest's socket and a host's Unix socket: its credit, its buffer and its shutdown.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Write};
use std::net::Shutdown;
use std::num::Wrapping;
use std::os::unix::net::UnixStream;

use ebb_virtio::Buffers;
use vm_memory::VolatileSlice;

use super::packet::*;
use crate::devices::vectored::{Direction, fault_in, transfer, transfer_slices};

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    /// The host has called, and the guest has not been told.
    OwesRequest,
    AwaitsResponse,
    /// The guest has called, and has not been answered.
    OwesResponse,
    Open,
}

/// The guest has broken the protocol, and the connection must be reset.
pub struct Violation;

fn is_fault(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::EFAULT)
}

pub struct Connection {
    stream: UnixStream,
    pub ports: Ports,
    phase: Phase,
    /// The credit that the guest gets, which is the most that `unwritten` can hold.
    pub window: u32,
    /// What the guest has sent, and the socket has had no room for.
    unwritten: VecDeque<u8>,
    /// Bytes from the guest that have left the VMM, and how many of those the guest knows of.
    forwarded: Wrapping<u32>,
    announced: Wrapping<u32>,
    /// Bytes sent to the guest, how many of those it has consumed, and how many it has room for.
    sent: Wrapping<u32>,
    guest_forwarded: Wrapping<u32>,
    guest_window: u32,
    owes_credit_update: bool,
    /// The socket's events are edge-triggered, so this stays set until a read finds nothing.
    is_readable: bool,
    /// The shutdown flags of each side, and those of the host's that the guest has been sent.
    guest_shutdown: u32,
    host_shutdown: u32,
    told_shutdown: u32,
}

impl Connection {
    pub fn new(stream: UnixStream, ports: Ports, phase: Phase, window: u32) -> Self {
        Self {
            stream,
            ports,
            phase,
            window,
            unwritten: VecDeque::new(),
            forwarded: Wrapping(0),
            announced: Wrapping(0),
            sent: Wrapping(0),
            guest_forwarded: Wrapping(0),
            guest_window: 0,
            owes_credit_update: false,
            is_readable: true,
            guest_shutdown: 0,
            host_shutdown: 0,
            told_shutdown: 0,
        }
    }

    /// Whether the guest will neither send nor receive any more.
    pub fn is_closed_by_guest(&self) -> bool {
        self.guest_shutdown == SHUTDOWN_BOTH
    }

    /// Whether, besides, all that it sent has been passed on.
    pub fn is_finished(&self) -> bool {
        self.is_closed_by_guest() && self.unwritten.is_empty()
    }

    /// Whether the host's program has hung up before the guest answered it.
    pub fn is_abandoned(&self) -> bool {
        self.phase == Phase::AwaitsResponse && self.host_shutdown != 0
    }

    pub fn take_credit(&mut self, header: &Header) {
        self.guest_window = header.buf_alloc.get();
        self.guest_forwarded = Wrapping(header.fwd_cnt.get());
    }

    /// How much more the guest has room for.
    pub fn credit(&self) -> usize {
        self.guest_window.saturating_sub((self.sent - self.guest_forwarded).0) as usize
    }

    /// Handles a packet from the guest.
    pub fn receive(&mut self, header: &Header, mut payload: Buffers<'_>) -> Result<(), Violation> {
        self.take_credit(header);
        match (self.phase, header.operation().ok_or(Violation)?) {
            (_, Operation::Reset) => self.shut_down(SHUTDOWN_BOTH),
            (Phase::AwaitsResponse, Operation::Response) => {
                self.phase = Phase::Open;
                // A new socket has room for this. If its peer has gone, the next read or write says so.
                let _ = self.stream.write_all(format!("OK {}\n", self.ports.host).as_bytes());
            }
            (Phase::Open, Operation::Data) if self.guest_shutdown & SHUTDOWN_SEND == 0 => {
                let length = header.len.get() as usize;
                if length > payload.len() || self.unwritten.len() + length > self.window as usize {
                    return Err(Violation);
                }
                self.forward(payload.split_off_front(length));
            }
            (Phase::Open, Operation::Shutdown) => self.shut_down(header.flags.get()),
            (Phase::Open, Operation::CreditRequest) => self.owes_credit_update = true,
            (_, Operation::CreditUpdate) => {}
            _ => return Err(Violation),
        }
        Ok(())
    }

    /// Records the guest's shutdown flags. The host's program sees the end after the last byte.
    pub fn shut_down(&mut self, flags: u32) {
        self.guest_shutdown |= flags & SHUTDOWN_BOTH;
        if flags & SHUTDOWN_RECEIVE != 0 {
            let _ = self.stream.shutdown(Shutdown::Read);
        }
        self.flush();
    }

    /// Writes straight from guest RAM, and copies only what the socket does not take.
    fn forward(&mut self, mut data: Buffers<'_>) {
        if self.unwritten.is_empty() && !data.is_empty() {
            let outcome = transfer(&self.stream, Direction::FromGuest, &data, None);
            data.split_off_front(self.count_written(outcome, data.len()));
        }
        if data.is_empty() {
            return;
        }
        self.unwritten.reserve_exact(self.window as usize - self.unwritten.len());
        for slice in data.slices() {
            let mut bytes = vec![0; slice.len()];
            slice.copy_to(&mut bytes);
            self.unwritten.extend(bytes);
        }
        self.flush();
    }

    /// Returns how many of the `offered` bytes are done with. If the host reads no more, that is all of them.
    fn count_written(&mut self, outcome: io::Result<usize>, offered: usize) -> usize {
        let count = match outcome {
            Ok(count) => count,
            // After a fault the data is copied, which waits for a page of hugetlb.
            Err(error) if error.kind() == ErrorKind::WouldBlock || is_fault(&error) => 0,
            Err(_) => {
                self.host_shutdown |= SHUTDOWN_RECEIVE;
                offered
            }
        };
        self.forwarded += crate::devices::used_length(count);
        count
    }

    fn flush(&mut self) {
        while let (bytes @ [_, ..], _) = self.unwritten.as_slices() {
            let outcome = (&self.stream).write(bytes);
            let offered = bytes.len();
            match self.count_written(outcome, offered) {
                0 => return,
                count => drop(self.unwritten.drain(..count)),
            }
        }
        self.unwritten = VecDeque::new();
        if self.guest_shutdown & SHUTDOWN_SEND != 0 {
            let _ = self.stream.shutdown(Shutdown::Write);
        }
    }

    /// Handles an event on the socket.
    pub fn poll(&mut self, is_readable: bool, has_hung_up: bool) {
        self.is_readable |= is_readable || has_hung_up;
        if has_hung_up {
            self.host_shutdown |= SHUTDOWN_RECEIVE;
        }
        if !self.unwritten.is_empty() {
            self.flush();
        }
    }

    /// Whether the socket may have data that the guest wants.
    fn has_input(&self) -> bool {
        self.phase == Phase::Open
            && self.is_readable
            && self.host_shutdown & SHUTDOWN_SEND == 0
            && self.guest_shutdown & SHUTDOWN_RECEIVE == 0
    }

    /// The kind of packet that the guest is to get next, if any.
    pub fn next_operation(&self) -> Option<Operation> {
        let untold = self.shutdown_flags() & !self.told_shutdown;
        match self.phase {
            _ if self.is_closed_by_guest() => None,
            Phase::OwesRequest => Some(Operation::Request),
            Phase::OwesResponse => Some(Operation::Response),
            Phase::AwaitsResponse => None,
            Phase::Open if self.has_input() && self.credit() > 0 => Some(Operation::Data),
            Phase::Open if untold != 0 => Some(Operation::Shutdown),
            Phase::Open => self.needs_credit_update().then_some(Operation::CreditUpdate),
        }
    }

    /// Linux sends no more than its own buffer holds, whatever credit it has, and never asks for an update.
    fn needs_credit_update(&self) -> bool {
        self.owes_credit_update
            || (self.forwarded - self.announced).0 > self.window.min(self.guest_window) / 4
    }

    /// Once the guest has stopped receiving, the end of the host's data is never read, so it is assumed.
    fn shutdown_flags(&self) -> u32 {
        let is_unwanted = self.guest_shutdown & SHUTDOWN_RECEIVE != 0 && self.host_shutdown != 0;
        self.host_shutdown | if is_unwanted { SHUTDOWN_SEND } else { 0 }
    }

    /// Reads from the socket into the guest's buffers, which must not be empty. Returns the bytes read.
    pub fn read(&mut self, buffers: &[VolatileSlice<'_>]) -> usize {
        match transfer_slices(&self.stream, Direction::ToGuest, buffers.iter().copied(), None) {
            Ok(count @ 1..) => return count,
            Err(error) if is_fault(&error) => fault_in(buffers.iter().copied()),
            Err(error) if error.kind() == ErrorKind::WouldBlock => self.is_readable = false,
            _ => self.host_shutdown |= SHUTDOWN_SEND,
        }
        0
    }

    /// The header of a packet that is being sent to the guest. Each one also brings its credit up to date.
    pub fn send(&mut self, operation: Operation, length: u32) -> Header {
        match operation {
            Operation::Request => self.phase = Phase::AwaitsResponse,
            Operation::Response => self.phase = Phase::Open,
            Operation::Shutdown => self.told_shutdown = self.shutdown_flags(),
            _ => self.sent += length,
        }
        self.announced = self.forwarded;
        self.owes_credit_update = false;
        Header {
            len: length.into(),
            flags: if operation == Operation::Shutdown { self.told_shutdown } else { 0 }.into(),
            buf_alloc: self.window.into(),
            fwd_cnt: self.forwarded.0.into(),
            ..Header::to_guest(self.ports, operation)
        }
    }
}
