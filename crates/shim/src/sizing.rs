//! From a pod's limits to the size of its guest, and from its requests to its share of the host.

use ebb_cgroup::Cgroup;
use ebb_jobs::pod::Priority;

use crate::oci::{Annotations, Resources};
use crate::settings::Settings;

/// The most vCPUs that a guest can have.
const MAX_CPUS: u64 = 32;
/// The CPU shares that the kubelet gives for a request of one CPU.
const SHARES_PER_CPU: u64 = 1024;
/// A pod gets one unit of weight for each this many bytes that it requests.
const BYTES_PER_WEIGHT: u64 = 64 << 20;
const MAX_WEIGHT: u32 = 10_000;

/// The host's memory and CPUs.
#[derive(Clone, Copy)]
pub struct Node {
    pub memory: u64,
    pub cpus: u64,
}

impl Node {
    pub fn this() -> Self {
        let info = rustix::system::sysinfo();
        // SAFETY: the call takes no pointer. It counts the node's CPUs, and not only the shim's.
        let cpus = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) };
        Self {
            memory: info.totalram * u64::from(info.mem_unit),
            cpus: cpus.try_into().unwrap_or(1),
        }
    }

    /// The vCPUs of a guest that wants this many.
    pub fn most_cpus(self, wanted: u64) -> u8 {
        wanted.clamp(1, self.cpus.min(MAX_CPUS)).try_into().unwrap_or(1)
    }
}

/// What a pod asks for of memory, or of CPUs.
#[derive(Clone, Copy)]
pub struct Demand {
    /// The sum of the limits that its containers have.
    limits: u64,
    /// Whether every container has one.
    pub is_limited: bool,
}

/// What a pod asks for.
pub struct Demands {
    pub memory: Demand,
    cpus: Demand,
    requested_cpus: u64,
}

impl Demands {
    /// `cgroup` is the pod's, to which the kubelet gives a limit only if every container has one.
    pub fn of_sandbox(annotations: &Annotations, cgroup: Option<&Cgroup>) -> Self {
        let demand = |limits, file| {
            let value = cgroup.and_then(|cgroup| cgroup.read(file));
            Demand {
                limits,
                is_limited: limits > 0 && value.is_some_and(|text| !text.starts_with("max")),
            }
        };
        let period = annotations.number("sandbox-cpu-period").max(1);
        Self {
            memory: demand(annotations.number("sandbox-memory"), "memory.max"),
            cpus: demand(annotations.number("sandbox-cpu-quota").div_ceil(period), "cpu.max"),
            requested_cpus: annotations.number("sandbox-cpu-shares").div_ceil(SHARES_PER_CPU),
        }
    }

    /// The demands of a container that belongs to no pod.
    pub fn of_container(resources: &Resources) -> Self {
        let demand =
            |limit: Option<u64>| Demand { limits: limit.unwrap_or(0), is_limited: limit.is_some() };
        let cpus = resources.cpu_quota().map(|(quota, period)| quota.div_ceil(period));
        Self { memory: demand(resources.memory_limit()), cpus: demand(cpus), requested_cpus: 0 }
    }

    /// The memory that the containers get together, and the number of vCPUs. Neither is more than the
    /// node has: a guest's kernel fills a 64th of its memory as it boots.
    pub fn size(&self, node: Node, settings: &Settings) -> (u64, u8) {
        let with_default = |demand: Demand, default: u64| {
            demand.limits.saturating_add(if demand.is_limited { 0 } else { default })
        };
        let memory = with_default(self.memory, settings.memory.0).min(node.memory);
        let cpus = with_default(self.cpus, settings.cpus.into()).max(self.requested_cpus);
        (memory, node.most_cpus(cpus))
    }
}

/// A container's request for memory. The kubelet passes that on only inside the `oom_score_adj`: a
/// Guaranteed container gets a negative one, and any other 1,000 less the thousandths of the node
/// that it requests. A Burstable one gets at most 999, which may therefore mean none. A sidecar can
/// get the score of a larger container.
pub fn kubernetes_request(oom_score: i32, limit: Option<u64>, node: Node) -> u64 {
    match u64::try_from(oom_score) {
        Err(_) => limit.unwrap_or(0),
        Ok(0 | 999..) => 0,
        Ok(score) => (node.memory * (1000 - score) / 1000).min(limit.unwrap_or(u64::MAX)),
    }
}

pub fn priority(request: u64) -> Priority {
    let weight = (request / BYTES_PER_WEIGHT).try_into().unwrap_or(MAX_WEIGHT);
    Priority { min_memory: request, weight: weight.clamp(1, MAX_WEIGHT) }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;
    const NODE: Node = Node { memory: 1000 * GIB, cpus: 16 };

    #[test]
    fn a_request_is_read_from_the_score_that_the_kubelet_has_made_of_it() {
        let requests = [-997, 990, 900, 999, 1000]
            .map(|score| kubernetes_request(score, Some(20 * GIB), NODE));
        assert_eq!(requests, [20 * GIB, 10 * GIB, 20 * GIB, 0, 0]);
        assert_eq!([0, GIB].map(|request| priority(request).weight), [1, 16]);
    }

    #[test]
    fn containers_without_limits_get_the_default_beside_the_limits_of_the_others() {
        let settings = Settings {
            kernel: None,
            cache: Default::default(),
            memory: ebb_units::Size(8 * GIB),
            cpus: 4,
            scratch: Default::default(),
        };
        let size = |is_limited, requested_cpus| {
            let [memory, cpus] = [GIB, 2].map(|limits| Demand { limits, is_limited });
            Demands { memory, cpus, requested_cpus }.size(NODE, &settings)
        };
        assert_eq!(
            [size(true, 1), size(false, 1), size(false, 64)],
            [(GIB, 2), (9 * GIB, 6), (9 * GIB, 16)]
        );
        let huge = Demand { limits: u64::MAX, is_limited: false };
        let demands = Demands { memory: huge, cpus: huge, requested_cpus: 0 };
        assert_eq!(demands.size(NODE, &settings), (NODE.memory, 16));
    }
}
