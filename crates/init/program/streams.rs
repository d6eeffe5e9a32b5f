//! A command's standard streams: pipes, a terminal, or `/dev/null`.

use ebb_init::WindowSize;
use rustix::fd::OwnedFd;
use rustix::fs::{Mode, OFlags, Uid, fchown, open};
use rustix::io::{Result, fcntl_dupfd_cloexec, ioctl_fionbio};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{ioctl_tiocsctty, setsid};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};
use rustix::termios::{Winsize, tcsetwinsize};

/// What a command's streams are.
#[derive(Clone, Copy)]
pub enum Kind {
    Null,
    Pipes,
    Terminal { size: WindowSize, takes_errors: bool },
}

/// The session's non-blocking ends of the streams.
pub struct SessionEnds {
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

/// Both ends of standard input, output and error.
pub struct Streams {
    kind: Kind,
    streams: [Stream; 3],
}

pub fn resize(terminal: &OwnedFd, size: WindowSize) -> Result<()> {
    tcsetwinsize(
        terminal,
        Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 },
    )
}

impl Streams {
    /// Opens the streams for a command of the user `owner`.
    pub fn open(kind: Kind, owner: Uid) -> Result<Self> {
        let pipe = || pipe_with(PipeFlags::CLOEXEC);
        let output = || {
            pipe().map(|(reader, writer)| Stream { session_end: Some(reader), command_end: writer })
        };
        let streams = match kind {
            Kind::Null => {
                let null = || {
                    let flags = OFlags::RDWR | OFlags::CLOEXEC;
                    let command_end = open("/dev/null", flags, Mode::empty())?;
                    Ok(Stream { session_end: None, command_end })
                };
                return Ok(Self { kind, streams: [null()?, null()?, null()?] });
            }
            Kind::Pipes => {
                let (reader, writer) = pipe()?;
                [Stream { session_end: Some(writer), command_end: reader }, output()?, output()?]
            }
            Kind::Terminal { size, takes_errors } => {
                let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
                let master = openpt(flags)?;
                unlockpt(&master).and_then(|()| resize(&master, size))?;
                let terminal = || {
                    Ok(Stream {
                        session_end: Some(fcntl_dupfd_cloexec(&master, 0)?),
                        command_end: ioctl_tiocgptpeer(&master, flags)?,
                    })
                };
                let error = match takes_errors {
                    true => Stream { session_end: None, ..terminal()? },
                    false => output()?,
                };
                [terminal()?, terminal()?, error]
            }
        };
        for stream in &streams {
            stream.session_end.iter().try_for_each(|end| ioctl_fionbio(end, true))?;
            // The command's user must own the stream to reopen it through /dev/stdout and the like.
            fchown(&stream.command_end, Some(owner), None)?;
        }
        Ok(Self { kind, streams })
    }

    /// Starts a session in the calling process, and makes these its standard streams.
    pub fn attach(&self) -> Result<()> {
        let [input, output, error] = self.streams.each_ref().map(|stream| &stream.command_end);
        setsid()?;
        if matches!(self.kind, Kind::Terminal { .. }) {
            ioctl_tiocsctty(input)?;
        }
        dup2_stdin(input).and(dup2_stdout(output)).and(dup2_stderr(error))
    }

    pub fn into_session_ends(self) -> SessionEnds {
        let [input, output, error] = self.streams.map(|stream| stream.session_end);
        SessionEnds { input, outputs: [output, error] }
    }
}
