//! Which of a container's volumes belong to its pod alone, by where the kubelet and containerd put them.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use ebb_init::pod::SharedMemory;
use rustix::fs::statfs;

/// The kubelet has an emptyDir at `UID/volumes/EMPTY_DIRS/NAME`.
const EMPTY_DIRS: &str = "kubernetes.io~empty-dir";
/// It binds a `subPath` of any volume to `UID/SUB_PATHS/NAME/CONTAINER/INDEX`.
const SUB_PATHS: &str = "volume-subpaths";

/// What tells a pod's own volumes from others.
#[derive(Clone, Copy)]
pub struct PodVolumes<'a> {
    /// The cgroup of one of its containers, whose name has the pod's UID.
    pub cgroup: &'a str,
    /// The folder that containerd has made for its `/dev/shm`.
    pub shared_memory: Option<&'a Path>,
}

impl PodVolumes<'_> {
    /// Whether the path is in one of the pod's emptyDirs.
    pub fn has_empty_dir(self, path: &Path) -> bool {
        let names: Vec<_> = path.iter().map(|name| name.to_string_lossy()).collect();
        let cgroup = self.cgroup.replace('_', "-");
        names
            .array_windows()
            .any(|[uid, _, kind]| kind == EMPTY_DIRS && cgroup.contains(&format!("pod{uid}")))
    }

    /// If the path is in a tmpfs of the pod, returns the guest's that stands in for it. Only there do
    /// its pages count against the limit of the container that has written them.
    pub fn memory_at(self, path: &Path) -> io::Result<Option<SharedMemory>> {
        let whole = empty_dir_of_sub_path(path).unwrap_or(path.into());
        let is_own = Some(path) == self.shared_memory || self.has_empty_dir(&whole);
        if !is_own || !whole.try_exists()? {
            return Ok(None);
        }
        let root = whole.metadata()?;
        let status = statfs(&whole)?;
        if status.f_type != libc::TMPFS_MAGIC || root.dev() == whole.join("..").metadata()?.dev() {
            return Ok(None);
        }
        let sub_path = find_folder(&whole, path.metadata()?.ino())?;
        let sub_path = sub_path.ok_or_else(|| io::Error::other("it is not in its emptyDir"))?;
        let names = sub_path.iter().skip(whole.iter().count());
        Ok(Some(SharedMemory {
            id: root.dev(),
            options: format!(
                "size={},mode={:o},uid={},gid={}",
                status.f_blocks * status.f_frsize.cast_unsigned(),
                root.mode() & 0o7777,
                root.uid(),
                root.gid()
            ),
            sub_path: names.map(|name| name.to_string_lossy().into()).collect(),
        }))
    }
}

/// If the path is the mount of a `subPath`, returns where its volume would be as an emptyDir.
fn empty_dir_of_sub_path(path: &Path) -> Option<PathBuf> {
    let volume = path.ancestors().nth(2)?;
    let pod = volume.parent().filter(|parent| parent.ends_with(SUB_PATHS))?.parent()?;
    Some(pod.join("volumes").join(EMPTY_DIRS).join(volume.file_name()?))
}

/// Searches a tree for the folder with this inode. The node's side of a tmpfs has only the folders
/// that the kubelet has made for `subPath`s.
fn find_folder(root: &Path, inode: u64) -> io::Result<Option<PathBuf>> {
    let mut unseen = vec![root.to_owned()];
    while let Some(path) = unseen.pop() {
        let found = path.symlink_metadata()?;
        if found.ino() == inode {
            return Ok(Some(path));
        }
        if found.is_dir() {
            for entry in fs::read_dir(path)? {
                unseen.push(entry?.path());
            }
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_empty_dir_of_another_pod_is_not_its_own() {
        let path = Path::new("/var/lib/kubelet/pods/1a-2b/volumes/kubernetes.io~empty-dir/work");
        let cgroups = [
            "kubepods-pod1a_2b.slice:cri-containerd:c",
            "/kubepods/pod1a-2b/c",
            "/kubepods/pod3c-4d/c",
        ];
        let is_own = |cgroup| PodVolumes { cgroup, shared_memory: None }.has_empty_dir(path);
        assert_eq!(cgroups.map(is_own), [true, true, false]);
    }
}
