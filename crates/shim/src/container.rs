//! A container, and the life of each of its processes.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{bail, ensure};
use containerd_shim_protos::events::task::{
    TaskExecStarted, TaskExit, TaskOOM, TaskPaused, TaskResumed, TaskStart,
};
use containerd_shim_protos::topics::*;
use ebb_init::Ended;
use ebb_init::pod::{Number, PodRequest};
use ebb_jobs::pod::SharedVolume;
use ebb_jobs::{Command, Control};
use parking_lot::Mutex;
use tokio::time::timeout;

use crate::events::Publisher;
use crate::plan::Plan;
use crate::pod::{Claim, Pod};
use crate::process::{Exit, Process, State};
use crate::refusal::Refusal;

/// The status of a process that has been killed, or has ended with its guest.
pub const KILLED: u32 = 137;
/// The status of one that could not be started, which is what containerd reports for that.
const NOT_STARTED: u32 = 128;
/// A guest that has not ended a container this long after `SIGKILL` is killed as a whole.
const KILL_TIMEOUT: Duration = Duration::from_secs(60);
/// A guest that has hung up on a process has this long to end.
const ENDING_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Container {
    pub id: String,
    pub number: Number,
    pub bundle: PathBuf,
    pub pid: HostPid,
    pub pod: Arc<Pod>,
    pub plan: Plan,
    /// `None` for a sandbox, which claims nothing.
    pub claim: Mutex<Option<Claim>>,
    pub first: Arc<Process>,
    pub execs: Mutex<BTreeMap<String, Arc<Process>>>,
    pub is_paused: AtomicBool,
    pub volumes: tokio::sync::Mutex<Vec<SharedVolume>>,
    pub events: Publisher,
}

/// The process ID that containerd knows a container by.
///
/// A pod's first container has the VMM's. containerd names another's namespaces by its ID too, so each
/// must have one of its own, and gets that of a thread which does nothing.
pub struct HostPid {
    pub number: u32,
    _thread: Option<std::sync::mpsc::Sender<()>>,
}

impl HostPid {
    pub fn of_vmm(pod: &Pod) -> Self {
        Self { number: pod.guest.pid(), _thread: None }
    }

    pub fn reserve() -> anyhow::Result<Self> {
        let (report, reported) = std::sync::mpsc::channel();
        let (hold, released) = std::sync::mpsc::channel();
        std::thread::Builder::new().name("container".into()).spawn(move || {
            let _ = report.send(rustix::thread::gettid());
            let _ = released.recv();
        })?;
        Ok(Self { number: reported.recv()?.as_raw_pid().cast_unsigned(), _thread: Some(hold) })
    }
}

impl Container {
    /// The exec with this ID, or for an empty one the first process.
    pub fn process(&self, exec_id: &str) -> anyhow::Result<Arc<Process>> {
        if exec_id.is_empty() {
            return Ok(Arc::clone(&self.first));
        }
        let found = self.execs.lock().get(exec_id).cloned();
        Ok(found.ok_or_else(|| Refusal::NotFound(format!("exec {exec_id:?}")))?)
    }

    pub fn require_running(&self) -> anyhow::Result<()> {
        ensure!(
            self.first.state() == State::Running,
            Refusal::WrongState("the container is not running")
        );
        Ok(())
    }

    /// Starts a process. `claims` are those of the pod's containers, with this one's.
    pub async fn start(
        self: Arc<Self>,
        process: Arc<Process>,
        claims: &[Claim],
    ) -> anyhow::Result<()> {
        let starting = process.lock_start().await;
        ensure!(
            process.state() == State::Created,
            Refusal::WrongState("the process has been started already")
        );
        process.open_input()?;
        let started = match process.is_first() {
            true => self.start_first(claims).await,
            false => self.start_further(&process).await,
        };
        let command = started.inspect_err(|_| {
            process.set_stopped(NOT_STARTED);
        })?;
        process.set_running();
        let container_id = self.id.clone();
        let pid = self.pid.number;
        if process.is_first() {
            self.events.publish(
                TASK_START_EVENT_TOPIC,
                TaskStart { container_id, pid, ..Default::default() },
            );
        } else {
            let exec_id = process.exec_id.clone();
            let event = TaskExecStarted { container_id, exec_id, pid, ..Default::default() };
            self.events.publish(TASK_EXEC_STARTED_EVENT_TOPIC, event);
        }
        drop(starting);
        tokio::spawn(async move { self.follow(&process, command).await });
        Ok(())
    }

    async fn start_first(&self, claims: &[Claim]) -> anyhow::Result<Command> {
        self.pod.boot().await?;
        self.pod.apply(claims).await?;
        let request = self.plan.realize(&self.pod, &mut *self.volumes.lock().await).await?;
        self.pod.guest.start(PodRequest::Start(self.number, request.into())).await
    }

    async fn start_further(&self, process: &Process) -> anyhow::Result<Command> {
        self.require_running()?;
        ensure!(!self.is_paused.load(Relaxed), Refusal::WrongState("the container is paused"));
        self.pod.guest.start(PodRequest::Exec(self.number, process.settings.clone().into())).await
    }

    async fn follow(&self, process: &Process, command: Command) {
        let ended = process.follow(command).await.unwrap_or_else(|error| {
            tracing::warn!("cannot follow a process of the container {:?}: {error:#}", self.id);
            Ended::default()
        });
        // Without a status the guest has usually ended. If not, its init kills a process whose
        // connection has closed.
        let is_oom_killed = match ended.status {
            Some(_) => ended.out_of_memory.is_some(),
            None => timeout(ENDING_TIMEOUT, self.pod.ended()).await.unwrap_or(false),
        };
        if is_oom_killed && process.is_first() {
            let event = TaskOOM { container_id: self.id.clone(), ..Default::default() };
            self.events.publish(TASK_OOM_EVENT_TOPIC, event);
            // The kubelet takes the reason that a container has when it first sees the exit.
            self.events.flush().await;
        }
        self.finish(process, ended.status.map_or(KILLED, u32::from));
    }

    fn finish(&self, process: &Process, exit_status: u32) {
        let Exit { time, .. } = process.set_stopped(exit_status);
        let event = TaskExit {
            container_id: self.id.clone(),
            id: if process.is_first() { &self.id } else { &process.exec_id }.clone(),
            pid: self.pid.number,
            exit_status,
            exited_at: Some(time.into()).into(),
            ..Default::default()
        };
        self.events.publish(TASK_EXIT_EVENT_TOPIC, event);
    }

    /// Sends a signal to a process, or with `is_for_all` to every process of the container.
    pub async fn kill(
        &self,
        process: Arc<Process>,
        signal: u32,
        is_for_all: bool,
    ) -> anyhow::Result<()> {
        let Ok(signal @ 0..=64) = u8::try_from(signal) else {
            bail!("there is no signal {signal}")
        };
        let is_fatal = i32::from(signal) == libc::SIGKILL;
        let starting = process.lock_start().await;
        match process.state() {
            State::Stopped(_) => bail!(Refusal::Finished),
            State::Created if signal == 0 => return Ok(()),
            // There is no process yet that could handle the signal.
            State::Created => {
                self.finish(&process, 128 + u32::from(signal));
                return Ok(());
            }
            State::Running => drop(starting),
        }
        if is_fatal && process.is_first() {
            let pod = Arc::clone(&self.pod);
            let first = Arc::clone(&process);
            tokio::spawn(async move {
                if timeout(KILL_TIMEOUT, first.wait()).await.is_err() {
                    tracing::warn!("the pod's guest does not end a container, and is being killed");
                    pod.guest.kill().await;
                }
            });
        }
        // The end of the first process is that of all the others.
        if is_for_all && process.is_first() && !is_fatal {
            return self.pod.guest.tell(PodRequest::SignalAll(self.number, signal.into())).await;
        }
        process.send(Control::Signal(signal));
        Ok(())
    }

    pub async fn set_paused(self: Arc<Self>, is_paused: bool) -> anyhow::Result<()> {
        self.require_running()?;
        let freeze = ("cgroup.freeze".into(), u8::from(is_paused).to_string());
        self.pod.guest.tell(PodRequest::Configure(self.number, vec![freeze])).await?;
        self.is_paused.store(is_paused, Relaxed);
        let container_id = self.id.clone();
        if is_paused {
            let event = TaskPaused { container_id, ..Default::default() };
            self.events.publish(TASK_PAUSED_EVENT_TOPIC, event);
        } else {
            let event = TaskResumed { container_id, ..Default::default() };
            self.events.publish(TASK_RESUMED_EVENT_TOPIC, event);
        }
        Ok(())
    }

    /// Removes a container that has stopped from a guest that goes on. `claims` are those of the others.
    pub async fn remove(self: Arc<Self>, claims: Vec<Claim>) {
        let guest = &self.pod.guest;
        let remove = async {
            let applied = self.pod.apply(&claims).await;
            for volume in std::mem::take(&mut *self.volumes.lock().await) {
                guest.release(volume).await?;
            }
            guest.tell(PodRequest::Remove(self.number)).await.and(applied)
        };
        // The rest of the pod often ends meanwhile, which takes all of this with it.
        if let Err(error) = remove.await
            && timeout(ENDING_TIMEOUT, guest.ended()).await.is_err()
        {
            tracing::warn!("cannot remove the container {:?} from its guest: {error:#}", self.id);
        }
    }
}
