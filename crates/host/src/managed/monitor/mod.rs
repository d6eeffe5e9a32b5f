//! The management interfaces of other VMMs, behind one trait.
//!
//! Each call opens a connection of its own and closes it again. So a socket that serves one client at a time stays
//! free for the operator's tools, and a restart of libvirtd needs no handling.

mod cloud_hypervisor;
mod firecracker;
mod http;
pub(super) mod libvirt;
mod qemu;

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, bail, ensure};
use async_trait::async_trait;
use ebb_api::VmmKind;
use ebb_stats::GuestStats;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use tokio::net::UnixStream;

use super::driver::Features;

/// No reply that ebb asks for comes near this size.
const MAX_REPLY_BYTES: usize = 1 << 20;
const TIMEOUT: Duration = Duration::from_secs(10);

/// Where a guest's VMM is reached.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Endpoint {
    Libvirt(libvirt::Daemon, libvirt::Domain),
    Qemu(PathBuf),
    Firecracker(PathBuf),
    CloudHypervisor(PathBuf),
}

impl Endpoint {
    pub fn kind(&self) -> VmmKind {
        match self {
            Self::Libvirt(..) => VmmKind::Libvirt,
            Self::Qemu(_) => VmmKind::Qemu,
            Self::Firecracker(_) => VmmKind::Firecracker,
            Self::CloudHypervisor(_) => VmmKind::CloudHypervisor,
        }
    }

    /// The VMM's process. For a socket, that is the process which has made it.
    pub fn pid(&self) -> anyhow::Result<u32> {
        match self {
            Self::Libvirt(daemon, domain) => daemon.pid_of(domain),
            Self::Qemu(path) | Self::Firecracker(path) | Self::CloudHypervisor(path) => {
                peer(&connect(path)?)
            }
        }
    }

    /// A monitor for the VMM with this process ID. It never talks to another that has taken its place.
    pub fn monitor(&self, pid: u32) -> Box<dyn Monitor> {
        let socket = |path: &PathBuf| Socket { path: path.clone(), pid };
        match self {
            Self::Libvirt(daemon, domain) => {
                Box::new(libvirt::Libvirt { daemon: daemon.clone(), domain: domain.clone(), pid })
            }
            Self::Qemu(path) => Box::new(qemu::Qemu::new(socket(path))),
            Self::Firecracker(path) => Box::new(firecracker::Firecracker(socket(path))),
            Self::CloudHypervisor(path) => {
                Box::new(cloud_hypervisor::CloudHypervisor(socket(path)))
            }
        }
    }
}

/// One guest's VMM.
#[async_trait]
pub(super) trait Monitor: Send {
    /// Returns `None` if it has no guest for this service: none has been started yet, or the VMM is ebb.
    async fn read(&mut self) -> anyhow::Result<Option<Reading>>;

    /// Has the balloon hold this much.
    async fn set_balloon(&mut self, bytes: u64) -> anyhow::Result<()>;

    /// Has the guest give its statistics every so many seconds.
    async fn set_statistics_period(&mut self, seconds: u64) -> anyhow::Result<()>;
}

/// What a VMM says of its guest. Amounts are in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Reading {
    pub is_paused: bool,
    pub is_migrating: bool,
    pub cpus: u64,
    pub size: u64,
    /// What it has read from its disks and written to them, or `None` if the VMM's API does not say.
    pub disk_io: Option<(u64, u64)>,
    pub balloon: Option<Balloon>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Balloon {
    /// What it holds.
    pub actual: u64,
    /// What it is asked to hold, or `None` if the VMM does not say.
    pub target: Option<u64>,
    /// What the device offers.
    pub offered: Features,
    /// What the driver has accepted, or `None` if the VMM does not say.
    pub accepted: Option<Features>,
    /// Seconds between statistics, with 0 for never. `None` if they cannot be turned on.
    pub statistics_period: Option<u64>,
    pub statistics: Option<GuestStats>,
}

impl Balloon {
    /// The features that the guest's driver uses.
    pub fn in_use(&self) -> Features {
        self.accepted.unwrap_or_else(|| Features::inferred(self.offered, self.statistics))
    }
}

/// The socket of one VMM process.
struct Socket {
    path: PathBuf,
    pid: u32,
}

impl Socket {
    fn connect(&self) -> anyhow::Result<UnixStream> {
        let stream = connect(&self.path)?;
        ensure!(peer(&stream)? == self.pid, Replaced);
        Ok(stream)
    }
}

/// Nothing listens on a socket.
#[derive(Debug, thiserror::Error)]
#[error("nothing is listening on {0:?}")]
pub(super) struct Stale(PathBuf);

/// The VMM can no longer be reached.
#[derive(Debug, thiserror::Error)]
#[error("another VMM has taken its place")]
pub(super) struct Replaced;

fn connect(path: &Path) -> anyhow::Result<UnixStream> {
    match ebb_api::socket::connect(path) {
        Ok(stream) => Ok(UnixStream::from_std(stream.into())?),
        Err(Errno::NOENT | Errno::CONNREFUSED) => bail!(Stale(path.into())),
        Err(Errno::AGAIN) => {
            bail!("{path:?} accepts no connection; another client may be using it")
        }
        Err(Errno::ACCESS) => {
            bail!("this user may not connect to {path:?}; run `ebb host` as root")
        }
        Err(error) => bail!("cannot connect to {path:?}: {error}"),
    }
}

fn peer(stream: &UnixStream) -> anyhow::Result<u32> {
    let pid = stream.peer_cred()?.pid().and_then(|pid| u32::try_from(pid).ok());
    // Process 1 makes the sockets of systemd's socket units.
    pid.filter(|&pid| pid > 1)
        .context("its process is in another PID namespace, or has not made the socket itself")
}

/// Gives up on a VMM that does not answer.
pub(super) async fn in_time<T>(call: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    tokio::time::timeout(TIMEOUT, call).await.ok().with_context(|| {
        format!(
            "there was no complete reply in {TIMEOUT:?}; another client may be using its socket"
        )
    })?
}

/// The age of statistics that were given at this Unix time, in milliseconds.
fn age_ms(unix_seconds: u64) -> u64 {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    now.saturating_sub(Duration::from_secs(unix_seconds)).as_millis().try_into().unwrap_or(u64::MAX)
}

/// A VMM's own words, made fit for a log line.
fn quoted(text: &str) -> String {
    format!("{:?}", text.chars().take(200).collect::<String>())
}
