//! The first process of a guest that runs an image. It mounts the root, reaps orphans, and serves the host's
//! requests, each command in a process of its own.

#![no_std]
#![no_main]

extern crate alloc;

mod boot;
mod command;
mod connection;
mod failure;
mod identity;
mod runtime;
mod session;
mod system;
mod trim;
mod users;

use alloc::vec::Vec;

use ebb_init::{Context, Reply, Request};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fd::OwnedFd;
use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitOptions, wait};
use rustix::system::{RebootCommand, reboot};

use crate::connection::Connection;
use crate::failure::{Explain, Outcome};

/// How long processes get to end by themselves when the guest is stopped.
const STOP_TIMEOUT_MS: u32 = 10_000;
const STOP_POLL_MS: u32 = 20;

struct Init {
    /// `None` until the host has set the guest up.
    defaults: Option<Context>,
    /// The sessions whose end is the guest's.
    main_sessions: Vec<Pid>,
    reporting: trim::Reporting,
}

fn main() -> ! {
    if let Err(failure) = serve() {
        system::log(&failure.message);
    }
    system::signal_all(Signal::KILL);
    rustix::fs::sync();
    let _ = reboot(RebootCommand::PowerOff);
    system::exit(1)
}

/// Returns when the guest is to power off.
fn serve() -> Outcome<()> {
    let signals = system::take_signals().cannot("watch signals")?;
    boot::load_modules();
    let listener = system::listen().cannot("listen on vsock, for which the kernel needs virtio_mmio and vmw_vsock_virtio_transport; give --modules")?;
    boot::mount_root()?;
    let mut init =
        Init { defaults: None, main_sessions: Vec::new(), reporting: trim::Reporting::find() };
    loop {
        let mut events = [&signals, &listener].map(|fd| PollFd::new(fd, PollFlags::IN));
        let _ = poll(&mut events, None);
        let [has_signal, has_caller] = events.map(|event| !event.revents().is_empty());
        if has_signal && !system::is_from_child(&signals) {
            break;
        }
        if reap().any(|pid| init.main_sessions.contains(&pid)) {
            return Ok(());
        }
        if has_caller && let Some((connection, request)) = Connection::accept(&listener) {
            if let Request::ShutDown = request {
                break;
            }
            init.answer(connection, request, &listener);
        }
    }
    drop(listener);
    stop_gently();
    Ok(())
}

impl Init {
    fn answer(&mut self, mut connection: Connection, request: Request, listener: &OwnedFd) {
        let outcome = match (request, &self.defaults) {
            (Request::SetUp(setup), _) => {
                let outcome = identity::apply(&setup).map(|()| connection.send(&Reply::Done));
                match setup.defaults {
                    Some(defaults) => self.defaults = Some(defaults),
                    None => self.reporting.report_single_pages(),
                }
                outcome
            }
            (Request::Run(run), Some(defaults)) => {
                let session =
                    system::spawn(listener, || session::run(&mut connection, &run, defaults));
                session
                    .map(|pid| self.main_sessions.extend(run.is_main.then_some(pid)))
                    .cannot("start a process")
            }
            (Request::Trim, Some(_)) => {
                system::spawn(listener, || self.reporting.trim(&mut connection))
                    .map(drop)
                    .cannot("start a process")
            }
            _ => Ok(()),
        };
        if let Err(failure) = outcome {
            connection.send(&failure.into());
        }
        connection.flush();
    }
}

fn reap() -> impl Iterator<Item = Pid> {
    core::iter::from_fn(|| Some(wait(WaitOptions::NOHANG).ok()??.0))
}

/// Sessions block the signal, so each still reports how its command has ended.
fn stop_gently() {
    system::signal_all(Signal::TERM);
    for _ in 0..STOP_TIMEOUT_MS / STOP_POLL_MS {
        reap().for_each(drop);
        if matches!(wait(WaitOptions::NOHANG), Err(Errno::CHILD)) {
            return;
        }
        system::sleep_ms(STOP_POLL_MS);
    }
}
