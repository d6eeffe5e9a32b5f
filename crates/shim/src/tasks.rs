//! The containers that one shim serves, and the pod that they are in.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, ensure};
use containerd_shim_protos::api::{CreateTaskRequest, ExecProcessRequest};
use containerd_shim_protos::events::task::{TaskCreate, TaskDelete, TaskExecAdded, TaskIO};
use containerd_shim_protos::topics::*;
use ebb_init::pod::{Number, PodRequest};
use parking_lot::Mutex;

use crate::container::{Container, HostPid};
use crate::events::Publisher;
use crate::oci::{self, Resources, Spec, namespaces, unsupported};
use crate::plan::Plan;
use crate::pod::{Claim, Identity, Pod};
use crate::process::{Exit, Process, State};
use crate::refusal::Refusal;
use crate::rootfs::Rootfs;
use crate::stdio::Paths;

/// The file of each bundle that says what to remove if the shim has been killed.
pub const LEFTOVERS_FILE: &str = "ebb-leftovers.json";

pub struct Tasks {
    identity: Identity,
    pub events: Publisher,
    contents: Mutex<Contents>,
}

#[derive(Default)]
struct Contents {
    /// These all have the same pod.
    containers: BTreeMap<String, Arc<Container>>,
    last_number: Number,
    /// The folder that containerd has made for the pod's `/dev/shm`.
    shared_memory: Option<PathBuf>,
}

pub fn no_checkpoints() -> anyhow::Error {
    unsupported("checkpoints", "a guest with volumes cannot be saved")
}

impl Tasks {
    pub fn new(identity: Identity, events: Publisher) -> Self {
        Self { identity, events, contents: Mutex::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.contents.lock().containers.is_empty()
    }

    pub fn container(&self, id: &str) -> anyhow::Result<Arc<Container>> {
        let found = self.contents.lock().containers.get(id).cloned();
        Ok(found.ok_or_else(|| Refusal::NotFound(format!("container {id:?}")))?)
    }

    pub fn process(
        &self,
        id: &str,
        exec_id: &str,
    ) -> anyhow::Result<(Arc<Container>, Arc<Process>)> {
        let container = self.container(id)?;
        container.process(exec_id).map(|process| (container, process))
    }

    /// The claims of the containers that have not stopped.
    pub fn claims(&self) -> Vec<Claim> {
        let contents = self.contents.lock();
        let alive = contents
            .containers
            .values()
            .filter(|one| !matches!(one.first.state(), State::Stopped(_)));
        alive.filter_map(|container| container.claim.lock().clone()).collect()
    }

    /// Checks a container's configuration, and returns its process ID. The guest learns of it only as it starts.
    pub fn create(&self, request: CreateTaskRequest) -> anyhow::Result<u32> {
        let CreateTaskRequest {
            id, bundle, rootfs: mounts, terminal, stdin, stdout, stderr, ..
        } = request;
        if !request.checkpoint.is_empty() {
            return Err(no_checkpoints());
        }
        let folder = Path::new(&bundle);
        let (spec, annotations) = Spec::read(folder)?;
        let mut contents = self.contents.lock();
        let Contents { containers, last_number, shared_memory } = &mut *contents;
        ensure!(!containers.contains_key(&id), Refusal::Exists(format!("a container {id:?}")));
        let pod = containers.values().next().map(|other| Arc::clone(&other.pod));
        ensure!(
            pod.is_some() || !annotations.is_member(),
            "the pod's sandbox does not run under ebb, or has ended"
        );
        if annotations.is_sandbox() {
            *shared_memory = spec.mounts.iter().find_map(oci::mounts::Mount::shared_memory);
        }

        let container_of =
            |pid| Some(containers.values().find(|other| other.pid.number == pid)?.number);
        let container_of = pod.is_some().then_some(&container_of as &dyn Fn(_) -> _);
        let namespaces = namespaces::translate(&spec.linux.namespaces, container_of)?;
        let rootfs = Rootfs::new(folder.join(&spec.root.path), &mounts)?;
        let plan =
            Plan::new(&spec, &annotations, folder, rootfs, namespaces, shared_memory.as_deref())?;
        let paths = Paths {
            input: stdin.clone(),
            output: stdout.clone(),
            error: stderr.clone(),
            is_terminal: terminal,
        };
        let first = Process::new(String::new(), paths, plan.container.process.clone())?;
        let claim = Claim::new(&spec, &annotations);
        let (pid, pod) = match pod {
            Some(pod) => {
                pod.check_room(&spec.linux.resources, 0)?;
                pod.check_request(&claim)?;
                (HostPid::reserve()?, pod)
            }
            None => {
                let pod = Pod::new(&self.identity, &id, &spec, &annotations)?;
                (HostPid::of_vmm(&pod), pod)
            }
        };
        std::fs::write(folder.join(LEFTOVERS_FILE), serde_json::to_vec(&pod.guest.leftovers())?)
            .context("cannot write to the container's bundle")?;

        *last_number += 1;
        let host_pid = pid.number;
        let container = Container {
            id: id.clone(),
            number: *last_number,
            bundle: folder.into(),
            pid,
            pod,
            plan,
            claim: (!annotations.is_sandbox()).then_some(claim).into(),
            first: first.into(),
            execs: Mutex::default(),
            is_paused: false.into(),
            volumes: Default::default(),
            events: self.events.clone(),
        };
        containers.insert(id.clone(), container.into());
        let io = Some(TaskIO { stdin, stdout, stderr, terminal, ..Default::default() }).into();
        let event = TaskCreate {
            container_id: id,
            bundle,
            rootfs: mounts,
            io,
            pid: host_pid,
            ..Default::default()
        };
        self.events.publish(TASK_CREATE_EVENT_TOPIC, event);
        Ok(host_pid)
    }

    /// Adds a process to a container, without starting it.
    pub fn add_exec(&self, request: ExecProcessRequest) -> anyhow::Result<()> {
        let ExecProcessRequest { id, exec_id, terminal, stdin, stdout, stderr, spec, .. } = request;
        let container = self.container(&id)?;
        container.require_running()?;
        ensure!(
            container.process(&exec_id).is_err(),
            Refusal::Exists(format!("an exec {exec_id:?}"))
        );
        let seccomp = container.first.settings.seccomp.clone();
        let settings = oci::parse::<oci::Process>(&spec.value)?.translate(seccomp)?;
        let paths = Paths { input: stdin, output: stdout, error: stderr, is_terminal: terminal };
        container
            .execs
            .lock()
            .insert(exec_id.clone(), Process::new(exec_id.clone(), paths, settings)?.into());
        let event = TaskExecAdded { container_id: id, exec_id, ..Default::default() };
        self.events.publish(TASK_EXEC_ADDED_EVENT_TOPIC, event);
        Ok(())
    }

    /// Changes the limits that `resources` has.
    pub async fn update(&self, container: &Container, resources: &Resources) -> anyhow::Result<()> {
        container.pod.keep_room_during_resize();
        // The CRI plugin repeats the rules that the container has.
        if !resources.devices.is_empty() && resources.devices != container.plan.device_rules {
            return Err(unsupported(
                "a change of a container's devices",
                "start it again with the new rules",
            ));
        }
        // A start that is under way would apply the old limits after these.
        drop(container.first.lock_start().await);
        container.require_running()?;
        let old = container.claim.lock().clone().unwrap_or_default();
        let all: u64 = self.claims().iter().map(|claim| claim.memory_limit).sum();
        let is_raised = resources.memory_limit() > Some(old.memory_limit);
        container.pod.check_room(resources, if is_raised { all - old.memory_limit } else { 0 })?;
        container
            .pod
            .guest
            .tell(PodRequest::Configure(container.number, resources.translate()?))
            .await?;
        container.claim.lock().iter_mut().for_each(|claim| *claim = old.clone().updated(resources));
        container.pod.apply(&self.claims()).await
    }

    /// Deletes a process that does not run. With the first goes its container, and with the last of
    /// those the guest.
    pub async fn delete(
        &self,
        container: &Arc<Container>,
        process: &Process,
    ) -> anyhow::Result<Exit> {
        let exit = process.settle().await?;
        if !process.is_first() {
            container.execs.lock().remove(&process.exec_id);
            return Ok(exit);
        }
        let pod = &container.pod;
        let is_last = {
            let containers = &mut self.contents.lock().containers;
            containers.remove(&container.id);
            containers.is_empty()
        };
        if is_last {
            pod.guest.stop().await;
            pod.ended().await;
        } else {
            // containerd need not wait while the guest deletes files, or for one that does not answer.
            tokio::spawn(Arc::clone(container).remove(self.claims()));
        }
        let event = TaskDelete {
            container_id: container.id.clone(),
            pid: container.pid.number,
            exit_status: exit.status,
            exited_at: Some(exit.time.into()).into(),
            ..Default::default()
        };
        self.events.publish(TASK_DELETE_EVENT_TOPIC, event);
        Ok(exit)
    }
}
