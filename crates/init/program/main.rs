//! The first process of a guest that runs an image. It mounts the root, reaps orphans, and serves
//! the host's requests. Each command gets a session: a child process that starts the command and
//! relays its streams.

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
    /// Every process has been sent `SIGTERM`, and the init is waiting for them to exit.
    Terminating,
    /// Every process has been sent `SIGKILL`. The init waits for them, because they keep file
    /// systems busy until they are gone.
    Killing,
    /// The disks have been written out, and the host has yet to acknowledge [`Reply::Ended`].
    Reporting,
    Finished,
}

struct Init {
    listener: OwnedFd,
    step: Step,
    /// Expires when the step has taken too long.
    timer: Option<OwnedFd>,
    /// The default context of commands, or `None` until the host has set the guest up.
    defaults: Option<Context>,
    /// The connection of the latest set-up, on which the init reports how the guest has ended.
    host: Option<Connection>,
    /// The root of the scratch disk.
    scratch: OwnedFd,
    /// Whether the scratch disk outlives the guest.
    keeps_scratch: bool,
    /// The sessions of main commands. The guest ends when any of them exits.
    main_sessions: Vec<Pid>,
    /// The exit status of the first main session, once it has exited.
    main_status: Option<u8>,
    oom_log: OomLog,
    random: Random,
    page_reporting: trim::PageReporting,
}

fn main() -> ! {
    if let Err(failure) = serve() {
        io::log(&failure.message);
    }
    let _ = reboot(RebootCommand::PowerOff);
    process::exit(1)
}

/// Boots the guest and runs the event loop. Returns when the guest is to power off.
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
        main_status: None,
        oom_log: OomLog::from_now(),
        random: Random::open()?,
        page_reporting: trim::PageReporting::find(),
    };
    while init.step != Step::Finished {
        let watched = [&signals, &init.listener].into_iter().chain(&init.timer);
        let mut events: Vec<_> = watched.map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
        let _ = poll(&mut events, None);
        let [has_signal, has_connection, has_timed_out] = [0, 1, 2]
            .map(|index| events.get(index).is_some_and(|event| !event.revents().is_empty()));
        if has_timed_out {
            init.advance_to(match init.step {
                Step::Terminating => Step::Killing,
                Step::Killing => Step::Reporting,
                _ => Step::Finished,
            });
        }
        if has_signal && signals::is_shutdown_request(&signals) {
            init.advance_to(Step::Terminating);
        }
        if has_connection && let Some((connection, request)) = Connection::accept(&init.listener) {
            init.handle_request(connection, request);
        }
        init.reap();
        if init.step == Step::Reporting {
            init.report_ending();
        }
    }
    Ok(())
}

impl Init {
    /// Advances to `step` and restarts the timer, unless the guest has got that far already.
    fn advance_to(&mut self, step: Step) {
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

    /// Reaps every child that has exited. The exit of a main session starts the shutdown, and a
    /// shutdown moves on to its report once no child is left.
    fn reap(&mut self) {
        loop {
            match wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) if self.main_sessions.contains(&pid) => {
                    if pid == self.main_sessions[0] && self.main_status.is_none() {
                        self.main_status =
                            status.exit_status().and_then(|code| code.try_into().ok());
                    }
                    if self.step == Step::Running {
                        self.advance_to(Step::Killing);
                    }
                }
                Ok(Some(_)) => {}
                Err(Errno::CHILD) if self.step > Step::Running => {
                    return self.advance_to(Step::Reporting);
                }
                _ => return,
            }
        }
    }

    /// Tells the host how the guest has ended. A clone may get here before its new host has
    /// connected, so an unanswered report is repeated after the next set-up.
    fn report_ending(&mut self) {
        let is_done = self.host.take().is_some_and(|mut host| {
            let ended = Ended { status: self.main_status, out_of_memory: self.oom_log.last_kill() };
            host.send(&Reply::Ended(ended));
            host.wait_for_answer()
        });
        if is_done || self.defaults.is_none() {
            self.advance_to(Step::Finished);
        }
    }

    fn handle_request(&mut self, mut connection: Connection, request: Request) {
        let is_setup_request = matches!(request, Request::SetUp(_));
        let outcome = match request {
            Request::SetUp(setup) => self.set_up(&mut connection, setup),
            Request::ShutDown | Request::Kill => {
                connection.send(&Reply::Done);
                connection.flush();
                let is_graceful = matches!(request, Request::ShutDown);
                return self.advance_to(if is_graceful {
                    Step::Terminating
                } else {
                    Step::Killing
                });
            }
            // The guest has not been set up yet, so the init hangs up.
            _ if self.defaults.is_none() => return,
            _ if self.step > Step::Running => {
                Err(String::from("the guest is shutting down").into())
            }
            Request::Run(run) => self.run(&mut connection, &run),
            Request::Trim => {
                let trim = || {
                    self.page_reporting.trim(&mut connection);
                    0
                };
                process::spawn(&self.listener, trim).map(drop).cannot("start a process")
            }
        };
        if let Err(failure) = outcome {
            connection.send(&failure.into());
        }
        connection.flush();
        if is_setup_request {
            self.host = Some(connection);
        }
    }

    fn set_up(&mut self, connection: &mut Connection, setup: Setup) -> Outcome<()> {
        self.keeps_scratch = setup.keeps_scratch;
        self.random.reseed(setup.seed)?;
        // A clone that was saved while it was ending needs no identity, since it only has its
        // report left to send.
        if self.step < Step::Killing {
            identity::apply(&setup)?;
        }
        match setup.defaults {
            Some(defaults) => self.defaults = Some(defaults),
            None => self.page_reporting.report_single_pages(),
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
        let session = session.cannot("start a process")?;
        if run.is_main {
            self.main_sessions.push(session);
        }
        Ok(())
    }
}
