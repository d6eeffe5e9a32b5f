//! The FIFOs and files that containerd gives a process for its streams.

use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use anyhow::Context;
use ebb_control::guest_log::OutputStream;
use ebb_init::CHUNK_BYTES;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe;

use crate::oci::unsupported;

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
    Fifo(pipe::Sender),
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
        None => pipe::OpenOptions::new().read_write(true).open_sender(path).map(Sink::Fifo),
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
            Sink::Fifo(fifo) => fifo.write(bytes).await.ok(),
            Sink::File(file) => {
                file.write(bytes).await.ok().zip(file.flush().await.ok()).map(|(count, ())| count)
            }
        };
        written.filter(|&count| count > 0).unwrap_or(bytes.len())
    }

    /// The bytes that are waiting in the FIFOs.
    pub fn unread(&self) -> u64 {
        let unread = |sink: &Sink| match sink {
            Sink::Fifo(fifo) => rustix::io::ioctl_fionread(fifo).unwrap_or(0),
            Sink::Nothing | Sink::File(_) => 0,
        };
        unread(&self.output) + unread(&self.error)
    }
}
