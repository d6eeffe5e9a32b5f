//! The end of a connection that faces the host, and the copying between the two ends.

use std::os::fd::OwnedFd;

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, sockopt};
use smoltcp::socket::tcp::{RecvError, Socket};

use crate::host;

/// A socket of the host's. Dropping it resets the connection, unless the guest's stream is whole.
pub struct Stream {
    pub socket: OwnedFd,
    is_readable: bool,
    /// For a socket that is connecting, this also says that the attempt has ended.
    pub is_writable: bool,
    /// Whether all that the peer will ever send has been read.
    pub has_read_all: bool,
    /// Whether all of the guest's stream has been written, and its end too.
    pub has_written_all: bool,
    /// The first error that the socket has had.
    pub error: Option<Errno>,
}

impl Stream {
    pub fn new(socket: OwnedFd) -> Self {
        host::prepare_stream(&socket);
        Self {
            socket,
            is_readable: false,
            is_writable: false,
            has_read_all: false,
            has_written_all: false,
            error: None,
        }
    }

    pub fn notice(&mut self, events: EventFlags) {
        self.is_readable |= events.contains(EventFlags::IN);
        self.is_writable |= events.contains(EventFlags::OUT);
        if events.contains(EventFlags::ERR)
            && let Ok(Err(error)) = sockopt::socket_error(&self.socket)
        {
            self.error.get_or_insert(error);
        }
    }

    /// Whether the socket has failed without ever having been connected. A peer that accepts and
    /// then resets at once may have sent data first.
    pub fn has_failed_to_connect(&self) -> bool {
        self.error.is_some_and(|error| !matches!(error, Errno::CONNRESET | Errno::PIPE))
    }

    /// Writes what the guest has sent, until the socket is full. What is left closes the guest's
    /// window, which is how a stall reaches it.
    pub fn write_from(&mut self, guest: &mut Socket<'_>) {
        while self.is_writable && self.error.is_none() && guest.can_recv() {
            let written =
                guest.recv(|data| counted(net::send(&self.socket, data, SendFlags::NOSIGNAL)));
            match written {
                Ok(Ok(_) | Err(Errno::INTR)) => {}
                Ok(Err(Errno::AGAIN)) | Err(_) => self.is_writable = false,
                Ok(Err(error)) => self.error = Some(error),
            }
        }
        if !self.has_written_all && guest.peek(0) == Err(RecvError::Finished) {
            self.has_written_all = true;
            host::close_gracefully(&self.socket);
        }
    }

    /// Reads what the peer has sent, until the buffer for the guest is full.
    pub fn read_into(&mut self, guest: &mut Socket<'_>) {
        while self.is_readable && !self.has_read_all && guest.can_send() {
            let read = guest.send(|room| {
                counted(net::recv(&self.socket, room, RecvFlags::empty()).map(|(count, _)| count))
            });
            match read {
                Ok(Ok(0)) => {
                    self.has_read_all = true;
                    // A socket that was reset also reads as ended, once it has reported that. Its
                    // error is `EPIPE` only if the peer had ended its stream before the reset.
                    if matches!(self.error, None | Some(Errno::PIPE)) {
                        guest.close();
                    }
                }
                Ok(Ok(_) | Err(Errno::INTR)) => {}
                Ok(Err(Errno::AGAIN)) | Err(_) => self.is_readable = false,
                Ok(Err(error)) => {
                    self.has_read_all = true;
                    self.error.get_or_insert(error);
                }
            }
        }
    }
}

/// Pairs the result of a read or a write with the number of bytes that it has moved.
fn counted(result: Result<usize, Errno>) -> (usize, Result<usize, Errno>) {
    (result.unwrap_or(0), result)
}
