//! A container's statistics, from its cgroup in the guest. The guest may say anything there, so the
//! pod's cost to the node is what the host's cgroup says.

use containerd_shim_protos::cgroups_v2::metrics::{
    CPUStat, MemoryEvents, MemoryStat, Metrics, PidsStat,
};
use ebb_cgroup::parse;

/// The type that containerd knows the message by.
pub const TYPE: &str = "io.containerd.cgroups.v2.Metrics";
/// The files that [`metrics`] takes, in this order.
pub const FILES: [&str; 7] = [
    "pids.current",
    "pids.max",
    "cpu.stat",
    "memory.current",
    "memory.max",
    "memory.stat",
    "memory.events",
];

/// Fills each of these fields of a message from the line of `text` that has its name.
macro_rules! keyed {
    ($message:ident from $text:expr; $($field:ident)*) => {
        $message { $($field: parse::keyed($text, stringify!($field)).unwrap_or(0),)* ..Default::default() }
    };
}

pub fn metrics(files: &[String]) -> Metrics {
    let [pids, max_pids, cpu, usage, max_usage, memory, events] =
        std::array::from_fn(|index| files.get(index).map_or("", String::as_str));
    let amount = |text| parse::amount(text).unwrap_or(0);
    let cpu = keyed!(CPUStat from cpu; usage_usec user_usec system_usec nr_periods nr_throttled throttled_usec);
    let memory = keyed!(MemoryStat from memory;
        anon file kernel_stack slab sock shmem file_mapped file_dirty file_writeback anon_thp
        inactive_anon active_anon inactive_file active_file unevictable slab_reclaimable slab_unreclaimable
        pgfault pgmajfault pgrefill pgscan pgsteal pgactivate pgdeactivate pglazyfree pglazyfreed
        thp_fault_alloc thp_collapse_alloc);
    Metrics {
        pids: Some(PidsStat {
            current: amount(pids),
            limit: amount(max_pids),
            ..Default::default()
        })
        .into(),
        cpu: Some(cpu).into(),
        memory: Some(MemoryStat { usage: amount(usage), usage_limit: amount(max_usage), ..memory })
            .into(),
        memory_events: Some(keyed!(MemoryEvents from events; low high max oom oom_kill)).into(),
        ..Metrics::default()
    }
}
