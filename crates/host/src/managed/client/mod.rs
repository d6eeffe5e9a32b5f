//! Clients for the management interfaces of other VMMs, behind the trait [`VmmClient`].
//!
//! Each call opens a connection of its own and closes it again. So a socket that serves one client
//! at a time stays free for the operator's tools, and a restart of libvirtd needs no handling.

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

/// The limit on the size of a reply. No reply that ebb asks for comes near it.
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

    /// The VMM's process ID. For a socket, that is the process that created it.
    pub fn pid(&self) -> anyhow::Result<u32> {
        match self {
            Self::Libvirt(daemon, domain) => daemon.pid_of(domain),
            Self::Qemu(path) | Self::Firecracker(path) | Self::CloudHypervisor(path) => {
                peer(&connect(path)?)
            }
        }
    }

    /// A client for the VMM with this process ID. If another VMM takes over the endpoint, the
    /// client's calls fail with [`Replaced`].
    pub fn client(&self, pid: u32) -> Box<dyn VmmClient> {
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

/// A client of one guest's VMM.
#[async_trait]
pub(super) trait VmmClient: Send {
    /// Reads the guest's state. Returns `None` if the VMM has no guest to manage: none has been
    /// started yet, or the VMM is ebb.
    async fn read(&mut self) -> anyhow::Result<Option<Reading>>;

    /// Sets the balloon's target, as the number of bytes that the balloon is to hold.
    async fn set_balloon(&mut self, bytes: u64) -> anyhow::Result<()>;

    /// Sets how often the guest gives its statistics. A period of 0 turns them off.
    async fn set_statistics_period(&mut self, seconds: u64) -> anyhow::Result<()>;
}

/// What a VMM says of its guest. Amounts are in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Reading {
    pub is_paused: bool,
    pub is_migrating: bool,
    pub cpus: u64,
    pub size: u64,
    /// What the guest has read from its disks and written to them, or `None` if the VMM's API does
    /// not say.
    pub disk_io: Option<(u64, u64)>,
    pub balloon: Option<Balloon>,
}

/// What a VMM says of a balloon. Amounts are in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Balloon {
    /// What the balloon holds.
    pub actual: u64,
    /// What the balloon is asked to hold, or `None` if the VMM does not say.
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

/// The endpoint belongs to another process, so the client's VMM can no longer be reached.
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

/// The ID of the process that listens at the other end of a connection.
fn peer(stream: &UnixStream) -> anyhow::Result<u32> {
    let pid = stream.peer_cred()?.pid().and_then(|pid| u32::try_from(pid).ok());
    // The sockets of systemd's socket units are created by process 1, which says nothing of the
    // VMM.
    pid.filter(|&pid| pid > 1)
        .context("its process is in another PID namespace, or has not made the socket itself")
}

/// Runs a call to a VMM, and fails if it has not finished within [`TIMEOUT`].
pub(super) async fn with_timeout<T>(
    call: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<T> {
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

/// Truncates and escapes text from a VMM, so that it is safe in a log line.
fn quoted(text: &str) -> String {
    format!("{:?}", text.chars().take(200).collect::<String>())
}
