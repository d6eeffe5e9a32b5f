//! The VMM's side of a pod: starting the guest, and carrying out orders.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail};
use ebb_cgroup::Assigned;
use ebb_control::guest_log::OutputStream;
use ebb_control::init::UNEXPECTED_REPLY;
use ebb_control::{ConfigBuilder, ConsoleOutput, FatalSignalHandler, Instance, LaunchOptions, Vm};
use ebb_image::{Cache, Needs, Progress, Pull};
use ebb_init::pod::PodRequest;
use ebb_init::{Context as Defaults, Reply, Request};
use ebb_share::Volume;
use ebb_units::Size;
use rustix::process::{Pid, getppid};

use super::forward::Forwarder;
use super::orders::{Answer, Boot, Link, Order, PodSpec, Priority};
use super::{GuestSize, network};
use crate::{ImageSpec, Images, Job, PreparedVm, TemplateMaker};

/// containerd asks every container of the node for its statistics in turn, so one guest must not
/// hold that up for long, however many containers it has. It gets this much time in each period.
const READ_ALLOWANCE: Duration = Duration::from_secs(2);
const READ_PERIOD: Duration = Duration::from_secs(10);
/// The index that the shared folder has as a volume, which it is only so that confinement grants it.
const WHOLE_FOLDER: usize = 0;

/// The VMM of a pod, in the process that a [`PodGuest`](super::PodGuest) has started.
pub struct PodVmm {
    link: Link,
    /// What the guest needs for as long as it runs.
    held: Option<Held>,
    /// When the present period for reads began, and the time that they have taken in it.
    reads: (Instant, Duration),
}

struct Held {
    shared_folder: File,
    _mount_namespace: File,
    _images: Images,
}

/// Cancels the making of a template once the process that wants the guest has gone.
struct WhileWanted(Option<Pid>);

impl Progress for WhileWanted {
    fn begin(&self, _: &str, _: u64) {}

    fn advance(&self, _: u64) -> io::Result<()> {
        if getppid() == self.0 { Ok(()) } else { Err(io::Error::other("the pod has gone")) }
    }
}

impl PodVmm {
    /// Takes its orders from standard input.
    pub fn new() -> io::Result<Self> {
        let link = Link::new(io::stdin().as_fd().try_clone_to_owned()?.into())?;
        Ok(Self { link, held: None, reads: (Instant::now(), Duration::ZERO) })
    }

    /// Waits to be told what the guest is, and starts that. The caller runs the job beside
    /// [`Self::serve`]. Returns `None` if the pod has gone first, or has been told of a failure.
    pub async fn start(
        &mut self,
        templates: TemplateMaker,
        on_fatal_signal: FatalSignalHandler,
    ) -> anyhow::Result<Option<(Instance, Job)>> {
        let progress = WhileWanted(getppid());
        let Some(boot) = self.link.receive().await? else { return Ok(None) };
        match self.boot(boot, templates, on_fatal_signal, &progress).await {
            Ok(started) => Ok(Some(started)),
            Err(error) => {
                self.report(&error).await;
                Ok(None)
            }
        }
    }

    /// Says why the guest has failed, in case the pod is still waiting for it.
    pub async fn report(&mut self, error: &anyhow::Error) {
        self.link.send(&Answer::Failed(format!("{error:#}"))).await;
    }

    async fn boot(
        &mut self,
        Boot { name, spec, shared_folder }: Boot,
        templates: TemplateMaker,
        on_fatal_signal: FatalSignalHandler,
        progress: &dyn Progress,
    ) -> anyhow::Result<(Instance, Job)> {
        let [shared_folder, mount_namespace] = shared_folder.map(File::open);
        let shared_folder = shared_folder?;
        let (network, interfaces) = network::read()?;
        let whole = ebb_files::path_of_open(&shared_folder);
        let config = ConfigBuilder {
            name: Some(name.parse().map_err(anyhow::Error::msg)?),
            memory: Some(Size(GuestSize { usable: spec.usable_memory }.memory())),
            cpus: Some(spec.cpus),
            interfaces,
            volumes: vec![Volume { host: whole, guest: PathBuf::new(), is_read_only: false }],
            pod: Some(spec.pod.clone()),
            ..ConfigBuilder::default()
        };
        let (PreparedVm { vm, template_error }, images) =
            prepare(&spec, config, templates, progress)?;
        progress.advance(0)?;
        self.held =
            Some(Held { shared_folder, _mount_namespace: mount_namespace?, _images: images });

        // The VMM joins the pod's cgroup only now, so that no pod pays for the template of all.
        let cgroup = spec.cgroup.as_deref().map(Assigned::parse).transpose();
        let cgroup = cgroup.map_err(anyhow::Error::msg)?;
        if let Some(cgroup) = &cgroup {
            let path = cgroup.cgroup().path();
            cgroup.create(&name).with_context(|| format!("cannot make the cgroup {path:?}"))?;
        }
        let forwarder = Forwarder::open().await.inspect_err(|error| {
            tracing::warn!("ports of {name} cannot be forwarded, since eBPF has failed: {error}");
        });
        let options = LaunchOptions {
            api_socket: None,
            metrics_address: None,
            cgroup_parent: cgroup.map(|cgroup| cgroup.cgroup().path().into()),
            leaves_no_record: true,
            is_confined: true,
            on_fatal_signal,
        };
        let instance = vm.boot(options, ConsoleOutput::Log(OutputStream::Output)).await?;
        instance.vm.set_volume(WHOLE_FOLDER, None).await?;
        network::connect(&instance.vm.config.machine.interfaces)?;
        instance.start(|_| Ok(()))?;
        if let Ok(forwarder) = forwarder {
            tokio::spawn(forwarder.serve(Arc::clone(&instance.vm)));
        }
        let job = Job {
            defaults: Some(Defaults::default()),
            pod: Some(network),
            waits_for_disk_space: true,
            template_error,
            ..Job::default()
        };
        Ok((instance, job))
    }

    /// Carries out orders until the pod has gone, and then ends the guest. This never returns.
    pub async fn serve<T>(&mut self, vm: &Arc<Vm>) -> T {
        vm.wait_for_init(|init| init.is_set_up).await;
        self.link.send(&Answer::Done).await;
        while let Ok(Some(order)) = self.link.receive().await {
            match self.carry_out(order, vm).await {
                Ok(answer) => self.link.send(&answer).await,
                Err(error) => self.report(&error).await,
            }
        }
        vm.kill_and_flush().await;
        std::future::pending().await
    }

    async fn carry_out(&mut self, order: Order, vm: &Arc<Vm>) -> anyhow::Result<Answer> {
        let folder = &self.held.as_ref().context("the guest has not started")?.shared_folder;
        let entry = |index: usize| ebb_files::path_of_open(folder).join(index.to_string());
        match order {
            Order::AddImage(index) => {
                let slot = vm.add_pmem(format!("image{index}"), entry(index)).await?;
                return Ok(Answer::Slot(slot.map(u8::try_from).transpose()?));
            }
            Order::AddVolume { index, is_read_only } => {
                let volume = Volume { host: entry(index), guest: PathBuf::new(), is_read_only };
                vm.set_volume(index, Some(volume)).await?;
            }
            Order::RemoveVolume(index) => vm.set_volume(index, None).await?,
            Order::SetPriority(Priority { min_memory, weight }) => {
                vm.set_priority(Size(min_memory), weight);
            }
            Order::Read(number, names) => {
                let request = Request::Pod(PodRequest::Read(number, names));
                let read = async { vm.call_init(&request).await?.replies.next().await };
                let start = Instant::now();
                if start - self.reads.0 >= READ_PERIOD {
                    self.reads = (start, Duration::ZERO);
                }
                let left = READ_ALLOWANCE.saturating_sub(self.reads.1);
                let reply = tokio::time::timeout(left, read).await;
                self.reads.1 += start.elapsed();
                return match reply.map_err(|_| anyhow!("the guest does not answer"))?? {
                    Some(Reply::Files(files)) => Ok(Answer::Files(files)),
                    _ => bail!(UNEXPECTED_REPLY),
                };
            }
        }
        Ok(Answer::Done)
    }
}

fn prepare(
    spec: &PodSpec,
    config: ConfigBuilder,
    templates: TemplateMaker,
    progress: &dyn Progress,
) -> anyhow::Result<(PreparedVm, Images)> {
    let root = Cache::open()?.empty_image()?;
    let image = ImageSpec {
        source: (&root.id).into(),
        pull: Pull::Never,
        size_limit: Size(0),
        kernel: spec.kernel.clone(),
        modules: None,
        needs: Needs { network: true, volumes: true, spare_drivers: false },
        scratch_size: Size(spec.scratch_bytes),
        templates: Some(templates),
    };
    let mut images = image.fetch(progress)?;
    Ok((image.prepare_vm(&mut images, config, progress)?, images))
}
