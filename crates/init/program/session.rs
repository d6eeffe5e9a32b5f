//! A session: the process that runs one command, from its start to its exit status, and relays its
//! streams over a connection.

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

/// The most that is read from a stream after the command has exited, which is the limit on a pipe's
/// capacity. Reading to the end could take for ever, if the command has left a process behind that
/// keeps writing.
const MAX_DRAIN_BYTES: usize = 1 << 20;

/// Indices into [`Command::outputs`].
const STDOUT: usize = 0;
const STDERR: usize = 1;

struct Session<'a> {
    connection: &'a mut Connection,
    command: Command,
    /// Input from the host that the command's standard input has had no room for yet.
    unwritten: Vec<u8>,
    has_input_ended: bool,
}

/// Runs the command. Returns its exit status once the host has read that or has hung up.
pub fn run(connection: &mut Connection, run: &Run, defaults: &Context) -> u8 {
    let oom_log = OomLog::from_now();
    let outcome = command::start(run, defaults).and_then(|command| {
        connection.send(&Reply::Done);
        Session { connection, command, unwritten: Vec::new(), has_input_ended: false }.follow(run)
    });
    let status = match &outcome {
        Ok(status) => *status,
        Err(failure) => failure.status,
    };
    if let Some(line) = oom_log.last_kill().filter(|_| outcome.is_ok()) {
        connection.send(&Reply::OutOfMemory(line));
    }
    connection.send(&outcome.map_or_else(Reply::from, Reply::Exited));
    connection.wait_for_close();
    status
}

impl Session<'_> {
    /// Relays the streams until the command exits, and returns its exit status.
    fn follow(mut self, run: &Run) -> Outcome<u8> {
        let pid = self.command.pid;
        let exit = pidfd_open(pid, PidfdFlags::empty()).cannot("watch the command")?;
        let status = loop {
            // Output is read only once the earlier output has been sent, so that a slow host blocks
            // the command instead of filling the heap.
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
                self.forward_output(STDOUT);
                self.forward_output(STDERR);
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
        for stream in [STDOUT, STDERR] {
            let mut left = MAX_DRAIN_BYTES;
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
            Ok(_) if stream == STDOUT => self.connection.send(&Reply::Output(data)),
            Ok(_) => self.connection.send(&Reply::Error(data)),
        }
        outcome.unwrap_or(0)
    }

    /// Acts on the host's messages, and writes as much input as the command has room for.
    fn forward_input(&mut self, run: &Run) {
        while let Some(input) = self.connection.next_input() {
            match input {
                Input::Data(data) => self.unwritten.extend(data),
                // The end of input is ignored on a terminal, since closing that would hang it up.
                Input::End => self.has_input_ended = run.terminal.is_none(),
                Input::Signal(signal) => self.signal(signal),
                Input::Resize(size) => {
                    if let Some(terminal) = &self.command.input {
                        let _ = command::resize(terminal, size);
                    }
                }
            }
        }
        if let Some(input) = self.command.input.as_ref().filter(|_| !self.unwritten.is_empty()) {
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
            self.command.input = None;
        }
    }
}
