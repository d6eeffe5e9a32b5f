//! Firecracker's API.

use async_trait::async_trait;
use ebb_stats::{GuestStats, Tag};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use strum::VariantArray;

use super::{Balloon, Features, Reading, Socket, VmmClient};

pub(super) struct Firecracker(pub Socket);

#[derive(Deserialize)]
struct Instance {
    app_name: String,
    state: String,
}

#[derive(Deserialize)]
struct Config {
    #[serde(rename = "machine-config")]
    machine: Machine,
    balloon: Option<BalloonConfig>,
}

#[derive(Deserialize)]
struct Machine {
    vcpu_count: u64,
    mem_size_mib: u32,
}

#[derive(Deserialize)]
struct BalloonConfig {
    amount_mib: u32,
    deflate_on_oom: bool,
    stats_polling_interval_s: u16,
    /// Versions before 1.14 have no reporting.
    #[serde(default)]
    free_page_reporting: bool,
}

impl Firecracker {
    async fn balloon(&self, config: BalloonConfig) -> anyhow::Result<Balloon> {
        let target = u64::from(config.amount_mib) << 20;
        let period = u64::from(config.stats_polling_interval_s);
        let mut balloon = Balloon {
            // Only the statistics have the actual size.
            actual: target,
            target: Some(target),
            offered: Features {
                reporting: config.free_page_reporting,
                deflate_on_oom: config.deflate_on_oom,
            },
            accepted: None,
            statistics_period: (period > 0).then_some(period),
            statistics: None,
        };
        if period > 0 {
            let figures: Map<String, Value> = self.0.get("/balloon/statistics").await?;
            let figure = |name: &str| figures.get(name)?.as_u64();
            // The statistics have no timestamp, so they are taken to be a whole period old.
            let mut statistics = GuestStats { age_ms: period * 1000, ..GuestStats::default() };
            for &tag in Tag::VARIANTS {
                if let Some(value) = figure(tag.into()) {
                    statistics.set(tag, value);
                }
            }
            balloon.actual = figure("actual_pages").unwrap_or(0).saturating_mul(4096);
            balloon.statistics = statistics.get(Tag::TotalMemory).map(|_| statistics);
        }
        Ok(balloon)
    }
}

#[async_trait]
impl VmmClient for Firecracker {
    async fn read(&mut self) -> anyhow::Result<Option<Reading>> {
        let instance: Instance = self.0.get("/").await?;
        if instance.app_name == "ebb" || instance.state == "Not started" {
            return Ok(None);
        }
        let config: Config = self.0.get("/vm/config").await?;
        Ok(Some(Reading {
            is_paused: instance.state != "Running",
            is_migrating: false,
            cpus: config.machine.vcpu_count,
            size: u64::from(config.machine.mem_size_mib) << 20,
            disk_io: None,
            balloon: match config.balloon {
                Some(balloon) => Some(self.balloon(balloon).await?),
                None => None,
            },
        }))
    }

    async fn set_balloon(&mut self, bytes: u64) -> anyhow::Result<()> {
        self.0.patch("/balloon", json!({ "amount_mib": bytes >> 20 })).await
    }

    async fn set_statistics_period(&mut self, seconds: u64) -> anyhow::Result<()> {
        self.0.patch("/balloon/statistics", json!({ "stats_polling_interval_s": seconds })).await
    }
}
