//! The parts of a machine's configuration.

use std::num::NonZeroU64;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub enum Boot {
    /// The built-in guest, with the text of its workload.
    BuiltIn(String),
    Kernel {
        kernel: PathBuf,
        initrd: Option<PathBuf>,
        command_line: String,
    },
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Memory {
    pub size: u64,
    pub backing: Backing,
    pub advice: Advice,
    pub fault_around: u32,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Backing {
    Thp,
    Small,
    Memfd,
    Hugetlb,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Advice {
    Auto,
    DontNeed,
    Free,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum CpuFeature {
    Nested,
    Pmu,
    Waitpkg,
    Amx,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct BalloonFeatures {
    pub reporting: bool,
    pub statistics: bool,
    pub deflate_on_oom: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Root {
    Disk { partuuid: Option<String> },
    Pmem,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Topology {
    pub physical_block_exp: u8,
    pub alignment_offset: u8,
    pub min_io_size: u16,
    pub opt_io_size: u32,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Interface {
    pub id: String,
    pub tap: String,
    pub mac: [u8; 6],
    pub mtu: Option<u16>,
    pub rx_limit: RateLimit,
    pub tx_limit: RateLimit,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Vsock {
    pub cid: u32,
    /// Empty if the device has no socket on the host.
    pub path: PathBuf,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct RateLimit {
    pub bytes: Option<TokenBucket>,
    pub requests: Option<TokenBucket>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct TokenBucket {
    pub size: NonZeroU64,
    pub one_time_burst: u64,
    pub refill_time: Duration,
}
