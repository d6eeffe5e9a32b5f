//! The caller's side of a pod: its VMM's process, and what is shared with its guest.

use std::ffi::OsString;
use std::fs::{File, Metadata};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use ebb_api::{Client, Name, RuntimeDir};
use ebb_control::init::{Channel, UNEXPECTED_REPLY};
use ebb_image::Image;
use ebb_init::Request;
use ebb_init::pod::{Number, PodRequest};
use rustix::net::{Shutdown, shutdown};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};
use serde::Serialize;
use tokio::sync::{Mutex, Notify, watch};
use tokio::time::timeout;

use super::orders::{Answer, Boot, Link, Order, PodSpec, Priority};
use super::shared_folder::{Access, SharedFolder, clone_mount};
use super::{GuestSize, Leftovers};
use crate::Command;
use crate::template::OWN_PROGRAM;

/// The longest wait for an answer, which is also what the kubelet allows by default. A pod with a
/// small CPU limit can be very slow.
const TIMEOUT: Duration = Duration::from_secs(120);
/// A template may be made first, or the guest may boot.
const BOOT_TIMEOUT: Duration = Duration::from_secs(600);
const HAS_ENDED: &str = "the pod's guest has ended";

/// How this program is run as the VMM of a pod.
pub struct VmmProgram {
    /// The arguments with which it runs a [`PodVmm`](super::PodVmm).
    pub arguments: Vec<OsString>,
    /// The folder of the cache.
    pub cache: PathBuf,
}

/// The guest of a pod, and the process that runs it.
pub struct PodGuest {
    spec: PodSpec,
    client: Client,
    pid: u32,
    folder: SharedFolder,
    link: Arc<Mutex<Link>>,
    /// The same socket, by which it can be closed while an order is waiting.
    socket: OwnedFd,
    kill: Arc<Notify>,
    has_ended: watch::Receiver<bool>,
    entries: Mutex<Entries>,
}

/// What is in the shared folder.
#[derive(Default)]
struct Entries {
    last_index: usize,
    volumes: Vec<VolumeEntry>,
    /// The images, in the order of their pmem devices after the first. Holding one keeps it in the cache.
    images: Vec<Image>,
}

struct VolumeEntry {
    index: usize,
    /// The device and inode numbers of its root.
    identity: (u64, u64),
    access: Access,
    users: usize,
}

/// One use of a volume, which is given back with [`PodGuest::release`].
pub struct SharedVolume(usize);

impl SharedVolume {
    /// The index by which the guest knows the volume.
    pub fn index(&self) -> usize {
        self.0
    }
}

impl PodGuest {
    /// Starts the VMM in the pod's network namespace. It has no guest until [`Self::boot`], so that
    /// the namespace can still be set up by the process's ID.
    pub fn spawn(name: Name, spec: PodSpec, program: &VmmProgram) -> anyhow::Result<Self> {
        let folder = SharedFolder::new().context("cannot make a mount namespace for the pod")?;
        let open = |path: &PathBuf| {
            File::open(path).with_context(|| format!("cannot open the network namespace {path:?}"))
        };
        let namespace = spec.network_namespace.as_ref().map(open).transpose()?;
        let enter = move || match &namespace {
            Some(file) => move_into_link_name_space(file.as_fd(), Some(LinkNameSpaceType::Network)),
            // SAFETY: the process keeps its descriptors.
            None => unsafe { unshare_unsafe(UnshareFlags::NEWNET) },
        };
        let (own_end, vmm_end) = UnixStream::pair()?;
        let mut command = tokio::process::Command::new(OWN_PROGRAM);
        command.arg0("ebb").args(&program.arguments).arg(name.to_string());
        command.env("EBB_CACHE_DIR", &program.cache).current_dir("/");
        command.stdin(OwnedFd::from(vmm_end)).stdout(Stdio::null());
        // SAFETY: this makes one system call, which is safe between fork and exec.
        unsafe { command.pre_exec(move || Ok(enter()?)) };
        let mut child = command.spawn().context("cannot start the pod's VMM")?;
        let pid = child.id().context(HAS_ENDED)?;

        let kill = Arc::new(Notify::new());
        let (ended, has_ended) = watch::channel(false);
        let is_to_be_killed = Arc::clone(&kill).notified_owned();
        tokio::spawn(async move {
            tokio::select! {
                _ = child.wait() => {}
                () = is_to_be_killed => drop(child.kill().await),
            }
            ended.send_replace(true);
        });
        Ok(Self {
            spec,
            client: Client::new(&RuntimeDir::open()?, name),
            pid,
            folder,
            socket: own_end.try_clone()?.into(),
            link: Arc::new(Mutex::new(Link::new(own_end)?)),
            kill,
            has_ended,
            entries: Mutex::default(),
        })
    }

    /// The VMM's process ID.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// What the guest is made from.
    pub fn spec(&self) -> &PodSpec {
        &self.spec
    }

    /// The guest's size.
    pub fn size(&self) -> GuestSize {
        GuestSize { usable: self.spec.usable_memory }
    }

    /// What has to be removed once the VMM has ended.
    pub fn leftovers(&self) -> Leftovers {
        Leftovers {
            name: self.client.name().to_string(),
            cgroup: self.spec.cgroup.clone(),
            network_namespace: self.spec.network_namespace.clone(),
        }
    }

    /// Starts the guest, and returns once it can take containers. Call this once.
    pub async fn boot(&self) -> anyhow::Result<()> {
        let name = self.client.name().to_string();
        let boot = Boot { name, spec: self.spec.clone(), shared_folder: self.folder.paths() };
        self.exchange(boot, BOOT_TIMEOUT).await.map(drop)
    }

    /// Whether the VMM has exited.
    pub fn has_ended(&self) -> bool {
        *self.has_ended.borrow()
    }

    /// Waits until the VMM has exited.
    pub async fn ended(&self) {
        let _ = self.has_ended.clone().wait_for(|&has_ended| has_ended).await;
    }

    /// Ends the guest once it has written out its volumes, and waits for that.
    pub async fn stop(&self) {
        let _ = shutdown(&self.socket, Shutdown::Both);
        if timeout(TIMEOUT, self.ended()).await.is_err() {
            self.kill().await;
        }
    }

    /// Kills the VMM, and waits until it has gone.
    pub async fn kill(&self) {
        self.kill.notify_one();
        self.ended().await;
    }

    async fn exchange(
        &self,
        message: impl Serialize + Send + Sync + 'static,
        limit: Duration,
    ) -> anyhow::Result<Answer> {
        let link = Arc::clone(&self.link);
        // A task of its own reads the answer even if the caller gives up, so the next one gets its own.
        let exchange = tokio::spawn(async move {
            let mut link = link.lock().await;
            link.send(&message).await;
            link.receive().await
        });
        match timeout(limit, exchange).await.context("the pod's VMM does not answer")??? {
            Some(Answer::Failed(message)) => bail!(message),
            answer => answer.context(HAS_ENDED),
        }
    }

    async fn order(&self, order: Order) -> anyhow::Result<Answer> {
        self.exchange(order, TIMEOUT).await
    }

    async fn call(&self, request: PodRequest) -> anyhow::Result<Channel> {
        ensure!(!self.has_ended(), HAS_ENDED);
        let request = Request::Pod(request);
        let call = ebb_control::init::call(|| async { Ok(self.client.vsock().await?) }, &request);
        timeout(TIMEOUT, call).await.context("the pod's guest does not answer")?
    }

    /// Has the init carry out a request that starts no process.
    pub async fn tell(&self, request: PodRequest) -> anyhow::Result<()> {
        self.call(request).await.map(drop)
    }

    /// Has the init start a container, or a further process in one.
    pub async fn start(&self, request: PodRequest) -> anyhow::Result<Command> {
        self.call(request).await.map(Command)
    }

    /// Reads files of a container's cgroup. The guest controls what they say.
    pub async fn read(&self, container: Number, names: &[&str]) -> anyhow::Result<Vec<String>> {
        let names = names.iter().map(|&name| name.into()).collect();
        match self.order(Order::Read(container, names)).await? {
            Answer::Files(files) => Ok(files),
            _ => bail!(UNEXPECTED_REPLY),
        }
    }

    /// Sets what the host service leaves the guest.
    pub async fn set_priority(&self, priority: Priority) -> anyhow::Result<()> {
        self.order(Order::SetPriority(priority)).await.map(drop)
    }

    /// Shares a file or a folder of the host.
    ///
    /// A volume that the guest has already is used again where it can be. Its containers then have
    /// one cache of it, and meet at its sockets.
    pub async fn share(&self, path: &Path, access: Access) -> anyhow::Result<SharedVolume> {
        let share = async {
            let found = path.metadata()?;
            let mut entries = self.entries.lock().await;
            let serves = |entry: &&mut VolumeEntry| {
                let writable = Access { is_read_only: false, ..access };
                entry.identity == identity(&found) && [access, writable].contains(&entry.access)
            };
            if let Some(entry) = entries.volumes.iter_mut().find(serves) {
                entry.users += 1;
                return Ok(SharedVolume(entry.index));
            }
            self.add_volume(&mut entries, clone_mount(path, access)?, access).await
        };
        share.await.with_context(|| format!("cannot share {path:?} with the guest"))
    }

    /// Shares a mount that is attached nowhere.
    pub async fn share_mount(&self, tree: OwnedFd, access: Access) -> anyhow::Result<SharedVolume> {
        self.add_volume(&mut *self.entries.lock().await, tree, access).await
    }

    async fn add_volume(
        &self,
        entries: &mut Entries,
        tree: OwnedFd,
        access: Access,
    ) -> anyhow::Result<SharedVolume> {
        let tree = File::from(tree);
        let found = tree.metadata()?;
        ensure!(
            found.is_dir() || found.is_file(),
            "it is a socket, a FIFO or a device, and those do not reach from a guest to its host"
        );
        let is_read_only = access.is_read_only;
        let order = |index| Order::AddVolume { index, is_read_only };
        self.add_entry(entries, &tree.into(), order).await?;
        let index = entries.last_index;
        entries.volumes.push(VolumeEntry { index, identity: identity(&found), access, users: 1 });
        Ok(SharedVolume(index))
    }

    async fn add_entry(
        &self,
        entries: &mut Entries,
        tree: &OwnedFd,
        order: impl FnOnce(usize) -> Order,
    ) -> anyhow::Result<Answer> {
        entries.last_index += 1;
        let index = entries.last_index;
        self.folder.attach(index, tree)?;
        self.order(order(index)).await.inspect_err(|_| drop(self.folder.detach(index)))
    }

    /// Gives back one use of a volume. After the last, the guest cannot reach it any more.
    pub async fn release(&self, SharedVolume(index): SharedVolume) -> anyhow::Result<()> {
        let mut entries = self.entries.lock().await;
        let is_unused = |entry: &mut VolumeEntry| {
            entry.users -= usize::from(entry.index == index);
            entry.users == 0
        };
        if entries.volumes.extract_if(.., is_unused).count() == 0 {
            return Ok(());
        }
        let removed = self.order(Order::RemoveVolume(index)).await;
        self.folder.detach(index)?;
        if self.has_ended() { Ok(()) } else { removed.map(drop) }
    }

    /// Has the guest mount an image, unless it has that already, and returns its number. Returns
    /// `None` if the guest has no room for it.
    pub async fn mount_image(&self, image: Image) -> anyhow::Result<Option<u8>> {
        let mut entries = self.entries.lock().await;
        let number = |place: usize| u8::try_from(place + 1).map_err(|_| anyhow!(UNEXPECTED_REPLY));
        if let Some(place) = entries.images.iter().position(|known| known.id == image.id) {
            return number(place).map(Some);
        }
        let sizes = entries.images.iter().chain([&image]).map(|image| image.path.metadata());
        let bytes: u64 = sizes.map(|found| found.map_or(0, |found| found.len())).sum();
        if bytes > self.size().room_for_images() {
            return Ok(None);
        }
        let tree = clone_mount(&image.path, Access { is_read_only: true, ..Access::default() })?;
        let Answer::Slot(Some(slot)) = self.add_entry(&mut entries, &tree, Order::AddImage).await?
        else {
            self.folder.detach(entries.last_index)?;
            return Ok(None);
        };
        // The device has this number even if the mount fails.
        let number = number(entries.images.len())?;
        entries.images.push(image);
        self.tell(PodRequest::MountImage { slot, image: number }).await?;
        Ok(Some(number))
    }
}

fn identity(found: &Metadata) -> (u64, u64) {
    (found.dev(), found.ino())
}
