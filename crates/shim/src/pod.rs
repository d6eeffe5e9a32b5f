//! A pod: its guest, and what its containers need of the host together.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use ebb_api::Name;
use ebb_cgroup::{Assigned, Cgroup};
use ebb_jobs::pod::{PodGuest, PodSpec, VmmProgram};
use tokio::sync::{OnceCell, watch};
use tokio::task::{AbortHandle, spawn_blocking};
use tokio::time::{sleep, timeout};

use crate::oci::{Annotations, Resources, Spec, namespaces};
use crate::settings::Settings;
use crate::sizing::{self, Demands, Node};

/// The kubelet allows each of its requests this long.
const RESIZE_DURATION: Duration = Duration::from_secs(120);
const RESIZE_POLL_PERIOD: Duration = Duration::from_millis(200);

/// What a shim knows before its first container.
pub struct Identity {
    /// containerd's namespace.
    pub namespace: String,
    /// A number that tells this shim from the host's others.
    pub unique: u32,
    /// The arguments with which this program is a pod's VMM.
    pub vmm_arguments: Vec<OsString>,
}

pub struct Pod {
    pub guest: PodGuest,
    /// The folder of the image cache.
    pub cache: PathBuf,
    /// The cgroup of a Kubernetes pod whose memory is limited.
    limited: Option<Assigned>,
    /// The task that watches that limit during a resize.
    resize: parking_lot::Mutex<Option<AbortHandle>>,
    booted: OnceCell<Result<(), String>>,
    /// Once the VMM has gone and left nothing, whether the host's OOM killer has ended it.
    ending: watch::Sender<Option<bool>>,
}

/// What one container needs of the host.
#[derive(Clone, Default)]
pub struct Claim {
    pub memory_limit: u64,
    request: u64,
    oom_score: i32,
    /// The host's CPUs and memory nodes that it may use, or empty for any.
    cpusets: [String; 2],
}

impl Claim {
    pub fn new(spec: &Spec, annotations: &Annotations) -> Self {
        let resources = &spec.linux.resources;
        let oom_score = spec.process.oom_score_adj;
        let mut claim = Self { oom_score, ..Self::default() };
        if annotations.is_member() {
            claim.request =
                sizing::kubernetes_request(oom_score, resources.memory_limit(), Node::this());
        }
        claim.updated(resources)
    }

    /// Replaces what `resources` has.
    pub fn updated(mut self, resources: &Resources) -> Self {
        self.memory_limit = resources.memory_limit().unwrap_or(self.memory_limit);
        self.request = self.request.max(resources.protected_memory());
        for (list, new) in self.cpusets.iter_mut().zip([&resources.cpu.cpus, &resources.cpu.mems]) {
            if !new.is_empty() {
                new.clone_into(list);
            }
        }
        self
    }
}

impl Pod {
    /// Starts the VMM for a pod's first container, which has this ID.
    pub fn new(
        identity: &Identity,
        id: &str,
        spec: &Spec,
        annotations: &Annotations,
    ) -> anyhow::Result<Arc<Self>> {
        let settings = Settings::read()?;
        let cgroup_path = Some(spec.linux.cgroups_path.clone()).filter(|path| !path.is_empty());
        let cgroup =
            cgroup_path.as_deref().map(Assigned::parse).transpose().map_err(anyhow::Error::msg)?;
        let of_pod = cgroup.as_ref().filter(|_| annotations.is_sandbox()).map(Assigned::parent);
        let demands = match annotations.is_sandbox() {
            true => Demands::of_sandbox(annotations, of_pod.as_ref()),
            false => Demands::of_container(&spec.linux.resources),
        };
        let (usable_memory, cpus) = demands.size(Node::this(), &settings);
        let pod = ebb_api::Pod {
            namespace: annotations.get("sandbox-namespace").unwrap_or(&identity.namespace).into(),
            name: annotations.get("sandbox-name").unwrap_or(id).into(),
        };
        let name = Name::of_pod(&pod.name, identity.unique);
        let guest_spec = PodSpec {
            pod,
            usable_memory,
            cpus,
            kernel: settings.kernel,
            scratch_bytes: settings.scratch.0,
            cgroup: cgroup_path,
            network_namespace: namespaces::network_path(&spec.linux.namespaces)?,
        };
        let program =
            VmmProgram { arguments: identity.vmm_arguments.clone(), cache: settings.cache };
        // systemd removes a scope as soon as it is empty, so the pod's cgroup is watched if there is one.
        let watched = of_pod.or_else(|| Some(cgroup.as_ref()?.cgroup().clone()));
        let pod = Arc::new(Self {
            guest: PodGuest::spawn(name, guest_spec, &program)?,
            cache: program.cache,
            limited: cgroup.filter(|_| annotations.is_sandbox() && demands.memory.is_limited),
            resize: None.into(),
            booted: OnceCell::new(),
            ending: watch::Sender::new(None),
        });
        tokio::spawn(Arc::clone(&pod).clean_up_at_end(watched));
        Ok(pod)
    }

    async fn clean_up_at_end(self: Arc<Self>, watched: Option<Cgroup>) {
        let oom_kills = || watched.as_ref().map_or(0, Cgroup::oom_kills);
        let before = oom_kills();
        self.guest.ended().await;
        let was_oom_killed = oom_kills() > before;
        let leftovers = self.guest.leftovers();
        if let Ok(Err(error)) = spawn_blocking(move || leftovers.remove()).await {
            tracing::warn!("{error:#}");
        }
        self.ending.send_replace(Some(was_oom_killed));
    }

    /// Waits until the VMM has gone and left nothing, and returns whether the OOM killer has ended it.
    pub async fn ended(&self) -> bool {
        let mut ending = self.ending.subscribe();
        ending.wait_for(Option::is_some).await.is_ok_and(|ending| *ending == Some(true))
    }

    /// Starts the guest, unless that has been done.
    pub async fn boot(&self) -> anyhow::Result<()> {
        let boot = async || {
            let outcome = match self.make_room() {
                Ok(()) => self.guest.boot().await,
                failure => failure,
            };
            outcome.map_err(|error| format!("{error:#}"))
        };
        let outcome = self.booted.get_or_init(boot).await.clone();
        outcome.map_err(|cause| anyhow!("cannot start the pod's guest: {cause}"))
    }

    /// The guest enforces the pod's limit, and the host's must leave room for the guest's kernel.
    fn make_room(&self) -> anyhow::Result<()> {
        let Some(cgroup) = &self.limited else { return Ok(()) };
        cgroup
            .raise_parents_limit(self.guest.size().most_on_host())
            .context("cannot raise the pod's memory.max")
    }

    /// The kubelet sets the host's limit again when it resizes a pod, and may do so after the last
    /// request that it makes of the shim.
    pub fn keep_room_during_resize(self: &Arc<Self>) {
        let pod = Arc::clone(self);
        let keep = async move {
            while !pod.guest.has_ended() {
                pod.make_room()?;
                sleep(RESIZE_POLL_PERIOD).await;
            }
            anyhow::Ok(())
        };
        let task = tokio::spawn(async move {
            if let Ok(Err(error)) = timeout(RESIZE_DURATION, keep).await {
                tracing::warn!("{error:#}");
            }
        });
        self.resize.lock().replace(task.abort_handle()).inspect(AbortHandle::abort);
    }

    /// Refuses limits that the guest is too small for. `others` is the memory of its other containers.
    pub fn check_room(&self, resources: &Resources, others: u64) -> anyhow::Result<()> {
        let PodSpec { usable_memory, cpus, .. } = *self.guest.spec();
        const REMEDY: &str = "and a guest cannot grow; make the pod again with the new limits";
        let memory = resources.memory_limit().map_or(0, |limit| limit.saturating_add(others));
        ensure!(
            memory.min(Node::this().memory) <= usable_memory,
            "the pod's guest has room for {}, {REMEDY}",
            ebb_units::Size(usable_memory)
        );
        let wanted = resources.cpu_quota().map_or(0, |(quota, period)| quota.div_ceil(period));
        ensure!(
            Node::this().most_cpus(wanted) <= cpus,
            "the pod's guest has {cpus} vCPUs, {REMEDY}"
        );
        Ok(())
    }

    /// Refuses a request for more memory than the guest has, which only a container without a limit can make.
    pub fn check_request(&self, claim: &Claim) -> anyhow::Result<()> {
        let room = self.guest.spec().usable_memory;
        ensure!(
            claim.request <= room,
            "the container requests more memory than the {} that its guest has; give it a memory limit",
            ebb_units::Size(room)
        );
        Ok(())
    }

    /// Gives the VMM what its containers claim together.
    pub async fn apply(&self, claims: &[Claim]) -> anyhow::Result<()> {
        self.make_room()?;
        self.guest
            .set_priority(sizing::priority(claims.iter().map(|claim| claim.request).sum()))
            .await?;
        let pid = self.guest.pid();
        if let Some(score) = claims.iter().map(|claim| claim.oom_score).min() {
            std::fs::write(format!("/proc/{pid}/oom_score_adj"), score.to_string())
                .context("cannot set the VMM's oom_score_adj")?;
        }
        for (index, file) in ["cpuset.cpus", "cpuset.mems"].into_iter().enumerate() {
            let lists: Vec<_> = claims.iter().map(|claim| claim.cpusets[index].as_str()).collect();
            if lists.iter().any(|list| !list.is_empty()) {
                let union = if lists.contains(&"") { "\n".into() } else { lists.join(",") };
                let own = Cgroup::of(pid).and_then(|cgroup| cgroup.owned_by(pid));
                let own = own.with_context(|| format!("{file} needs a cgroupsPath"))?;
                own.pin(file, &union)
                    .with_context(|| format!("cannot set the VMM's {file} to {union:?}"))?;
            }
        }
        Ok(())
    }
}
