//! A session: the process that runs one command, from its start to its exit status, and relays its
//! streams over a connection.

use alloc::vec::Vec;

use ebb_init::{CHUNK_BYTES, Context, Input, OWN_FAILURE, Reply, Run};
use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fd::OwnedFd;
use rustix::io::{Errno, read, write};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use rustix::system::{RebootCommand, reboot};

use crate::command::{self, Command};
use crate::connection::Connection;
use crate::failure::{Explain, Outcome};
use crate::oom::OomLog;
use crate::pid1::orphans::{Events, Orphans};
use crate::pid1::signals::from_keys;
use crate::pid1::{self, Place};
use crate::signals::{self, Received, Scope};
use crate::{io, procfs};

/// The most that is read from a stream after the command has exited, which is the limit on a pipe's
/// capacity. Reading to the end could take for ever, if the command has left a process behind that
/// keeps writing.
const MAX_DRAIN_BYTES: usize = 1 << 20;

/// Indices into [`Command::outputs`].
const STDOUT: usize = 0;
const STDERR: usize = 1;

/// What a session needs to know of the guest.
pub struct Settings<'a> {
    pub defaults: &'a Context,
    pub place: Place,
    /// The signal for the command when the init sends this session `SIGTERM`.
    pub stop_signal: i32,
}

struct Session<'a> {
    connection: &'a mut Connection,
    run: &'a Run,
    settings: &'a Settings<'a>,
    command: Command,
    /// Present if the command is PID 1.
    orphans: Option<Orphans>,
    /// The signal that PID 1 has been killed for, because the kernel would have dropped it.
    fatal_signal: Option<i32>,
    /// Input from the host that the command's standard input has had no room for yet.
    unwritten: Vec<u8>,
    has_input_ended: bool,
}

/// Runs the command, and calls `on_start` with its ID once it has started. Returns its exit status
/// once the host has read that or has hung up.
pub fn run(
    connection: &mut Connection,
    run: &Run,
    settings: &Settings<'_>,
    on_start: impl FnOnce(Pid),
) -> u8 {
    let oom_log = OomLog::from_now();
    let events = (settings.place == Place::First).then(Events::subscribe).flatten();
    let outcome = command::start(run, settings.defaults, settings.place).and_then(|command| {
        on_start(command.pid);
        connection.send(&Reply::Done);
        if run.is_detached {
            // The init adopts the command when this process exits.
            return Ok(Some(0));
        }
        let session = Session {
            connection,
            run,
            settings,
            orphans: events.map(|events| Orphans::new(events, command.pid)),
            command,
            fatal_signal: None,
            unwritten: Vec::new(),
            has_input_ended: false,
        };
        session.follow()
    });
    // The host learns from the guest's end why the connection has closed without a status.
    let Some(outcome) = outcome.transpose() else { return OWN_FAILURE };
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
    /// Relays the streams until the command exits. Returns its exit status, or `None` if it has not
    /// ended by itself, but with the guest or with its connection.
    fn follow(mut self) -> Outcome<Option<u8>> {
        let pid = self.command.pid;
        let received = signals::open().cannot("watch the command")?;
        let status = loop {
            if let Some((_, status)) =
                waitpid(Some(pid), WaitOptions::NOHANG).cannot("wait for the command")?
            {
                break status;
            }
            self.wait_for_work(&received);
            while let Some(signal) = signals::take(&received) {
                let signal = match signal {
                    Received::Shutdown { .. } if self.run.is_main => self.settings.stop_signal,
                    Received::Overdue => Signal::KILL.as_raw(),
                    _ => continue,
                };
                self.signal(Scope::Process, signal);
            }
            self.orphans.iter_mut().for_each(Orphans::update);
            if self.connection.is_flushed() {
                self.forward_output(STDOUT);
                self.forward_output(STDERR);
            }
            self.connection.transfer();
            self.forward_input();
            if !self.connection.is_open() && !self.run.is_main {
                self.signal(Scope::Group, Signal::HUP.as_raw());
                return Ok(None);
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
        let status = match status.terminating_signal() {
            Some(signal) => self.blame(signal).map(|signal| 128 + signal),
            None => status.exit_status(),
        };
        Ok(status.and_then(|status| status.try_into().ok()))
    }

    fn wait_for_work(&self, received: &OwnedFd) {
        // Output is read only once the earlier output has been sent, so that a slow host blocks the
        // command instead of filling the heap.
        let outputs =
            self.command.outputs.iter().flatten().filter(|_| self.connection.is_flushed());
        let readable =
            outputs.chain([received]).chain(self.orphans.iter().flat_map(Orphans::watched));
        let input = self.command.input.iter().filter(|_| !self.unwritten.is_empty());
        let mut events: Vec<_> = readable.map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
        events.extend(input.map(|fd| PollFd::new(fd, PollFlags::OUT)));
        events.extend(self.connection.interest());
        let _ = poll(&mut events, None);
    }

    /// The signal to report for a command that `signal` has ended, or `None` if the command has
    /// only ended with the guest.
    fn blame(&self, signal: i32) -> Option<i32> {
        match (self.settings.place, Signal::from_named_raw(signal)) {
            (Place::First, Some(Signal::KILL)) => self.fatal_signal.or(Some(signal)),
            // PID 1 ends with these two signals only when a process of its namespace has called
            // `reboot`, which was meant for the machine.
            (Place::First, Some(Signal::INT)) => reboot(RebootCommand::PowerOff).ok().and(None),
            (Place::First, Some(Signal::HUP)) => reboot(RebootCommand::Restart).ok().and(None),
            (Place::Beside(leader), Some(Signal::KILL)) if procfs::is_exiting(leader) => {
                // The exit of a main session ends the guest, which must wait for the status of PID 1.
                if self.run.is_main {
                    loop {
                        let _ = poll(&mut [], None);
                    }
                }
                None
            }
            _ => Some(signal),
        }
    }

    fn signal(&mut self, scope: Scope, signal: i32) {
        self.kill_if_fatal(signal);
        signals::send(self.command.pid, scope, signal);
    }

    /// Gives a signal for PID 1 the effect that it has on any other process. Call this before the
    /// signal is sent, since a handler may remove itself.
    fn kill_if_fatal(&mut self, signal: i32) {
        if self.settings.place == Place::First && pid1::signals::is_fatal(self.command.pid, signal)
        {
            self.fatal_signal.get_or_insert(signal);
            let _ = kill_process(self.command.pid, Signal::KILL);
        }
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

    fn terminal(&self) -> Option<&OwnedFd> {
        self.command.input.as_ref().filter(|_| self.run.terminal.is_some())
    }

    /// Acts on the host's messages, and writes as much input as the command has room for.
    fn forward_input(&mut self) {
        while let Some(input) = self.connection.next_input() {
            match input {
                Input::Data(data) => {
                    if let Some(terminal) = self.terminal()
                        && let Some(signal) = from_keys(terminal, &data, self.command.pid)
                    {
                        self.kill_if_fatal(signal);
                    }
                    self.unwritten.extend(data);
                }
                // Closing a terminal would hang it up. The first Ctrl-D ends any unfinished line,
                // and the second then ends the input.
                Input::End if self.run.terminal.is_some() => self.unwritten.extend(b"\x04\x04"),
                Input::End => self.has_input_ended = true,
                Input::Signal(signal) if self.run.is_main && signal == Signal::TERM.as_raw() => {
                    self.signal(Scope::Process, signal);
                }
                Input::Signal(signal) => self.signal(Scope::Group, signal),
                Input::Item(_) | Input::Written(_) => {}
                Input::Resize(size) => {
                    if let Some(terminal) = self.terminal() {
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
