//! A connection from the host. Its socket is non-blocking: [`Connection::send`] only queues a
//! message, and [`Connection::transfer`] never waits.

use alloc::vec::Vec;

use ebb_init::{
    CHUNK_BYTES, Input, MAX_MESSAGE_BYTES, MAX_REQUEST_BYTES, Reply, Request, decode, encode,
};
use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fd::OwnedFd;
use rustix::io::{Errno, read, write};

use crate::vsock;

/// How long the host may stay silent when a message is due. There is a limit because the init
/// serves no other connection while it waits.
const REQUEST_TIMEOUT: Timespec = Timespec { tv_sec: 10, tv_nsec: 0 };

pub struct Connection {
    /// `None` once the host has hung up.
    socket: Option<OwnedFd>,
    received: Vec<u8>,
    unsent: Vec<u8>,
}

impl Connection {
    /// Accepts a connection and waits for its request. Returns `None` if no valid request arrives.
    pub fn accept(listener: &OwnedFd) -> Option<(Self, Request)> {
        let mut connection = Self {
            socket: Some(vsock::accept(listener)?),
            received: Vec::new(),
            unsent: Vec::new(),
        };
        while connection.wait(Some(&REQUEST_TIMEOUT)) {
            match decode(&mut connection.received, MAX_REQUEST_BYTES) {
                Ok(None) => {}
                Ok(Some(request)) => return Some((connection, request)),
                Err(_) => {
                    let message =
                        "the guest's init is from an older ebb, and does not know this request";
                    connection.send(&Reply::Failed {
                        status: ebb_init::OWN_FAILURE,
                        message: message.into(),
                    });
                    connection.flush();
                    break;
                }
            }
        }
        None
    }

    pub fn is_open(&self) -> bool {
        self.socket.is_some()
    }

    /// Whether every queued message has been written to the socket.
    pub fn is_flushed(&self) -> bool {
        self.unsent.is_empty()
    }

    /// What to poll for before the next [`Self::transfer`].
    pub fn interest(&self) -> Option<PollFd<'_>> {
        let flags = if self.is_flushed() { PollFlags::IN } else { PollFlags::IN | PollFlags::OUT };
        Some(PollFd::new(self.socket.as_ref()?, flags))
    }

    /// Queues a message, or drops it if the host has hung up.
    pub fn send(&mut self, reply: &Reply) {
        if self.is_open() {
            self.unsent.extend(encode(reply));
        }
    }

    /// Takes the next whole message that has been received. A garbled one closes the connection.
    pub fn next_input(&mut self) -> Option<Input> {
        decode(&mut self.received, MAX_MESSAGE_BYTES).inspect_err(|_| self.close()).ok()?
    }

    /// Writes and reads as much as is possible without blocking. An error or the end of the stream
    /// closes the connection.
    pub fn transfer(&mut self) {
        let Some(socket) = &self.socket else { return };
        let written = if self.is_flushed() { Ok(0) } else { write(socket, &self.unsent) };
        self.unsent.drain(..written.unwrap_or(0));
        self.received.reserve(CHUNK_BYTES / 2);
        match (written, read(socket, spare_capacity(&mut self.received))) {
            (Ok(_) | Err(Errno::AGAIN), Ok(1..) | Err(Errno::AGAIN)) => {}
            _ => self.close(),
        }
    }

    /// Blocks until every queued message is written, or the host has hung up.
    pub fn flush(&mut self) {
        while !self.is_flushed() && self.wait(None) {}
    }

    /// Sends the queued messages, and waits until the host hangs up, which shows that it has read
    /// them.
    pub fn wait_for_close(&mut self) {
        while self.wait(None) {
            self.received.clear();
        }
    }

    /// Sends the queued messages, and waits for one from the host. Returns `false` if the host
    /// hangs up or stays silent.
    pub fn wait_for_answer(&mut self) -> bool {
        while self.wait(Some(&REQUEST_TIMEOUT)) {
            if self.next_input().is_some() {
                return true;
            }
        }
        false
    }

    /// Sends the queued messages, and waits for one from the host for as long as it takes. Returns
    /// `None` if the host hangs up.
    pub fn wait_for_input(&mut self) -> Option<Input> {
        loop {
            let input = self.next_input();
            if input.is_some() || !self.wait(None) {
                return input;
            }
        }
    }

    /// Waits until the socket is ready, and transfers data. Returns `false` if the connection was
    /// already closed, or on a timeout.
    fn wait(&mut self, timeout: Option<&Timespec>) -> bool {
        let is_ready =
            self.interest().is_some_and(|interest| poll(&mut [interest], timeout) != Ok(0));
        self.transfer();
        is_ready
    }

    /// Sends the queued messages, and gives up the socket, with what has been received beyond them.
    pub fn take_socket(&mut self) -> Option<(OwnedFd, Vec<u8>)> {
        self.flush();
        Some((self.socket.take()?, core::mem::take(&mut self.received)))
    }

    fn close(&mut self) {
        self.socket = None;
        self.unsent.clear();
    }
}
