//! Connecting a command in a guest to this process's streams, terminal and signals.

use std::future::pending;
use std::io::{self, IsTerminal, Write};
use std::sync::Arc;

use anyhow::{Context, bail};
use ebb_control::console_log::ConsoleLog;
use ebb_init::{CHUNK_BYTES, Run, WindowSize};
use ebb_jobs::{Command, Control, OutputStream};
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::termios::tcgetwinsize;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use crate::signals::{Interrupted, Termination};
use crate::terminal::{self, EscapeFilter, Newlines, RawMode};

/// How many signals are forwarded to the command. A command or a hostile guest can ignore them, so
/// at the next signal ebb stops waiting for the command.
const MAX_FORWARDED_SIGNALS: u32 = 2;

/// Where a command's standard streams lead.
#[derive(Clone)]
pub enum Streams {
    /// This process's standard streams. With `has_terminal`, the command is on a pseudo-terminal in
    /// the guest.
    Standard { has_terminal: bool },
    /// Standard output and standard error go to the guest's log. Standard input has no data, and
    /// ends at once unless `keeps_input_open` is set.
    Log { log: Arc<ConsoleLog>, keeps_input_open: bool },
}

impl Streams {
    /// This process's streams. If a user is at a terminal, `run` is changed to ask for one too.
    pub fn standard(run: &mut Run) -> Self {
        let has_terminal = terminal::has_keyboard() && io::stdout().is_terminal();
        if has_terminal {
            let kind = std::env::var("TERM").unwrap_or("xterm".into());
            run.context.environment.insert(0, format!("TERM={kind}").into());
            run.terminal = Some(window_size());
            run.has_error_on_terminal = io::stderr().is_terminal();
        }
        Self::Standard { has_terminal }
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
        let has_terminal = matches!(self, Self::Standard { has_terminal: true });
        let raw_mode = if has_terminal { RawMode::enter(Newlines::Raw)? } else { None };

        let write_output = async |stream, bytes: Vec<u8>| {
            let streams = self.clone();
            Ok(tokio::task::spawn_blocking(move || streams.write(stream, &bytes)).await??)
        };

        let mut chunks = match self {
            Self::Standard { .. } => Some(spawn_input_reader(raw_mode.is_some())?),
            Self::Log { .. } => None,
        };
        let read_input = async || match &mut chunks {
            Some(chunks) => {
                let chunk = chunks.recv().await;
                chunk
                    .map(|bytes| bytes.context("the command was left from the keyboard"))
                    .transpose()
            }
            None if matches!(self, Self::Log { keeps_input_open: true, .. }) => pending().await,
            None => Ok(None),
        };

        let mut resized = signal(SignalKind::window_change())?;
        // The window may have changed while the guest was booting.
        let mut is_size_stale = has_terminal;
        let mut signal_count = 0;
        let next_control = async || {
            while !std::mem::take(&mut is_size_stale) {
                let signal = tokio::select! {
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
        let stream = match (self, stream) {
            (Self::Log { log, .. }, _) => return log.writer().write_all(bytes),
            (Self::Standard { .. }, OutputStream::Output) => rustix::stdio::stdout(),
            (Self::Standard { .. }, OutputStream::Error) => rustix::stdio::stderr(),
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
