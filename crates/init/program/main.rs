//! The first process of a guest that runs an image. It mounts the root, and serves the host's
//! requests. Each command gets a session: a child process that starts the command and relays its
//! streams. The commands are in a PID namespace of their own, and see neither the init nor a session.

#![no_std]
#![no_main]

extern crate alloc;

mod boot;
mod command;
mod connection;
mod copy;
mod disks;
mod drop_behind;
mod failure;
mod hotplug;
mod identity;
mod io;
mod mac;
mod modules;
mod mounting;
mod network;
mod oom;
mod pid1;
mod pod;
mod process;
mod procfs;
mod random;
mod relay;
mod root;
mod runtime;
mod session;
mod signals;
mod streams;
mod trim;
mod users;
mod volumes;
mod vsock;

use alloc::string::String;
use alloc::vec::Vec;
use core::time::Duration;

use ebb_init::{Context, DEFAULT_GRACE, Ended, Reply, Request, Run, Setup};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fd::OwnedFd;
use rustix::io::{Errno, read};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, wait};
use rustix::system::{RebootCommand, reboot};

use crate::connection::Connection;
use crate::drop_behind::DropBehind;
use crate::failure::{Explain, Outcome};
use crate::identity::Identity;
use crate::oom::OomLog;
use crate::pid1::Place;
use crate::random::Random;
use crate::signals::Received;

/// How long each step of a shutdown may wait, apart from the one in which the job ends.
const STEP_TIMEOUT: Duration = Duration::from_secs(10);

/// The steps of the guest's life, in their order.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Step {
    Running,
    /// The job has been asked to end, and the init is waiting for that.
    Terminating,
    /// The job has been killed for taking too long, and its sessions are reporting that.
    Overdue,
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
    /// The root of the scratch disk, which the first set-up mounts.
    scratch: Option<OwnedFd>,
    /// Whether the scratch disk outlives the guest.
    keeps_scratch: bool,
    /// Whether the guest runs the containers of a pod, and no commands of its own.
    is_pod: bool,
    identity: Identity,
    /// PID 1 of the job's namespace, once a command has started.
    leader: Option<Pid>,
    /// Whether other commands must wait for a main command, which is to be the leader.
    expects_command: bool,
    stop_signal: i32,
    /// The sessions of main commands. The guest ends when any of them exits.
    main_sessions: Vec<Pid>,
    /// How many of those the guest was saved with, if it is a clone.
    saved_sessions: usize,
    /// The exit status of the first main session, or of a saved one that has exited before it.
    main_status: Option<u8>,
    oom_log: OomLog,
    random: Random,
    page_reporting: trim::PageReporting,
    drop_behind: Option<DropBehind>,
}

fn main(arguments: &[&[u8]]) -> ! {
    if arguments.first().is_some_and(|name| name.ends_with(b"modprobe")) {
        process::exit(modules::modprobe(arguments.get(1..).unwrap_or_default()))
    }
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
    boot::mount_all()?;
    let mut init = Init {
        listener,
        step: Step::Running,
        timer: None,
        defaults: None,
        host: None,
        scratch: None,
        keeps_scratch: false,
        is_pod: false,
        identity: Identity::default(),
        leader: None,
        expects_command: false,
        stop_signal: Signal::TERM.as_raw(),
        main_sessions: Vec::new(),
        saved_sessions: 0,
        main_status: None,
        oom_log: OomLog::from_now(),
        random: Random::open()?,
        page_reporting: trim::PageReporting::find(),
        drop_behind: None,
    };
    while init.step != Step::Finished {
        let watched = [&signals, &init.listener].into_iter().chain(&init.timer);
        let mut events: Vec<_> = watched.map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
        let has_timer = init.timer.is_some();
        events.extend(init.drop_behind.as_ref().and_then(DropBehind::interest));
        let _ = poll(&mut events, None);
        let [has_signal, has_connection, has_timed_out] = [0, 1, 2]
            .map(|index| events.get(index).is_some_and(|event| !event.revents().is_empty()));
        init.drop_behind = init.drop_behind.take().and_then(DropBehind::serve);
        if has_timer && has_timed_out {
            init.advance_to(match init.step {
                Step::Terminating => Step::Overdue,
                Step::Overdue => Step::Killing,
                Step::Killing => Step::Reporting,
                _ => Step::Finished,
            });
        }
        if has_signal && let Some(Received::Shutdown { .. }) = signals::take(&signals) {
            init.stop(DEFAULT_GRACE);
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
            Step::Overdue => self.signal_job(Signal::ALARM, Signal::KILL),
            Step::Killing => signals::send_to_all(Signal::KILL),
            Step::Reporting => {
                network::wait_for_unsent_data();
                disks::write_out(self.scratch.as_ref().filter(|_| self.keeps_scratch));
            }
            Step::Running | Step::Terminating | Step::Finished => {}
        }
        self.timer = io::timer(STEP_TIMEOUT).ok();
    }

    /// Asks the job to end, and gives it `grace` to do that.
    fn stop(&mut self, grace: Duration) {
        if self.step > Step::Running {
            return;
        }
        self.step = Step::Terminating;
        self.timer = io::timer(grace).ok();
        self.signal_job(Signal::TERM, Signal::TERM);
    }

    /// Signals the newest main session, which in a clone is that of the clone's own command. Without
    /// one the leader is the idle process, which stands for every process. A pod has neither.
    fn signal_job(&self, for_session: Signal, for_idle: Signal) {
        if self.is_pod {
            return signals::send_to_all(for_idle);
        }
        let _ = match self.main_sessions.last() {
            Some(&session) => Some(kill_process(session, for_session)),
            None => self.leader.map(|idle| kill_process(idle, for_idle)),
        };
    }

    /// Reaps every child that has exited. A shutdown moves on to its report once no child is left.
    fn reap(&mut self) {
        loop {
            match wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) if self.main_sessions.contains(&pid) => {
                    let is_reported =
                        self.main_sessions[..self.saved_sessions.max(1)].contains(&pid);
                    if is_reported && self.main_status.is_none() {
                        self.main_status =
                            status.exit_status().and_then(|code| code.try_into().ok());
                    }
                    self.advance_to(Step::Killing);
                }
                // The idle process has exited, and with it every command. The sessions of
                // `ebb exec` get time to report how theirs have ended.
                Ok(Some((pid, _))) if Some(pid) == self.leader => {
                    self.leader = None;
                    let has_main = !self.main_sessions.is_empty();
                    self.advance_to(if has_main { Step::Killing } else { Step::Overdue });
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
            Request::SetUp(setup) => self.set_up(&mut connection, *setup),
            Request::ShutDown | Request::Stop(_) | Request::Kill => {
                connection.send(&Reply::Done);
                connection.flush();
                return match request {
                    Request::Stop(grace) => self.stop(grace),
                    Request::ShutDown => self.stop(DEFAULT_GRACE),
                    _ => self.advance_to(Step::Killing),
                };
            }
            Request::HasSignal(thread) if signals::is_interrupted(thread.cast_signed()) => {
                connection.send(&Reply::Done);
                Ok(())
            }
            Request::HasSignal(_) => Err(String::from("the thread has no signal").into()),
            Request::BecomeTemplate if self.scratch.is_none() => {
                self.page_reporting.report_single_pages();
                connection.send(&Reply::Done);
                connection.send(&Reply::KernelText(boot::kernel_text()));
                Ok(())
            }
            Request::BecomeTemplate => Err(String::from("the guest has a job").into()),
            // The guest is not ready yet, so the init hangs up, and the host tries again.
            _ if self.defaults.is_none() => return,
            _ if self.step > Step::Running => {
                Err(String::from("the guest is shutting down").into())
            }
            Request::Pod(request) => match self.scratch.as_ref().filter(|_| self.is_pod) {
                Some(scratch) => pod::handle(request, &mut connection, &self.listener, scratch),
                None => Err(String::from("the guest is not that of a pod").into()),
            },
            Request::Run(_) | Request::CopyOut(_) | Request::CopyIn { .. } if self.is_pod => {
                let message =
                    "the guest runs the containers of a pod; reach those with kubectl or ctr";
                Err(String::from(message).into())
            }
            Request::Run(run) if self.expects_command && !run.is_main => return,
            Request::Run(run) => self.run(&mut connection, &run),
            Request::Trim => self.spawn(|| {
                self.page_reporting.trim(&mut connection);
                0
            }),
            Request::DropBehind => {
                // The last one must restore the guest's settings before this one reads them.
                self.drop_behind = None;
                self.drop_behind = Some(DropBehind::start(connection));
                return;
            }
            Request::CopyOut(source) => {
                self.spawn(|| copy::serve(&mut connection, |host| copy::send(host, &source)))
            }
            Request::CopyIn { destination, name } => self.spawn(|| {
                copy::serve(&mut connection, |host| {
                    copy::receive(host, &destination, name.as_deref())
                })
            }),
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
        self.saved_sessions = self.main_sessions.len();
        self.random.reseed(setup.seed)?;
        // The clock is set before any file is made.
        identity::set_clock(&setup)?;
        setup.devices.iter().try_for_each(hotplug::apply)?;
        let has_booted = self.scratch.is_none() && setup.devices.is_none();
        self.is_pod = setup.pod.is_some();
        let scratch = self.scratch.take().map_or_else(|| root::enter(self.is_pod), Ok)?;
        let scratch = self.scratch.insert(scratch);
        match &setup.pod {
            Some(network) => pod::set_up(network)?,
            None if self.step < Step::Killing => self.identity.apply(&setup)?,
            // A clone that was saved while it was ending needs no identity, since it only has its
            // report left to send.
            None => {}
        }
        // An image with a file at `/lib` can still run its job.
        if let Some(Err(failure)) = setup.modules_disk.map(modules::mount) {
            io::log(&failure.message);
        }
        if let Some(defaults) = &setup.defaults {
            volumes::mount_all(&setup.volumes, &defaults.user, scratch)?;
        }
        self.expects_command = setup.has_command && self.leader.is_none();
        self.stop_signal = setup.stop_signal.unwrap_or(self.stop_signal);
        match setup.defaults {
            Some(defaults) => self.defaults = Some(defaults),
            None => self.page_reporting.report_single_pages(),
        }
        connection.send(&Reply::Done);
        if has_booted {
            connection.send(&Reply::KernelText(boot::kernel_text()));
        } else if !self.main_sessions.is_empty() {
            connection.send(&Reply::HasCommand);
        }
        Ok(())
    }

    fn spawn(&self, work: impl FnOnce() -> u8) -> Outcome<()> {
        process::spawn(&self.listener, work).map(drop).cannot("start a process")
    }

    fn run(&mut self, connection: &mut Connection, run: &Run) -> Outcome<()> {
        let Some(defaults) = &self.defaults else { return Ok(()) };
        if self.leader.is_none() && (!run.is_main || run.is_below_init) {
            self.expects_command = false;
            self.leader = Some(pid1::idle::start().cannot("start the job's first process")?);
        }
        let place = self.leader.map_or(Place::First, Place::Beside);
        let settings = session::Settings { defaults, place, stop_signal: self.stop_signal };
        // A session that starts the leader writes that process's ID to this pipe, or else closes it.
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC).cannot("open a pipe")?;
        let report = move |pid: Pid| {
            let _ = io::write_all(writer, &pid.as_raw_pid().to_ne_bytes());
        };
        let session =
            process::spawn(&self.listener, || session::run(connection, run, &settings, report));
        let session = session.cannot("start a process")?;
        if run.is_main {
            self.main_sessions.push(session);
        }
        let mut pid = [0; 4];
        if place == Place::First && read(reader, &mut pid) == Ok(pid.len()) {
            self.leader = Pid::from_raw(i32::from_ne_bytes(pid));
            self.expects_command = false;
        }
        Ok(())
    }
}
