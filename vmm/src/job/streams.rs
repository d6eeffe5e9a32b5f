//! Connecting a command in a guest to this process's streams, terminal and signals.

use std::future::pending;
use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use ebb_control::guest_log::{GuestLog, OutputStream};
use ebb_init::{CHUNK_BYTES, Run, WindowSize};
use ebb_jobs::{Command, Control};
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::termios::tcgetwinsize;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use crate::cli::CommandFlags;
use crate::signals::{Interrupted, Termination};
use crate::terminal::{self, EscapeFilter, Newlines, RawMode};

/// How many signals are forwarded to the command. A command or a hostile guest can ignore them, so
/// at the next signal ebb stops waiting for the command.
const MAX_FORWARDED_SIGNALS: u32 = 2;

const SIGKILL: u8 = 9;
const SIGTERM: u8 = 15;
/// How long after `SIGTERM` a command that has timed out gets `SIGKILL`.
pub const KILL_DELAY: Duration = ebb_init::DEFAULT_GRACE;

/// Where a command's standard input comes from.
#[derive(Clone, Copy, PartialEq)]
enum Source {
    /// This process's standard input.
    Stdin,
    /// Nothing, and it ends at once.
    Empty,
    /// Nothing, and it stays open.
    Silent,
}

/// Where a command's standard streams lead.
#[derive(Clone)]
pub struct Streams {
    input: Source,
    /// Where the output goes, if not to this process's own streams.
    log: Option<Arc<GuestLog>>,
    /// Whether the command is on a pseudo-terminal in the guest.
    has_terminal: bool,
    /// When the command is to be ended.
    deadline: Option<Instant>,
}

impl Streams {
    /// This process's streams, or only its outputs without `reads_input`. `run` is changed to ask for
    /// a terminal if the flags do, or if they say nothing and a user is at one.
    pub fn standard(run: &mut Run, flags: &CommandFlags, reads_input: bool) -> Self {
        let has_keyboard = reads_input && terminal::has_keyboard();
        let has_terminal =
            flags.tty || (!flags.interactive && has_keyboard && io::stdout().is_terminal());
        if has_terminal {
            ask_for_terminal(run, flags.tty || io::stderr().is_terminal());
        }
        let input = match reads_input {
            // As in Docker, --tty alone does not type a pipe's contents into the terminal.
            true if flags.tty && !flags.interactive && !has_keyboard => Source::Silent,
            true => Source::Stdin,
            false => Source::Empty,
        };
        Self { input, log: None, has_terminal, deadline: None }
    }

    /// The streams of a detached job, whose output goes to its log.
    pub fn logged(run: &mut Run, flags: &CommandFlags, log: Arc<GuestLog>) -> Self {
        if flags.tty {
            ask_for_terminal(run, true);
        }
        // An image's default command is often a shell, which would exit at the end of its input.
        let stays_open = flags.interactive || flags.tty || flags.command.is_empty();
        let input = if stays_open { Source::Silent } else { Source::Empty };
        Self { input, log: Some(log), has_terminal: flags.tty, deadline: None }
    }

    /// Has the command sent `SIGTERM` at `deadline`, and `SIGKILL` after [`KILL_DELAY`] more.
    pub fn with_deadline(self, deadline: Option<Instant>) -> Self {
        Self { deadline, ..self }
    }

    /// Relays the command's streams until it exits, and returns its exit status, or `None` if the
    /// init hangs up first. A signal to this process is forwarded if `should_forward` returns
    /// `true` for it.
    pub async fn follow(
        self,
        command: Command,
        termination: &mut Termination,
        should_forward: impl Fn(u8) -> bool,
    ) -> anyhow::Result<Option<u8>> {
        let has_terminal = self.has_terminal && self.log.is_none();
        let is_typed_into = has_terminal && self.input == Source::Stdin;
        let raw_mode = if is_typed_into { RawMode::enter(Newlines::Raw)? } else { None };

        let write_output = async |stream, bytes: Vec<u8>| {
            let streams = self.clone();
            Ok(tokio::task::spawn_blocking(move || streams.write(stream, &bytes)).await??)
        };

        let mut chunks = (self.input == Source::Stdin)
            .then(|| spawn_input_reader(raw_mode.is_some()))
            .transpose()?;
        let read_input = async || match &mut chunks {
            Some(chunks) => {
                let chunk = chunks.recv().await;
                chunk
                    .map(|bytes| bytes.context("the command was left from the keyboard"))
                    .transpose()
            }
            None if self.input == Source::Silent => pending().await,
            None => Ok(None),
        };

        let mut resized = signal(SignalKind::window_change())?;
        // The window may have changed while the guest was booting.
        let mut is_size_stale = has_terminal;
        let mut signal_count = 0;
        let mut due_signals: Vec<_> = self
            .deadline
            .iter()
            .flat_map(|&deadline| [(deadline + KILL_DELAY, SIGKILL), (deadline, SIGTERM)])
            .collect();
        let next_control = async || {
            while !std::mem::take(&mut is_size_stale) {
                let next_due = due_signals.last().copied();
                let due = async {
                    let (time, signal) = next_due?;
                    sleep_until(time).await;
                    Some(signal)
                };
                let signal = tokio::select! {
                    Some(signal) = due => {
                        due_signals.pop();
                        return Ok(Control::Signal(signal));
                    }
                    _ = resized.recv(), if has_terminal => break,
                    signal = termination.next() => signal,
                };
                signal_count += 1;
                if signal_count > MAX_FORWARDED_SIGNALS {
                    let message = "the command has not ended after three signals, and was left";
                    bail!(Interrupted { signal, message });
                }
                if should_forward(signal) {
                    return Ok(Control::Signal(signal));
                }
            }
            Ok(Control::Resize(window_size()))
        };

        command.follow(write_output, read_input, next_control).await
    }

    /// Writes the command's output. This blocks while the reader at the other end is not reading.
    fn write(&self, stream: OutputStream, mut bytes: &[u8]) -> io::Result<()> {
        if let Some(log) = &self.log {
            log.append(stream, bytes);
            return Ok(());
        }
        let stream = match stream {
            OutputStream::Output => rustix::stdio::stdout(),
            OutputStream::Error | OutputStream::Remarks => rustix::stdio::stderr(),
        };
        while !bytes.is_empty() {
            match rustix::io::write(stream, bytes) {
                Err(Errno::AGAIN | Errno::INTR) => {
                    terminal::wait_until_ready(stream, PollFlags::OUT)
                }
                written => bytes = &bytes[written?..],
            }
        }
        Ok(())
    }
}

fn ask_for_terminal(run: &mut Run, includes_errors: bool) {
    let kind = std::env::var("TERM").unwrap_or("xterm".into());
    run.context.environment.insert(0, format!("TERM={kind}").into());
    run.terminal = Some(window_size());
    run.has_error_on_terminal = includes_errors;
}

fn window_size() -> WindowSize {
    let size = tcgetwinsize(io::stdout()).ok();
    WindowSize {
        rows: size.map_or(0, |size| size.ws_row),
        columns: size.map_or(0, |size| size.ws_col),
    }
}

/// Reads standard input on a thread. An item of `None` means that the user has pressed the keys to
/// quit.
fn spawn_input_reader(is_raw: bool) -> io::Result<mpsc::Receiver<Option<Vec<u8>>>> {
    let (sender, receiver) = mpsc::channel(1);
    let mut keys = EscapeFilter::default();
    terminal::read_input(is_raw, CHUNK_BYTES, move |bytes| {
        sender.blocking_send(if is_raw { keys.filter(bytes) } else { Some(bytes.into()) }).is_ok()
    })?;
    Ok(receiver)
}
