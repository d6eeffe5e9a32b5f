//! From a container's configuration to the request that starts it in the guest.
//!
//! [`Plan::new`] refuses what cannot be honoured, and changes nothing. [`Plan::realize`] then gives
//! the guest the container's root and volumes.

use std::path::{Path, PathBuf};

use anyhow::Context;
use ebb_init::pod::{self, Root, Source};
use ebb_jobs::pod::{Access, SharedVolume};
use rustix::fs::statvfs;
use rustix::mount::MountFlags;
use rustix::thread::CapabilitySet;
use tokio::task::spawn_blocking;

use crate::oci::mounts::{Origin, root_propagation};
use crate::oci::namespaces::Namespaces;
use crate::oci::{Annotations, Spec, devices};
use crate::pod::Pod;
use crate::pod_volumes::PodVolumes;
use crate::rootfs::Rootfs;

pub struct Plan {
    /// The request, in which the root and each volume still have index 0.
    pub container: pod::Container,
    /// The host's side of each mount that is a volume, in their order.
    volumes: Vec<(PathBuf, Access)>,
    rootfs: Rootfs,
    /// The rules of its device cgroup.
    pub device_rules: Vec<devices::Rule>,
    /// The image's name, for a container whose changes to its root need not outlive it.
    image_name: Option<String>,
}

impl Plan {
    /// `shared_memory` is the folder that containerd has made for the pod's `/dev/shm`.
    pub fn new(
        spec: &Spec,
        annotations: &Annotations,
        bundle: &Path,
        rootfs: Rootfs,
        namespaces: Namespaces,
        shared_memory: Option<&Path>,
    ) -> anyhow::Result<Self> {
        let linux = &spec.linux;
        let own = PodVolumes { cgroup: &linux.cgroups_path, shared_memory };
        let mut volumes = Vec::new();
        let mut mounts = Vec::new();
        for mount in &spec.mounts {
            let (origin, options) = mount.translate()?;
            let mut flags = options.flags;
            let source = match origin {
                Origin::Guest(source) => source,
                Origin::Host(path, access) => {
                    let path = bundle.join(path);
                    let found = path
                        .canonicalize()
                        .and_then(|path| Ok((statvfs(&path)?, own.memory_at(&path)?, path)));
                    let (status, memory, path) =
                        found.with_context(|| format!("cannot use the volume {path:?}"))?;
                    // These three flags have the same bits in `statvfs`, and a bind mount inherits them.
                    let inherited = status.f_flag.bits()
                        & u64::from(
                            (MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC).bits(),
                        );
                    flags |= MountFlags::from_bits_retain(inherited.try_into()?);
                    if let Some(memory) = memory {
                        Source::SharedMemory(memory)
                    } else {
                        // An emptyDir is the pod's own, so one writable volume can serve all of its containers.
                        let is_own = own.has_empty_dir(&path);
                        volumes.push((
                            path,
                            Access { is_read_only: access.is_read_only && !is_own, ..access },
                        ));
                        Source::Volume(0)
                    }
                }
            };
            let target = Path::new("/").join(&mount.destination).to_string_lossy().into();
            mounts.push(pod::Mount {
                source,
                target,
                flags: flags.bits(),
                propagation: options.propagation.bits(),
            });
        }
        // A new UTS namespace starts with the name of the host that makes it.
        let inherits_name =
            spec.hostname.is_empty() && namespaces.new & libc::CLONE_NEWUTS.cast_unsigned() != 0;
        let hostname = match inherits_name {
            true => rustix::system::uname().nodename().to_string_lossy().into(),
            false => spec.hostname.clone(),
        };
        let process = spec.process.translate(linux.seccomp.compile()?)?;
        // containerd passes on no other sign of a privileged container than these two.
        let is_privileged = annotations.is_member()
            && linux.masked_paths.is_empty()
            && process.capabilities.bounding & CapabilitySet::SYS_ADMIN.bits() != 0;
        let container = pod::Container {
            root: Root::Volume(0),
            is_root_read_only: spec.root.readonly,
            root_propagation: root_propagation(&linux.rootfs_propagation)?,
            mounts,
            devices: devices::nodes(&linux.devices, is_privileged)?,
            device_filter: devices::filter(&linux.resources.devices)?.filter(|_| !is_privileged),
            masked_paths: linux.masked_paths.clone(),
            read_only_paths: linux.readonly_paths.clone(),
            new_namespaces: namespaces.new,
            shared_namespaces: namespaces.shared,
            hostname,
            sysctls: linux.sysctls(),
            limits: linux.resources.translate()?,
            process,
        };
        // The kubelet gives a container that restarts a new root. Any other may be started again, or committed.
        let image_name = annotations
            .is_member()
            .then(|| annotations.get("image-name").unwrap_or_default().into());
        let device_rules = linux.resources.devices.clone();
        Ok(Self { container, volumes, rootfs, device_rules, image_name })
    }

    /// Returns the request for a guest that has booted. Each volume that it uses is added to `shared`,
    /// even if this fails.
    pub async fn realize(
        &self,
        pod: &Pod,
        shared: &mut Vec<SharedVolume>,
    ) -> anyhow::Result<pod::Container> {
        let mut keep = |volume: SharedVolume| shared.push_mut(volume).index();
        let mut container = self.container.clone();
        container.root = match self.mount_image(pod).await? {
            Some(number) => Root::Image(number),
            None => {
                let access = Access { is_recursive: true, ..Access::default() };
                Root::Volume(keep(pod.guest.share_mount(self.rootfs.open(access)?, access).await?))
            }
        };
        let sources = container.mounts.iter_mut().map(|mount| &mut mount.source);
        let sources = sources.filter(|source| matches!(source, Source::Volume(_)));
        for (source, (path, access)) in Vec::from_iter(sources).into_iter().zip(&self.volumes) {
            *source = Source::Volume(keep(pod.guest.share(path, *access).await?));
        }
        Ok(container)
    }

    /// Returns `None` if the root has to be a volume instead.
    async fn mount_image(&self, pod: &Pod) -> anyhow::Result<Option<u8>> {
        let Some(name) = self.image_name.clone() else { return Ok(None) };
        let rootfs = self.rootfs.clone();
        let cache = pod.cache.clone();
        let convert = move || {
            rootfs
                .image(&cache, &name)
                .with_context(|| format!("cannot convert the image {name:?}"))
        };
        let Some(image) = spawn_blocking(convert).await?? else { return Ok(None) };
        let number = pod.guest.mount_image(image).await?;
        if number.is_none() {
            let pod = &pod.guest.spec().pod.name;
            tracing::warn!(
                "the guest of {pod:?} has no room for a further image, so it gets one as a volume"
            );
        }
        Ok(number)
    }
}
