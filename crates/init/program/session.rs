//! One command, from its start to its exit status, with its streams carried over a connection.

use alloc::vec::Vec;

use ebb_init::{CHUNK_BYTES, Context, Input, OWN_FAILURE, Reply, Run};
use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, read, write};
use rustix::process::{PidfdFlags, Signal, WaitOptions, pidfd_open, waitpid};

use crate::command::{self, Command};
use crate::connection::Connection;
use crate::failure::{Explain, Outcome};
use crate::oom::OomLog;
use crate::{io, signals};

/// What a stream holds when the command exits is at most this, which is the limit on the size of a pipe. Reading
/// on could take for ever, if the command has left a process behind.
const MAX_LEFT_BYTES: usize = 1 << 20;

struct Session<'a> {
    connection: &'a mut Connection,
    command: Command,
    /// Input that the command has had no room for.
    unwritten: Vec<u8>,
    has_input_ended: bool,
}

/// Returns the exit status, once the host has read it or has gone.
pub fn run(connection: &mut Connection, run: &Run, defaults: &Context) -> u8 {
    let oom_log = OomLog::from_now();
    let outcome = command::start(run, defaults).and_then(|command| {
        connection.send(&Reply::Done);
        Session { connection, command, unwritten: Vec::new(), has_input_ended: false }.follow(run)
    });
    let status = outcome.as_ref().map_or_else(|failure| failure.status, |&status| status);
    if let Some(line) = oom_log.last_kill().filter(|_| outcome.is_ok()) {
        connection.send(&Reply::OutOfMemory(line));
    }
    connection.send(&outcome.map_or_else(Reply::from, Reply::Exited));
    connection.wait_for_close();
    status
}

impl Session<'_> {
    /// Returns the command's exit status.
    fn follow(mut self, run: &Run) -> Outcome<u8> {
        let pid = self.command.pid;
        let exit = pidfd_open(pid, PidfdFlags::empty()).cannot("watch the command")?;
        let status = loop {
            let outputs =
                self.command.outputs.iter().flatten().filter(|_| self.connection.is_flushed());
            let input = self.command.input.iter().filter(|_| !self.unwritten.is_empty());
            let mut events: Vec<_> =
                outputs.chain([&exit]).map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
            events.extend(
                input.map(|fd| PollFd::new(fd, PollFlags::OUT)).chain(self.connection.interest()),
            );
            let _ = poll(&mut events, None);

            if self.connection.is_flushed() {
                self.forward_output(0);
                self.forward_output(1);
            }
            self.connection.transfer();
            self.forward_input(run);
            if !self.connection.is_open() && !run.is_main {
                self.signal(Signal::HUP.as_raw());
                return Ok(OWN_FAILURE);
            }
            if let Some((_, status)) =
                waitpid(Some(pid), WaitOptions::NOHANG).cannot("wait for the command")?
            {
                break status;
            }
        };
        for stream in [0, 1] {
            let mut left = MAX_LEFT_BYTES;
            while left > 0
                && let count @ 1.. = self.forward_output(stream)
            {
                left = left.saturating_sub(count);
                self.connection.flush();
            }
        }
        let status =
            status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
        Ok(status.and_then(|status| status.try_into().ok()).unwrap_or(OWN_FAILURE))
    }

    fn signal(&self, signal: i32) {
        signals::send_to_group(self.command.pid, signal);
    }

    /// Passes on one read of standard output or of standard error, and returns its size.
    fn forward_output(&mut self, stream: usize) -> usize {
        let Some(output) = &self.command.outputs[stream] else { return 0 };
        let mut data = Vec::with_capacity(CHUNK_BYTES);
        let outcome = read(output, spare_capacity(&mut data));
        match outcome {
            Err(Errno::AGAIN) => {}
            Ok(0) | Err(_) => self.command.outputs[stream] = None,
            Ok(_) if !self.connection.is_open() => io::write_to_console(&data),
            Ok(_) => self.connection.send(&[Reply::Output, Reply::Error][stream](data)),
        }
        outcome.unwrap_or(0)
    }

    fn forward_input(&mut self, run: &Run) {
        while let Some(input) = self.connection.next_input() {
            match input {
                Input::Data(data) => self.unwritten.extend(data),
                // Closing a terminal would hang it up.
                Input::End => self.has_input_ended = run.terminal.is_none(),
                Input::Signal(signal) => self.signal(signal),
                Input::Resize(size) => {
                    let _ =
                        self.command.input.as_ref().map(|terminal| command::resize(terminal, size));
                }
            }
        }
        if let Some(input) = self.command.input.as_ref().filter(|_| !self.unwritten.is_empty()) {
            match write(input, &self.unwritten) {
                Err(Errno::AGAIN) => {}
                // Nothing more is acknowledged, so the host stops reading its own input.
                Err(_) => self.unwritten.clear(),
                Ok(count) => {
                    self.unwritten.drain(..count);
                    self.connection.send(&Reply::Consumed(count));
                }
            }
        }
        if self.has_input_ended && self.unwritten.is_empty() {
            self.command.input = None;
        }
    }
}
