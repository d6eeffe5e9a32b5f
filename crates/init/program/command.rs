//! Starting a command, with its user and its environment.

use alloc::collections::BTreeMap;
use alloc::string::String;
use alloc::vec::Vec;
use alloc::{format, vec};
use core::convert::Infallible;

use ebb_init::tree::quoted;
use ebb_init::{CANNOT_RUN, Context, MAX_MESSAGE_BYTES, NOT_FOUND, Reply, Run, decode, encode};
use rustix::buffer::spare_capacity;
use rustix::fd::OwnedFd;
use rustix::fs::stat;
use rustix::io::{Errno, read};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Pid, chdir};
use rustix::system::uname;
use rustix::thread::{set_thread_gid, set_thread_groups, set_thread_uid};

use crate::failure::{Explain, Failure, Outcome, describe};
use crate::pid1::{self, Place};
use crate::streams::{Kind, SessionEnds, Streams};
use crate::users::User;
use crate::{io, process, signals};

const DEFAULT_PATH: &[u8] = b"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// A command that is running.
pub struct Command {
    pub pid: Pid,
    pub ends: SessionEnds,
}

/// The pipe to which a child writes why it has failed, and which a successful exec closes.
pub struct FailureReport {
    reader: OwnedFd,
    writer: OwnedFd,
}

impl FailureReport {
    pub fn open() -> Outcome<Self> {
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC).cannot("open a pipe")?;
        Ok(Self { reader, writer })
    }

    /// Ends the child.
    pub fn exit_with(self, failure: Failure) -> ! {
        let _ = io::write_all(&self.writer, &encode(&Reply::from(failure)));
        process::exit(1)
    }

    /// Waits in the parent until the exec has succeeded or failed.
    pub fn wait(self) -> Outcome<()> {
        drop(self.writer);
        let mut report = Vec::with_capacity(MAX_MESSAGE_BYTES);
        while let Ok(1..) = read(&self.reader, spare_capacity(&mut report)) {}
        match decode(&mut report, MAX_MESSAGE_BYTES) {
            Ok(Some(Reply::Failed { status, message })) => Err(Failure { status, message }),
            _ => Ok(()),
        }
    }
}

/// Forks and executes the command. Returns once the exec has succeeded or failed.
pub fn start(run: &Run, defaults: &Context, place: Place) -> Outcome<Command> {
    let user =
        User::find(if run.context.user.is_empty() { &defaults.user } else { &run.context.user })?;
    let kind = match run.terminal {
        _ if run.is_detached => Kind::Null,
        Some(size) => Kind::Terminal { size, takes_errors: run.has_error_on_terminal },
        None => Kind::Pipes,
    };
    let streams = Streams::open(kind, user.uid).cannot("open the command's streams")?;
    let report = FailureReport::open()?;
    let Some(pid) = pid1::fork(place).cannot("start a process")? else {
        let mounted = if place == Place::First { pid1::mount_proc() } else { Ok(()) };
        let Err(failure) = mounted
            .cannot("mount /proc")
            .and_then(|()| become_command(run, defaults, &user, &streams));
        report.exit_with(failure)
    };
    report.wait()?;
    Ok(Command { pid, ends: streams.into_session_ends() })
}

/// Runs in the child: attaches the streams, enters the working directory, switches to the user, and
/// executes the command. This returns only on failure.
fn become_command(
    run: &Run,
    defaults: &Context,
    user: &User,
    streams: &Streams,
) -> Outcome<Infallible> {
    // The command must not inherit the init's exemption from the OOM killer.
    let _ = io::write_file("/proc/self/oom_score_adj", b"0");
    streams
        .attach()
        .and_then(|()| signals::unblock_all())
        .cannot("attach the command's streams")?;
    // Both directories are entered in turn, so that a relative one starts from the default.
    for directory in
        [&defaults.directory, &run.context.directory].into_iter().filter(|path| !path.is_empty())
    {
        io::create_folders(directory)
            .and_then(|()| chdir(&directory[..]))
            .cannot(&format!("enter the working directory {}", quoted(directory)))?;
    }
    let switched = set_thread_groups(&user.groups).and_then(|()| set_thread_gid(user.gid));
    switched.and_then(|()| set_thread_uid(user.uid)).cannot("become the command's user")?;

    let home = format!("HOME={}", user.home);
    let hostname = [b"HOSTNAME=", uname().nodename().to_bytes()].concat();
    let given = defaults.environment.iter().chain(&run.context.environment).map(Vec::as_slice);
    let environment = [home.as_bytes(), &hostname].into_iter().chain(given);
    execute(run.arguments.iter().map(Vec::as_slice), environment)
}

/// Replaces this process with a program, and returns only on failure. `pairs` are its variables,
/// of which the last with each name counts.
pub fn execute<'a>(
    arguments: impl Iterator<Item = &'a [u8]>,
    pairs: impl Iterator<Item = &'a [u8]>,
) -> Outcome<Infallible> {
    let pairs = [DEFAULT_PATH].into_iter().chain(pairs);
    let variables: BTreeMap<_, _> =
        pairs.map(|pair| (pair.split(|&byte| byte == b'=').next(), pair)).collect();
    let search_path = variables[&Some(&b"PATH"[..])].get("PATH=".len()..).unwrap_or_default();
    let environment = without_nuls(variables.values().copied())?;
    Err(search_and_execute(&without_nuls(arguments)?, &environment, search_path))
}

/// Refuses a string with a NUL byte, at which `execve` would cut it off.
fn without_nuls<'a>(strings: impl Iterator<Item = &'a [u8]>) -> Outcome<Vec<&'a [u8]>> {
    let check = |bytes: &'a [u8]| match bytes.contains(&0) {
        true => Err(format!("{} has a NUL byte", quoted(bytes)).into()),
        false => Ok(bytes),
    };
    strings.map(check).collect()
}

/// Executes the program, searching `search_path` if its name has no slash. Unlike `execvp`, this
/// never falls back on running the file with a shell.
fn search_and_execute(arguments: &[&[u8]], environment: &[&[u8]], search_path: &[u8]) -> Failure {
    let program = arguments.first().copied().unwrap_or_default();
    let is_path = program.contains(&b'/') || program.is_empty();
    let in_folder =
        |folder: &[u8]| [if folder.is_empty() { b"." } else { folder }, b"/", program].concat();
    let paths = if is_path {
        vec![program.into()]
    } else {
        search_path.split(|&byte| byte == b':').map(in_folder).collect()
    };
    let place =
        if is_path { String::new() } else { format!(", whose PATH is {}", quoted(search_path)) };
    let mut failure = Failure {
        status: NOT_FOUND,
        message: format!("there is no command {} in the guest{place}", quoted(program)),
    };
    for path in paths.into_iter().filter(|path| stat(&path[..]).is_ok()) {
        let cause = match process::execute(&path, arguments, environment) {
            Errno::NOENT => "the interpreter or the dynamic linker that it names is missing",
            Errno::NOEXEC => "it is neither an x86-64 program nor a script that starts with #!",
            error => describe(error),
        };
        failure = Failure {
            status: CANNOT_RUN,
            message: format!("cannot run {}: {cause}", quoted(&path)),
        };
    }
    failure
}
