//! Starting a command, with its user, its environment, and pipes or a terminal.

use alloc::collections::BTreeMap;
use alloc::string::String;
use alloc::vec::Vec;
use alloc::{format, vec};

use ebb_init::tree::quoted;
use ebb_init::{
    CANNOT_RUN, Context, MAX_MESSAGE_BYTES, NOT_FOUND, Reply, Run, WindowSize, decode, encode,
};
use rustix::buffer::spare_capacity;
use rustix::fd::OwnedFd;
use rustix::fs::{Mode, OFlags, fchown, open, stat};
use rustix::io::{Errno, Result, fcntl_dupfd_cloexec, ioctl_fionbio, read};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Pid, chdir, ioctl_tiocsctty, setsid};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};
use rustix::system::uname;
use rustix::termios::{Winsize, tcsetwinsize};
use rustix::thread::{set_thread_gid, set_thread_groups, set_thread_uid};

use crate::failure::{Explain, Failure, Outcome, describe};
use crate::pid1::{self, Place};
use crate::users::User;
use crate::{io, process, signals};

const DEFAULT_PATH: &[u8] = b"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// A command that is running, and the session's non-blocking ends of its streams.
pub struct Command {
    pub pid: Pid,
    /// The command's standard input. With a terminal, this is the master side.
    pub input: Option<OwnedFd>,
    /// The command's standard output and standard error. Each is `None` once it has ended, and
    /// standard error is also `None` if it goes to the terminal.
    pub outputs: [Option<OwnedFd>; 2],
}

/// The two ends of one standard stream.
struct Stream {
    session_end: Option<OwnedFd>,
    command_end: OwnedFd,
}

pub fn resize(terminal: &OwnedFd, size: WindowSize) -> Result<()> {
    tcsetwinsize(
        terminal,
        Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 },
    )
}

fn open_streams(run: &Run, user: &User) -> Result<[Stream; 3]> {
    let pipe = || pipe_with(PipeFlags::CLOEXEC);
    let output =
        || pipe().map(|(reader, writer)| Stream { session_end: Some(reader), command_end: writer });
    if run.is_detached {
        let null = || {
            let command_end = open("/dev/null", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?;
            Ok(Stream { session_end: None, command_end })
        };
        return Ok([null()?, null()?, null()?]);
    }
    let streams = match run.terminal {
        None => [
            pipe().map(|(reader, writer)| Stream {
                session_end: Some(writer),
                command_end: reader,
            })?,
            output()?,
            output()?,
        ],
        Some(size) => {
            let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
            let master = openpt(flags)?;
            unlockpt(&master).and_then(|()| resize(&master, size))?;
            let terminal = || {
                Ok(Stream {
                    session_end: Some(fcntl_dupfd_cloexec(&master, 0)?),
                    command_end: ioctl_tiocgptpeer(&master, flags)?,
                })
            };
            let error = if run.has_error_on_terminal {
                Stream { session_end: None, ..terminal()? }
            } else {
                output()?
            };
            [terminal()?, terminal()?, error]
        }
    };
    for stream in &streams {
        stream.session_end.iter().try_for_each(|session_end| ioctl_fionbio(session_end, true))?;
        // The command's user must own the stream to reopen it through /dev/stdout and the like.
        fchown(&stream.command_end, Some(user.uid), None)?;
    }
    Ok(streams)
}

/// Forks and executes the command. Returns once the exec has succeeded or failed.
pub fn start(run: &Run, defaults: &Context, place: Place) -> Outcome<Command> {
    let user =
        User::find(if run.context.user.is_empty() { &defaults.user } else { &run.context.user })?;
    let streams = open_streams(run, &user).cannot("open the command's streams")?;
    // The child writes why it has failed to this pipe, which a successful exec closes.
    let (reader, writer) = pipe_with(PipeFlags::CLOEXEC).cannot("open a pipe")?;
    let Some(pid) = pid1::fork(place).cannot("start a process")? else {
        let mounted = if place == Place::First { pid1::mount_proc() } else { Ok(()) };
        let Err(failure) = mounted
            .cannot("mount /proc")
            .and_then(|()| become_command(run, defaults, &user, &streams));
        let _ = io::write_all(&writer, &encode(&Reply::from(failure)));
        process::exit(1)
    };
    drop(writer);
    let mut report = Vec::with_capacity(MAX_MESSAGE_BYTES);
    while let Ok(1..) = read(&reader, spare_capacity(&mut report)) {}
    if let Ok(Some(Reply::Failed { status, message })) = decode(&mut report, MAX_MESSAGE_BYTES) {
        return Err(Failure { status, message });
    }
    let [input, output, error] = streams.map(|stream| stream.session_end);
    Ok(Command { pid, input, outputs: [output, error] })
}

/// Runs in the child: attaches the streams, enters the working directory, switches to the user, and
/// executes the command. This returns only on failure.
fn become_command(
    run: &Run,
    defaults: &Context,
    user: &User,
    streams: &[Stream; 3],
) -> Outcome<core::convert::Infallible> {
    let [input, output, error] = streams.each_ref().map(|stream| &stream.command_end);
    let attach = || {
        setsid()?;
        if run.terminal.is_some() {
            ioctl_tiocsctty(input)?;
        }
        dup2_stdin(input).and(dup2_stdout(output)).and(dup2_stderr(error))?;
        // The command must not inherit the init's exemption from the OOM killer.
        let _ = io::write_file("/proc/self/oom_score_adj", b"0");
        signals::unblock_all()
    };
    attach().cannot("attach the command's streams")?;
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
    let pairs = [DEFAULT_PATH, home.as_bytes(), &hostname].into_iter().chain(given);
    // The map is keyed by name, so a later pair replaces an earlier one.
    let variables: BTreeMap<_, _> =
        pairs.map(|pair| (pair.split(|&byte| byte == b'=').next(), pair)).collect();
    let search_path = variables[&Some(&b"PATH"[..])].get("PATH=".len()..).unwrap_or_default();
    let environment = without_nuls(variables.values().copied())?;
    let arguments = without_nuls(run.arguments.iter().map(Vec::as_slice))?;
    Err(execute(&arguments, &environment, search_path))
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
fn execute(arguments: &[&[u8]], environment: &[&[u8]], search_path: &[u8]) -> Failure {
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
