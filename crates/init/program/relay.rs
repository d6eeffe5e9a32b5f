//! Moving a command's streams over its connection.

use alloc::vec::Vec;

use ebb_init::{CHUNK_BYTES, Input, MAX_DRAIN_BYTES, Reply};
use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fd::OwnedFd;
use rustix::io::{Errno, read, write};

use crate::connection::Connection;
use crate::io;
use crate::streams::{self, SessionEnds};

/// Indices into [`SessionEnds::outputs`].
const STDOUT: usize = 0;
const STDERR: usize = 1;

pub struct Relay<'a> {
    pub connection: &'a mut Connection,
    ends: SessionEnds,
    has_terminal: bool,
    /// Input from the host that the command's standard input has had no room for yet.
    unwritten: Vec<u8>,
    has_input_ended: bool,
    /// The output that has been sent, and that the host has not acknowledged.
    in_flight: usize,
    /// No output is read while this much is in flight.
    window: usize,
}

impl<'a> Relay<'a> {
    /// Without a `window`, only the connection's own flow control limits the output.
    pub fn new(
        connection: &'a mut Connection,
        ends: SessionEnds,
        has_terminal: bool,
        window: Option<usize>,
    ) -> Self {
        Self {
            connection,
            ends,
            has_terminal,
            unwritten: Vec::new(),
            has_input_ended: false,
            in_flight: 0,
            window: window.unwrap_or(usize::MAX),
        }
    }

    /// The master side of the command's terminal, if it has one.
    pub fn terminal(&self) -> Option<&OwnedFd> {
        self.ends.input.as_ref().filter(|_| self.has_terminal)
    }

    /// Output is read only once the earlier output has been sent, so that a slow host blocks the
    /// command instead of filling the heap.
    fn may_send(&self) -> bool {
        self.connection.is_flushed() && self.in_flight < self.window
    }

    /// Waits until there is something to relay, or until one of `others` is readable.
    pub fn wait<'b>(&'b self, others: impl Iterator<Item = &'b OwnedFd>) {
        let outputs = self.ends.outputs.iter().flatten().filter(|_| self.may_send());
        let input = self.ends.input.iter().filter(|_| !self.unwritten.is_empty());
        let mut events: Vec<_> =
            outputs.chain(others).map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
        events.extend(input.map(|fd| PollFd::new(fd, PollFlags::OUT)));
        events.extend(self.connection.interest());
        let _ = poll(&mut events, None);
    }

    /// Sends what the command has written, and receives what the host has sent, without waiting.
    pub fn transfer(&mut self) {
        if self.may_send() {
            self.forward_output(STDOUT);
            self.forward_output(STDERR);
        }
        self.connection.transfer();
    }

    /// Sends what a command that has exited has left in its streams.
    pub fn drain(&mut self) {
        for stream in [STDOUT, STDERR] {
            let mut left = MAX_DRAIN_BYTES;
            while left > 0
                && let count @ 1.. = self.forward_output(stream)
            {
                left = left.saturating_sub(count);
                self.connection.flush();
            }
        }
    }

    /// Passes on one read of standard output or of standard error, and returns its size.
    fn forward_output(&mut self, stream: usize) -> usize {
        let Some(output) = &self.ends.outputs[stream] else { return 0 };
        let mut data = Vec::with_capacity(CHUNK_BYTES);
        let outcome = read(output, spare_capacity(&mut data));
        match outcome {
            Err(Errno::AGAIN) => {}
            Ok(0) | Err(_) => self.ends.outputs[stream] = None,
            Ok(_) if !self.connection.is_open() => io::write_to_console(&data),
            Ok(_) if stream == STDOUT => self.connection.send(&Reply::Output(data)),
            Ok(_) => self.connection.send(&Reply::Error(data)),
        }
        self.in_flight += outcome.unwrap_or(0);
        outcome.unwrap_or(0)
    }

    /// Acts on a message from the host, unless it is a signal, which is the caller's to send.
    pub fn accept(&mut self, input: Input) {
        match input {
            Input::Data(data) => self.unwritten.extend(data),
            // Closing a terminal would hang it up. The first Ctrl-D ends any unfinished line, and
            // the second then ends the input.
            Input::End if self.has_terminal => self.unwritten.extend(b"\x04\x04"),
            Input::End => self.has_input_ended = true,
            Input::Consumed(bytes) => self.in_flight = self.in_flight.saturating_sub(bytes),
            Input::Resize(size) => {
                if let Some(terminal) = self.terminal() {
                    let _ = streams::resize(terminal, size);
                }
            }
            Input::Signal(_) | Input::Item(_) | Input::Written(_) => {}
        }
    }

    /// Writes as much input as the command has room for.
    pub fn write_input(&mut self) {
        if let Some(input) = self.ends.input.as_ref().filter(|_| !self.unwritten.is_empty()) {
            match write(input, &self.unwritten) {
                Err(Errno::AGAIN) => {}
                // The command has closed its input. The dropped bytes are not acknowledged, so the
                // host's window fills and it stops reading its own input.
                Err(_) => self.unwritten.clear(),
                Ok(count) => {
                    self.unwritten.drain(..count);
                    self.connection.send(&Reply::Consumed(count));
                }
            }
        }
        if self.has_input_ended && self.unwritten.is_empty() {
            self.ends.input = None;
        }
    }
}
