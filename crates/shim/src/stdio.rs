//! The FIFOs and files that containerd gives a process for its streams.

use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use ebb_control::guest_log::OutputStream;
use ebb_init::CHUNK_BYTES;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe;

use crate::oci::unsupported;

/// The first and the longest pause of [`poll_until`].
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// Where containerd wants a process's streams. A path may be empty.
#[derive(Clone)]
pub struct Paths {
    pub input: String,
    pub output: String,
    pub error: String,
    pub is_terminal: bool,
}

enum Sink {
    Nothing,
    Fifo(pipe::Sender, PathBuf),
    File(tokio::fs::File),
}

pub struct Input(Option<pipe::Receiver>);

pub struct Outputs {
    output: Sink,
    error: Sink,
}

/// Keeps the input from ending when a client goes, until containerd asks for that.
pub type InputHold = pipe::Sender;

impl Paths {
    pub fn open(&self) -> anyhow::Result<(Input, Option<InputHold>, Outputs)> {
        let outputs =
            Outputs { output: open_output(&self.output)?, error: open_output(&self.error)? };
        if self.input.is_empty() {
            return Ok((Input(None), None, outputs));
        }
        let options = pipe::OpenOptions::new();
        let open = || Ok((options.open_receiver(&self.input)?, options.open_sender(&self.input)?));
        let opened: std::io::Result<_> = open();
        let (receiver, hold) = opened.with_context(|| format!("cannot open {:?}", self.input))?;
        Ok((Input(Some(receiver)), Some(hold), outputs))
    }
}

fn open_output(path: &str) -> anyhow::Result<Sink> {
    let opened = match path.split_once("://") {
        _ if path.is_empty() => Ok(Sink::Nothing),
        // Opening it for reading too keeps the output while containerd restarts.
        None => {
            let fifo = pipe::OpenOptions::new().read_write(true).open_sender(path);
            fifo.map(|fifo| Sink::Fifo(fifo, path.into()))
        }
        Some(("file", encoded)) => open_file(encoded).map(|file| Sink::File(file.into())),
        Some(_) => {
            return Err(unsupported(format!("the log URI {path:?}"), "use a FIFO or file://"));
        }
    };
    opened.with_context(|| format!("cannot open {path:?}"))
}

fn open_file(encoded: &str) -> std::io::Result<std::fs::File> {
    let bytes = percent_encoding::percent_decode_str(encoded).collect();
    let path = PathBuf::from(std::ffi::OsString::from_vec(bytes));
    path.parent().map(std::fs::create_dir_all).transpose()?;
    std::fs::File::options().create(true).append(true).open(path)
}

impl Input {
    /// Returns `None` at the end.
    pub async fn read(&mut self) -> Option<Vec<u8>> {
        let fifo = self.0.as_mut()?;
        // No buffer is held while there is nothing to read.
        fifo.readable().await.ok()?;
        let mut chunk = Vec::with_capacity(CHUNK_BYTES);
        fifo.read_buf(&mut chunk).await.is_ok_and(|count| count > 0).then_some(chunk)
    }
}

impl Outputs {
    /// Writes some of the bytes, and returns how many. This waits for as long as nobody reads. A
    /// failure loses them, as it would under runc.
    pub async fn write(&mut self, stream: OutputStream, bytes: &[u8]) -> usize {
        let sink = if stream == OutputStream::Error { &mut self.error } else { &mut self.output };
        let written = match sink {
            Sink::Nothing => None,
            Sink::Fifo(fifo, _) => fifo.write(bytes).await.ok(),
            Sink::File(file) => {
                file.write(bytes).await.ok().zip(file.flush().await.ok()).map(|(count, ())| count)
            }
        };
        written.filter(|&count| count > 0).unwrap_or(bytes.len())
    }

    /// The bytes that are waiting in the FIFOs.
    pub fn unread(&self) -> u64 {
        let unread = |sink: &Sink| match sink {
            Sink::Fifo(fifo, _) => rustix::io::ioctl_fionread(fifo).unwrap_or(0),
            Sink::Nothing | Sink::File(_) => 0,
        };
        unread(&self.output) + unread(&self.error)
    }

    /// Ends both streams. This waits for as long as one has no reader.
    pub async fn close(self) {
        tokio::join!(self.output.close(), self.error.close());
    }
}

impl Sink {
    /// containerd opens its end of a FIFO in the background, which a short process can beat. That
    /// `open` returns only when a writer comes, so one must come after it.
    async fn close(self) {
        let Self::Fifo(fifo, path) = self else { return };
        drop(fifo);
        let has_no_reader = |error: std::io::Error| error.raw_os_error() == Some(libc::ENXIO);
        poll_until(|| !pipe::OpenOptions::new().open_sender(&path).is_err_and(has_no_reader)).await;
    }
}

/// Nothing tells the writer of a FIFO that it has become empty, or has got a reader. The pauses
/// grow, since neither may ever happen to a task that has been detached.
pub async fn poll_until(mut is_done: impl FnMut() -> bool) {
    let mut pause = FIRST_PAUSE;
    while !is_done() {
        tokio::time::sleep(pause).await;
        pause = LONGEST_PAUSE.min(2 * pause);
    }
}
