//! The session of a container's process. As under runc, a signal goes to that process alone, and
//! has only the effect that the kernel gives it.

use alloc::string::String;

use ebb_init::pod::{Number, OUTPUT_WINDOW};
use ebb_init::{Input, Reply};
use rustix::process::{Signal, WaitOptions, waitpid};

use super::LeaderFile;
use super::cgroup::Cgroup;
use super::launch::Launch;
use crate::command::Command;
use crate::connection::Connection;
use crate::failure::{Explain, Outcome};
use crate::relay::Relay;
use crate::signals::{self, Scope};

/// Starts the process, and relays its streams until it has exited.
pub fn run(connection: &mut Connection, number: Number, launch: Launch<'_>) -> Outcome<()> {
    let received = signals::open().cannot("watch the process")?;
    let Command { pid, ends } = launch.start(number)?;
    let leader = matches!(launch, Launch::First(_)).then(|| LeaderFile::of(number));
    leader.iter().try_for_each(|file| file.write(pid))?;
    connection.send(&Reply::Done);

    let has_terminal = launch.process().terminal.is_some();
    let mut relay = Relay::new(connection, ends, has_terminal, Some(OUTPUT_WINDOW));
    let status = loop {
        if let Some((_, status)) =
            waitpid(Some(pid), WaitOptions::NOHANG).cannot("wait for the process")?
        {
            break status;
        }
        relay.wait([&received].into_iter());
        while signals::take(&received).is_some() {}
        relay.transfer();
        while let Some(input) = relay.connection.next_input() {
            match input {
                Input::Signal(signal) => signals::send(pid, Scope::Process, signal),
                input => relay.accept(input),
            }
        }
        relay.write_input();
        if !relay.connection.is_open() {
            signals::send(pid, Scope::Process, Signal::KILL.as_raw());
        }
    };

    if let Some(leader) = leader {
        leader.remove();
        // In a PID namespace that it shares, the container's other processes do not end with the first.
        let cgroup = Cgroup::of(number);
        cgroup.kill_all();
        if cgroup.has_had_oom_kill() {
            relay.connection.send(&Reply::OutOfMemory(String::new()));
        }
    }
    relay.drain();
    let status = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
    connection
        .send(&Reply::Exited(status.and_then(|code| code.try_into().ok()).unwrap_or(u8::MAX)));
    Ok(())
}
