//! containerd's task API.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use async_trait::async_trait;
use containerd_shim_protos::api::*;
use containerd_shim_protos::shim_async::Task;
use containerd_shim_protos::ttrpc::Result;
use containerd_shim_protos::ttrpc::asynchronous::TtrpcContext as Call;
use ebb_init::WindowSize;
use ebb_jobs::Control;
use tokio::sync::Notify;

use crate::events::to_any;
use crate::oci;
use crate::process::State;
use crate::refusal::to_status;
use crate::statistics;
use crate::tasks::Tasks;

pub struct Service {
    pub tasks: Arc<Tasks>,
    /// Notified when the shim is to exit.
    pub exit: Arc<Notify>,
}

fn answer<T>(outcome: anyhow::Result<T>) -> Result<T> {
    outcome.map_err(|error| to_status(&error))
}

fn done(outcome: anyhow::Result<()>) -> Result<Empty> {
    answer(outcome).map(|()| Empty::new())
}

/// ttrpc drops a request whose deadline has passed. A task of its own leaves no change half made.
async fn to_completion<T: Send + 'static>(
    change: impl Future<Output = anyhow::Result<T>> + Send + 'static,
) -> anyhow::Result<T> {
    tokio::spawn(change).await?
}

#[async_trait]
impl Task for Service {
    async fn create(&self, _: &Call, request: CreateTaskRequest) -> Result<CreateTaskResponse> {
        Ok(CreateTaskResponse { pid: answer(self.tasks.create(request))?, ..Default::default() })
    }

    async fn exec(&self, _: &Call, request: ExecProcessRequest) -> Result<Empty> {
        done(self.tasks.add_exec(request))
    }

    async fn start(&self, _: &Call, request: StartRequest) -> Result<StartResponse> {
        let (container, process) = answer(self.tasks.process(&request.id, &request.exec_id))?;
        let pid = container.pid.number;
        let claims = self.tasks.claims();
        answer(to_completion(async move { container.start(process, &claims).await }).await)?;
        Ok(StartResponse { pid, ..Default::default() })
    }

    async fn state(&self, _: &Call, request: StateRequest) -> Result<StateResponse> {
        let (container, process) = answer(self.tasks.process(&request.id, &request.exec_id))?;
        let (status, exit) = match process.state() {
            State::Created => (Status::CREATED, None),
            State::Running if container.is_paused.load(Relaxed) => (Status::PAUSED, None),
            State::Running => (Status::RUNNING, None),
            State::Stopped(exit) => (Status::STOPPED, Some(exit)),
        };
        let paths = process.paths.clone();
        Ok(StateResponse {
            id: if process.is_first() { request.id } else { request.exec_id.clone() },
            exec_id: request.exec_id,
            bundle: container.bundle.to_string_lossy().into(),
            pid: container.pid.number,
            status: status.into(),
            stdin: paths.input,
            stdout: paths.output,
            stderr: paths.error,
            terminal: paths.is_terminal,
            exit_status: exit.map_or(0, |exit| exit.status),
            exited_at: exit.map(|exit| exit.time.into()).into(),
            ..Default::default()
        })
    }

    async fn wait(&self, _: &Call, request: WaitRequest) -> Result<WaitResponse> {
        let (_, process) = answer(self.tasks.process(&request.id, &request.exec_id))?;
        let exit = process.wait().await;
        let exited_at = Some(exit.time.into()).into();
        Ok(WaitResponse { exit_status: exit.status, exited_at, ..Default::default() })
    }

    async fn kill(&self, _: &Call, request: KillRequest) -> Result<Empty> {
        let (container, process) = answer(self.tasks.process(&request.id, &request.exec_id))?;
        done(
            to_completion(
                async move { container.kill(process, request.signal, request.all).await },
            )
            .await,
        )
    }

    async fn delete(&self, _: &Call, request: DeleteRequest) -> Result<DeleteResponse> {
        let (container, process) = answer(self.tasks.process(&request.id, &request.exec_id))?;
        let pid = container.pid.number;
        let tasks = Arc::clone(&self.tasks);
        let exit =
            answer(to_completion(async move { tasks.delete(&container, &process).await }).await)?;
        let exited_at = Some(exit.time.into()).into();
        Ok(DeleteResponse { pid, exit_status: exit.status, exited_at, ..Default::default() })
    }

    async fn resize_pty(&self, _: &Call, request: ResizePtyRequest) -> Result<Empty> {
        let (_, process) = answer(self.tasks.process(&request.id, &request.exec_id))?;
        let [rows, columns] =
            [request.height, request.width].map(|count| count.try_into().unwrap_or(u16::MAX));
        process.send(Control::Resize(WindowSize { rows, columns }));
        Ok(Empty::new())
    }

    async fn close_io(&self, _: &Call, request: CloseIORequest) -> Result<Empty> {
        let (_, process) = answer(self.tasks.process(&request.id, &request.exec_id))?;
        done(if request.stdin { process.close_input() } else { Ok(()) })
    }

    async fn pause(&self, _: &Call, request: PauseRequest) -> Result<Empty> {
        let container = answer(self.tasks.container(&request.id))?;
        done(to_completion(container.set_paused(true)).await)
    }

    async fn resume(&self, _: &Call, request: ResumeRequest) -> Result<Empty> {
        let container = answer(self.tasks.container(&request.id))?;
        done(to_completion(container.set_paused(false)).await)
    }

    async fn update(&self, _: &Call, request: UpdateTaskRequest) -> Result<Empty> {
        let container = answer(self.tasks.container(&request.id))?;
        let resources = answer(oci::parse(&request.resources.value))?;
        let tasks = Arc::clone(&self.tasks);
        done(to_completion(async move { tasks.update(&container, &resources).await }).await)
    }

    async fn stats(&self, _: &Call, request: StatsRequest) -> Result<StatsResponse> {
        let container = answer(self.tasks.container(&request.id))?;
        let files = match container.first.state() {
            State::Running => {
                answer(container.pod.guest.read(container.number, &statistics::FILES).await)?
            }
            State::Created | State::Stopped(_) => Vec::new(),
        };
        let stats = to_any(statistics::TYPE.into(), &statistics::metrics(&files));
        Ok(StatsResponse { stats: Some(stats).into(), ..Default::default() })
    }

    /// The IDs of a guest's processes would mean others on the host, so only the container's own is listed.
    async fn pids(&self, _: &Call, request: PidsRequest) -> Result<PidsResponse> {
        let pid = answer(self.tasks.container(&request.id))?.pid.number;
        Ok(PidsResponse {
            processes: vec![ProcessInfo { pid, ..Default::default() }],
            ..Default::default()
        })
    }

    async fn checkpoint(&self, _: &Call, _: CheckpointTaskRequest) -> Result<Empty> {
        done(Err(crate::tasks::no_checkpoints()))
    }

    async fn connect(&self, _: &Call, request: ConnectRequest) -> Result<ConnectResponse> {
        let task_pid =
            self.tasks.container(&request.id).map_or(0, |container| container.pid.number);
        Ok(ConnectResponse { shim_pid: std::process::id(), task_pid, ..Default::default() })
    }

    async fn shutdown(&self, _: &Call, _: ShutdownRequest) -> Result<Empty> {
        if self.tasks.is_empty() {
            self.exit.notify_one();
        }
        Ok(Empty::new())
    }
}
