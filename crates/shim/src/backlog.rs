//! A process's output on its way from the guest to containerd.
//!
//! The guest's connection is always read, so that an exit is seen even if nobody takes the output.
//! The guest sends more only as this acknowledges it, which bounds what can be waiting.

use std::time::Duration;

use anyhow::ensure;
use ebb_control::guest_log::OutputStream;
use ebb_init::pod::MAX_UNACKNOWLEDGED;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::stdio::{Outputs, poll_until};

const STREAMS: [OutputStream; 2] = [OutputStream::Output, OutputStream::Error];
/// Once a process has exited, output that nobody has read for this long is no longer waited for.
const UNREAD_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Backlog(watch::Sender<Contents>);

#[derive(Default)]
struct Contents {
    /// What the writer has not taken yet, for each of [`STREAMS`].
    queued: [Vec<u8>; 2],
    /// The bytes that have come and have not been written, and those written but not acknowledged.
    unwritten: usize,
    unacknowledged: usize,
    has_ended: bool,
    /// Whether the writer has finished, and what it has written has been read.
    is_delivered: bool,
}

impl Backlog {
    pub fn unwritten(&self) -> usize {
        self.0.borrow().unwritten
    }

    pub fn push(&self, stream: OutputStream, bytes: Vec<u8>) -> anyhow::Result<()> {
        let unwritten = self.unwritten() + bytes.len();
        ensure!(unwritten <= MAX_UNACKNOWLEDGED, "the guest sends more than it may");
        self.0.send_modify(|contents| {
            contents.unwritten += bytes.len();
            contents.queued[usize::from(stream == STREAMS[1])].extend(bytes);
        });
        Ok(())
    }

    /// Waits until `is_ready`, and then applies `take`.
    async fn take<T: Default>(
        &self,
        is_ready: impl FnMut(&Contents) -> bool,
        take: impl FnOnce(&mut Contents) -> T,
    ) -> T {
        let _ = self.0.subscribe().wait_for(is_ready).await;
        let mut taken = T::default();
        self.0.send_modify(|contents| taken = take(contents));
        taken
    }

    /// Waits until more has been written, and returns how many bytes.
    pub async fn acknowledge(&self) -> usize {
        let take = |contents: &mut Contents| std::mem::take(&mut contents.unacknowledged);
        self.take(|contents| contents.unacknowledged > 0, take).await
    }

    /// Writes the output until it has ended and has been read, and then closes it.
    pub async fn write_to(&self, mut outputs: Outputs) {
        loop {
            let is_ready = |contents: &Contents| contents.unwritten > 0 || contents.has_ended;
            let queued = self.take(is_ready, |contents| std::mem::take(&mut contents.queued)).await;
            if queued.iter().all(Vec::is_empty) {
                break;
            }
            for (stream, mut rest) in STREAMS.into_iter().zip(queued.each_ref().map(Vec::as_slice))
            {
                while !rest.is_empty() {
                    let count = outputs.write(stream, rest).await;
                    rest = &rest[count..];
                    self.0.send_modify(|contents| {
                        contents.unwritten -= count;
                        contents.unacknowledged += count;
                    });
                }
            }
        }
        let mut before = 0;
        let is_read = || {
            let unread = outputs.unread();
            // A change tells `finish` that the reader is at work.
            self.0.send_if_modified(|_| std::mem::replace(&mut before, unread) != unread);
            unread == 0
        };
        poll_until(is_read).await;
        self.0.send_modify(|contents| contents.is_delivered = true);
        outputs.close().await;
    }

    /// Says that no more will come. The rest is still written, however late it is read.
    pub fn end(&self) {
        self.0.send_modify(|contents| contents.has_ended = true);
    }

    pub async fn ended(&self) {
        let _ = self.0.subscribe().wait_for(|contents| contents.has_ended).await;
    }

    /// Ends the output, and waits for the rest to be read, for as long as it is being read.
    pub async fn finish(&self) {
        self.end();
        let mut changes = self.0.subscribe();
        while !changes.borrow_and_update().is_delivered {
            if timeout(UNREAD_TIMEOUT, changes.changed()).await.is_err() {
                return;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stdio::Paths;

    #[tokio::test]
    async fn a_stream_ends_for_a_reader_that_opens_it_after_the_exit() {
        let folder = tempfile::tempdir().unwrap();
        let [output, error] = ["stdout", "stderr"].map(|name| {
            let path = folder.path().join(name);
            rustix::fs::mkfifoat(rustix::fs::CWD, &path, 0o600.into()).unwrap();
            path.display().to_string()
        });
        let paths = Paths { input: String::new(), output, error, is_terminal: false };
        let outputs = paths.open_outputs().unwrap();
        let backlog = Backlog::default();
        let read_late = async {
            backlog.finish().await;
            // The reader of one stream must not depend on the other's.
            for path in [paths.error, paths.output] {
                let (report, reported) = tokio::sync::oneshot::channel();
                std::thread::spawn(move || report.send(std::fs::read(path).unwrap()));
                let read = timeout(Duration::from_secs(60), reported).await;
                assert_eq!(read.expect("the stream has no end").unwrap(), b"");
            }
        };
        tokio::join!(backlog.write_to(outputs), read_late);
    }

    #[test]
    fn a_guest_that_ignores_the_window_is_cut_off() {
        let backlog = Backlog::default();
        let chunk = ebb_init::CHUNK_BYTES;
        let taken = (0..).take_while(|_| backlog.push(OutputStream::Error, vec![0; chunk]).is_ok());
        assert_eq!(taken.count() * chunk, MAX_UNACKNOWLEDGED);
    }
}
