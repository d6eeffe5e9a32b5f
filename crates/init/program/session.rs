//! A session: the process that runs one command, from its start to its exit status, and relays its
//! streams over a connection.

use ebb_init::{Context, Input, OWN_FAILURE, Reply, Run};
use rustix::event::poll;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use rustix::system::{RebootCommand, reboot};

use crate::command;
use crate::connection::Connection;
use crate::failure::{Explain, Outcome};
use crate::oom::OomLog;
use crate::pid1::orphans::{Events, Orphans};
use crate::pid1::signals::from_keys;
use crate::pid1::{self, Place};
use crate::procfs;
use crate::relay::Relay;
use crate::signals::{self, Received, Scope};

/// What a session needs to know of the guest.
pub struct Settings<'a> {
    pub defaults: &'a Context,
    pub place: Place,
    /// The signal for the command when the init sends this session `SIGTERM`.
    pub stop_signal: i32,
}

struct Session<'a> {
    relay: Relay<'a>,
    run: &'a Run,
    settings: &'a Settings<'a>,
    pid: Pid,
    /// Present if the command is PID 1.
    orphans: Option<Orphans>,
    /// The signal that PID 1 has been killed for, because the kernel would have dropped it.
    fatal_signal: Option<i32>,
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
            relay: Relay::new(connection, command.ends, run.terminal.is_some(), None),
            run,
            settings,
            orphans: events.map(|events| Orphans::new(events, command.pid)),
            pid: command.pid,
            fatal_signal: None,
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
        let pid = self.pid;
        let received = signals::open().cannot("watch the command")?;
        let status = loop {
            if let Some((_, status)) =
                waitpid(Some(pid), WaitOptions::NOHANG).cannot("wait for the command")?
            {
                break status;
            }
            self.relay.wait(self.orphans.iter().flat_map(Orphans::watched).chain([&received]));
            while let Some(signal) = signals::take(&received) {
                let signal = match signal {
                    Received::Shutdown { .. } if self.run.is_main => self.settings.stop_signal,
                    Received::Overdue => Signal::KILL.as_raw(),
                    _ => continue,
                };
                self.signal(Scope::Process, signal);
            }
            self.orphans.iter_mut().for_each(Orphans::update);
            self.relay.transfer();
            self.forward_input();
            if !self.relay.connection.is_open() && !self.run.is_main {
                self.signal(Scope::Group, Signal::HUP.as_raw());
                return Ok(None);
            }
        };
        self.relay.drain();
        let status = match status.terminating_signal() {
            Some(signal) => self.blame(signal).map(|signal| 128 + signal),
            None => status.exit_status(),
        };
        Ok(status.and_then(|status| status.try_into().ok()))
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
        signals::send(self.pid, scope, signal);
    }

    /// Gives a signal for PID 1 the effect that it has on any other process. Call this before the
    /// signal is sent, since a handler may remove itself.
    fn kill_if_fatal(&mut self, signal: i32) {
        if self.settings.place == Place::First && pid1::signals::is_fatal(self.pid, signal) {
            self.fatal_signal.get_or_insert(signal);
            let _ = kill_process(self.pid, Signal::KILL);
        }
    }

    /// Acts on the host's messages, and writes as much input as the command has room for.
    fn forward_input(&mut self) {
        while let Some(input) = self.relay.connection.next_input() {
            if let Input::Data(data) = &input
                && let Some(terminal) = self.relay.terminal()
                && let Some(signal) = from_keys(terminal, data, self.pid)
            {
                self.kill_if_fatal(signal);
            }
            match input {
                Input::Signal(signal) if self.run.is_main && signal == Signal::TERM.as_raw() => {
                    self.signal(Scope::Process, signal);
                }
                Input::Signal(signal) => self.signal(Scope::Group, signal),
                input => self.relay.accept(input),
            }
        }
        self.relay.write_input();
    }
}
