//! The FIFOs and files that containerd gives a process for its streams.

use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::Context;
use ebb_control::guest_log::OutputStream;
use ebb_init::CHUNK_BYTES;
use parking_lot::Mutex;
use rustix::pipe::{fcntl_getpipe_size, fcntl_setpipe_size};
use tokio::io::AsyncWriteExt;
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

#[derive(Default)]
pub struct Input {
    fifo: OnceLock<pipe::Receiver>,
    /// Keeps the input from ending when a client goes, until containerd asks for that.
    hold: Mutex<Option<pipe::Sender>>,
}

pub struct Outputs {
    output: Sink,
    error: Sink,
}

impl Paths {
    pub fn open_outputs(&self) -> anyhow::Result<Outputs> {
        Ok(Outputs { output: open_output(&self.output)?, error: open_output(&self.error)? })
    }

    /// Makes each output that is a FIFO take `bytes` more. Its reader can have what is in there even
    /// after the process has been deleted and the shim has gone.
    pub fn enlarge_outputs(&self, bytes: usize) -> std::io::Result<()> {
        let open = |path| pipe::OpenOptions::new().open_sender(path);
        for fifo in [&self.output, &self.error].into_iter().flat_map(open) {
            // Some pages of a FIFO are only partly filled.
            fcntl_setpipe_size(&fifo, 2 * fcntl_getpipe_size(&fifo)? + bytes)?;
        }
        Ok(())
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
    /// Opens the FIFO, unless there is none or that has been done.
    pub fn open(&self, path: &str) -> anyhow::Result<()> {
        let mut hold = self.hold.lock();
        if path.is_empty() || self.fifo.get().is_some() {
            return Ok(());
        }
        let options = pipe::OpenOptions::new();
        let cannot_open = || format!("cannot open {path:?}");
        let fifo = options.open_receiver(path).with_context(cannot_open)?;
        *hold = Some(options.open_sender(path).with_context(cannot_open)?);
        self.fifo.get_or_init(|| fifo);
        Ok(())
    }

    /// Lets the input end once its clients have gone.
    pub fn release(&self) {
        self.hold.lock().take();
    }

    /// Returns `None` at the end.
    pub async fn read(&self) -> Option<Vec<u8>> {
        let fifo = self.fifo.get()?;
        loop {
            // No buffer is held while there is nothing to read.
            fifo.readable().await.ok()?;
            let mut chunk = Vec::with_capacity(CHUNK_BYTES);
            match fifo.try_read_buf(&mut chunk) {
                Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => {}
                outcome => return outcome.is_ok_and(|count| count > 0).then_some(chunk),
            }
        }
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
