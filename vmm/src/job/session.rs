//! Carrying a command's streams, signals and exit status between this process and the init.

use std::cell::Cell;
use std::io::{self, IsTerminal, Write};
use std::sync::Arc;

use anyhow::{Context, bail};
use ebb_control::console_log::ConsoleLog;
use ebb_control::init::{Channel, GARBLED};
use ebb_init::{CHUNK_BYTES, INPUT_WINDOW, Input, Reply, Run, WindowSize};
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::termios::tcgetwinsize;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Notify, mpsc};

use crate::signals::{Interrupted, Termination};
use crate::terminal::{self, Keys, Newlines, RawMode};

/// A command, or a hostile guest, can ignore signals. So ebb gives up on it at the third.
const SIGNALS_PASSED_ON: u32 = 2;

/// Where a command's standard streams lead.
#[derive(Clone)]
pub enum Streams {
    /// To this process's.
    Standard,
    /// Both outputs go to the log. The input is empty, and ends unless the command `awaits_input`.
    Log { log: Arc<ConsoleLog>, awaits_input: bool },
}

fn window_size() -> WindowSize {
    let size = tcgetwinsize(io::stdout()).ok();
    WindowSize {
        rows: size.map_or(0, |size| size.ws_row),
        columns: size.map_or(0, |size| size.ws_col),
    }
}

impl Streams {
    /// Gives a command a terminal, if it has a user at one.
    pub fn describe(&self, mut run: Run) -> Run {
        if matches!(self, Self::Standard) && terminal::has_keyboard() && io::stdout().is_terminal()
        {
            let kind = std::env::var("TERM").unwrap_or("xterm".into());
            run.context.environment.insert(0, format!("TERM={kind}").into());
            run.terminal = Some(window_size());
            run.has_error_on_terminal = io::stderr().is_terminal();
        }
        run
    }

    /// This blocks for as long as the reader does.
    fn write(&self, is_error: bool, mut bytes: &[u8]) -> io::Result<()> {
        let stream = match self {
            Self::Log { log, .. } => return log.writer().write_all(bytes),
            Self::Standard if is_error => rustix::stdio::stderr(),
            Self::Standard => rustix::stdio::stdout(),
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

/// Reads standard input on a thread. An item of `None` means that the user has pressed the keys to quit.
fn read_input(is_raw: bool) -> io::Result<mpsc::Receiver<Option<Vec<u8>>>> {
    let (sender, receiver) = mpsc::channel(1);
    let mut keys = Keys::default();
    terminal::read_input(is_raw, CHUNK_BYTES, move |bytes| {
        sender.blocking_send(if is_raw { keys.filter(bytes) } else { Some(bytes.into()) }).is_ok()
    })?;
    Ok(receiver)
}

/// `line` is from the guest's kernel.
pub fn warn_of_oom(line: &str) {
    tracing::warn!("the guest ran out of memory, and its kernel says {line:?}; raise --memory");
}

/// Returns the exit status of the command that `run` has started, or `None` if the init hangs up first. A signal is
/// passed on if it `is_for_command`.
pub async fn follow(
    channel: Channel,
    run: &Run,
    streams: Streams,
    termination: &mut Termination,
    is_for_command: impl Fn(u8) -> bool,
) -> anyhow::Result<Option<u8>> {
    let Channel { mut replies, mut inputs } = channel;
    let raw_mode = run.terminal.map(|_| RawMode::enter(Newlines::Raw)).transpose()?.flatten();
    // Signals have a queue of their own, so that they do not wait behind input.
    let (data, mut queued_data) = mpsc::channel(1);
    let (control, mut queued_control) = mpsc::channel(16);
    let in_flight = Cell::new(0);
    let acknowledged = Notify::new();

    let receive = async {
        let mut out_of_memory = None;
        loop {
            let Some(reply) = replies.next().await? else { return Ok(None) };
            let (is_error, bytes) = match reply {
                Reply::Output(bytes) => (false, bytes),
                Reply::Error(bytes) => (true, bytes),
                Reply::OutOfMemory(line) => {
                    out_of_memory = Some(line);
                    continue;
                }
                Reply::Exited(status) => {
                    out_of_memory.iter().for_each(|line| warn_of_oom(line));
                    return Ok(Some(status));
                }
                Reply::Consumed(bytes) => {
                    in_flight.set(usize::saturating_sub(in_flight.get(), bytes));
                    acknowledged.notify_one();
                    continue;
                }
                Reply::Done | Reply::Failed { .. } | Reply::HasCommand | Reply::Ended(_) => {
                    bail!(GARBLED)
                }
            };
            let streams = streams.clone();
            tokio::task::spawn_blocking(move || streams.write(is_error, &bytes))
                .await?
                .context("cannot write the command's output")?;
        }
    };
    let feed = async {
        if let Streams::Standard = streams {
            let mut chunks = read_input(raw_mode.is_some())?;
            while let Some(chunk) = chunks.recv().await {
                let chunk = chunk.context("the command was left from the keyboard")?;
                while in_flight.get() + chunk.len() > INPUT_WINDOW {
                    acknowledged.notified().await;
                }
                in_flight.set(in_flight.get() + chunk.len());
                let _ = data.send(Input::Data(chunk)).await;
            }
        }
        if !matches!(streams, Streams::Log { awaits_input: true, .. }) {
            let _ = data.send(Input::End).await;
        }
        std::future::pending().await
    };
    let pass_signals = async {
        let mut resized = signal(SignalKind::window_change())?;
        let mut count = 0;
        // The window may have changed while the guest was booting.
        let _ = run.terminal.map(|_| control.try_send(Input::Resize(window_size())));
        loop {
            let _ = control.try_send(tokio::select! {
                _ = resized.recv(), if run.terminal.is_some() => Input::Resize(window_size()),
                signal = termination.next() => {
                    count += 1;
                    if count > SIGNALS_PASSED_ON {
                        bail!(Interrupted { signal, message: "the command has not ended after three signals, and was left" });
                    }
                    if !is_for_command(signal) {
                        continue;
                    }
                    Input::Signal(signal.into())
                }
            });
        }
    };
    let send = async {
        loop {
            let input = tokio::select! {
                Some(input) = queued_control.recv() => input,
                Some(input) = queued_data.recv() => input,
            };
            // If the guest has hung up, its last replies are still to be read.
            let _ = inputs.send(&input).await;
        }
    };
    tokio::select! {
        outcome = receive => outcome,
        outcome = feed => outcome,
        outcome = pass_signals => outcome,
        never = send => never,
    }
}
