//! The flags of `ebb host`. `ebb doctor` shares those that select the guests of other VMMs.

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use ebb_host::{Budget, Rules, Source, UserLimit};
use ebb_units::{Size, parse_time};

use super::usage::UsageError;

#[derive(Args)]
pub struct HostArgs {
    /// The host memory that all guests may use together: a size, or a percentage of the host's RAM
    #[arg(long, value_name = "SIZE|PERCENT", default_value = "90%")]
    pub budget: Budget,

    /// Reclaim as much as possible from a guest that has been idle for this long, even if the host
    /// has room
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    pub reclaim_idle: Option<Duration>,

    /// On a Kubernetes node, the kubelet's threshold for memory.available; the service then measures
    /// memory as the kubelet does, and reclaims before that would evict a pod
    #[arg(long, value_name = "SIZE|PERCENT")]
    pub eviction_threshold: Option<Budget>,

    /// Serve the metrics of the host and all its guests at http://HOST:PORT/metrics
    #[arg(long, value_name = "HOST:PORT")]
    pub metrics_addr: Option<String>,

    /// A cgroup above the guests, whose memory.low is kept at the sum of the guests' protection
    #[arg(long, value_name = "CGROUP")]
    pub parent_cgroup: Option<PathBuf>,

    /// The highest weight that a guest of an ordinary user gets, for one user or for all; may be
    /// repeated [default: 1]
    #[arg(long, value_name = "[USER=]WEIGHT")]
    pub max_weight: Vec<UserLimit<NonZeroU32>>,

    /// The most that the minimums of an ordinary user's guests add up to, for one user or for each;
    /// may be repeated [default: 0]
    #[arg(long, value_name = "[USER=]SIZE")]
    pub max_min_memory: Vec<UserLimit<Size>>,

    #[command(flatten)]
    pub managed: ManageArgs,

    /// Log and count decisions, and summarise what they could save, but change nothing
    #[arg(long)]
    pub dry_run: bool,

    /// Undo the changes that a killed service has left in the guests of other VMMs, and exit
    #[arg(long, exclusive = true)]
    pub undo: bool,
}

#[derive(Args)]
pub struct ManageArgs {
    /// Include the guests of another VMM: libvirt[=URI], or qemu=GLOB, firecracker=GLOB or
    /// cloud-hypervisor=GLOB with a glob of their sockets; may be repeated
    #[arg(long, value_name = "VMM[=WHERE]")]
    pub manage: Vec<Source>,

    /// A TOML file with weights, minimums and exclusions for those guests, by name
    #[arg(long, value_name = "FILE", requires = "manage")]
    pub config_file: Option<PathBuf>,
}

impl ManageArgs {
    /// Reads the config file, if there is one.
    pub fn rules(&self) -> Result<Rules, UsageError> {
        let Some(path) = &self.config_file else { return Ok(Rules::default()) };
        let rules = ebb_control::config::read_text(path).and_then(|text| text.parse());
        rules.map_err(|error| UsageError(format!("cannot use the config file {path:?}: {error:#}")))
    }
}
