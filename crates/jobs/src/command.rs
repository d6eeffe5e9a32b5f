//! A command that is running in a guest: its streams, its signals and its exit status.

use std::future::pending;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::{Context, bail};
use ebb_control::guest_log::OutputStream;
use ebb_control::init::{Channel, Replies, UNEXPECTED_REPLY};
use ebb_init::{Ended, INPUT_WINDOW, Input, Reply, WindowSize};
use tokio::sync::{Mutex, Notify, mpsc};

/// Further signals and resizes are dropped while this many wait for a guest that does not read.
const MAX_QUEUED_CONTROLS: usize = 16;

/// A command that the init has started.
pub struct Command(pub(crate) Channel);

/// What a command can be sent apart from its input.
pub enum Control {
    /// A signal for its process group.
    Signal(u8),
    /// A new size for its terminal.
    Resize(WindowSize),
    /// This many bytes of its output have been passed on. Only a process of a pod waits for this.
    Consumed(usize),
}

/// The input that has been sent to the init, and that the command has not read yet.
#[derive(Default)]
struct InputWindow {
    in_flight: AtomicUsize,
    acknowledged: Notify,
}

impl InputWindow {
    async fn reserve(&self, bytes: usize) {
        while self.in_flight.load(Relaxed) + bytes > INPUT_WINDOW {
            self.acknowledged.notified().await;
        }
        self.in_flight.fetch_add(bytes, Relaxed);
    }

    /// `bytes` comes from the guest, and may be more than was sent.
    fn acknowledge(&self, bytes: usize) {
        self.in_flight.fetch_sub(bytes.min(self.in_flight.load(Relaxed)), Relaxed);
        self.acknowledged.notify_one();
    }
}

impl Command {
    /// Carries the command's streams until it exits. Returns its exit status, or `None` if the init
    /// hangs up first. An error from one of the three functions ends this with that error.
    ///
    /// - `write_output` takes what the command writes. The command waits while this does.
    /// - `read_input` gives at most [`ebb_init::CHUNK_BYTES`] of its input, or `None` at the end.
    /// - `next_control` gives the next signal or resize. These never wait behind input.
    pub async fn follow(
        self,
        write_output: impl AsyncFnMut(OutputStream, Vec<u8>) -> anyhow::Result<()>,
        read_input: impl AsyncFnMut() -> anyhow::Result<Option<Vec<u8>>>,
        next_control: impl AsyncFnMut() -> anyhow::Result<Control>,
    ) -> anyhow::Result<Option<u8>> {
        // Each function is called by one part of the loop, so these locks never wait.
        let write_output = &Mutex::new(write_output);
        let read_input = &Mutex::new(read_input);
        let next_control = &Mutex::new(next_control);
        let follow = self.follow_to_end(
            |stream, bytes| async move { (*write_output.lock().await)(stream, bytes).await },
            || async { (*read_input.lock().await)().await },
            || async { (*next_control.lock().await)().await },
        );
        let ended = follow.await?;
        if ended.status.is_some() {
            ended.out_of_memory.iter().for_each(|line| warn_of_oom(line));
        }
        Ok(ended.status)
    }

    /// Like [`Self::follow`], but returns what the OOM killer has done instead of logging it. The
    /// functions return plain futures, with which the compiler can tell that this one is `Send`.
    pub async fn follow_to_end<W, R, C>(
        self,
        write_output: impl Fn(OutputStream, Vec<u8>) -> W,
        read_input: impl Fn() -> R,
        next_control: impl Fn() -> C,
    ) -> anyhow::Result<Ended>
    where
        W: Future<Output = anyhow::Result<()>>,
        R: Future<Output = anyhow::Result<Option<Vec<u8>>>>,
        C: Future<Output = anyhow::Result<Control>>,
    {
        let Channel { replies, mut inputs } = self.0;
        let (data, mut queued_data) = mpsc::channel(1);
        let (controls, mut queued_controls) = mpsc::channel(MAX_QUEUED_CONTROLS);
        let window = InputWindow::default();

        let queue_input = async {
            while let Some(chunk) = read_input().await? {
                window.reserve(chunk.len()).await;
                let _ = data.send(Input::Data(chunk)).await;
            }
            let _ = data.send(Input::End).await;
            pending().await
        };
        let queue_controls = async {
            loop {
                match next_control().await? {
                    Control::Signal(number) => {
                        drop(controls.try_send(Input::Signal(number.into())))
                    }
                    Control::Resize(size) => drop(controls.try_send(Input::Resize(size))),
                    Control::Consumed(bytes) => drop(controls.send(Input::Consumed(bytes)).await),
                }
            }
        };
        let send = async {
            loop {
                let input = tokio::select! {
                    Some(input) = queued_controls.recv() => input,
                    Some(input) = queued_data.recv() => input,
                };
                // This fails if the guest has hung up, but its last replies are still to be read.
                let _ = inputs.send(&input).await;
            }
        };
        tokio::select! {
            outcome = receive(replies, &window, write_output) => outcome,
            failure = queue_input => failure,
            failure = queue_controls => failure,
            never = send => never,
        }
    }
}

/// Handles the init's replies up to the exit status.
async fn receive<W: Future<Output = anyhow::Result<()>>>(
    mut replies: Replies,
    window: &InputWindow,
    write_output: impl Fn(OutputStream, Vec<u8>) -> W,
) -> anyhow::Result<Ended> {
    const CANNOT_WRITE: &str = "cannot write the command's output";
    // Only the last such line is kept, so that a hostile guest cannot flood the log.
    let mut out_of_memory = None;
    while let Some(reply) = replies.next().await? {
        match reply {
            Reply::Output(bytes) => {
                write_output(OutputStream::Output, bytes).await.context(CANNOT_WRITE)?;
            }
            Reply::Error(bytes) => {
                write_output(OutputStream::Error, bytes).await.context(CANNOT_WRITE)?;
            }
            Reply::Consumed(bytes) => window.acknowledge(bytes),
            Reply::OutOfMemory(line) => out_of_memory = Some(line),
            Reply::Exited(status) => return Ok(Ended { status: Some(status), out_of_memory }),
            Reply::Done
            | Reply::Failed { .. }
            | Reply::HasCommand
            | Reply::Ended(_)
            | Reply::KernelText(_)
            | Reply::Files(_)
            | Reply::Item(_) => {
                bail!(UNEXPECTED_REPLY)
            }
        }
    }
    Ok(Ended { status: None, out_of_memory })
}

/// `line` is what the guest's kernel has logged about a kill by its OOM killer.
pub(crate) fn warn_of_oom(line: &str) {
    tracing::warn!("the guest ran out of memory, and its kernel says {line:?}; raise --memory");
}
