//! The memory that the kubelet takes to be available. It counts active page cache as used, so it can
//! evict pods from a node on which `MemAvailable` is high.

use std::path::Path;

use ebb_cgroup::{Cgroup, parse};
use procfs::Meminfo;

/// The cgroup of all pods, under each of the kubelet's two cgroup drivers.
const PODS: [&str; 2] = ["kubepods.slice", "kubepods"];

/// The lower of the kubelet's two signals for memory: that of the node, and that of its pods.
pub fn available(info: &Meminfo) -> u64 {
    let of_pods = |name: &str| {
        let pods = Cgroup::find(Path::new(name)).ok()?;
        let inactive = parse::keyed(&pods.read("memory.stat")?, "inactive_file")?;
        let working_set = pods.amount("memory.current")?.saturating_sub(inactive);
        Some(pods.limit()?.saturating_sub(working_set))
    };
    let of_node = info.mem_free + info.inactive_file.unwrap_or(0);
    PODS.into_iter().filter_map(of_pods).fold(of_node, u64::min)
}
