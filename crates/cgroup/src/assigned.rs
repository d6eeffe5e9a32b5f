//! The cgroup that a container engine assigns to a container, as the `cgroupsPath` of its OCI
//! configuration. ebb puts the VMM of a pod there.

use std::path::{Component, Path, PathBuf};
use std::{fs, io};

use crate::{Cgroup, ROOT, parse, systemd};

/// The controllers that the kubelet's figures and the VMM's limits need.
const CONTROLLERS: [&str; 5] = ["memory", "pids", "cpu", "cpuset", "io"];

/// A cgroup that may not exist yet.
pub struct Assigned {
    cgroup: Cgroup,
    /// The names of the parent and of the cgroup itself, if systemd manages them.
    units: Option<(String, String)>,
}

impl Assigned {
    /// Parses a path below the root of the hierarchy, or systemd's `SLICE:PREFIX:NAME`.
    pub fn parse(text: &str) -> Result<Self, String> {
        let (path, units) = match text.split(':').collect::<Vec<_>>()[..] {
            [slice, prefix, name] if !text.contains('/') => {
                let slice = if slice.is_empty() { "system.slice" } else { slice };
                let scope = format!("{prefix}-{name}.scope");
                (path_of_slice(slice).join(&scope), Some((slice.into(), scope)))
            }
            _ => (PathBuf::from(text.trim_start_matches('/')), None),
        };
        let is_below_root = path.components().all(|part| matches!(part, Component::Normal(_)));
        if !is_below_root || path.as_os_str().is_empty() {
            return Err(format!("the cgroupsPath {text:?} does not name a cgroup below the root"));
        }
        Ok(Self { cgroup: Cgroup(Path::new(ROOT).join(path)), units })
    }

    /// The cgroup itself.
    pub fn cgroup(&self) -> &Cgroup {
        &self.cgroup
    }

    /// The cgroup above it, which under Kubernetes is the pod's.
    pub fn parent(&self) -> Cgroup {
        self.cgroup.ancestors().nth(1).unwrap_or_else(|| self.cgroup.clone())
    }

    /// Makes the cgroup. systemd does that only with a process in it, so that moves this one there.
    /// `name` is that of its guest.
    pub fn create(&self, name: &str) -> io::Result<()> {
        if !Path::new(ROOT).join("cgroup.controllers").exists() {
            return Err(io::Error::other(crate::Obstacle::NoVersion2));
        }
        if let Some((slice, scope)) = &self.units {
            let properties = [["Slice", "s", slice], ["Delegate", "b", "true"]];
            return systemd::enter_scope(systemd::SYSTEM, scope, name, &properties);
        }
        fs::create_dir_all(self.cgroup.path())?;
        let levels: Vec<_> = self.cgroup.ancestors().skip(1).collect();
        for level in levels.iter().rev() {
            level.delegate(&CONTROLLERS);
        }
        Ok(())
    }

    /// Raises the parent's `memory.max` to `bytes`, if it is lower.
    pub fn raise_parents_limit(&self, bytes: u64) -> io::Result<()> {
        let parent = self.parent();
        if parent.amount("memory.max").is_none_or(|limit| limit >= bytes) {
            return Ok(());
        }
        match &self.units {
            // systemd would put its own value back at its next reload.
            Some((slice, _)) => {
                systemd::set_property(slice, ["MemoryMax", "t", &bytes.to_string()])
            }
            None => parent.set_amount("memory.max", bytes),
        }
    }

    /// Kills what is left in the cgroup, and removes it with its children. Returns whether it has
    /// gone, which it does only once those processes have.
    pub fn remove(&self) -> bool {
        let _ = self.cgroup.write("cgroup.kill", "1");
        for child in fs::read_dir(self.cgroup.path()).into_iter().flatten().flatten() {
            let _ = fs::remove_dir(child.path());
        }
        let _ = fs::remove_dir(self.cgroup.path());
        !self.cgroup.path().exists()
    }
}

impl Cgroup {
    /// Turns these controllers on for the children. One that is missing shows when it is needed.
    fn delegate(&self, controllers: &[&str]) {
        let enabled = self.read("cgroup.subtree_control").unwrap_or_default();
        for name in controllers {
            if !enabled.split_whitespace().any(|found| found == *name) {
                let _ = self.write("cgroup.subtree_control", &format!("+{name}"));
            }
        }
    }

    /// Sets `cpuset.cpus` or `cpuset.mems`.
    pub fn pin(&self, file: &str, list: &str) -> io::Result<()> {
        self.ancestors().skip(1).take(1).for_each(|parent| parent.delegate(&["cpuset"]));
        self.write(file, list)
    }

    /// How many processes the OOM killer has ended here and below.
    pub fn oom_kills(&self) -> u64 {
        parse::keyed(&self.read("memory.events").unwrap_or_default(), "oom_kill").unwrap_or(0)
    }
}

/// systemd puts the slice `a-b.slice` at `a.slice/a-b.slice`.
fn path_of_slice(slice: &str) -> PathBuf {
    if slice == "-.slice" {
        return PathBuf::new();
    }
    let parents = slice.match_indices('-').map(|(end, _)| format!("{}.slice", &slice[..end]));
    parents.chain([slice.into()]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cgroup_is_named_by_its_path_or_by_systemds_units() {
        for (text, path) in [
            ("/kubepods/pod1/abc", "kubepods/pod1/abc"),
            ("kubepods-pod1.slice:cri:abc", "kubepods.slice/kubepods-pod1.slice/cri-abc.scope"),
            (":docker:abc", "system.slice/docker-abc.scope"),
            ("-.slice:cri:abc", "cri-abc.scope"),
        ] {
            assert_eq!(Assigned::parse(text).unwrap().cgroup().path(), Path::new(ROOT).join(path));
        }
        for text in ["/", "/a/../../etc"] {
            assert!(Assigned::parse(text).is_err(), "{text}");
        }
    }
}
