//! A container's root file system, as containerd's snapshotter gives it.

use std::ffi::CString;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::Context;
use containerd_shim_protos::api::Mount;
use ebb_image::{Cache, Image};
use ebb_jobs::pod::{Access, clone_mount, on_own_thread};
use rustix::mount::{MountFlags, UnmountFlags, mount, mount_remount, unmount};

use crate::oci::mounts::Options;
use crate::oci::unsupported;

const LOWER: &str = "lowerdir=";
const UPPER: &str = "upperdir=";

#[derive(Clone)]
pub struct Rootfs {
    /// The folder that is the root, or that the snapshot is to be mounted on.
    folder: PathBuf,
    snapshot: Option<Mount>,
}

impl Rootfs {
    pub fn new(folder: PathBuf, mounts: &[Mount]) -> anyhow::Result<Self> {
        if mounts.len() > 1 {
            return Err(unsupported("a root of several mounts", "use the overlayfs snapshotter"));
        }
        Ok(Self { folder, snapshot: mounts.first().cloned() })
    }

    /// Returns a mount of the root that is attached nowhere.
    pub fn open(&self, access: Access) -> anyhow::Result<OwnedFd> {
        let open = || {
            let Some(snapshot) = &self.snapshot else { return clone_mount(&self.folder, access) };
            on_own_thread(|| mount_snapshot(snapshot, &self.folder))?;
            let tree = clone_mount(&self.folder, access);
            unmount(&self.folder, UnmountFlags::DETACH)?;
            tree
        };
        open().with_context(|| format!("cannot mount the container's root at {:?}", self.folder))
    }

    /// Returns the image that has the same files, and converts it if the cache lacks it. Returns
    /// `None` unless the root is an overlay of layers that has no changes of its own. This blocks.
    pub fn image(&self, cache: &Path, name: &str) -> anyhow::Result<Option<Image>> {
        let overlay = self.snapshot.as_ref().filter(|snapshot| snapshot.type_ == "overlay");
        let option =
            |prefix| overlay?.options.iter().find_map(|option| option.strip_prefix(prefix));
        let is_unchanged =
            |upper| std::fs::read_dir(upper).is_ok_and(|mut files| files.next().is_none());
        let Some(lower) = option(LOWER).filter(|_| option(UPPER).is_none_or(is_unchanged)) else {
            return Ok(None);
        };
        let layers: Vec<_> = lower.split(':').map(PathBuf::from).collect();
        let open = || self.open(Access { is_read_only: true, ..Access::default() });
        let image = Cache::at(cache)?.layered_image(name, &layers, open);
        // A conversion leaves much free memory in the heap, which the shim would hold for its life.
        // SAFETY: the call only gives the kernel pages that hold no allocation.
        unsafe { libc::malloc_trim(0) };
        image.map(Some)
    }
}

/// This changes the thread's working directory.
fn mount_snapshot(snapshot: &Mount, target: &Path) -> io::Result<()> {
    let Options { mut flags, bind, others, .. } =
        Options::parse(&snapshot.type_, &snapshot.options);
    let mut data = Vec::new();
    for option in others {
        // The kernel takes one page of options, so layers are named from the folder that has them all.
        data.push(match option.strip_prefix(LOWER) {
            None => option.into(),
            Some(lower) => {
                let (parent, layers) = below_common_parent(lower);
                std::env::set_current_dir(parent)?;
                format!("{LOWER}{layers}")
            }
        });
    }
    flags.set(MountFlags::BIND, bind.is_some());
    flags.set(MountFlags::REC, bind == Some(true));
    mount(&snapshot.source, target, &snapshot.type_, flags, &*CString::new(data.join(","))?)?;
    // A bind mount takes its other flags only in a second step.
    if bind.is_some() && flags.contains(MountFlags::RDONLY) {
        mount_remount(target, flags, "")?;
    }
    Ok(())
}

/// Splits a list of paths with colons between them into a folder, and the list relative to that.
fn below_common_parent(list: &str) -> (&str, String) {
    let paths = list.split(':');
    let mut parents = list.rmatch_indices('/').map(|(end, _)| &list[..=end]);
    let parent =
        parents.find(|parent| paths.clone().all(|path| path.starts_with(parent))).unwrap_or("");
    let relative: Vec<_> = paths.map(|path| &path[parent.len()..]).collect();
    (if parent.is_empty() { "/" } else { parent }, relative.join(":"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn layers_are_named_from_the_folder_that_has_them_all() {
        assert_eq!(below_common_parent("/s/12/fs:/s/1/fs"), ("/s/", "12/fs:1/fs".into()));
        assert_eq!(below_common_parent("/s/1/fs"), ("/s/1/", "fs".into()));
    }
}
