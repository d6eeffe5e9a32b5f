//! The first process of a guest that runs an image. It mounts the root, reaps orphans, and serves the host's
//! requests, each command in a process of its own.

#![no_std]
#![no_main]

extern crate alloc;

mod boot;
mod command;
mod connection;
mod disks;
mod failure;
mod identity;
mod io;
mod network;
mod oom;
mod process;
mod random;
mod runtime;
mod session;
mod signals;
mod trim;
mod users;
mod vsock;

use alloc::string::String;
use alloc::vec::Vec;

use ebb_init::{Context, Ended, Reply, Request, Run, Setup};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fd::OwnedFd;
use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitOptions, wait};
use rustix::system::{RebootCommand, reboot};

use crate::connection::Connection;
use crate::failure::{Explain, Outcome};
use crate::oom::OomLog;
use crate::random::Random;

/// How long each step of a shutdown may wait.
const STEP_SECONDS: i64 = 10;

/// The steps of the guest's life, in their order.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Step {
    Running,
    /// Processes have had `SIGTERM`, and are ending.
    Terminating,
    /// They have had `SIGKILL`. Until they are gone, they keep file systems busy.
    Killing,
    /// The disks are written out, and the host is to be told.
    Reporting,
    Finished,
}

struct Init {
    listener: OwnedFd,
    step: Step,
    /// Expires when the step has taken too long.
    timer: Option<OwnedFd>,
    /// `None` until the host has set the guest up.
    defaults: Option<Context>,
    /// The connection on which it last did that.
    host: Option<Connection>,
    /// The top folder of the scratch disk.
    scratch: OwnedFd,
    keeps_scratch: bool,
    /// The sessions whose end is the guest's.
    main_sessions: Vec<Pid>,
    /// The exit status of the first of those.
    status: Option<u8>,
    oom_log: OomLog,
    random: Random,
    reporting: trim::Reporting,
}

fn main() -> ! {
    if let Err(failure) = serve() {
        io::log(&failure.message);
    }
    let _ = reboot(RebootCommand::PowerOff);
    process::exit(1)
}

/// Returns when the guest is to power off.
fn serve() -> Outcome<()> {
    let signals = signals::open().cannot("watch signals")?;
    boot::load_modules();
    let listener = vsock::listen().cannot("listen on vsock, for which the kernel needs virtio_mmio and vmw_vsock_virtio_transport; give --modules")?;
    let scratch = boot::mount_root()?;
    let mut init = Init {
        listener,
        step: Step::Running,
        timer: None,
        defaults: None,
        host: None,
        scratch,
        keeps_scratch: false,
        main_sessions: Vec::new(),
        status: None,
        oom_log: OomLog::from_now(),
        random: Random::open()?,
        reporting: trim::Reporting::find(),
    };
    while init.step != Step::Finished {
        let watched = [&signals, &init.listener].into_iter().chain(&init.timer);
        let mut events: Vec<_> = watched.map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
        let _ = poll(&mut events, None);
        let [has_signal, has_caller, is_overdue] =
            [0, 1, 2].map(|index| events.get(index).is_some_and(|it| !it.revents().is_empty()));
        if is_overdue {
            init.enter(match init.step {
                Step::Terminating => Step::Killing,
                Step::Killing => Step::Reporting,
                _ => Step::Finished,
            });
        }
        if has_signal && signals::is_shutdown_request(&signals) {
            init.enter(Step::Terminating);
        }
        if has_caller && let Some((connection, request)) = Connection::accept(&init.listener) {
            init.answer(connection, request);
        }
        init.reap();
        if init.step == Step::Reporting {
            init.report();
        }
    }
    Ok(())
}

impl Init {
    /// Does nothing if the guest has got that far already.
    fn enter(&mut self, step: Step) {
        if step <= self.step {
            return;
        }
        self.step = step;
        match step {
            // Sessions block this signal, so each still reports how its command has ended.
            Step::Terminating => signals::send_to_all(Signal::TERM),
            Step::Killing => signals::send_to_all(Signal::KILL),
            Step::Reporting => disks::write_out(self.keeps_scratch.then_some(&self.scratch)),
            Step::Running | Step::Finished => {}
        }
        self.timer = io::timer(STEP_SECONDS).ok();
    }

    fn reap(&mut self) {
        loop {
            match wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) if self.main_sessions.contains(&pid) => {
                    if pid == self.main_sessions[0] && self.status.is_none() {
                        self.status = status.exit_status().and_then(|code| code.try_into().ok());
                    }
                    if self.step == Step::Running {
                        self.enter(Step::Killing);
                    }
                }
                Ok(Some(_)) => {}
                Err(Errno::CHILD) if self.step > Step::Running => {
                    return self.enter(Step::Reporting);
                }
                _ => return,
            }
        }
    }

    /// A clone may get here before its own host has connected. The report is then made again once that has.
    fn report(&mut self) {
        let is_done = self.host.take().is_some_and(|mut host| {
            let ended = Ended { status: self.status, out_of_memory: self.oom_log.last_kill() };
            host.send(&Reply::Ended(ended));
            host.is_answered()
        });
        if is_done || self.defaults.is_none() {
            self.enter(Step::Finished);
        }
    }

    fn answer(&mut self, mut connection: Connection, request: Request) {
        let is_set_up = matches!(request, Request::SetUp(_));
        let outcome = match request {
            Request::SetUp(setup) => self.set_up(&mut connection, setup),
            Request::ShutDown | Request::Kill => {
                connection.send(&Reply::Done);
                connection.flush();
                let is_gentle = matches!(request, Request::ShutDown);
                return self.enter(if is_gentle { Step::Terminating } else { Step::Killing });
            }
            _ if self.defaults.is_none() => return,
            _ if self.step > Step::Running => {
                Err(String::from("the guest is shutting down").into())
            }
            Request::Run(run) => self.run(&mut connection, &run),
            Request::Trim => {
                let trim = || {
                    self.reporting.trim(&mut connection);
                    0
                };
                process::spawn(&self.listener, trim).map(drop).cannot("start a process")
            }
        };
        if let Err(failure) = outcome {
            connection.send(&failure.into());
        }
        connection.flush();
        if is_set_up {
            self.host = Some(connection);
        }
    }

    fn set_up(&mut self, connection: &mut Connection, setup: Setup) -> Outcome<()> {
        self.keeps_scratch = setup.keeps_scratch;
        self.random.reseed(setup.seed)?;
        // A clone that was about to end has only its report left to make.
        if self.step < Step::Killing {
            identity::apply(&setup)?;
        }
        match setup.defaults {
            Some(defaults) => self.defaults = Some(defaults),
            None => self.reporting.report_single_pages(),
        }
        connection.send(&Reply::Done);
        if !self.main_sessions.is_empty() {
            connection.send(&Reply::HasCommand);
        }
        Ok(())
    }

    fn run(&mut self, connection: &mut Connection, run: &Run) -> Outcome<()> {
        let Some(defaults) = &self.defaults else { return Ok(()) };
        let session = process::spawn(&self.listener, || session::run(connection, run, defaults));
        self.main_sessions.extend(Some(session.cannot("start a process")?).filter(|_| run.is_main));
        Ok(())
    }
}
