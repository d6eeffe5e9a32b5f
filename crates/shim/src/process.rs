//! A process of a container: its state, and its streams while it runs.

use std::sync::Arc;
use std::time::SystemTime;

use ebb_init::Ended;
use ebb_jobs::{Command, Control};
use tokio::sync::{Mutex, MutexGuard, mpsc, watch};
use tokio::task::AbortHandle;

use crate::backlog::Backlog;
use crate::refusal::Refusal;
use crate::stdio::{Input, Outputs, Paths};

/// Further signals and resizes are dropped while this many wait for a guest that does not read.
const MAX_QUEUED_CONTROLS: usize = 64;

#[derive(Clone, Copy, PartialEq)]
pub enum State {
    Created,
    Running,
    Stopped(Exit),
}

#[derive(Clone, Copy, PartialEq)]
pub struct Exit {
    pub status: u32,
    pub time: SystemTime,
}

pub struct Process {
    /// containerd's ID of an exec, or empty for a container's first process.
    pub exec_id: String,
    pub paths: Paths,
    pub settings: ebb_init::pod::Process,
    state: watch::Sender<State>,
    /// Held while the process is being started.
    starting: Mutex<()>,
    input: Arc<Input>,
    controls: mpsc::Sender<Control>,
    queued_controls: Mutex<mpsc::Receiver<Control>>,
    backlog: Arc<Backlog>,
    /// The task that serves the FIFOs, which goes on after the exit.
    streams: AbortHandle,
}

impl Process {
    pub fn new(
        exec_id: String,
        paths: Paths,
        settings: ebb_init::pod::Process,
    ) -> anyhow::Result<Self> {
        let outputs = paths.open_outputs()?;
        let (controls, queued_controls) = mpsc::channel(MAX_QUEUED_CONTROLS);
        let backlog = Arc::<Backlog>::default();
        let input = Arc::<Input>::default();
        let streams = tokio::spawn(serve(Arc::clone(&backlog), Arc::clone(&input), outputs));
        Ok(Self {
            exec_id,
            paths,
            settings,
            state: watch::Sender::new(State::Created),
            starting: Mutex::default(),
            input,
            controls,
            queued_controls: queued_controls.into(),
            backlog,
            streams: streams.abort_handle(),
        })
    }

    pub fn is_first(&self) -> bool {
        self.exec_id.is_empty()
    }

    pub fn state(&self) -> State {
        *self.state.borrow()
    }

    /// Waits for a start that is under way, and keeps any other from beginning.
    pub async fn lock_start(&self) -> MutexGuard<'_, ()> {
        self.starting.lock().await
    }

    pub fn set_running(&self) {
        self.state.send_replace(State::Running);
    }

    pub fn set_stopped(&self, status: u32) -> Exit {
        let exit = Exit { status, time: SystemTime::now() };
        self.backlog.end();
        self.state.send_replace(State::Stopped(exit));
        exit
    }

    /// Returns how a process that does not run has ended. One that was never started cannot be afterwards.
    pub async fn settle(&self) -> Result<Exit, Refusal> {
        let _starting = self.lock_start().await;
        match self.state() {
            State::Running => Err(Refusal::WrongState("the process is still running")),
            State::Created => Ok(self.set_stopped(0)),
            State::Stopped(exit) => Ok(exit),
        }
    }

    pub async fn wait(&self) -> Exit {
        let mut changes = self.state.subscribe();
        loop {
            if let State::Stopped(exit) = *changes.borrow_and_update() {
                return exit;
            }
            let _ = changes.changed().await;
        }
    }

    /// Sends a signal or a new size, once the process runs.
    pub fn send(&self, control: Control) {
        let _ = self.controls.try_send(control);
    }

    /// This lets a client write, so it waits for the start. `ctr` cannot report the end of its input before that.
    pub fn open_input(&self) -> anyhow::Result<()> {
        self.input.open(&self.paths.input)
    }

    pub fn close_input(&self) -> anyhow::Result<()> {
        self.open_input().map(|()| self.input.release())
    }

    /// Carries the streams until the process has exited and its output has been read. containerd 1.6
    /// drops what is left in the FIFOs once it learns of the exit.
    pub async fn follow(&self, command: Command) -> anyhow::Result<Ended> {
        let write_output = |stream, bytes| std::future::ready(self.backlog.push(stream, bytes));
        let read_input = || async {
            match self.input.read().await {
                // As under runc, a terminal's input has no end.
                None if self.paths.is_terminal => std::future::pending().await,
                chunk => Ok(chunk),
            }
        };
        let next_control = || async {
            let mut controls = self.queued_controls.lock().await;
            tokio::select! {
                Some(control) = controls.recv() => Ok(control),
                bytes = self.backlog.acknowledge() => Ok(Control::Consumed(bytes)),
            }
        };
        let ended = command.follow_to_end(write_output, read_input, next_control).await;
        if let left @ 1.. = self.backlog.unwritten()
            && let Err(error) = self.paths.enlarge_outputs(left)
        {
            tracing::warn!("a slow reader may lose the end of a process's output: {error}");
        }
        self.backlog.finish().await;
        ended
    }
}

/// Writes a process's output, and discards the input that it leaves. containerd ends an exec only once
/// its write of that has returned.
async fn serve(backlog: Arc<Backlog>, input: Arc<Input>, outputs: Outputs) {
    let discard = async {
        backlog.ended().await;
        while input.read().await.is_some() {
            // An endless input must leave time for the shim's other work.
            tokio::task::yield_now().await;
        }
    };
    tokio::join!(backlog.write_to(outputs), discard);
}

impl Drop for Process {
    fn drop(&mut self) {
        self.streams.abort();
    }
}
