//! One TCP connection from the guest to MMDS.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use smoltcp::socket::tcp::State;
use smoltcp::wire::TcpSeqNumber;

use super::responder::{MAX_REQUEST_BYTES, Responder};
use crate::stack::{BufferSize, Endpoint};

/// A connection is reset once the guest has been silent for this long.
const TIMEOUT: Duration = Duration::from_secs(60);
pub const PORT: u16 = 80;

pub struct Connection {
    pub endpoint: Endpoint,
    /// The sequence number of the guest's SYN.
    pub opened_by: TcpSeqNumber,
    /// When the guest last sent a segment.
    pub heard_at: Instant,
    /// The start of the next request.
    input: Vec<u8>,
    /// The part of a response that the socket has had no room for. No request is read meanwhile, so
    /// a guest that does not read makes the VMM hold only one.
    output: VecDeque<u8>,
    is_closing: bool,
}

impl Connection {
    /// Creates a connection that waits for its SYN.
    pub fn new(now: Instant, opened_by: TcpSeqNumber) -> Self {
        let mut endpoint = Endpoint::new(BufferSize::Small);
        endpoint.socket().set_timeout(Some(TIMEOUT.into()));
        // This fails only for port 0.
        let _ = endpoint.socket().listen(PORT);
        Self {
            endpoint,
            opened_by,
            heard_at: now,
            input: Vec::new(),
            output: VecDeque::new(),
            is_closing: false,
        }
    }

    /// Answers requests for as long as the socket has room for the responses.
    pub fn serve(&mut self, responder: &Responder, now: Instant) {
        let socket = self.endpoint.socket();
        while socket.can_send() {
            let sent = socket.send_slice(self.output.make_contiguous()).unwrap_or(0);
            self.output.drain(..sent);
            if !self.output.is_empty() {
                return;
            }
            if self.is_closing {
                return socket.close();
            }
            let known = self.input.len();
            self.input.resize(MAX_REQUEST_BYTES, 0);
            let received = socket.recv_slice(&mut self.input[known..]).unwrap_or(0);
            self.input.truncate(known + received);
            match responder.answer(&self.input, now) {
                Some(answer) => {
                    self.input.drain(..answer.consumed);
                    self.output = answer.response.into();
                    self.is_closing = answer.is_last;
                }
                None if socket.may_recv() => return,
                None => self.is_closing = true,
            }
        }
    }

    /// Whether the connection has ended, and has nothing left to send. A reset before the end of the
    /// handshake puts a socket back in `Listen`.
    pub fn is_over(&mut self) -> bool {
        matches!(self.endpoint.socket().state(), State::Closed | State::TimeWait | State::Listen)
    }
}
