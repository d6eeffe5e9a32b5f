//! A connection from the host. Only [`Connection::flush`] and the waits block.

use alloc::vec::Vec;

use ebb_init::{
    CHUNK_BYTES, Input, MAX_MESSAGE_BYTES, MAX_REQUEST_BYTES, Reply, Request, decode, encode,
};
use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fd::OwnedFd;
use rustix::io::{Errno, read, write};

use crate::vsock;

/// The init serves nobody else while it waits for a request.
const REQUEST_TIMEOUT: Timespec = Timespec { tv_sec: 10, tv_nsec: 0 };

pub struct Connection {
    /// `None` once the host has hung up.
    socket: Option<OwnedFd>,
    received: Vec<u8>,
    unsent: Vec<u8>,
}

impl Connection {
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

    /// Whether the host has taken everything that was sent.
    pub fn is_flushed(&self) -> bool {
        self.unsent.is_empty()
    }

    /// What to poll for before the next [`Self::transfer`].
    pub fn interest(&self) -> Option<PollFd<'_>> {
        let flags = if self.is_flushed() { PollFlags::IN } else { PollFlags::IN | PollFlags::OUT };
        Some(PollFd::new(self.socket.as_ref()?, flags))
    }

    pub fn send(&mut self, reply: &Reply) {
        if self.is_open() {
            self.unsent.extend(encode(reply));
        }
    }

    pub fn next_input(&mut self) -> Option<Input> {
        decode(&mut self.received, MAX_MESSAGE_BYTES).inspect_err(|_| self.close()).ok()?
    }

    /// Moves what it can in both directions.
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

    pub fn flush(&mut self) {
        while !self.is_flushed() && self.wait(None) {}
    }

    /// Sends what is left, and waits until the host hangs up, which shows that it has read that.
    pub fn wait_for_close(&mut self) {
        while self.wait(None) {
            self.received.clear();
        }
    }

    /// Sends what is left, and waits for a message. Returns `false` if the host has hung up, or is silent.
    pub fn is_answered(&mut self) -> bool {
        while self.wait(Some(&REQUEST_TIMEOUT)) {
            if self.next_input().is_some() {
                return true;
            }
        }
        false
    }

    /// Returns `false` if the connection was closed, or nothing has happened in time.
    fn wait(&mut self, timeout: Option<&Timespec>) -> bool {
        let is_ready =
            self.interest().is_some_and(|interest| poll(&mut [interest], timeout) != Ok(0));
        self.transfer();
        is_ready
    }

    fn close(&mut self) {
        self.socket = None;
        self.unsent.clear();
    }
}
