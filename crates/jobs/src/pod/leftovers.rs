//! What the VMM of a pod leaves on the host, and must be removed even if it has been killed.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use ebb_api::{Client, Name, RuntimeDir};
use ebb_cgroup::Assigned;
use rustix::process::{Pid, Signal, kill_process};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use serde::{Deserialize, Serialize};

use super::{network, on_own_thread};

/// How long a VMM gets to write out what its guest has, and then to die. containerd allows a whole
/// clean-up 5 s.
const GRACE: Duration = Duration::from_secs(2);
const POLL_PERIOD: Duration = Duration::from_millis(5);

/// All that it takes to clean up after a pod. A later build of ebb may read this.
#[derive(Clone, Serialize, Deserialize)]
pub struct Leftovers {
    pub(super) name: String,
    pub(super) cgroup: Option<String>,
    pub(super) network_namespace: Option<PathBuf>,
}

impl Leftovers {
    /// Waits for the VMM to end or kills it, and removes its cgroup, its files and its redirection of
    /// the pod's network. This blocks.
    pub fn remove(&self) -> anyhow::Result<()> {
        let runtime = RuntimeDir::open()?;
        let name: Name = self.name.parse().map_err(anyhow::Error::msg)?;
        let client = Client::new(&runtime, name.clone());
        let vmm = || client.pid().ok().flatten().and_then(Pid::from_raw);
        if !wait_until(|| vmm().is_none()) {
            vmm().map(|pid| kill_process(pid, Signal::KILL));
        }
        let cgroup = self.cgroup.as_deref().map(Assigned::parse).transpose();
        let cgroup = cgroup.map_err(anyhow::Error::msg)?;
        let has_gone =
            wait_until(|| cgroup.as_ref().is_none_or(Assigned::remove) && vmm().is_none());
        anyhow::ensure!(has_gone, "the VMM of {name} does not end; it may be waiting for a disk");
        ebb_control::socket::remove_if_stale(&runtime, &name);
        ebb_control::record::remove(&runtime, &name);
        // The namespace is usually gone, or about to go.
        let Some(Ok(namespace)) = self.network_namespace.as_ref().map(File::open) else {
            return Ok(());
        };
        Ok(on_own_thread(|| {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?;
            // The kernel removes a tap a little after its VMM has gone. One that stays is another VMM's.
            let is_free = wait_until(|| !network::has_tap().unwrap_or(false));
            if is_free { network::disconnect() } else { Ok(()) }
        })?)
    }
}

fn wait_until(is_met: impl Fn() -> bool) -> bool {
    let started = Instant::now();
    while !is_met() {
        if started.elapsed() > GRACE {
            return false;
        }
        std::thread::sleep(POLL_PERIOD);
    }
    true
}
