//! libvirt's QEMU driver. It counts in KiB, and its balloon calls deal in the guest's size.

mod rpc;

use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, bail, ensure};
use async_trait::async_trait;
use ebb_stats::{GuestStats, Tag};
use serde::{Deserialize, Serialize};

use self::rpc::{Connection, Decoder, Encoder, Procedure};
use super::{Balloon, Features, Reading, Replaced, VmmClient, age_ms};

const LIST_ACTIVE: u32 = 1;
const AFFECT_LIVE: u32 = 1;
const STATE_RUNNING: u32 = 1;
const MAX_STATISTICS: u32 = 64;
const STAT_ACTUAL_BALLOON: u32 = 6;
const STAT_LAST_UPDATE: u32 = 9;
/// libvirt's tags for the guest's statistics, each with its unit.
const STATISTICS: [(u32, Tag, u64); 7] = [
    (1, Tag::SwapOut, 1024),
    (2, Tag::MajorFaults, 1),
    (3, Tag::MinorFaults, 1),
    (4, Tag::FreeMemory, 1024),
    (5, Tag::TotalMemory, 1024),
    (8, Tag::AvailableMemory, 1024),
    (10, Tag::DiskCaches, 1024),
];

/// A libvirt daemon on this host, as a URI names it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Daemon {
    is_session: bool,
    /// The folder of its sockets and its state.
    folder: PathBuf,
    /// The URI's `socket` parameter.
    socket: Option<PathBuf>,
}

impl FromStr for Daemon {
    type Err = anyhow::Error;

    fn from_str(uri: &str) -> anyhow::Result<Self> {
        let (driver, socket) = uri
            .split_once("?socket=")
            .map_or((uri, None), |(driver, path)| (driver, Some(path.into())));
        let is_session = match driver.replacen("qemu+unix:", "qemu:", 1).as_str() {
            "qemu:///system" => false,
            "qemu:///session" => true,
            _ => bail!(
                "only this host's QEMU guests can be managed; use qemu:///system or qemu:///session, with ?socket=PATH if need be"
            ),
        };
        let run = if is_session {
            std::env::var_os("XDG_RUNTIME_DIR")
                .context("qemu:///session needs XDG_RUNTIME_DIR to be set")?
        } else {
            "/run".into()
        };
        Ok(Self { is_session, folder: Path::new(&run).join("libvirt"), socket })
    }
}

/// One run of a guest. Its ID is new each time that it starts.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Domain {
    pub name: String,
    uuid: [u8; 16],
    id: u32,
}

impl Domain {
    /// Encodes the domain, which is the first argument of every call about it.
    fn arguments(&self) -> Encoder {
        Encoder::default().string(&self.name).bytes(&self.uuid).u32(self.id)
    }
}

impl Daemon {
    async fn call<T>(
        &self,
        calls: impl AsyncFnOnce(&mut Connection) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        // A host runs either virtqemud or libvirtd.
        let modular = Some(self.folder.join("virtqemud-sock")).filter(|path| path.exists());
        let socket =
            self.socket.clone().or(modular).unwrap_or_else(|| self.folder.join("libvirt-sock"));
        Connection::with(
            &socket,
            if self.is_session { "qemu:///session" } else { "qemu:///system" },
            calls,
        )
        .await
    }

    /// The guests that are running or paused.
    pub(crate) async fn domains(&self) -> anyhow::Result<Vec<Domain>> {
        let domain = |reply: &mut Decoder| {
            Ok(Domain { name: reply.string()?, uuid: reply.bytes()?, id: reply.u32()? })
        };
        let arguments = Encoder::default().u32(1).u32(LIST_ACTIVE);
        self.call(async |daemon| daemon.call(Procedure::ConnectListAllDomains, arguments).await)
            .await?
            .list(domain)
    }

    /// Reads the process ID of a domain's QEMU from its PID file, because libvirt has no call for
    /// that.
    pub(super) fn pid_of(&self, domain: &Domain) -> anyhow::Result<u32> {
        ensure!(!domain.name.contains('/'), "libvirt allows no slash in a name");
        let folder = self.folder.join(if self.is_session { "qemu/run" } else { "qemu" });
        let path = folder.join(format!("{}.pid", domain.name));
        let text =
            std::fs::read_to_string(&path).with_context(|| format!("cannot read {path:?}"))?;
        text.trim().parse().with_context(|| format!("{path:?} holds no process ID"))
    }
}

pub(super) struct Libvirt {
    pub daemon: Daemon,
    pub domain: Domain,
    pub pid: u32,
}

/// The reply to `virDomainGetInfo`.
struct Info {
    is_running: bool,
    size_kib: u64,
    cpus: u32,
}

async fn info(daemon: &mut Connection, domain: &Domain) -> anyhow::Result<Info> {
    let mut reply = daemon.call(Procedure::DomainGetInfo, domain.arguments()).await?;
    let state = reply.u32()?;
    let size_kib = reply.u64()?;
    let _current = reply.u64()?;
    let cpus = reply.u32()?;
    Ok(Info { is_running: state == STATE_RUNNING, size_kib, cpus })
}

/// The balloon's settings in a domain's XML, and whether the domain has disks.
fn settings(xml: &str) -> anyhow::Result<(Option<Balloon>, bool)> {
    let document =
        roxmltree::Document::parse(xml).ok().context("libvirt's description of it is not XML")?;
    let devices = document.root_element().children().find(|node| node.has_tag_name("devices"));
    let devices = |name| {
        devices
            .into_iter()
            .flat_map(|node| node.children())
            .filter(move |node| node.has_tag_name(name))
    };
    // Other memory devices count towards libvirt's size for the guest, but not towards QEMU's.
    let is_size_known = devices("memory").all(|node| node.attribute("model") == Some("dimm"));
    let balloon = devices("memballoon")
        .find(|node| node.attribute("model").is_some_and(|model| model.starts_with("virtio")));
    let balloon = balloon.map(|node| {
        let period = node
            .children()
            .find(|node| node.has_tag_name("stats"))
            .and_then(|node| node.attribute("period")?.parse().ok());
        Balloon {
            offered: Features {
                reporting: node.attribute("freePageReporting") == Some("on"),
                deflate_on_oom: node.attribute("autodeflate") == Some("on"),
            },
            statistics_period: is_size_known.then_some(period.unwrap_or(0)),
            ..Balloon::default()
        }
    });
    Ok((balloon, devices("disk").next().is_some()))
}

async fn read(daemon: &mut Connection, domain: &Domain) -> anyhow::Result<Reading> {
    let Info { is_running, size_kib, cpus } = info(daemon, domain).await?;
    let xml =
        daemon.call(Procedure::DomainGetXmlDesc, domain.arguments().u32(0)).await?.string()?;
    let (mut balloon, has_disks) = settings(&xml)?;
    // Any job counts as a migration, because libvirt refuses to resize a balloon during one.
    let is_migrating =
        daemon.call(Procedure::DomainGetJobInfo, domain.arguments()).await?.u32()? != 0;
    let mut disk_io = (0, 0);
    if has_disks {
        // An empty path stands for all disks.
        let mut reply =
            daemon.call(Procedure::DomainBlockStats, domain.arguments().string("")).await?;
        let _read_requests = reply.u64()?;
        let read = reply.u64()?;
        let _write_requests = reply.u64()?;
        let written = reply.u64()?;
        disk_io = (read, written);
    }
    if let Some(balloon) = balloon.as_mut().filter(|balloon| balloon.statistics_period.is_some()) {
        let mut reply = daemon
            .call(Procedure::DomainMemoryStats, domain.arguments().u32(MAX_STATISTICS).u32(0))
            .await?;
        let figures = reply.list(|reply| Ok((reply.u32()?, reply.u64()?)))?;
        let figure =
            |wanted| figures.iter().find(|&&(tag, _)| tag == wanted).map(|&(_, value)| value);
        let left = figure(STAT_ACTUAL_BALLOON).context("libvirt gives no balloon size")?;
        balloon.actual = size_kib.saturating_sub(left).saturating_mul(1024);
        balloon.statistics = figure(STAT_LAST_UPDATE).filter(|&time| time > 0).map(|time| {
            let mut statistics = GuestStats { age_ms: age_ms(time), ..GuestStats::default() };
            for (number, tag, unit) in STATISTICS {
                if let Some(value) = figure(number) {
                    statistics.set(tag, value.saturating_mul(unit));
                }
            }
            statistics
        });
    }
    Ok(Reading {
        is_paused: !is_running,
        is_migrating,
        cpus: cpus.into(),
        size: size_kib.saturating_mul(1024),
        disk_io: Some(disk_io),
        balloon,
    })
}

impl Libvirt {
    /// Runs `calls`, unless the domain has been restarted. libvirt finds a domain by its UUID,
    /// which a restart keeps, so the process ID is checked first.
    async fn call<T>(
        &self,
        calls: impl AsyncFnOnce(&mut Connection) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        ensure!(self.daemon.pid_of(&self.domain)? == self.pid, Replaced);
        self.daemon.call(calls).await
    }
}

#[async_trait]
impl VmmClient for Libvirt {
    async fn read(&mut self) -> anyhow::Result<Option<Reading>> {
        let domain = self.domain.clone();
        self.call(async move |daemon| read(daemon, &domain).await).await.map(Some)
    }

    async fn set_balloon(&mut self, bytes: u64) -> anyhow::Result<()> {
        let domain = self.domain.clone();
        let set = async move |daemon: &mut Connection| {
            let left = info(daemon, &domain).await?.size_kib.saturating_sub(bytes >> 10);
            daemon
                .call(
                    Procedure::DomainSetMemoryFlags,
                    domain.arguments().u64(left).u32(AFFECT_LIVE),
                )
                .await
        };
        self.call(set).await.map(drop)
    }

    async fn set_statistics_period(&mut self, seconds: u64) -> anyhow::Result<()> {
        let arguments = self.domain.arguments().u32(seconds.try_into()?).u32(AFFECT_LIVE);
        self.call(async |daemon| {
            daemon.call(Procedure::DomainSetMemoryStatsPeriod, arguments).await
        })
        .await
        .map(drop)
    }
}
