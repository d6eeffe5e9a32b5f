//! QEMU's monitor protocol, QMP. Its balloon commands deal in the guest's size, and not in the
//! balloon's.

use anyhow::{Context, bail, ensure};
use async_trait::async_trait;
use ebb_stats::{GuestStats, Tag};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Take};
use tokio::net::UnixStream;

use super::{Balloon, Features, MAX_REPLY_BYTES, Reading, Socket, VmmClient, age_ms, quoted};

const STATISTICS: [(&str, Tag); 7] = [
    ("stat-swap-out", Tag::SwapOut),
    ("stat-major-faults", Tag::MajorFaults),
    ("stat-minor-faults", Tag::MinorFaults),
    ("stat-free-memory", Tag::FreeMemory),
    ("stat-total-memory", Tag::TotalMemory),
    ("stat-available-memory", Tag::AvailableMemory),
    ("stat-disk-caches", Tag::DiskCaches),
];
const PERIOD: &str = "guest-stats-polling-interval";

pub(super) struct Qemu {
    socket: Socket,
    /// The devices take several commands to find, so they are cached until a read fails. They are
    /// not cached while the guest has no balloon.
    devices: Option<Devices>,
}

#[derive(Clone)]
struct Devices {
    cpus: u64,
    balloon: Option<BalloonDevice>,
}

#[derive(Clone)]
struct BalloonDevice {
    /// The device's QOM path.
    path: String,
    /// The QOM path of the virtio device itself. For a balloon on PCI, that is a child of `path`.
    virtio_path: String,
    offered: Features,
}

/// One QMP connection. The size limit covers all that QEMU sends on it, events included.
struct Session(BufReader<Take<UnixStream>>);

impl Session {
    async fn open(socket: &Socket) -> anyhow::Result<Self> {
        let mut session = Self(BufReader::new(socket.connect()?.take(MAX_REPLY_BYTES as u64)));
        session.receive(&["QMP"]).await?;
        session.query("qmp_capabilities").await?;
        Ok(session)
    }

    /// Returns the next message that has one of these keys, and skips the events before it.
    async fn receive(&mut self, keys: &[&str]) -> anyhow::Result<Value> {
        loop {
            let mut line = Vec::new();
            self.0.read_until(b'\n', &mut line).await?;
            ensure!(line.ends_with(b"\n"), "its reply is cut short, or over 1 MiB");
            let message: Value = serde_json::from_slice(&line)
                .ok()
                .context("it does not speak QMP, on one line for each message")?;
            if keys.iter().any(|key| message.get(key).is_some()) {
                return Ok(message);
            }
        }
    }

    /// Runs a command. The outer error is a failure of the connection, and the inner one is QEMU's
    /// refusal of the command.
    async fn try_execute(
        &mut self,
        command: &str,
        arguments: Value,
    ) -> anyhow::Result<Result<Value, String>> {
        let request = json!({ "execute": command, "arguments": arguments });
        self.0.get_mut().get_mut().write_all(request.to_string().as_bytes()).await?;
        let mut reply = self.receive(&["return", "error"]).await?;
        Ok(match reply.get("error") {
            Some(error) => Err(quoted(error["desc"].as_str().unwrap_or_default())),
            None => Ok(reply["return"].take()),
        })
    }

    async fn execute(&mut self, command: &str, arguments: Value) -> anyhow::Result<Value> {
        self.try_execute(command, arguments)
            .await?
            .or_else(|cause| bail!("it refuses {command}: {cause}"))
    }

    async fn query(&mut self, command: &str) -> anyhow::Result<Value> {
        self.execute(command, json!({})).await
    }

    async fn property(&mut self, path: &str, name: &str) -> anyhow::Result<Value> {
        self.execute("qom-get", json!({ "path": path, "property": name })).await
    }

    /// The guest's size, as the balloon's commands count it: with DIMMs, but with no other memory
    /// device.
    async fn size(&mut self) -> anyhow::Result<u64> {
        let summary = self.query("query-memory-size-summary").await?;
        let base = summary["base-memory"].as_u64().context("it gives no memory size")?;
        if summary["plugged-memory"].as_u64().unwrap_or(0) == 0 {
            return Ok(base);
        }
        let devices = self.query("query-memory-devices").await?;
        let dimms = items(&devices).filter(|device| device["type"] == "dimm");
        Ok(dimms.filter_map(|dimm| dimm["data"]["size"].as_u64()).fold(base, u64::saturating_add))
    }

    async fn devices(&mut self) -> anyhow::Result<Devices> {
        let cpus = items(&self.query("query-cpus-fast").await?).count() as u64;
        for folder in ["/machine/peripheral", "/machine/peripheral-anon"] {
            // The second of these does not exist until a device is put in it.
            let children =
                self.try_execute("qom-list", json!({ "path": folder })).await?.unwrap_or_default();
            let is_balloon = |child: &&Value| {
                child["type"].as_str().is_some_and(|kind| kind.starts_with("child<virtio-balloon"))
            };
            if let Some(child) = items(&children).find(is_balloon)
                && let Some(name) = child["name"].as_str()
            {
                let path = format!("{folder}/{name}");
                let virtio_path = if child["type"] == "child<virtio-balloon-device>" {
                    path.clone()
                } else {
                    format!("{path}/virtio-backend")
                };
                // QEMU has had this property since 5.1.
                let reporting = json!({ "path": path, "property": "free-page-reporting" });
                let offered = Features {
                    reporting: self.try_execute("qom-get", reporting).await? == Ok(true.into()),
                    deflate_on_oom: self.property(&path, "deflate-on-oom").await? == true,
                };
                return Ok(Devices {
                    cpus,
                    balloon: Some(BalloonDevice { path, virtio_path, offered }),
                });
            }
        }
        Ok(Devices { cpus, balloon: None })
    }

    /// What a balloon's driver has accepted. This is asked each time, since a guest can reboot into
    /// another system. QEMU has had the command since 7.2 and does not promise to keep it, so any
    /// other reply gives `None`.
    async fn accepted(&mut self, virtio_path: &str) -> anyhow::Result<Option<Features>> {
        let reply =
            self.try_execute("x-query-virtio-status", json!({ "path": virtio_path })).await?;
        let names = &reply.unwrap_or_default()["guest-features"]["dev-features"];
        let has = |name| items(names).filter_map(Value::as_str).any(|text| text.starts_with(name));
        Ok(has("VIRTIO_BALLOON_F_STATS_VQ").then(|| Features {
            reporting: has("VIRTIO_BALLOON_F_REPORTING"),
            deflate_on_oom: has("VIRTIO_BALLOON_F_DEFLATE_ON_OOM"),
        }))
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn statistics(reply: &Value) -> Option<GuestStats> {
    let updated = reply["last-update"].as_u64().filter(|&time| time > 0)?;
    let mut statistics = GuestStats { age_ms: age_ms(updated), ..GuestStats::default() };
    for (name, tag) in STATISTICS {
        // A figure that the guest has left out is -1, signed or not.
        let value = reply["stats"][name].as_u64().filter(|&value| value != u64::MAX);
        if let Some(value) = value {
            statistics.set(tag, value);
        }
    }
    Some(statistics)
}

impl Qemu {
    pub fn new(socket: Socket) -> Self {
        Self { socket, devices: None }
    }
}

#[async_trait]
impl VmmClient for Qemu {
    async fn read(&mut self) -> anyhow::Result<Option<Reading>> {
        let mut session = Session::open(&self.socket).await?;
        let devices = match self.devices.take() {
            Some(devices) => devices,
            None => session.devices().await?,
        };
        let state = session.query("query-status").await?;
        let migration = session.query("query-migrate").await?;
        let size = session.size().await?;
        let disks = session.query("query-blockstats").await?;
        let sum = |name| {
            items(&disks)
                .filter_map(|disk| disk["stats"][name].as_u64())
                .fold(0, u64::saturating_add)
        };
        let mut reading = Reading {
            is_paused: state["running"] != true,
            is_migrating: migration["status"].as_str().is_some_and(|status| {
                !["none", "completed", "failed", "cancelled"].contains(&status)
            }),
            cpus: devices.cpus,
            size,
            disk_io: Some((sum("rd_bytes"), sum("wr_bytes"))),
            balloon: None,
        };
        if let Some(BalloonDevice { path, virtio_path, offered }) = &devices.balloon {
            let left = session.query("query-balloon").await?["actual"].as_u64();
            reading.balloon = Some(Balloon {
                actual: size.saturating_sub(left.context("it gives no balloon size")?),
                statistics_period: session.property(path, PERIOD).await?.as_u64(),
                statistics: statistics(&session.property(path, "guest-stats").await?),
                target: None,
                offered: *offered,
                accepted: session.accepted(virtio_path).await?,
            });
        }
        // A guest without a balloon is searched again next time, because one may be plugged in.
        self.devices = devices.balloon.is_some().then_some(devices);
        Ok(Some(reading))
    }

    async fn set_balloon(&mut self, bytes: u64) -> anyhow::Result<()> {
        let mut session = Session::open(&self.socket).await?;
        let left = session.size().await?.saturating_sub(bytes);
        session.execute("balloon", json!({ "value": left })).await.map(drop)
    }

    async fn set_statistics_period(&mut self, seconds: u64) -> anyhow::Result<()> {
        let balloon = self.devices.as_ref().and_then(|devices| devices.balloon.as_ref());
        let path = &balloon.context("it has no balloon")?.path;
        let change = json!({ "path": path, "property": PERIOD, "value": seconds });
        Session::open(&self.socket).await?.execute("qom-set", change).await.map(drop)
    }
}
