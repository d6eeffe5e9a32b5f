//! The cgroups that hold runs to their memory limits.

use std::error::Error;
use std::fs;
use std::path::{Path, PathBuf};

use ebb_cgroup::Own;
use ebb_integration_tests::lab::host;
use ebb_integration_tests::service::Cgroup;
use ebb_integration_tests::{MIB, eventually};

/// The delegated cgroup, in which each run gets a child with its limit.
pub struct Cgroups {
    parent: PathBuf,
    /// The child cgroup that this process has moved into, since the parent must be empty to enable
    /// the memory controller.
    _own: Own,
}

impl Cgroups {
    pub fn new(parent: &Path) -> Result<Self, Box<dyn Error>> {
        let own = Own::enter(parent, &format!("suite-{}", std::process::id()))?;
        if host::meminfo("SwapFree") < 1900 << 10 {
            return Err(
                "the scenarios need 2 GiB of free swap; add some, or leave --cgroup out".into()
            );
        }
        Ok(Self { parent: own.cgroup().path().parent().unwrap().into(), _own: own })
    }

    /// Makes the cgroup for one run.
    pub fn make(&self, limit_mib: Option<u64>) -> Cgroup {
        let cgroup = Cgroup(self.parent.join(format!("overcommit-{}", std::process::id())));
        fs::create_dir(&cgroup.0).unwrap();
        if let Some(mib) = limit_mib {
            fs::write(cgroup.0.join("memory.max"), (mib * MIB).to_string()).unwrap();
        }
        cgroup
    }

    /// Waits until a run's guests have ended, and removes its cgroup and their cgroups.
    pub fn remove(cgroup: &Cgroup) {
        let remove = || {
            let children = fs::read_dir(&cgroup.0).unwrap().flatten();
            children.for_each(|child| drop(fs::remove_dir(child.path())));
            fs::remove_dir(&cgroup.0)
        };
        eventually("the cgroup to empty", remove, Result::is_ok).unwrap();
    }
}
