//! Cloud Hypervisor's API. Its balloon has no statistics, so the service never inflates it.

use std::collections::BTreeMap;

use anyhow::bail;
use async_trait::async_trait;
use serde::Deserialize;

use super::{Balloon, Features, Reading, Socket, VmmClient};

pub(super) struct CloudHypervisor(pub Socket);

#[derive(Deserialize)]
struct Info {
    state: String,
    config: Config,
    /// The guest's size, less what the balloon holds.
    memory_actual_size: u64,
}

#[derive(Deserialize)]
struct Config {
    cpus: Cpus,
    memory: Memory,
    balloon: Option<BalloonConfig>,
}

#[derive(Deserialize)]
struct Cpus {
    boot_vcpus: u64,
}

/// The guest's RAM, or one zone of it.
#[derive(Deserialize)]
struct Memory {
    size: u64,
    hotplugged_size: Option<u64>,
    zones: Option<Vec<Memory>>,
}

impl Memory {
    fn total(&self) -> u64 {
        let zones = self.zones.iter().flatten().map(Self::total);
        zones.chain(self.hotplugged_size).fold(self.size, u64::saturating_add)
    }
}

#[derive(Deserialize)]
struct BalloonConfig {
    size: u64,
    deflate_on_oom: bool,
    free_page_reporting: bool,
}

#[async_trait]
impl VmmClient for CloudHypervisor {
    async fn read(&mut self) -> anyhow::Result<Option<Reading>> {
        let Info { state, config, memory_actual_size } = self.0.get("/api/v1/vm.info").await?;
        if state == "Created" || state == "Shutdown" {
            return Ok(None);
        }
        let devices: BTreeMap<String, BTreeMap<String, u64>> =
            self.0.get("/api/v1/vm.counters").await?;
        let sum = |name| {
            devices
                .values()
                .filter_map(|counters| counters.get(name))
                .copied()
                .fold(0, u64::saturating_add)
        };
        let size = config.memory.total();
        Ok(Some(Reading {
            is_paused: state != "Running",
            is_migrating: false,
            cpus: config.cpus.boot_vcpus,
            size,
            disk_io: Some((sum("read_bytes"), sum("write_bytes"))),
            balloon: config.balloon.map(|balloon| Balloon {
                actual: size.saturating_sub(memory_actual_size),
                target: Some(balloon.size),
                offered: Features {
                    reporting: balloon.free_page_reporting,
                    deflate_on_oom: balloon.deflate_on_oom,
                },
                ..Balloon::default()
            }),
        }))
    }

    async fn set_balloon(&mut self, _: u64) -> anyhow::Result<()> {
        bail!("a balloon without statistics is not safe to inflate")
    }

    async fn set_statistics_period(&mut self, _: u64) -> anyhow::Result<()> {
        bail!("Cloud Hypervisor's balloon has no statistics")
    }
}
