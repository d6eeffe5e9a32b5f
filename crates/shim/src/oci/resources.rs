//! A container's limits, as the files of a cgroup in the guest.

use std::collections::BTreeMap;

use anyhow::ensure;
use ebb_init::pod::Setting;
use serde::Deserialize;

use super::devices::Rule;
use super::unsupported;

const DEFAULT_PERIOD: u64 = 100_000;

/// In each number, 0 means that it is not set, and a negative one that there is no limit.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Resources {
    pub devices: Vec<Rule>,
    memory: Memory,
    pub cpu: Cpu,
    pids: Limit,
    hugepage_limits: Vec<Limit>,
    unified: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Memory {
    limit: i64,
    reservation: i64,
    /// A guest has no swap, so it keeps any such limit.
    #[serde(rename = "swap")]
    _swap: i64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Cpu {
    shares: u64,
    quota: i64,
    period: u64,
    /// These two name CPUs and memory nodes of the host, and so apply to the VMM.
    pub cpus: String,
    pub mems: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Limit {
    #[serde(rename = "pageSize")]
    _page_size: String,
    limit: i64,
}

fn positive(number: i64) -> Option<u64> {
    number.try_into().ok().filter(|&number| number > 0)
}

impl Resources {
    pub fn memory_limit(&self) -> Option<u64> {
        positive(self.memory.limit)
    }

    /// The memory that the container is to keep when that is short, or 0.
    pub fn protected_memory(&self) -> u64 {
        let unified = ["memory.min", "memory.low"].map(|name| self.unified.get(name)?.parse().ok());
        unified.into_iter().chain([positive(self.memory.reservation)]).flatten().max().unwrap_or(0)
    }

    /// The microseconds of CPU time in each period, and the period's length.
    pub fn cpu_quota(&self) -> Option<(u64, u64)> {
        Some((positive(self.cpu.quota)?, self.period()))
    }

    fn period(&self) -> u64 {
        if self.cpu.period == 0 { DEFAULT_PERIOD } else { self.cpu.period }
    }

    pub fn translate(&self) -> anyhow::Result<Vec<Setting>> {
        // The kubelet lists every size of huge page, with a limit of 0.
        if self.hugepage_limits.iter().any(|pages| pages.limit != 0) {
            return Err(unsupported("huge pages", "the guest does not have the host's pool"));
        }
        let limit = |number| match number {
            0 => None,
            ..0 => Some(String::from("max")),
            _ => Some(number.to_string()),
        };
        // This maps the range of cgroup v1's shares to that of the weights, as runc does.
        let weight = |shares: u64| 1 + (shares.clamp(2, 1 << 18) - 2) * 9999 / ((1 << 18) - 2);
        let files = [
            ("memory.max", limit(self.memory.limit)),
            ("memory.low", limit(self.memory.reservation)),
            ("cpu.weight", (self.cpu.shares > 0).then(|| weight(self.cpu.shares).to_string())),
            ("cpu.max", limit(self.cpu.quota).map(|quota| format!("{quota} {}", self.period()))),
            ("pids.max", limit(self.pids.limit)),
        ];
        for name in self.unified.keys() {
            ensure!(!name.contains('/'), "{name:?} is not a file of a cgroup");
        }
        let given = files.into_iter().filter_map(|(name, value)| Some((name.into(), value?)));
        Ok(given.chain(self.unified.clone()).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_limits_that_are_set_are_written() {
        let json = br#"{"memory": {"limit": 4096, "swap": 4096}, "cpu": {"shares": 1024, "quota": -1},
            "hugepageLimits": [{"pageSize": "2MB", "limit": 0}], "unified": {"memory.oom.group": "1"}}"#;
        let files = crate::oci::parse::<Resources>(json).unwrap().translate().unwrap();
        let files: Vec<_> = files.iter().map(|(name, value)| format!("{name}={value}")).collect();
        assert_eq!(
            files,
            ["memory.max=4096", "cpu.weight=39", "cpu.max=max 100000", "memory.oom.group=1"]
        );
    }
}
